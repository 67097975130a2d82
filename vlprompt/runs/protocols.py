"""The protocols: which classes a run trains on, which images it scores, and the figures that follow."""

from statistics import harmonic_mean
from typing import Any

from yacs.config import CfgNode

from vlprompt.data.base import BENCHMARKS, IMAGENET_VARIANTS, DatasetBase
from vlprompt.errors import BadSettings, UserError, suggest
from vlprompt.runs.targets import ScoredImages, build_target
from vlprompt.settings.build import build_dataset
from vlprompt.settings.resolution import dataset_settings

AS_IT_COMES = {"DATASET.SUBSAMPLE_CLASSES": "all", "DATASET.TEMPLATE": "", "DATASET.RENAME_FILE": ""}


class Protocol:
    """Trains on the dataset's classes and scores them, and then any TEST.TARGETS."""

    halves = False  # whether it scores each half of the classes, which are then also scored jointly

    def defaults(self, dataset: str) -> dict[str, Any]:
        """The settings that it starts from on a dataset, below any recipe."""
        return {}

    def check(self, cfg: CfgNode) -> None:
        """Refuses settings under which its figures would not mean what their names say."""
        if (shots := cfg.DATASET.NUM_SHOTS) < 1 and shots != -1:
            raise UserError(f"The shots must be 1 or more, or -1 for all, not {shots}. Zero-shot is ZeroshotCLIP.")

    def scored(self, cfg: CfgNode, trained_on: DatasetBase) -> dict[str, DatasetBase]:
        """By the name of each one's metric. The first has the training classes."""
        targets = [build_target(cfg, {**dataset_settings(name), **AS_IT_COMES}) for name in cfg.TEST.TARGETS]
        named = {f"target:{t.name}" if isinstance(t, ScoredImages) else t.name: t for t in targets}
        return self.own_classes(cfg, trained_on) | named

    def own_classes(self, cfg: CfgNode, trained_on: DatasetBase) -> dict[str, DatasetBase]:
        return {"accuracy": trained_on}

    def metrics(self, accuracies: dict[str, float]) -> dict[str, float]:
        return accuracies


class BaseToNew(Protocol):
    halves = True

    def defaults(self, dataset: str) -> dict[str, Any]:
        return {"DATASET.SUBSAMPLE_CLASSES": "base"}

    def check(self, cfg: CfgNode) -> None:
        super().check(cfg)
        if cfg.DATASET.SUBSAMPLE_CLASSES != "base":
            raise UserError("base2new trains on the base classes, so DATASET.SUBSAMPLE_CLASSES must be base.")

    def own_classes(self, cfg: CfgNode, trained_on: DatasetBase) -> dict[str, DatasetBase]:
        new = build_dataset(cfg, {"DATASET.SUBSAMPLE_CLASSES": "new"})
        if new.num_classes < 2:
            raise BadSettings(f"base2new needs 4 classes or more, two a half, and {new.name} has fewer. Use fewshot.")
        return {"base": trained_on, "new": new}

    def metrics(self, accuracies: dict[str, float]) -> dict[str, float]:
        return {**accuracies, "h": float(harmonic_mean([accuracies["base"], accuracies["new"]]))}


class CrossDataset(Protocol):
    def defaults(self, dataset: str) -> dict[str, Any]:
        return {"TEST.TARGETS": [name for name in (*BENCHMARKS[1:], *IMAGENET_VARIANTS) if name != dataset]}


class Pretraining(Protocol):
    def scored(self, cfg: CfgNode, trained_on: DatasetBase) -> dict[str, DatasetBase]:
        return super().scored(cfg, trained_on) if getattr(trained_on, cfg.TEST.SPLIT) else {}


PROTOCOLS = {"base2new": BaseToNew(), "xd": CrossDataset(), "pretrain": Pretraining()}
PROTOCOLS |= dict.fromkeys(("fewshot", "transfer", ""), Protocol())  # `score` is transfer, and train.py has none


def protocol_named(name: str) -> Protocol:
    if name not in PROTOCOLS:
        raise UserError(f"There is no protocol {name!r}.{suggest(name, PROTOCOLS)}")
    return PROTOCOLS[name]
