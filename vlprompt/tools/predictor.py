"""Labels images with a prompt file, or zero-shot."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from itertools import islice
from pathlib import Path
from typing import Any

import torch.nn.functional as F
from PIL import Image
from torch import Tensor
from yacs.config import CfgNode

from vlprompt.classes import Classes, check_class_count
from vlprompt.data.decoding import opened
from vlprompt.data.sentences import class_sentences, read_descriptions
from vlprompt.errors import UserError
from vlprompt.evaluate.classifier import MethodClassifier
from vlprompt.interop.checkpoints import read_standalone
from vlprompt.model.method import Method
from vlprompt.settings.build import build_method
from vlprompt.settings.resolution import resolve
from vlprompt.storage.prompt_file import PromptFile

Picture = str | os.PathLike[str] | Image.Image
BATCH = 32


@dataclass(frozen=True)
class Prediction:
    """
    labels, probabilities: best first.
    answer: the best label, or "unsure" if its probability is below the threshold.
    evidence: if asked for, the best label's descriptions that the image is nearest to.
    """

    path: str | None
    labels: list[str]
    probabilities: list[float]
    answer: str
    evidence: list[str] = field(default_factory=list)


class Predictor:
    def __init__(self, classifier: MethodClassifier, classes: Classes, labels: Sequence[str]) -> None:
        self.classifier, self.model, self.classes, self.labels = classifier, classifier.method, classes, list(labels)
        self._described = cache(self._description_features)

    def predict(self, images: Picture | Iterable[Picture], top_k: int = 5, threshold: float = 0.0) -> list[Prediction]:
        """A prediction for each path or PIL image. An unreadable one raises UserError."""
        predictions = []
        single = isinstance(images, str | os.PathLike | Image.Image)
        for outcome in self.stream([images] if single else images, top_k, threshold):  # type: ignore[list-item,arg-type]
            if isinstance(outcome, UserError):
                raise outcome
            predictions.append(outcome)
        return predictions

    def stream(
        self, images: Iterable[Picture], top_k: int = 5, threshold: float = 0.0, *, explain: int = 0
    ) -> Iterator[Prediction | UserError]:
        """In order, a batch at a time, with an error in the place of each unreadable image."""
        if top_k < 1 or not 0 <= threshold <= 1:
            raise UserError("The number of labels must be at least 1, and the threshold from 0 to 1.")
        decoded = map(self._decode, images)
        while batch := list(islice(decoded, BATCH)):
            rows = iter(self._classify([pixels for _, pixels in batch if isinstance(pixels, Tensor)]))
            for path, pixels in batch:
                if isinstance(pixels, UserError):
                    yield pixels
                    continue
                features, probabilities = next(rows)
                best, order = (part.tolist() for part in probabilities.topk(min(top_k, len(self.labels))))
                labels = [self.labels[i] for i in order]
                evidence = self._evidence(order[0], features, explain) if explain else []
                yield Prediction(path, labels, best, labels[0] if best[0] >= threshold else "unsure", evidence)

    def _decode(self, image: Picture) -> tuple[str | None, Tensor | UserError]:
        if isinstance(image, Image.Image):
            return None, self.classifier.prepare(image)
        try:
            with opened(str(image)) as stored:
                return str(image), self.classifier.prepare(stored)
        except UserError as error:
            return str(image), error

    def _classify(self, pixels: list[Tensor]) -> list[tuple[Tensor, Tensor]]:
        if not pixels:
            return []
        logits, features = self.classifier.score(pixels)
        return list(zip(features, logits.softmax(-1).cpu(), strict=True))

    @cached_property
    def _descriptions(self) -> tuple[list[list[str]], list[list[str]]]:
        """Each class's descriptions as written, and as CLIP reads them."""
        cfg = self.model.cfg
        if not cfg.get("DESCRIPTIONS_FILE") or not self.model.frozen_images:
            raise UserError("--explain needs zero-shot classes with --descriptions.")
        return read_descriptions(Path(cfg.DESCRIPTIONS_FILE), self.classes.names), class_sentences(self.classes, cfg)

    def _description_features(self, label: int) -> Tensor:
        return F.normalize(self.model.clip.encode_sentences(self._descriptions[1][label]), dim=-1)

    def _evidence(self, label: int, image: Tensor, most: int) -> list[str]:
        order = (self._described(label) @ image).argsort(descending=True)[:most]
        return [self._descriptions[0][label][i] for i in order.tolist()]


def load(
    file: str | os.PathLike[str] | None = None,
    classnames: Sequence[str] | Mapping[str, str] | None = None,
    *,
    backbone: str = "",
    device: str = "",
    settings: Mapping[str, Any] | None = None,
) -> Predictor:
    """
    A predictor from a prompt file or a run's folder; with no `file`, zero-shot CLIP.

    classnames: other classes than the file's. A mapping gives each label the name that CLIP should read.
    backbone: for zero-shot, or where a prompt file's local weights have moved.
    settings: changes, by their keys in docs/configuration.md.
    """
    prompts = None if file is None else read_standalone(Path(file))
    return predictor_for(prompts, classnames, backbone=backbone, device=device, settings=settings)


def method_of(
    prompts: PromptFile | None, *, backbone: str = "", device: str = "", settings: Mapping[str, Any] | None = None
) -> tuple[CfgNode, Method]:
    """The settings and the model of a prompt file, or of zero-shot CLIP."""
    stored = prompts.usable_settings() if prompts else {"TRAINER.NAME": "ZeroshotCLIP"}
    chosen = {"DEVICE": device, **({"MODEL.BACKBONE.NAME": backbone} if backbone else {})}
    cfg = resolve([(stored, "the prompt file"), (chosen, ""), (settings or {}, "")])
    method = build_method(cfg, (prompts and prompts.classes) or Classes(("class",)))
    if prompts:
        moved = backbone and ":/" in prompts.backbone
        (replace(prompts, backbone="") if moved else prompts).load_into(method)
    return cfg, method


def predictor_for(
    prompts: PromptFile | None, classnames: Sequence[str] | Mapping[str, str] | None = None, **options: Any
) -> Predictor:
    if isinstance(classnames, str):
        raise UserError("classnames takes a list of names, not one string.")
    cfg, method = method_of(prompts, **options)
    trained = prompts.labels if prompts else []
    labels = trained if classnames is None else list(classnames)
    readable = classnames if isinstance(classnames, Mapping) else dict(zip(trained, method.classes.names, strict=False))
    names = method.classes.names if classnames is None else tuple(readable.get(label, label) for label in labels)
    check_class_count(len(labels), "The list")
    if not labels or not all(name.strip() for name in names):
        raise UserError("Name at least one class, and no empty one: pass --classes, or classnames.")
    classes = Classes(names, method.classes.template, method.classes.dataset)
    return Predictor(MethodClassifier(cfg, method, classes, photos=True), classes, labels)
