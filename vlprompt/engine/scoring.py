"""Scores a model on one set of images and classes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from vlprompt import files
from vlprompt.data.base import DatasetBase, Datum
from vlprompt.data.sampling import first_of_each
from vlprompt.data.transforms import View
from vlprompt.engine.features import Features, class_blocks
from vlprompt.engine.prompt_file import PromptFile
from vlprompt.engine.settings import by_content, training_settings
from vlprompt.errors import UserError
from vlprompt.model.ensemble import ensemble
from vlprompt.model.method import Classifier

if TYPE_CHECKING:
    from vlprompt.engine.trainer import Trainer


@dataclass
class ImageSet:
    dataset: DatasetBase
    split: str = "test"
    most: int = 0  # images a class; 0 for all

    @property
    def name(self) -> str:
        subset = f"_first{self.most}" if self.most else ""
        return f"{self.dataset.name}_{self.dataset.cfg.DATASET.SUBSAMPLE_CLASSES}_{self.split}{subset}"

    @cached_property
    def items(self) -> list[Datum]:
        items = getattr(self.dataset, self.split)
        if not items:
            hint = " They come from the images that a few-shot sample leaves over." if self.split == "val" else ""
            raise UserError(f"{self.dataset.name} has no {self.split} images with these settings.{hint}")
        return first_of_each(items, self.most) if self.most else items

    @cached_property
    def digest(self) -> str:
        """Changes with any image or label, and fails if an image is missing."""
        with self.dataset.reading():
            return files.digest([(files.stamp(i.impath), i.label) for i in self.items], self.dataset.classes)


@dataclass
class Outputs:
    predictions: np.ndarray  # [images]
    kept: dict[str, Tensor]  # `logits` and `image_features`, if asked for


def classify(
    trainer: "Trainer", images: ImageSet, tower: Features, head: Callable[[Tensor], Tensor], *, keep: bool = False
) -> Outputs:
    """Each process takes whole blocks, so every image is scored once, and to the same bits as by one process."""
    world, items = trainer.world, images.items
    blocks = class_blocks(items)[world.rank :: world.size]
    views = [[View(items[i].impath) for i in block] for block in blocks]
    held = all(view in tower.held for block in views for view in block)
    stream = (tower.of([items[i] for i in block]) for block in blocks) if held else tower.stream(views)
    parts = []
    hidden = None if world.is_writer else True
    for block, features in zip(tqdm(blocks, images.name, leave=False, disable=hidden, delay=2), stream, strict=True):
        logits = head(features)
        if not torch.isfinite(logits).all():
            raise UserError(f"The logits of {images.name} are not finite. Set the trainer's PREC to fp32.")
        extra = {"logits": logits.cpu(), "image_features": features.cpu()} if keep else {}
        parts.append({"index": torch.tensor(block), "prediction": logits.argmax(-1).cpu(), **extra})
    parts = [part for own in world.gather(parts) for part in own]
    joined = {name: torch.cat([part[name] for part in parts]) for name in parts[0]}
    order = joined.pop("index").argsort()
    return Outputs(joined.pop("prediction")[order].numpy(), {name: value[order] for name, value in joined.items()})


def model_outputs(trainer: "Trainer", images: ImageSet, *, keep: bool = False) -> Outputs:
    model, cfg = trainer.model, trainer.cfg
    classifier = Classifier(model, images.dataset.classes)
    if model.frozen_images:
        tower = trainer.frozen_features(of=images.dataset)
    else:  # cached too, so that a long evaluation that is killed goes on where it was
        identity = files.digest(PromptFile(model.learned()).digest(), trainer.code, trainer.settings)
        transform = trainer.transform(images.dataset)
        tower = Features(model.clip, transform, cfg.DATALOADER.NUM_WORKERS, model.image_features, identity)
    outputs = classify(trainer, images, tower, classifier, keep=keep)
    if keep and classifier.features is not None:
        outputs.kept["class_features"] = classifier.features
    return outputs


def zero_shot_predictions(trainer: "Trainer", images: ImageSet) -> np.ndarray:
    """Those of the frozen backbone with the dataset's template."""
    classes = images.dataset.classes
    features = ensemble(trainer.frozen(), classes.fill([classes.template]))
    return classify(trainer, images, trainer.frozen_features(of=images.dataset), lambda x: x @ features.T).predictions


def validation_accuracy(trainer: "Trainer") -> float:
    images = ImageSet(trainer.dataset, "val", trainer.cfg.TEST.MAX_PER_CLASS if trainer.cfg.TEST.SPLIT == "val" else 0)
    return accuracy(images.items, model_outputs(trainer, images).predictions)


def accuracy(items: Sequence[Datum], predictions: np.ndarray) -> float:
    return 100 * int((predictions == [item.label for item in items]).sum()) / len(items)


def summary(images: ImageSet, predictions: np.ndarray) -> dict[str, Any]:
    """Macro F1 is over the classes that have images, as in Dassl."""
    labels, count = np.array([item.label for item in images.items]), images.dataset.num_classes
    totals, said = np.bincount(labels, minlength=count), np.bincount(predictions, minlength=count)
    correct = np.bincount(labels[labels == predictions], minlength=count)
    present = totals > 0
    return {
        "total": len(labels),
        "correct": int(correct.sum()),
        "accuracy": accuracy(images.items, predictions),
        "macro_f1": float(100 * np.mean(2 * correct[present] / (totals + said)[present])),
        "classnames": images.dataset.labels,
        "class_totals": totals.tolist(),
        "class_correct": correct.tolist(),
        "labels": labels.tolist(),
        "predictions": predictions.tolist(),
    }


def model_digest(trainer: "Trainer", prompts: PromptFile) -> str:
    """Covers all about a model that its scores depend on."""
    settings = {
        k: v for k, v in training_settings(trainer.cfg).items() if k.startswith(("TRAINER.", "INPUT.", "MODEL.B"))
    }
    return files.digest(prompts.digest(), prompts.classes, trainer.code, by_content(settings))
