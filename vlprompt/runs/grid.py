"""From a command's lists of trainers, datasets, shots, seeds and settings to its runs, each with its folder."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import product
from pathlib import Path
from typing import Any

from yacs.config import CfgNode

from vlprompt import files
from vlprompt.data.base import expand
from vlprompt.errors import UserError
from vlprompt.interop.checkpoints import read_standalone
from vlprompt.registry import DATASET_REGISTRY, TRAINER_REGISTRY
from vlprompt.runs.identity import by_content
from vlprompt.runs.protocols import protocol_named
from vlprompt.settings import recipes, schema
from vlprompt.settings.recipes import Recipe
from vlprompt.settings.resolution import changed, dataset_settings, resolve, training_settings

IN_THE_PATH = ("SEED", "DATASET.NUM_SHOTS", "DATASET.NAME", "TRAINER.NAME")
MAX_RUNS = 100_000


@dataclass
class Request:
    """A run to do. about: how its settings were chosen. prompts: a file to score, in place of training."""

    cfg: CfgNode
    about: dict[str, Any]
    prompts: str = ""

    @property
    def folder(self) -> Path:
        return Path(self.cfg.OUTPUT_DIR)


@dataclass
class Grid:
    protocol: str
    trainers: Sequence[str]
    datasets: Sequence[str]
    shots: Sequence[int] = (16,)
    seeds: Sequence[int] = (1,)
    root: str = "./data"
    output: str = "./output"
    recipe: str = ""
    variants: Sequence[str] = ("",)
    sweeps: Mapping[str, Sequence[str]] = field(default_factory=dict)
    overrides: Mapping[str, Any] = field(default_factory=dict)
    tag: str = ""

    def runs(self) -> list[Request]:
        """In an order that keeps a dataset's runs, and so its cached features, together."""
        self._check()
        axes: list[Sequence[Any]] = [expand(self.datasets), self.trainers, self.variants, self.shots]
        axes += self.sweeps.values()
        count = len(self.seeds) * math.prod(map(len, axes))
        if count > MAX_RUNS:
            raise UserError(f"That is {count:,} runs, and a grid's limit is {MAX_RUNS:,}.")
        runs: dict[Path, Request] = {}
        for dataset, trainer, variant, shots, *values in product(*axes):
            overrides = {**self.overrides, **dict(zip(self.sweeps, values, strict=True))}
            cfg, about = self._settings(dataset, trainer, variant, shots, overrides)
            for seed in [cfg.SEED] if "SEED" in map(str.upper, overrides) else self.seeds:
                run = placed(Request(changed(cfg, {"SEED": seed}), about), self.output)
                if runs.setdefault(run.folder, run).cfg != run.cfg:
                    raise UserError(
                        f"Two runs would share {run.folder}. Sweep a training setting, and name datasets apart."
                    )
        return list(runs.values())

    def _check(self) -> None:
        if self.tag and not re.fullmatch(r"[\w.+-]+", self.tag):
            raise UserError(f"The tag {self.tag!r} goes in a folder's name, so use letters, digits and . _ + - only.")
        sections = tuple(f"{TRAINER_REGISTRY.get(name).section()}." for name in self.trainers)
        schema.merge(dict(schema.flatten(resolve([({"TRAINER.NAME": self.trainers[0]}, "")]))), self.overrides)
        for key in map(str.upper, (*self.overrides, *self.sweeps)):
            if key in ("TRAINER.NAME", "DATASET.NAME", "DATASET.SOURCE", "PROTOCOL", "OUTPUT_DIR", "RESUME"):
                raise UserError(f"{key} is set by this command's own arguments. `vlprompt train` takes it.")
            if key.startswith("TRAINER.") and not key.startswith(sections):
                raise UserError(f"{key} would have no effect: these trainers' settings begin {' or '.join(sections)}")

    def _settings(
        self, dataset: str, name: str, variant: str, shots: int, overrides: Mapping[str, Any]
    ) -> tuple[CfgNode, dict[str, Any]]:
        trainer, selection = TRAINER_REGISTRY.get(name), dataset_settings(dataset)
        key = DATASET_REGISTRY.get(selection["DATASET.NAME"]).key
        protocol, path = protocol_named(self.protocol), recipes.find(trainer.__name__, self.recipe, self.protocol, key)
        dataset_file = recipes.shipped("datasets", f"{key}.yaml")
        about_data = Recipe.read(dataset_file if dataset_file.exists() else None)
        sources = [about_data, *recipes.of_trainer(name, path)]
        given: dict[str, Any] = {
            "PROTOCOL": self.protocol,
            "TRAINER.NAME": name,
            "DATASET.ROOT": self.root,
            **selection,
        }
        given |= {"DATASET.NUM_SHOTS": shots, **protocol.defaults(key)}
        cfg = recipes.apply(sources, given | dict(overrides), variant)
        plain = recipes.apply(sources, given | {"DATASET.NUM_SHOTS": cfg.DATASET.NUM_SHOTS}, variant)
        protocol.check(cfg)
        varying = {key for key, _ in schema.flatten(about_data.content)}.union(*map(Recipe.varying, sources))
        before, after = (by_content(training_settings(c)) for c in (plain, cfg))
        differing = {k: v for k, v in after.items() if v != before[k] and k not in IN_THE_PATH}
        stem = path.stem if path else "default"
        about = {"recipe": stem, "variant": variant, "overrides": differing, "tag": self.tag}
        return cfg, {**about, "varying": sorted(varying)}


