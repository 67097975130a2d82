"""The probe of what all methods inherit: see behaviour.py."""

from collections.abc import Iterator

from torch import Tensor
from yacs.config import CfgNode

from vlprompt.model.behaviour import CLASSES, SIDE, Probe, for_features, noise, tiny_backbone
from vlprompt.model.method import Head, Method


def for_predicting() -> dict[str, Probe]:
    """The probes of all shared code between an image and its logits."""
    return {**for_features(), "logits": _logits}


def _logits() -> Iterator[Tensor]:
    method = Method(CfgNode(), tiny_backbone(), CLASSES)
    yield Head(method, CLASSES)(method.image_features(noise(2, 3, SIDE, SIDE)))
