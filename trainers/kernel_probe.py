"""
KernelProbe, our own method: kernel ridge regression on what zero-shot leaves unexplained, in closed form.

ProKeR (Bendou et al., 2025) fits that residual on the final feature, and LAMP (arXiv 2610.22182) adds middle layers,
choosing on validation images. We choose by exact leave-one-out, so there are no validation images and no gradient.
Classes with no training images get the centred zero-shot score. See docs/kernel-probe.md.
"""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor
from yacs.config import CfgNode

from vlprompt import TRAINER_REGISTRY, Method, Trainer, Training
from vlprompt.classes import Classes
from vlprompt.data.transforms import Transform, View
from vlprompt.model.backbone import Backbone
from vlprompt.model.centring import choose_centre
from vlprompt.model.ensemble import ensemble
from vlprompt.model.features import Features
from vlprompt.model.kernel import KernelHead, joined
from vlprompt.model.kernel_features import MEANS, TEXTURE, LayeredFeatures
from vlprompt.model.kernel_fit import LANDMARKS, KernelFit, fit_kernel
from vlprompt.model.tokens import Text
from vlprompt.seeds import seed_of

CROP_SCALE = (0.5, 1.0)


class KernelProbeModel(Method):
    """An image's features are D wide, and the first E are the backbone's own. It was trained on S classes."""

    start = "zero-shot"
    texts: Tensor  # [S, E], so that the trained classes need no text tower
    centre: Tensor  # [E]
    familiarities: Tensor  # the training images' leave-one-out values, sorted; empty without FAMILIARITY

    def __init__(self, cfg: CfgNode, clip: Backbone, classes: Classes) -> None:
        super().__init__(cfg, clip, classes)
        self.towers = LayeredFeatures(clip, cfg.COMPANION, TEXTURE if cfg.TEXTURE else MEANS)
        for name in ("texts", "centre", "familiarities", *KernelHead._fields):
            self.register_buffer(name, torch.empty(0))

    def image_features(self, images: Tensor) -> Tensor:
        return self.towers(images)

    def fixed_features(self, transform: Transform, workers: int) -> Features:
        return self.towers.cached(transform, workers)

    def tokenize(self, classes: Classes) -> Text:
        """No tokens: `class_features` encodes only the classes that need it."""
        return Text(classes, np.zeros((len(classes), 0), int), np.zeros(len(classes), int))

    def layout(self) -> str:
        return ""

    def class_features(self, text: Text, images: Tensor | None = None) -> Tensor:
        """[C, E + 2]: each class's text feature, what centring takes from its cosine, and its training label or -1."""
        labels = text.classes.among(self.classes)
        by_name = Classes(text.classes.names).among(Classes(self.classes.names))
        foreign = text.classes.dataset != self.classes.dataset
        if foreign and min(by_name) >= 0:
            labels = by_name  # other images of the trained classes, as in domain generalisation
        features = self.texts[labels]
        if unseen := [column for column, label in enumerate(labels) if label < 0]:
            names = tuple(text.classes.names[column] for column in unseen)
            features[unseen] = self.encode(replace(text.classes, names=names))
        bias = features.new_zeros(len(labels)) if foreign else features @ self.centre
        return torch.cat([features, bias[:, None], features.new_tensor(labels)[:, None]], dim=1)

    def logits(self, images: Tensor, classes: Tensor, seen: bool) -> Tensor:
        texts, bias, labels = classes[:, :-2], classes[:, -2], classes[:, -1].long()
        centred = self.clip.scale * (images[:, : self.clip.width] @ texts.T - bias)
        trained = self.head.logits(self.head.kernel(images, self.towers.blocks), self.zero_shot(images))
        return joined(trained.index_select(1, labels.clamp(min=0)), centred, labels >= 0)

    def familiarity(self, images: Tensor) -> Tensor:
        """[B], low for an image that is like no trained class. It needs FAMILIARITY."""
        return self.head.familiarity(self.head.kernel(images, self.towers.blocks), self.zero_shot(images))

    def zero_shot(self, images: Tensor) -> Tensor:
        """Plain zero-shot logits [B, S]."""
        return self.clip.scale * images[:, : self.clip.width] @ self.texts.T

    def encode(self, classes: Classes) -> Tensor:
        return ensemble(self.clip, classes.fill([classes.template]))

    @property
    def head(self) -> KernelHead:
        return KernelHead(*(getattr(self, name) for name in KernelHead._fields))


@TRAINER_REGISTRY.register()
class KernelProbe(Trainer):
    """Kernel regression on frozen features from several layers, started from zero-shot, in closed form."""

    module = KernelProbeModel
    defaults = {"CROPS": False, "TEXTURE": False, "COMPANION": "", "FAMILIARITY": False}
    recipe = {"TRAINER.KERNELPROBE.CROPS": True, "TRAINER.KERNELPROBE.TEXTURE": True}
    model: KernelProbeModel
    groups: Tensor | None = None  # a caller may mark the training images that are copies of each other
    left_out: KernelFit  # after `fit`

    def other_towers(self) -> dict[str, str]:
        return {"companion": self.settings.COMPANION} if self.settings.COMPANION else {}

    def uses_validation(self) -> bool:
        return False

    def given(self) -> list[str]:
        return ["a second image tower"] if self.settings.COMPANION else []

    def fit(self, training: Training) -> None:
        self.left_out, chosen = solve(self.model, self, self.groups)
        training.solved(len(self.left_out.labels), **chosen)
        training.say(", ".join(f"{name} {value:.3g}" for name, value in chosen.items()))


def solve(
    model: KernelProbeModel, trainer: Trainer, groups: Tensor | None = None
) -> tuple[KernelFit, dict[str, float]]:
    """Fits `model` to the trainer's images. Returns the fit, with a row for each image, and its chosen values."""
    items, plain = trainer.dataset.images_of("train"), trainer.frozen_features()
    model.texts = model.encode(model.classes)
    model.clip.free_text()  # a gigabyte for SigLIP 2
    features = model.fixed_features(plain.transform, plain.workers).of(items, by_image=trainer.dataset.grows)
    labels = torch.tensor([item.label for item in items], device=trainer.device)
    model.centre, share = choose_centre(features[:, : model.clip.width], labels, model.texts, model.clip.scale)

    views = 2 if model.cfg.CROPS and 2 * len(items) <= LANDMARKS else 1
    if views == 2:  # a crop is in its image's group, so the two are left out together
        crops = [View(item.impath, seed_of(trainer.cfg.SEED, "kernel crop", i)) for i, item in enumerate(items)]
        transform = plain.transform.augmented(["random_resized_crop"], CROP_SCALE)
        features = torch.cat([features, model.fixed_features(transform, plain.workers).of(crops)])
    groups = (torch.arange(len(items)) if groups is None else groups).repeat(views)
    blocks, familiarity = model.towers.blocks, model.cfg.FAMILIARITY
    fit = fit_kernel(features, blocks, model.zero_shot(features), labels.repeat(views), groups, familiarity=familiarity)
    fit = fit.of_first(len(items))
    for name, tensor in fit.head._asdict().items():
        setattr(model, name, tensor)
    if familiarity:
        model.familiarities = fit.familiarity[fit.measured].sort().values
    return fit, {"centring": share, **fit.figures()}
