"""The runs of `vlprompt score`."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from vlprompt import files
from vlprompt.data.base import expand
from vlprompt.errors import UserError
from vlprompt.interop.checkpoints import read_standalone
from vlprompt.registry import DATASET_REGISTRY
from vlprompt.runs.grid import Request, placed
from vlprompt.runs.identity import by_content
from vlprompt.settings import recipes
from vlprompt.settings.recipes import Recipe
from vlprompt.settings.resolution import dataset_settings, defaults, training_settings
from vlprompt.storage.folder import RunFolder
from vlprompt.storage.prompt_file import tensors_digest


def transfers(
    file: str, datasets: Sequence[str], root: str, output: str, overrides: Mapping[str, Any]
) -> list[Request]:
    """Runs that score a prompt file as it is: on each of `datasets`, or else on its own."""
    prompts = read_standalone(file)
    stored, trained_on = prompts.usable_settings(), prompts.classes.dataset if prompts.classes else ""
    if not datasets and trained_on not in DATASET_REGISTRY:
        raise UserError(f"Pass --dataset: {file} was not trained on a registered one.")
    if idle := [key for key in overrides if key.upper().startswith(("OPTIM.", "DATALOADER.TRAIN_X.", "TRAIN."))]:
        raise UserError(f"{idle[0]} would have no effect, since `score` does not train.")
    stages = "+".join(stage["dataset"] for stage in prompts.trained_on) or "nothing"
    recipe = "from_" + re.sub(r"[^\w+-]", "_", stages) + f"-{prompts.recipe()}"
    digest, runs = tensors_digest(prompts.tensors)[:16], []
    for dataset in expand(datasets or [trained_on]):
        given: dict[str, Any] = {"PROTOCOL": "transfer", "DATASET.ROOT": root, **dataset_settings(dataset)}
        if "DATASET.SOURCE" in given or DATASET_REGISTRY.get(dataset).key == trained_on:
            given["DATASET.TEMPLATE"] = prompts.settings.get("DATASET.TEMPLATE", "")
        if "DATASET.SOURCE" not in given and DATASET_REGISTRY.get(dataset).key == trained_on:
            given["DATASET.RENAME_FILE"] = prompts.settings["DATASET.RENAME_FILE"]
        sources = [Recipe(stored, file), Recipe(given, "")]
        cfg = recipes.apply(sources, overrides)
        plain, settings = {**defaults(), **stored, **given}, training_settings(cfg)
        asked = {key.upper() for key in overrides} - {"MODEL.BACKBONE.NAME"}  # other weights would be refused
        differing = by_content(
            {k: v for k, v in settings.items() if k in asked and files.digest(v) != files.digest(plain[k])}
        )
        about = {"recipe": recipe, "variant": "", "overrides": differing, "tag": "", "scored_prompts": digest}
        run = placed(Request(cfg, about, str(prompts.path.absolute())), output)
        if (files.read_record(RunFolder(run.folder).results) or {}).get("scored_prompts", digest) != digest:
            run = placed(replace(run, about={**about, "tag": digest[:8]}), output)  # other prompts of the same recipe
        runs.append(run)
    return runs
