"""From a command's lists of trainers, datasets, shots, seeds and settings to its runs, each with its folder."""

import glob
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import product
from pathlib import Path
from typing import Any

from yacs.config import CfgNode

from vlprompt import files
from vlprompt.data.base import expand
from vlprompt.errors import UserError
from vlprompt.registry import DATASET_REGISTRY, TRAINER_REGISTRY
from vlprompt.runs.identity import by_content, identity_of
from vlprompt.runs.protocols import protocol_named
from vlprompt.runs.targets import target_name
from vlprompt.settings import recipes, schema
from vlprompt.settings.recipes import Recipe
from vlprompt.settings.resolution import changed, dataset_settings, lineage, training_settings
from vlprompt.storage.folder import RunFolder

IN_THE_PATH = ("SEED", "DATASET.NUM_SHOTS", "DATASET.NAME", "TRAINER.NAME")
DEFAULT_ROOT, DEFAULT_SHOTS = schema.RUNNING["DATASET.ROOT"], 16
INIT = "MODEL.INIT_WEIGHTS"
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
    shots: Sequence[int | None] = (None,)  # None leaves it to the recipe
    seeds: Sequence[int | None] = (None,)
    root: str = DEFAULT_ROOT
    output: str = "./output"
    recipe: str = ""
    variants: Sequence[str] = ("",)
    sweeps: Mapping[str, Sequence[str]] = field(default_factory=dict)
    overrides: Mapping[str, Any] = field(default_factory=dict)
    tag: str = ""

    def runs(self) -> list[Request]:
        """In an order that keeps a dataset's runs, and so its cached features, together."""
        self._check()
        axes: list[Sequence[Any]] = [expand(self.datasets or ["imagenet"]), self.trainers, self.variants, self.shots]
        axes += self.sweeps.values()
        count = len(self.seeds) * math.prod(map(len, axes))
        if count > MAX_RUNS:
            raise UserError(f"That is {count:,} runs, and a grid's limit is {MAX_RUNS:,}.")
        runs: dict[Path, Request] = {}
        for dataset, trainer, variant, shots, *values in product(*axes):
            overrides = {key.upper(): value for key, value in schema.flatten(self.overrides)}
            overrides |= dict(zip(map(str.upper, self.sweeps), values, strict=True))
            for request in self._seeded(dataset, trainer, variant, shots, overrides):
                run = placed(request, self.output)
                if runs.setdefault(run.folder, run).cfg != run.cfg:
                    raise UserError(
                        f"Two runs would share {run.folder}. Sweep a training setting, and name datasets apart."
                    )
        return list(runs.values())

    def _seeded(
        self, dataset: str, trainer: str, variant: str, shots: int | None, overrides: dict[str, Any]
    ) -> Iterator[Request]:
        """A request for each seed. Their settings are resolved once, unless each has its own starting prompts."""
        pattern = str(overrides.get(INIT, ""))
        varies = bool(re.search(r"\{(dataset|shots|seed)\}", pattern))
        cfg, about = self.settings(dataset, trainer, variant, shots, {**overrides, INIT: ""} if varies else overrides)
        for seed in [None] if "SEED" in overrides else self.seeds:
            seed = cfg.SEED if seed is None else seed
            if varies:
                name = DATASET_REGISTRY.get(cfg.DATASET.NAME).name_in(cfg)
                path = pattern.replace("{shots}", str(cfg.DATASET.NUM_SHOTS)).replace("{seed}", str(seed))
                filled = {**overrides, INIT: path.replace("{dataset}", name)}
                cfg, about = self.settings(dataset, trainer, variant, shots, filled)
                about["init_pattern"] = pattern
            yield Request(changed(cfg, {"SEED": seed}), about)

    def _check(self) -> None:
        if self.protocol in ("", "transfer"):
            raise UserError("The protocol must be base2new, fewshot, xd or pretrain.")
        if not self.datasets and self.protocol != "xd":
            raise UserError("Name a dataset, with --dataset; `vlprompt list` shows them.")
        if self.tag and not re.fullmatch(r"[\w.+-]+", self.tag):
            raise UserError(f"The tag {self.tag!r} goes in a folder's name, so use letters, digits and . _ + - only.")
        for key in map(str.upper, (*dict(schema.flatten(self.overrides)), *self.sweeps)):
            if key in ("TRAINER.NAME", "DATASET.NAME", "DATASET.SOURCE", "PROTOCOL", "OUTPUT_DIR", "RESUME"):
                raise UserError(f"{key} is set by this command's own arguments. `vlprompt train` takes it.")
        for dataset in expand(self.datasets):
            if (source := dataset_settings(dataset).get("DATASET.SOURCE")) and not Path(source).exists():
                raise UserError(f"There is no dataset, folder or file {dataset}.")

    def settings(
        self, dataset: str, name: str, variant: str, shots: int | None, overrides: Mapping[str, Any]
    ) -> tuple[CfgNode, dict[str, Any]]:
        """A run's settings but for its seed and folder, and how they were chosen."""
        trainer, selection = TRAINER_REGISTRY.get(name), dataset_settings(dataset)
        key = DATASET_REGISTRY.get(selection["DATASET.NAME"]).key
        protocol, path = protocol_named(self.protocol), recipes.find(trainer.__name__, self.recipe, self.protocol, key)
        dataset_file = recipes.shipped("datasets", f"{key}.yaml")
        about_data = Recipe.read(dataset_file if dataset_file.exists() else None)
        start = Recipe({"DATASET.NUM_SHOTS": DEFAULT_SHOTS, **protocol.defaults(key)}, self.protocol)
        sources = [start, about_data, *recipes.of_trainer(name, path)]

        given: dict[str, Any] = {"PROTOCOL": self.protocol, "TRAINER.NAME": name, **selection}
        given |= {} if self.root == DEFAULT_ROOT else {"DATASET.ROOT": self.root}
        given |= {} if shots is None else {"DATASET.NUM_SHOTS": shots}
        others = {f"{TRAINER_REGISTRY.get(other).section()}." for other in self.trainers} - {f"{trainer.section()}."}
        families = [lineage(TRAINER_REGISTRY.get(other)) for other in self.trainers]
        others |= {f"{cls.section()}." for family in families for cls in family if cls not in lineage(trainer)}
        overrides = {key: value for key, value in overrides.items() if not key.upper().startswith(tuple(others))}
        cfg = recipes.checked(recipes.apply(sources, given | overrides, variant))
        plain = recipes.apply(sources, given | {"DATASET.NUM_SHOTS": cfg.DATASET.NUM_SHOTS}, variant)
        protocol.check(cfg)
        if cfg.RESUME or (cfg.OUTPUT_DIR != self.output == schema.RUNNING["OUTPUT_DIR"]):
            raise UserError(f"{path} sets OUTPUT_DIR or RESUME, which only `vlprompt train` takes. Pass --output.")

        varying = {key for key, _ in schema.flatten(about_data.content)}.union(*map(Recipe.varying, sources))
        varying = {re.sub(r"^TRAINER\.\w+\.", f"{trainer.section()}.", key) for key in varying}
        before, after = (by_content(training_settings(c)) for c in (plain, cfg))
        differing = {k: v for k, v in after.items() if v != before[k] and k not in IN_THE_PATH}
        stem = path.stem if path else "default"
        about = {"recipe": stem, "variant": variant, "overrides": differing, "tag": self.tag}
        file = str(path.absolute()) if path and Path(self.recipe).is_file() else ""
        return cfg, {**about, "recipe_file": file, "varying": sorted(varying)}


