"""Recipes: yaml files of settings, with changes for some datasets and shot counts, and named variants."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib import resources
from itertools import pairwise
from operator import itemgetter
from pathlib import Path
from typing import Any

import yaml
from yacs.config import CfgNode

from vlprompt import files
from vlprompt.data.templates import check_template
from vlprompt.errors import UserError, one_line
from vlprompt.registry import DATASET_REGISTRY, TRAINER_REGISTRY
from vlprompt.settings.resolution import Layer, lineage, method_settings, resolve
from vlprompt.settings.schema import MAX_NESTING, flatten

MAX_YAML_BYTES = 64 * 1024
MAX_YAML_NODES = 100_000  # with aliases spelt out
CONDITIONAL = ("PER_SHOTS", "PER_DATASET", "VARIANTS")


def shipped(*parts: str) -> Path:
    return Path(str(resources.files("vlprompt.configs").joinpath(parts[0])), *parts[1:])


def names(trainer: str) -> list[str]:
    return sorted(path.stem for path in shipped("trainers", _owner(trainer)).glob("*.yaml"))


def _owner(trainer: str) -> str:
    """Whose folder of recipes it uses: its own, or else its nearest ancestor's."""
    family = [cls.__name__ for cls in reversed(lineage(TRAINER_REGISTRY.get(trainer)))]
    return next((name for name in family if shipped("trainers", name).is_dir()), trainer)


def find(trainer: str, wanted: str, protocol: str, dataset: str) -> Path | None:
    """The file or shipped recipe `wanted`; by default the one named for the dataset, or the protocol, or `default`."""
    if wanted and Path(wanted).is_file():
        return Path(wanted)
    known = names(trainer)
    for name in [wanted.removesuffix(".yaml")] if wanted else [dataset, protocol, "default"]:
        if name in known:
            return shipped("trainers", _owner(trainer), f"{name}.yaml")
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
        if odd := [name for name in by_shots if not name.removeprefix("-").isdigit()]:
            raise UserError(f"PER_SHOTS in {self.origin} takes one number of shots a line, not {odd[0]!r}.")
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
    """
    Each ancestor's `recipe`, the trainer's own, and then the yaml file. An ancestor's shipped file stands with that
    ancestor, so that a subclass's `recipe`, and the `defaults` that it changes, win over it.
    """
    found, file, below_file = [], [Recipe.read(path)], False
    for parent, cls in pairwise([None, *lineage(TRAINER_REGISTRY.get(name))]):
        assert cls is not None
        if below_file and parent:
            changed = {key: value for key, value in cls.defaults.items() if parent.defaults.get(key, value) != value}
            found.append(Recipe({cls.section(): changed}, f"{cls.__name__}.defaults"))
        found.append(Recipe(vars(cls).get("recipe", {}), f"{cls.__name__}.recipe"))
        if path and Path(path).parent == shipped("trainers", cls.__name__):
            found, file, below_file = found + file, [], True
    return found + file


def apply(recipes: Sequence[Recipe], given: Mapping[str, Any], variant: str = "") -> CfgNode:
    """The defaults, then each recipe with its changes for the run's shots, dataset and variant, and then `given`."""
    known = [name for recipe in recipes for name in recipe.section("VARIANTS")]
    if variant and variant not in known:
        raise UserError(f"The recipe has no variant {variant!r}; it has: {', '.join(known) or 'none'}.")
    common = [*(layer for recipe in recipes for layer in recipe.layers(variant=variant)), (given, "")]
    first = _resolve_strictly(common).DATASET
    dataset = first.NAME and DATASET_REGISTRY.get(first.NAME).key
    chosen = [layer for recipe in recipes for layer in recipe.layers(dataset, first.NUM_SHOTS, variant)]
    return _resolve_strictly([*chosen, (given, "")])


def _trainer_named(layers: Sequence[Layer]) -> str:
    named = [str(value) for changes, _ in layers for key, value in flatten(changes) if key.upper() == "TRAINER.NAME"]
    if not named or not named[-1]:
        raise UserError("No trainer is named. Pass --trainer; `vlprompt list` shows them.")
    return named[-1]


def _resolve_strictly(layers: Sequence[Layer]) -> CfgNode:
    """Each key is applied or refused. Those in the section of a trainer's ancestor apply to it, below its own."""
    family = [f"{cls.section()}." for cls in lineage(TRAINER_REGISTRY.get(_trainer_named(layers)))]
    flat = [(list(flatten(changes)), origin) for changes, origin in layers]
    shared = {origin for pairs, origin in flat for key, _ in pairs if origin and key.upper().startswith(family[-1])}
    translated: list[Layer] = []
    for pairs, origin in flat:
        ranked = []
        for key, value in pairs:
            rank = next((i for i, section in enumerate(family) if key.upper().startswith(section)), -1)
            if rank >= 0:
                key = family[-1] + key[len(family[rank]) :]
            elif key.upper().startswith("TRAINER.") and key.count(".") > 1 and origin not in shared:
                where = f" in {origin}" if origin else ""
                raise UserError(f"{key}{where} would have no effect: this trainer's settings begin {family[-1]}")
            ranked.append((rank, key, "" if value == "None" else value))  # as yacs reads it
        translated.append(({key: value for _, key, value in sorted(ranked, key=itemgetter(0))}, origin))
    return resolve(translated)


def checked(cfg: CfgNode) -> CfgNode:
    """Refuses a method's text that was not meant as written. A later layer may have mended it, so this comes last."""
    for key, value in flatten(method_settings(cfg), f"TRAINER.{cfg.TRAINER.NAME.upper()}."):
        if isinstance(value, str) and value in ("True", "False"):
            raise UserError(f'{key} takes text, not {value}. For the originals\' True, write "a photo of a".')
        if key.endswith(".TEMPLATE") and value:
            check_template(value, key)
    return cfg


def from_files(dataset_file: str | Path | None, recipe_file: str | Path | None, given: Mapping[str, Any]) -> CfgNode:
    """Later wins: the dataset's yaml, the trainer's recipes, and `given`. Any of them may name the trainer."""
    about_data = Recipe.read(dataset_file)
    trainer = _trainer_named([*about_data.layers(), *Recipe.read(recipe_file).layers(), (given, "")])
    return checked(apply([about_data, *of_trainer(trainer, recipe_file)], given))


def from_config(path: Path, given: Mapping[str, Any]) -> CfgNode:
    """A run's own config.yaml, as it stands."""
    return resolve([(read_yaml(path), str(path)), (given, "")])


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
    """Aliases let a few lines stand for billions of settings, and a repeated key would drop the first one's."""
    nodes = [root]
    for node in nodes:
        if isinstance(node, yaml.MappingNode):
            keys = [str(key.value).upper() for key, _ in node.value if key.value != "<<"]
            if len(set(keys)) < len(keys):
                raise UserError(f"{path} has {Counter(keys).most_common(1)[0][0]} twice. Join the two.")
            nodes += [part for pair in node.value for part in pair]
        elif isinstance(node, yaml.SequenceNode):
            nodes += node.value
        if len(nodes) > MAX_YAML_NODES:
            raise UserError(f"The aliases in {path} are nested to more than {MAX_YAML_NODES:,} keys and values.")
