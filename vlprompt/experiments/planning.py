"""From a command's lists of trainers, datasets, shots, seeds and settings to its runs, each with its folder."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import product
from pathlib import Path
from typing import Any

from yacs.config import CfgNode

from vlprompt import config, files
from vlprompt.data.base import BENCHMARKS, IMAGENET_VARIANTS, expand
from vlprompt.engine import recipes
from vlprompt.engine.prompt_file import load_prompts
from vlprompt.engine.settings import Layer, by_content, changed, dataset_settings, resolve, training_settings
from vlprompt.errors import UserError
from vlprompt.registry import DATASET_REGISTRY, TRAINER_REGISTRY

IN_THE_PATH = ("SEED", "DATASET.NUM_SHOTS", "DATASET.NAME", "TRAINER.NAME")
MAX_RUNS = 100_000


@dataclass
class Run:
    """labels: how reports tell it from its neighbours. prompts: a file to score, in place of training."""

    cfg: CfgNode
    labels: dict[str, Any]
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

    def runs(self) -> list[Run]:
        """In an order that keeps a dataset's runs, and so its cached features, together."""
        self._check()
        axes: list[Sequence[Any]] = [expand(self.datasets), self.trainers, self.variants, self.shots]
        axes += self.sweeps.values()
        count = len(self.seeds) * math.prod(map(len, axes))
        if count > MAX_RUNS:
            raise UserError(f"That is {count:,} runs, and a grid's limit is {MAX_RUNS:,}.")
        runs: dict[Path, Run] = {}
        for dataset, trainer, variant, shots, *values in product(*axes):
            overrides = {**self.overrides, **dict(zip(self.sweeps, values, strict=True))}
            cfg, labels = self._settings(dataset, trainer, variant, shots, overrides)
            for seed in [cfg.SEED] if "SEED" in map(str.upper, overrides) else self.seeds:
                run = placed(Run(changed(cfg, {"SEED": seed}), labels), self.output)
                if runs.setdefault(run.folder, run).cfg != run.cfg:
                    raise UserError(
                        f"Two runs would share {run.folder}. Sweep a training setting, and name datasets apart."
                    )
        return list(runs.values())

    def _check(self) -> None:
        if self.tag and not re.fullmatch(r"[\w.+-]+", self.tag):
            raise UserError(f"The tag {self.tag!r} goes in a folder's name, so use letters, digits and . _ + - only.")
        sections = tuple(f"{TRAINER_REGISTRY.get(name).section()}." for name in self.trainers)
        config.merge(dict(config.flatten(resolve([({"TRAINER.NAME": self.trainers[0]}, "")]))), self.overrides)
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
        protocol = {
            "PROTOCOL": self.protocol,
            "TRAINER.NAME": trainer.__name__,
            "DATASET.ROOT": self.root,
            "DATASET.NUM_SHOTS": shots,
            "DATASET.SUBSAMPLE_CLASSES": "base" if self.protocol == "base2new" else "all",
            "TEST.TARGETS": [t for t in (*BENCHMARKS[1:], *IMAGENET_VARIANTS) if t != key and self.protocol == "xd"],
            **selection,
        }
        shots = resolve([(protocol, ""), (overrides, "")]).DATASET.NUM_SHOTS  # a pair may have set them
        path = recipes.find(trainer.__name__, self.recipe, self.protocol, key)
        sources: list[Layer] = [(trainer.recipe, f"{trainer.__name__}.recipe"), (recipes.read(path), str(path))]
        known = [name for source in sources for name in recipes.variants(*source)]
        if variant and variant not in known:
            raise UserError(
                f"{trainer.__name__}'s recipe has no variant {variant!r}; it has: {', '.join(known) or 'none'}."
            )
        about_data = recipes.shipped("datasets", f"{key}.yaml")
        layers: list[Layer] = [(recipes.read(about_data), str(about_data))] if about_data.exists() else []
        varying = {key for changes, _ in layers for key, _ in config.flatten(changes)}
        varying = varying.union(*(recipes.varying(*source) for source in sources))
        layers += [layer for source in sources for layer in recipes.layers(*source, key, shots, variant)]
        plain, cfg = resolve([*layers, (protocol, "")]), resolve([*layers, (protocol, ""), (overrides, "")])
        if self.protocol == "base2new" and cfg.DATASET.SUBSAMPLE_CLASSES != "base":
            raise UserError("base2new trains on the base classes, so DATASET.SUBSAMPLE_CLASSES cannot be set.")
        before, after = (by_content(training_settings(c)) for c in (plain, cfg))
        differing = {k: v for k, v in after.items() if v != before[k] and k not in IN_THE_PATH}
        stem = path.stem if path else "default"
        labels = {"recipe": stem, "variant": variant, "overrides": differing, "tag": self.tag}
        return cfg, {**labels, "varying": sorted(varying)}


def placed(run: Run, output: str) -> Run:
    cfg, labels = run.cfg, run.labels
    hashed = files.digest(labels["overrides"])[:8] if labels["overrides"] else ""
    recipe = "-".join(filter(None, [labels["recipe"], labels["variant"], hashed, labels["tag"]]))
    dataset = DATASET_REGISTRY.get(cfg.DATASET.NAME).name_in(cfg)
    shots = f"shots_{cfg.DATASET.NUM_SHOTS}"
    folder = Path(output, cfg.PROTOCOL, dataset, shots, cfg.TRAINER.NAME, recipe, f"seed{cfg.SEED}").absolute()
    return replace(run, cfg=changed(cfg, {"OUTPUT_DIR": str(folder)}))


def transfers(file: str, datasets: Sequence[str], root: str, output: str, overrides: Mapping[str, Any]) -> list[Run]:
    """Runs that score a prompt file as it is: on each of `datasets`, or else on its own."""
    prompts = load_prompts(file)
    own, trained_on = prompts.usable_settings(), prompts.classes.dataset if prompts.classes else ""
    if not datasets and trained_on not in DATASET_REGISTRY:
        raise UserError(f"Pass --dataset: {file} was not trained on a registered one.")
    runs = []
    for dataset in expand(datasets or [trained_on]):
        protocol = {"PROTOCOL": "transfer", "DATASET.ROOT": root, **dataset_settings(dataset)}
        if DATASET_REGISTRY.get(protocol["DATASET.NAME"]).name_in(config.to_node(protocol)) == trained_on:
            protocol |= {key: prompts.settings[key] for key in ("DATASET.TEMPLATE", "DATASET.RENAME_FILE")}
        plain, cfg = resolve([(own, file), (protocol, "")]), resolve([(own, file), (protocol, ""), (overrides, "")])
        differing = by_content({k: v for k, v in training_settings(cfg).items() if v != training_settings(plain)[k]})
        sources = re.sub(r"[^\w+-]", "_", "+".join(stage["dataset"] for stage in prompts.trained_on) or "nothing")
        labels = {"recipe": f"from_{sources}-{prompts.recipe()}", "variant": "", "overrides": differing, "tag": ""}
        runs.append(placed(Run(cfg, labels, str(prompts.path.absolute())), output))
    return runs
