"""Ranks templates, and picks an ensemble of them, on training or validation images."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from vlprompt.engine.scoring import ImageSet
from vlprompt.engine.trainer import Trainer
from vlprompt.errors import UserError
from vlprompt.model.ensemble import ensemble


class Selection(NamedTuple):
    alone: dict[str, float]  # each template's accuracy, best first
    chosen: dict[str, float]  # in the order taken, with the ensemble's accuracy so far


def select_templates(trainer: Trainer, templates: Sequence[str], split: str, most: int) -> Selection:
    if split not in ("train", "val"):
        raise UserError("Templates are chosen on train or val images, never on test images.")
    templates, images = (
        list(dict.fromkeys(templates)),
        ImageSet(trainer.dataset, {"train": "train_x"}.get(split, split)),
    )
    _ = images.digest
    features = trainer.frozen_features().of(images.items)
    labels = torch.tensor([item.label for item in images.items], device=trainer.device)
    classes = [ensemble(trainer.frozen(), trainer.classes.fill([template])) for template in templates]
    return forward_selection(dict(zip(templates, classes, strict=True)), features, labels, most)


def forward_selection(classes: dict[str, Tensor], images: Tensor, labels: Tensor, most: int) -> Selection:
    """Adds the template whose class features [C, E] help most, until none helps."""

    def accuracy(features: Tensor) -> float:
        return 100 * ((images @ F.normalize(features, dim=-1).T).argmax(-1) == labels).sum().item() / len(labels)

    alone = dict(sorted(((template, accuracy(own)) for template, own in classes.items()), key=lambda pair: -pair[1]))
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
