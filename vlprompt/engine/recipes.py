"""Recipes: yaml files of settings, with changes for some datasets and shot counts, and named variants."""

from collections.abc import Mapping, Sequence
from importlib import resources
from pathlib import Path
from typing import Any

from yacs.config import CfgNode

from vlprompt import config
from vlprompt.engine.settings import Layer, resolve
from vlprompt.errors import UserError
from vlprompt.registry import DATASET_REGISTRY, TRAINER_REGISTRY

CONDITIONAL = ("PER_SHOTS", "PER_DATASET", "VARIANTS")


def shipped(*parts: str) -> Path:
    return Path(str(resources.files("vlprompt.configs").joinpath(parts[0])), *parts[1:])


def names(trainer: str) -> list[str]:
    return sorted(path.stem for path in shipped("trainers", trainer).glob("*.yaml"))


def find(trainer: str, wanted: str, protocol: str, dataset: str) -> Path | None:
    """The file or shipped recipe `wanted`; by default the one named for the dataset, or the protocol, or `default`."""
    if wanted and Path(wanted).is_file():
        return Path(wanted)
    known = names(trainer)
    for name in [wanted.removesuffix(".yaml")] if wanted else [dataset, protocol, "default"]:
        if name in known:
            return shipped("trainers", trainer, f"{name}.yaml")
    if wanted:
        raise UserError(
            f"The recipe {wanted!r} is neither a file nor one of {trainer}'s: {', '.join(known) or 'none'}."
        )
    return None


def layers(recipe: Mapping[str, Any], origin: str, dataset: str = "", shots: int = 0, variant: str = "") -> list[Layer]:
    """The recipe's own settings, then its changes for these shots, this dataset and this variant."""
    by_shots, by_dataset, variants = (_section(recipe, name, origin) for name in CONDITIONAL)
    by_dataset = {DATASET_REGISTRY.get(name).key: changes for name, changes in by_dataset.items()}
    common = {key: value for key, value in recipe.items() if key not in CONDITIONAL}
    chosen = [common, by_shots.get(str(shots)), by_dataset.get(dataset), variants.get(variant)]
    return [(changes, origin) for changes in chosen if changes]


def from_files(paths: Sequence[str], changes: Mapping[str, Any]) -> CfgNode:
    """The settings of CoOp's train.py. Later wins: the defaults, the trainer's `recipe`, each file, then `changes`."""
    sources: list[Layer] = [(read(path), path) for path in paths if path]
    first = resolve([*(layer for source in sources for layer in layers(*source)), (changes, "")])
    trainer = TRAINER_REGISTRY.get(first.TRAINER.NAME)
    dataset = first.DATASET.NAME and DATASET_REGISTRY.get(first.DATASET.NAME).key
    sources.insert(0, (trainer.recipe, f"{trainer.__name__}.recipe"))
    chosen = [layer for source in sources for layer in layers(*source, dataset, first.DATASET.NUM_SHOTS)]
    return resolve([*chosen, (changes, "")])


def variants(recipe: Mapping[str, Any], origin: str) -> list[str]:
    return list(_section(recipe, "VARIANTS", origin))


def varying(recipe: Mapping[str, Any], origin: str) -> set[str]:
    """The settings that the recipe changes for some dataset or shot count."""
    sections = [_section(recipe, name, origin) for name in ("PER_SHOTS", "PER_DATASET")]
    return {key.upper() for own in sections for changes in own.values() for key, _ in config.flatten(changes or {})}


def read(path: str | Path | None) -> dict[str, Any]:
    return config.read_yaml(Path(path)) if path else {}


def _section(recipe: Mapping[str, Any], name: str, origin: str) -> dict[str, Any]:
    section = recipe.get(name) or {}
    if not isinstance(section, Mapping) or not all(isinstance(v, Mapping | None) for v in section.values()):
        raise UserError(f"{name} in {origin} must give settings under each of its names.")
    return {str(key): changes for key, changes in section.items()}