def as_planned_now(cfg: CfgNode, results: Mapping[str, Any]) -> dict[str, Any]:
    """The training settings that the command which made these results would give today."""
    if "recipe" not in results:
        return {}
    name, stored = cfg.TRAINER.NAME, training_settings(cfg)
    recipe = results.get("recipe_file") or (results["recipe"] if results["recipe"] in recipes.names(name) else "")
    if not recipe and results["recipe"] != "default":
        return {}
    overrides = {key: stored[key] for key in (*results["overrides"], "SEED")}
    dataset, shots = cfg.DATASET.SOURCE or cfg.DATASET.NAME, cfg.DATASET.NUM_SHOTS
    grid = Grid(cfg.PROTOCOL, [name], [dataset], output="", recipe=recipe)
    return training_settings(grid.settings(dataset, name, results["variant"], shots, overrides)[0])


def placed(run: Request, output: str) -> Request:
    """With its folder."""
    cfg, about = run.cfg, run.about
    dataset = target_name(cfg) if run.prompts else DATASET_REGISTRY.get(cfg.DATASET.NAME).name_in(cfg)
    family = Path(output, cfg.PROTOCOL, dataset, f"shots_{cfg.DATASET.NUM_SHOTS}", cfg.TRAINER.NAME).absolute()

    def name(hashed: str) -> str:
        return "-".join(filter(None, [about["recipe"], about["variant"], hashed, about["tag"]])) + f"/seed{cfg.SEED}"

    folder = family / name(files.digest(about["overrides"])[:8] if about["overrides"] else "")
    if not run.prompts and not folder.exists() and any(":/" in str(value) for value in about["overrides"].values()):
        # The path of local weights is part of the hash. If they have moved, the run stays where it is.
        folder = _same_run(cfg, sorted(family.glob(glob.escape(name("#" * 8)).replace("#" * 8, "?" * 8)))) or folder
    return replace(run, cfg=changed(cfg, {"OUTPUT_DIR": str(folder)}))


def _same_run(cfg: CfgNode, folders: Sequence[Path]) -> Path | None:
    identity = identity_of(TRAINER_REGISTRY.get(cfg.TRAINER.NAME)(cfg)) if folders else None
    for folder in folders:
        stored = files.read_record(RunFolder(folder).identity)
        if identity and stored and all(difference.acceptable for difference in identity.differences(stored)):
            return folder
    return None
