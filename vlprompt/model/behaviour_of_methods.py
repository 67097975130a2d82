"""The probe of what all methods inherit: see behaviour.py."""

from collections.abc import Iterator
from dataclasses import replace

from torch import Tensor
from yacs.config import CfgNode

from vlprompt.model.behaviour import CLASSES, SIDE, Probe, for_features, noise, tiny_backbone
from vlprompt.model.method import Head, Method


def for_predicting() -> dict[str, Probe]:
    """The probes of all shared code between an image and its logits."""
    return {**for_features(), "logits": _logits}


class _FavoursSeen(Method):
    def logits(self, images: Tensor, classes: Tensor, seen: bool) -> Tensor:
        return super().logits(images, classes, seen) + seen


def _logits() -> Iterator[Tensor]:
    method = _FavoursSeen(CfgNode(), tiny_backbone(), CLASSES)
    features = method.image_features(noise(2, 3, SIDE, SIDE))
    for names in (CLASSES.names, CLASSES.names[::-1], ("lake", *CLASSES.names[2:])):
        yield Head(method, replace(CLASSES, names=names))(features)
