"""
RPPPlus, our own method: the mean of RPP's logits and KernelProbe's.

The two learn apart, from the same images. The kernel head is the better on the training classes and RPP on new ones,
and their errors differ. See docs/rpp.md.
"""

import torch
from torch import Tensor
from yacs.config import CfgNode

from vlprompt import TRAINER_REGISTRY, Training
from vlprompt.classes import Classes
from vlprompt.model.backbone import Backbone
from vlprompt.model.tokens import Text
from vlprompt.trainers.kernel_probe import KernelProbe, KernelProbeModel, solve
from vlprompt.trainers.rpp import RPP, RPPModel


class RPPPlusModel(RPPModel):
    """It trains as RPP. When it scores, the probe's features of each image and class follow RPP's E columns."""

    def __init__(self, cfg: CfgNode, clip: Backbone, classes: Classes) -> None:
        super().__init__(cfg, clip, classes)
        settings = CfgNode({**KernelProbe.defaults, "CROPS": cfg.CROPS, "TEXTURE": cfg.TEXTURE})
        self.probe = KernelProbeModel(settings, clip, classes)

    @property
    def with_probe(self) -> bool:
        return not self.training and len(self.probe.texts) > 0

    def image_features(self, images: Tensor) -> Tensor:
        prompted = super().image_features(images)
        return torch.cat([prompted, self.probe.image_features(images)], dim=1) if self.with_probe else prompted

    def class_features(self, text: Text, images: Tensor | None = None) -> Tensor:
        prompted = super().class_features(text)
        return torch.cat([prompted, self.probe.class_features(text)], dim=1) if self.with_probe else prompted

    def logits(self, images: Tensor, classes: Tensor, seen: bool) -> Tensor:
        width = self.clip.width
        prompted = super().logits(images[:, :width], classes[:, :width], seen)
        if not self.with_probe:
            return prompted
        return (prompted + self.probe.logits(images[:, width:], classes[:, width:], seen)) / 2

    def class_offsets(self, classes: Classes, features: Tensor) -> Tensor | None:
        offsets = super().class_offsets(classes, features[:, : self.clip.width])
        return offsets / 2 if offsets is not None and self.with_probe else offsets


@TRAINER_REGISTRY.register()
class RPPPlus(RPP):
    """RPP and KernelProbe together."""

    module = RPPPlusModel
    defaults = {**RPP.defaults, "CROPS": True, "TEXTURE": True}
    model: RPPPlusModel

    def uses_validation(self) -> bool:
        return self.cfg.TEST.FINAL_MODEL == "best_val"

    def fit(self, training: Training) -> None:
        fit, chosen = solve(self.model.probe, self)
        training.say(", ".join(f"{name} {value:.3g}" for name, value in chosen.items()))
        training.run()
        if not training.final_epoch:  # the prompts came trained, through INIT
            self.model.measure_bias(self.dataset, self.frozen_features)
            training.solved(len(fit.labels), **chosen)
