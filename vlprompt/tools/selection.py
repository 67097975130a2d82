"""Ranks templates, and picks an ensemble of them, on training or validation images."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from yacs.config import CfgNode

from vlprompt.data.sentences import chosen_templates
from vlprompt.errors import UserError
from vlprompt.model.ensemble import ensemble
from vlprompt.settings.build import build_backbone, build_dataset, build_features
from vlprompt.settings.resolution import method_settings


class Selection(NamedTuple):
    alone: dict[str, float]  # each template's accuracy, best first
    chosen: dict[str, float]  # in the order taken, with the ensemble's accuracy so far


def select_templates(cfg: CfgNode, split: str, most: int) -> Selection:
    if split not in ("train", "val"):
        raise UserError("Templates are chosen on train or val images, never on test images.")
    dataset = build_dataset(cfg)
    items, templates = (
        dataset.images_of(split),
        list(dict.fromkeys(chosen_templates(dataset.classes, method_settings(cfg)))),
    )
    with dataset.reading():
        features = build_features(cfg, photos=dataset.photos).of(items, by_image=True)
    labels = torch.tensor([item.label for item in items], device=features.device)
    classes = [ensemble(build_backbone(cfg), dataset.classes.fill([template])) for template in templates]
    return forward_selection(dict(zip(templates, classes, strict=True)), features, labels, most)


def forward_selection(classes: dict[str, Tensor], images: Tensor, labels: Tensor, most: int) -> Selection:
    """Adds the template whose class features [C, E] help most, until none helps."""

    def accuracy(features: Tensor) -> float:
        return 100 * ((images @ F.normalize(features, dim=-1).T).argmax(-1) == labels).sum().item() / len(labels)

    alone = dict(sorted(((template, accuracy(x)) for template, x in classes.items()), key=lambda pair: -pair[1]))
    chosen: dict[str, float] = {}
    total = torch.zeros_like(next(iter(classes.values())))
    while len(chosen) < min(most, len(classes)):
        gains = {template: accuracy(total + classes[template]) for template in alone if template not in chosen}
        best = max(gains, key=gains.__getitem__)
        if gains[best] <= max(chosen.values(), default=-1):
            break
        chosen[best] = gains[best]
        total += classes[best]
    return Selection(alone, chosen)
