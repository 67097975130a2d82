"""A run's settings, with a section under TRAINER for every registered trainer."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from yacs.config import CfgNode

from vlprompt import config, files
from vlprompt.engine.prompt_file import locate
from vlprompt.errors import UserError
from vlprompt.model.catalog import look_up
from vlprompt.registry import DATASET_REGISTRY, TRAINER_REGISTRY

Layer = tuple[Mapping[Any, Any], str]  # changes, and the name of the file that they came from
OWN_IMAGES = "OwnImages"


def defaults() -> dict[str, Any]:
    settings = {**config.TRAINING, **config.RUNNING}
    for trainer in TRAINER_REGISTRY:
        own = dict(config.flatten({"PREC": "fp16", **trainer.defaults}, f"{trainer.section()}."))
        settings.update({key.upper(): tuple(v) if isinstance(v, list) else v for key, v in own.items()})
    return settings


def resolve(layers: Sequence[Layer]) -> CfgNode:
    """The defaults with each layer applied in turn, and every name spelt one way."""
    settings = defaults()
    for changes, origin in layers:
        config.merge(settings, changes, origin)
    if not settings["TRAINER.NAME"]:
        raise UserError("No trainer is named. Pass --trainer; `vlprompt list` shows them.")
    settings["TRAINER.NAME"] = TRAINER_REGISTRY.get(settings["TRAINER.NAME"]).__name__
    settings["MODEL.BACKBONE.NAME"] = look_up(settings["MODEL.BACKBONE.NAME"]).label
    if settings["DATASET.NAME"]:
        settings.update(dataset_settings(settings["DATASET.NAME"]))
    for key, value in settings.items():
        if value and _names_a_file(key):
            settings[key] = str(Path(value).expanduser().absolute())
    cfg = config.to_node(settings)
    cfg.freeze()
    return cfg


def dataset_settings(name: str) -> dict[str, str]:
    """The settings that select a registered dataset, or else the user's folder or CSV file at the path `name`."""
    if name not in DATASET_REGISTRY and (Path(name).expanduser().exists() or "/" in name):
        return {"DATASET.NAME": OWN_IMAGES, "DATASET.SOURCE": str(Path(name).expanduser().resolve())}
    return {"DATASET.NAME": DATASET_REGISTRY.get(name).__name__}


def changed(cfg: CfgNode, changes: Mapping[str, Any]) -> CfgNode:
    return config.to_node({**dict(config.flatten(cfg)), **changes})


def training_settings(cfg: CfgNode) -> dict[str, Any]:
    """What decides this run's training: the general settings and its own trainer's."""
    section = f"{TRAINER_REGISTRY.get(cfg.TRAINER.NAME).section()}."
    return {key: value for key, value in config.flatten(cfg) if key in config.TRAINING or key.startswith(section)}


def by_content(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Settings with each file named by its content, which is what a result depends on."""

    def content(key: str, value: str) -> str:
        path = locate(Path(value)) if key == "MODEL.INIT_WEIGHTS" else Path(value)
        if not path.is_file():
            raise UserError(f"{key} names {path}, which is not a file.")
        return f"sha256:{files.file_digest(path)[:16]}"

    return {key: content(key, value) if value and _names_a_file(key) else value for key, value in settings.items()}


def _names_a_file(key: str) -> bool:
    return key.endswith("_FILE") or key == "MODEL.INIT_WEIGHTS"