def placed(run: Request, output: str) -> Request:
    cfg, about = run.cfg, run.about
    hashed = files.digest(about["overrides"])[:8] if about["overrides"] else ""
    recipe = "-".join(filter(None, [about["recipe"], about["variant"], hashed, about["tag"]]))
    dataset = DATASET_REGISTRY.get(cfg.DATASET.NAME).name_in(cfg)
    shots = f"shots_{cfg.DATASET.NUM_SHOTS}"
    folder = Path(output, cfg.PROTOCOL, dataset, shots, cfg.TRAINER.NAME, recipe, f"seed{cfg.SEED}").absolute()
    return replace(run, cfg=changed(cfg, {"OUTPUT_DIR": str(folder)}))


def transfers(
    file: str, datasets: Sequence[str], root: str, output: str, overrides: Mapping[str, Any]
) -> list[Request]:
    """Runs that score a prompt file as it is: on each of `datasets`, or else on its own."""
    prompts = read_standalone(file)
    stored, trained_on = prompts.usable_settings(), prompts.classes.dataset if prompts.classes else ""
    if not datasets and trained_on not in DATASET_REGISTRY:
        raise UserError(f"Pass --dataset: {file} was not trained on a registered one.")
    runs = []
    for dataset in expand(datasets or [trained_on]):
        protocol = {"PROTOCOL": "transfer", "DATASET.ROOT": root, **dataset_settings(dataset)}
        if DATASET_REGISTRY.get(protocol["DATASET.NAME"]).name_in(schema.to_node(protocol)) == trained_on:
            protocol |= {key: prompts.settings[key] for key in ("DATASET.TEMPLATE", "DATASET.RENAME_FILE")}
        plain, cfg = (
            resolve([(stored, file), (protocol, "")]),
            resolve([(stored, file), (protocol, ""), (overrides, "")]),
        )
        differing = by_content({k: v for k, v in training_settings(cfg).items() if v != training_settings(plain)[k]})
        sources = re.sub(r"[^\w+-]", "_", "+".join(stage["dataset"] for stage in prompts.trained_on) or "nothing")
        about = {"recipe": f"from_{sources}-{prompts.recipe()}", "variant": "", "overrides": differing, "tag": ""}
        runs.append(placed(Request(cfg, about, str(prompts.path.absolute())), output))
    return runs
