"""Recipes: yaml files of settings, with changes for some datasets and shot counts, and named variants."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib import resources
from pathlib import Path
from typing import Any

import yaml
from yacs.config import CfgNode

from vlprompt import files
from vlprompt.errors import UserError, one_line
from vlprompt.registry import DATASET_REGISTRY, TRAINER_REGISTRY
from vlprompt.settings.resolution import Layer, resolve
from vlprompt.settings.schema import MAX_NESTING, flatten

MAX_YAML_BYTES = 64 * 1024
MAX_YAML_NODES = 100_000  # with aliases spelt out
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


@dataclass(frozen=True)
class Recipe:
    content: Mapping[str, Any]
    origin: str  # for errors

    @classmethod
    def read(cls, path: str | Path | None) -> "Recipe":
        return cls(read_yaml(Path(path)) if path else {}, str(path))

    def layers(self, dataset: str = "", shots: int = 0, variant: str = "") -> list[Layer]:
        """Its own settings, then its changes for these shots, this dataset and this variant."""
        by_shots, by_dataset, variants = map(self.section, CONDITIONAL)
        by_dataset = {DATASET_REGISTRY.get(name).key: changes for name, changes in by_dataset.items()}
        common = {key: value for key, value in self.content.items() if key not in CONDITIONAL}
        chosen = [common, by_shots.get(str(shots)), by_dataset.get(dataset), variants.get(variant)]
        return [(changes, self.origin) for changes in chosen if changes]

    def varying(self) -> set[str]:
        """The settings that it changes for some dataset or shot count."""
        changes = [*self.section("PER_SHOTS").values(), *self.section("PER_DATASET").values()]
        return {key.upper() for settings in changes for key, _ in flatten(settings or {})}

    def section(self, name: str) -> dict[str, Any]:
        section = self.content.get(name) or {}
        if not isinstance(section, Mapping) or not all(isinstance(v, Mapping | None) for v in section.values()):
            raise UserError(f"{name} in {self.origin} must give settings under each of its names.")
        return {str(key): changes for key, changes in section.items()}


def of_trainer(name: str, path: str | Path | None) -> list[Recipe]:
    """The trainer's `recipe`, then the yaml file."""
    trainer = TRAINER_REGISTRY.get(name)
    return [Recipe(trainer.recipe, f"{trainer.__name__}.recipe"), Recipe.read(path)]


def apply(recipes: Sequence[Recipe], given: Mapping[str, Any], variant: str = "") -> CfgNode:
    """The defaults, then each recipe with its changes for the run's shots, dataset and variant, and then `given`."""
    known = [name for recipe in recipes for name in recipe.section("VARIANTS")]
    if variant and variant not in known:
        raise UserError(f"The recipe has no variant {variant!r}; it has: {', '.join(known) or 'none'}.")
    first = resolve([*(layer for recipe in recipes for layer in recipe.layers(variant=variant)), (given, "")]).DATASET
    dataset = first.NAME and DATASET_REGISTRY.get(first.NAME).key
    chosen = [layer for recipe in recipes for layer in recipe.layers(dataset, first.NUM_SHOTS, variant)]
    return resolve([*chosen, (given, "")])


def from_files(dataset_file: str | Path | None, recipe_file: str | Path | None, given: Mapping[str, Any]) -> CfgNode:
    """Later wins: the dataset's yaml, the trainer's recipes, and `given`. Any of them may name the trainer."""
    about_data = Recipe.read(dataset_file)
    trainer = resolve([*about_data.layers(), *Recipe.read(recipe_file).layers(), (given, "")]).TRAINER.NAME
    return apply([about_data, *of_trainer(trainer, recipe_file)], given)


def read_yaml(path: Path) -> dict[Any, Any]:
    try:
        text = files.read_text(path, MAX_YAML_BYTES)
        _check_extent(yaml.compose(text, yaml.SafeLoader), path)
        content = yaml.safe_load(text)
    except RecursionError:
        raise UserError(f"Settings are nested more than {MAX_NESTING} deep in {path}.") from None
    except (yaml.YAMLError, ValueError) as error:
        raise UserError(f"{path} is not valid YAML: {one_line(error)}") from None
    if not isinstance(content, dict):
        raise UserError(f"{path} must hold settings, as lines of KEY: value.")
    return content


def _check_extent(root: yaml.Node | None, path: Path) -> None:
    """Aliases let a few lines stand for billions of settings."""
    nodes = [root]
    for node in nodes:
        if isinstance(node, yaml.MappingNode):
            nodes += [part for pair in node.value for part in pair]
        elif isinstance(node, yaml.SequenceNode):
            nodes += node.value
        if len(nodes) > MAX_YAML_NODES:
            raise UserError(f"The aliases in {path} are nested to more than {MAX_YAML_NODES:,} keys and values.")
