"""Reads the checkpoints of the original CoOp, MaPLe, PromptSRC and POMP code, under our names for the tensors."""

import pickle
import re
import zipfile
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from vlprompt.errors import UserError, one_line
from vlprompt.model.backbone import Backbone


class Original(NamedTuple):
    method: str  # the simplest one with these tensors: POMP's are CoOp's, and PromptSRC's are IVLP's
    tensors: dict[str, Tensor]
    epoch: int
    start_token: Tensor | None  # [W]
    suffixes: Tensor | None  # [C, L, W]: the embedded words after the prompts


class _Inert:
    """Stands for every class and function that a checkpoint names and torch does not trust."""

    def __init__(self, *args: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        pass


def _plain_dict(*args: object) -> dict[Any, Any]:
    return {}


def is_checkpoint(file: Path) -> bool:
    with file.open("rb") as stream:
        return stream.read(4) == b"PK\x03\x04"  # torch.save writes a zip archive


def checkpoints(folder: Path, epoch: int | None) -> list[Path]:
    """In an original's output folder: the one of `epoch`, or else the best and then the latest."""
    found = [path for pattern in ("model*.pth.tar*", "*/model*.pth.tar*") for path in folder.glob(pattern)]
    epochs = {path: int(match[1]) for path in found if (match := re.search(r"-(\d+)$", path.name))}
    if epoch is not None:
        return [path for path in epochs if epochs[path] == epoch]
    return sorted(found, key=lambda path: epochs.get(path, float("inf")), reverse=True)


def read(file: Path) -> Original:
    """The file's scheduler is a live object. torch's restricted reader builds stand-ins, so nothing in it runs."""
    try:
        with zipfile.ZipFile(file) as archive:
            if any(name.endswith("/constants.pkl") for name in archive.namelist()):
                raise ValueError("it is a TorchScript program")
        names = torch.serialization.get_unsafe_globals_in_checkpoint(file)
        stand_ins: list[Any] = [(_plain_dict if n == "collections.defaultdict" else _Inert, n) for n in names]
        with torch.serialization.safe_globals(stand_ins):
            content = torch.load(file, map_location="cpu", weights_only=True)
        state = {key.removeprefix("module."): value for key, value in content["state_dict"].items()}
        state = {key.removeprefix("prompt_learner."): value for key, value in state.items()}
        method, tensors = rename(state)
        epoch = int(content.get("epoch", 0))
    except Exception as error:  # a damaged or foreign pickle fails in any way at all
        cause = "it holds objects that theirs do not" if isinstance(error, pickle.UnpicklingError) else one_line(error)
        raise UserError(f"{file} is not a checkpoint of the original prompt learners: {cause}.") from None
    prefix = state.get("token_prefix", state.get("train_token_prefix"))
    suffixes = state.get("token_suffix", state.get("train_token_suffix"))
    return Original(method, tensors, epoch, None if prefix is None else prefix[0, 0].float(), suffixes)


def rename(state: dict[str, Tensor]) -> tuple[str, dict[str, Tensor]]:
    """The method and its learned tensors, from keys without their `prompt_learner.` prefix."""

    def tower(name: str, first: str, pattern: str) -> dict[str, Tensor]:
        if first not in state:
            return {}
        layers = sorted((int(match[1]), key) for key in state if (match := re.fullmatch(pattern, key)))
        stacked = torch.stack([state[first], *(state[key] for _, key in layers)])
        return {f"{name}.input": stacked[0], f"{name}.deep": stacked[1:]}

    deep = r"\.transformer\.resblocks\.(\d+)\.VPT_shallow"
    vision = tower("vision", "image_encoder.VPT", f"image_encoder{deep}")
    if "proj.weight" in state:
        method, tensors = "MaPLe", tower("text", "ctx", r"compound_prompts_text\.(\d+)")
        for key, value in state.items():
            if match := re.fullmatch(r"(?:proj|compound_prompt_projections\.(\d+))\.(weight|bias)", key):
                tensors[f"couplings.{int(match[1] or -1) + 1}.{match[2]}"] = value
    elif "ctx" not in state:
        method, tensors = "VPT", vision
    elif vision or any(key.startswith("text_encoder.") for key in state):
        method, tensors = "IVLP", {**tower("text", "ctx", f"text_encoder{deep}"), **vision}
    else:
        tensors = {key: value for key, value in state.items() if key == "ctx" or key.startswith("meta_net.")}
        method = "CoCoOp" if len(tensors) > 1 else "CoOp"
    if not tensors:
        raise ValueError("it holds no prompts")
    return method, {name: tensor.detach().float() for name, tensor in tensors.items()}


def fits(start_token: Tensor | None, clip: Backbone) -> bool:
    """Whether a checkpoint's start token, if it has one, is this backbone's."""
    own = clip.text.embed(clip.tokenizer.start).flatten()
    return start_token is None or (own.shape == start_token.shape and torch.allclose(own, start_token, 2e-3, 1e-6))
