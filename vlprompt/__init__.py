"""Prompt learning for CLIP. The names below load on first use, since importing torch takes seconds."""

from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

__version__ = "0.2.1"

if not Path(__path__[0], "trainers").is_dir():  # an editable install, or a checkout, without symbolic links
    __path__.append(str(Path(__path__[0]).parent))

if TYPE_CHECKING:
    from vlprompt.data.base import DatasetBase, Datum, SplitFileDataset, Splits
    from vlprompt.engine.trainer import Trainer, build_trainer
    from vlprompt.errors import UserError
    from vlprompt.experiments.fitting import fit
    from vlprompt.experiments.predictor import load
    from vlprompt.model.method import Batch, Method
    from vlprompt.model.prompts import QKV, Prompts
    from vlprompt.registry import DATASET_REGISTRY, TRAINER_REGISTRY

__all__ = [
    "DATASET_REGISTRY",
    "QKV",
    "TRAINER_REGISTRY",
    "Batch",
    "DatasetBase",
    "Datum",
    "Method",
    "Prompts",
    "SplitFileDataset",
    "Splits",
    "Trainer",
    "UserError",
    "build_trainer",
    "fit",
    "load",
]

_HOMES = {
    "data.base": ("DatasetBase", "Datum", "SplitFileDataset", "Splits"),
    "engine.trainer": ("Trainer", "build_trainer"),
    "errors": ("UserError",),
    "experiments.fitting": ("fit",),
    "experiments.predictor": ("load",),
    "model.method": ("Batch", "Method"),
    "model.prompts": ("QKV", "Prompts"),
    "registry": ("DATASET_REGISTRY", "TRAINER_REGISTRY"),
}


def __getattr__(name: str) -> Any:
    for module, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f"vlprompt.{module}"), name)
    raise AttributeError(f"module 'vlprompt' has no attribute {name!r}")
