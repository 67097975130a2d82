"""Datasets that are only scored: the targets of `xd`, and those of `score`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from yacs.config import CfgNode

from vlprompt import files
from vlprompt.classes import Classes
from vlprompt.data.base import DatasetBase, Splits
from vlprompt.data.tables import loosely
from vlprompt.datasets.own_images import OwnImages
from vlprompt.errors import UserError
from vlprompt.registry import DATASET_REGISTRY
from vlprompt.settings.build import build_dataset
from vlprompt.settings.resolution import OWN_IMAGES, changed
from vlprompt.storage.prompt_file import PromptFile


class ScoredImages(OwnImages):
    """
    A user's folder or table: its test images if it has any, and else every image. If the prompts were trained on all
    of its classes, it is scored among the prompts' classes, under the names that they were given.
    """

    def __init__(self, cfg: CfgNode, prompts: PromptFile | None) -> None:
        self.trained_on = prompts.classes if prompts else None
        self.trained_labels = prompts.labels if prompts else []
        self.unknown_training = bool(prompts and prompts.epoch and prompts.image_hashes is None)
        self.all_classes: dict[int, str] = {}
        super().__init__(cfg)

    @classmethod
    def name_in(cls, cfg: CfgNode) -> str:
        """Folders of one name in different places are different datasets."""
        return f"{super().name_in(cfg)}-{files.digest(cfg.DATASET.SOURCE)[:6]}"

    def sample(self, shots: int, seed: int) -> Splits:
        train, val, test = self.given(training=False)
        namesake = self.trained_on is not None and self.trained_on.dataset == super().name_in(self.cfg)
        if not test and namesake and self.unknown_training:
            if shots < 0:
                raise UserError(
                    f"These prompts were trained on a folder named like {Path(self.cfg.DATASET.SOURCE)}, and do not "
                    "record on which images. Put the images to score in a `test` folder, or rename theirs."
                )
            train, val, test = self.read()  # the images that the run held out
        splits, known = Splits([], val, test or [*train, *val]), self.trained_labels
        numbers = {loosely(label): number for number, label in enumerate(known)}
        if not all(loosely(item.classname) in numbers for items in splits for item in items):
            return splits
        self.all_classes = dict(enumerate(known))
        return Splits(*([item._replace(label=numbers[loosely(item.classname)]) for item in items] for items in splits))

    def class_names(self, splits: Splits) -> dict[int, str]:
        return self.all_classes or super().class_names(splits)

    def renames(self, labels: list[str]) -> Mapping[str, str]:
        trained = dict(zip(self.trained_labels, self.trained_on.names, strict=True)) if self.trained_on else {}
        return trained | dict(super().renames(labels))

    @property
    def classes(self) -> Classes:
        """A class of the user's is known by its name alone, so that a method sees it for one that it was trained on."""
        dataset = self.trained_on.dataset if self.trained_on else self.name
        return Classes(tuple(self.classnames), self.template, dataset)


def build_target(cfg: CfgNode, changes: Mapping[str, Any], prompts: PromptFile | None = None) -> DatasetBase:
    cfg = changed(cfg, changes)
    return ScoredImages(cfg, prompts) if cfg.DATASET.NAME == OWN_IMAGES else build_dataset(cfg)


def target_name(cfg: CfgNode) -> str:
    return (ScoredImages if cfg.DATASET.NAME == OWN_IMAGES else DATASET_REGISTRY.get(cfg.DATASET.NAME)).name_in(cfg)
