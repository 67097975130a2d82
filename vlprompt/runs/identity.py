"""What a run's prompts and scores are a function of."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from yacs.config import CfgNode

from vlprompt import contents, files
from vlprompt.data.base import DatasetBase
from vlprompt.errors import UserError
from vlprompt.interop.checkpoints import locate
from vlprompt.registry import TRAINER_REGISTRY
from vlprompt.settings.resolution import names_a_file, training_settings
from vlprompt.storage.prompt_file import PromptFile, tensors_digest

MOST_HASHED_IMAGES = 20_000  # a larger training set is known by its files' names alone


def identity_of(cfg: CfgNode, dataset: DatasetBase | None = None) -> dict[str, Any]:
    trainer = TRAINER_REGISTRY.get(cfg.TRAINER.NAME)
    identity = {"settings": by_content(training_settings(cfg)), "code": trainer.code.format_1}
    if dataset is None:
        return identity
    items = dataset.images_of("train") if trainer.learns and cfg.OPTIM.MAX_EPOCH else []
    with dataset.reading():
        hashes = contents.digests(item.impath for item in items if len(items) <= MOST_HASHED_IMAGES)
    rows = [(dataset.relative(item), item.label) for item in items]
    return {**identity, "data": files.digest(rows, hashes, dataset.classes)}


def model_digest(cfg: CfgNode, prompts: PromptFile) -> str:
    """Covers all about a model that its scores depend on."""
    identity = identity_of(cfg)
    settings = {k: v for k, v in identity["settings"].items() if k.startswith(("TRAINER.", "INPUT.", "MODEL.B"))}
    return files.digest(tensors_digest(prompts.tensors), prompts.classes, identity["code"], settings)


def by_content(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Settings with each file named by its content, which is what a result depends on."""

    def content(key: str, value: str) -> str:
        path = locate(Path(value)) if key == "MODEL.INIT_WEIGHTS" else Path(value)
        if not path.is_file():
            raise UserError(f"{key} names {path}, which is not a file.")
        return f"sha256:{contents.digest(path)[:16]}"

    return {key: content(key, value) if value and names_a_file(key) else value for key, value in settings.items()}
