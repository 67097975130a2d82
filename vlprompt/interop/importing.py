"""Converts an original's checkpoint into a prompt file, working out the settings that it does not record."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from yacs.config import CfgNode

from vlprompt.classes import Classes
from vlprompt.errors import UserError
from vlprompt.interop import checkpoints
from vlprompt.model.backbone import Backbone
from vlprompt.model.context import start_of_phrase
from vlprompt.registry import TRAINER_REGISTRY
from vlprompt.settings.build import build_backbone, build_method
from vlprompt.settings.resolution import method_settings, resolve
from vlprompt.storage.prompt_file import PromptFile


def convert(
    source: Path,
    epoch: int | None = None,
    classnames: Sequence[str] = (),
    trained_on: str = "",
    settings: Mapping[str, Any] | None = None,
) -> PromptFile:
    """Later wins: what the tensors' shapes say, the run's log.txt if it is there, then `settings`."""
    file = checkpoints.locate(source, epoch)
    if not checkpoints.is_checkpoint(file):
        raise UserError(f"{file} is not a checkpoint of the originals. A vlprompt file needs no import.")
    (prompts, suffixes), log, settings = checkpoints.read(file), _log_beside(file), dict(settings or {})
    name = settings.get("TRAINER.NAME") or _logged(log, r"^trainer: (\w+)") or prompts.method
    trainer = TRAINER_REGISTRY.get(name)
    section = _from_shapes(prompts.tensors)
    for key in ("CLASS_TOKEN_POSITION", *(["CTX_INIT"] if "ctx" not in prompts.tensors else [])):
        if (value := _logged(log, rf"^  {trainer.__name__.upper()}:\n(?:    .*\n)*?    {key}: ?(.*)")) is not None:
            section[key] = value.strip()
    found = {
        "TRAINER.NAME": name,
        "MODEL.BACKBONE.NAME": _logged(log, r"BACKBONE:\n +NAME: (\S+)") or "ViT-B/16",
        trainer.section(): {key: value for key, value in section.items() if key in trainer.defaults},
    }
    cfg = resolve([(found, ""), ({"DEVICE": "cpu", **settings}, "")])
    if not prompts.was_learned_on(clip := build_backbone(cfg)):
        raise UserError(f"{file} was learned on another backbone than {clip.name}. Pass --backbone.")
    names = tuple(classnames or _class_names(clip, method_settings(cfg), suffixes))
    model = build_method(cfg, Classes(names or ("class",)))
    prompts.load_into(model)
    dataset = trained_on or _logged(log, r"^dataset_config_file: .*?(\w+)\.yaml") or "unknown"
    stages = [{"dataset": dataset, "trainer": name}]
    return replace(PromptFile.of(cfg, model, names, prompts.epoch, stages), classes=Classes(names))


def _log_beside(file: Path) -> str:
    log = file.absolute().parent.parent / "log.txt"
    return log.read_text(encoding="utf-8", errors="replace") if log.is_file() else ""


def _logged(log: str, pattern: str) -> str | None:
    match = re.search(pattern, log, re.MULTILINE)
    return match[1] if match else None


def _from_shapes(tensors: Mapping[str, Tensor]) -> dict[str, Any]:
    """Under every name that a trainer has for each."""
    if "ctx" in tensors:
        return {"N_CTX": tensors["ctx"].shape[-2], "CSC": tensors["ctx"].dim() == 3, "CTX_INIT": ""}
    settings: dict[str, Any] = {"N_CTX_VISION": 0}
    for tower, suffixes in (("text", ("", "_TEXT")), ("vision", ("_VISION",))):
        for suffix in suffixes if f"{tower}.input" in tensors else ():
            settings[f"N_CTX{suffix}"] = len(tensors[f"{tower}.input"])
            settings[f"PROMPT_DEPTH{suffix}"] = 1 + len(tensors[f"{tower}.deep"])
    return settings


def _class_names(clip: Backbone, cfg: CfgNode, suffixes: Tensor | None) -> list[str]:
    """A checkpoint keeps the embeddings of the words after its prompts, so its class names can be read back."""
    if suffixes is None:
        return []
    distinct, where = suffixes.flatten(0, 1).float().unique(dim=0, return_inverse=True)
    vocabulary = clip.text.stock.token_embedding.weight
    nearest = torch.cat([torch.cdist(part, vocabulary).argmin(1) for part in distinct.split(512)])
    frozen: Any = []
    if "PROMPT_DEPTH" in cfg or "PROMPT_DEPTH_TEXT" in cfg:
        pieces = start_of_phrase(clip, cfg.CTX_INIT, cfg.get("N_CTX") or cfg.N_CTX_TEXT).pieces
        frozen = pieces[1] if len(pieces) > 1 else []
    names = []
    for row in nearest[where].view(len(suffixes), -1).tolist():
        if row[: len(frozen)] != frozen or clip.tokenizer.end not in row:
            raise UserError(f"The checkpoint's words do not follow {cfg.CTX_INIT!r}. Set the trainer's CTX_INIT.")
        words = clip.tokenizer.stock.decode(row[len(frozen) : row.index(clip.tokenizer.end)])
        names.append(words.strip().removesuffix(".").strip())
    return names
