"""The interface that scoring and `predict` work on, and a method as one."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple, Protocol

import torch
from PIL import Image
from torch import Tensor
from yacs.config import CfgNode

from vlprompt import files
from vlprompt.classes import Classes
from vlprompt.data.transforms import View
from vlprompt.devices import explaining_memory, seeded
from vlprompt.model.behaviour import deviations
from vlprompt.model.behaviour_of_methods import for_predicting
from vlprompt.model.ensemble import ensemble
from vlprompt.model.features import Features
from vlprompt.model.method import Head, Method
from vlprompt.model.tokens import Text
from vlprompt.registry import TRAINER_REGISTRY
from vlprompt.settings.build import build_backbone, build_transform
from vlprompt.storage.prompt_file import tensors_digest


class Scores(NamedTuple):
    logits: Tensor  # [B, C]
    image_features: Tensor  # B rows


class Classifier(Protocol):
    """Images in, scores out, for one set of classes. It is never told a label."""

    def prepare(self, image: Image.Image) -> Any:
        """What it needs of an open image."""

    def score(self, prepared: Sequence[Any]) -> Scores:
        """Scores one batch."""

    def score_files(self, blocks: Sequence[Sequence[str]]) -> Iterator[Scores]:
        """Scores each block of paths in turn. It may read ahead, and use the cache."""


class MethodClassifier:
    """A method with its parameters as they are now. Any random numbers that it draws follow from the run's seed."""

    @explaining_memory()
    def __init__(self, cfg: CfgNode, method: Method, classes: Classes, *, photos: bool) -> None:
        self.cfg, self.method, self.device = cfg, method, method.clip.device
        self.transform = build_transform(cfg, method.clip, photos=photos)
        with seeded(self.device, cfg.SEED, "class features"):
            self.head = Head(method, classes)

    def prepare(self, image: Image.Image) -> Tensor:
        return self.transform(image)

    @explaining_memory()
    @torch.no_grad()
    def score(self, prepared: Sequence[Tensor]) -> Scores:
        with seeded(self.device, self.cfg.SEED, "image features"):
            features = self.method.image_features(self.transform.normalize(torch.stack([*prepared]), self.device))
            return Scores(self.head(features), features)

    def score_files(self, blocks: Sequence[Sequence[str]]) -> Iterator[Scores]:
        features_of = self.features.by_image if self._fixed else self.features.by_block
        stream = features_of([[View(path) for path in block] for block in blocks])
        for number in range(len(blocks)):
            with seeded(self.device, self.cfg.SEED, "image features", number):
                features = next(stream)
            with seeded(self.device, self.cfg.SEED, "logits", number):
                logits = self.head(features)
            yield Scores(logits, features)

    @cached_property
    def _fixed(self) -> Features | None:
        return self.method.fixed_features(self.transform, self.cfg.DATALOADER.NUM_WORKERS)

    @cached_property
    def features(self) -> Features:
        """Where `score_files` gets image features."""
        cfg, method, workers = self.cfg, self.method, self.cfg.DATALOADER.NUM_WORKERS
        if self._fixed:
            return self._fixed
        # These are cached too, so that a long evaluation that is killed goes on where it was.
        code = TRAINER_REGISTRY.get(cfg.TRAINER.NAME).code.digest, deviations(for_predicting())
        key = files.digest(tensors_digest(method.learned()), code, method.cfg, method.classes.names, cfg.SEED)
        return Features(method.clip, self.transform, workers, method.image_features, key)


class _HandWritten(Method):
    def class_features(self, text: Text, images: Tensor | None = None) -> Tensor:
        return ensemble(self.clip, text.classes.fill([text.classes.template]))


def zero_shot(cfg: CfgNode, classes: Classes, *, photos: bool) -> MethodClassifier:
    """The run's backbone, frozen, with the classes' template."""
    return MethodClassifier(cfg, _HandWritten(CfgNode(), build_backbone(cfg), classes), classes, photos=photos)
