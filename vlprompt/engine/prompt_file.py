"""A file of learned prompts, with what it takes to use them alone."""

import hashlib
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from vlprompt import files
from vlprompt.classes import Classes
from vlprompt.engine import originals, tensor_file
from vlprompt.errors import UserError, some
from vlprompt.model.method import Method
from vlprompt.runs import RunFolder


@dataclass
class PromptFile:
    """
    Fields that an original's checkpoint does not record are empty.

    labels: what `predict` answers for each class, where that differs from the name that CLIP reads.
    trained_on: each training that these prompts have been through, first to last.
    """

    tensors: dict[str, Tensor]
    method: str = ""
    backbone: str = ""
    settings: dict[str, Any] = field(default_factory=dict)
    preprocessing: dict[str, Any] = field(default_factory=dict)
    classes: Classes | None = None
    labels: list[str] = field(default_factory=list)
    layout: str = ""
    epoch: int = 0
    trained_on: list[dict[str, Any]] = field(default_factory=list)
    path: Path = Path()
    start_token: Tensor | None = None  # the embedding that an original's checkpoint holds, which tells its backbone

    def save(self, path: Path) -> None:
        classes = self.classes or Classes(())
        stored = ("method", "backbone", "settings", "preprocessing", "labels", "layout", "epoch", "trained_on")
        fields = {name: getattr(self, name) for name in stored}
        fields.update(classnames=classes.names, template=classes.template, dataset=classes.dataset)
        tensor_file.write(path, self.tensors, fields)

    def usable_settings(self) -> dict[str, Any]:
        """Without those that name the training data and the starting prompts, which need not be at hand."""
        unneeded = ("DATASET.", "MODEL.INIT_WEIGHTS")
        return {k: v for k, v in self.settings.items() if k == "DATASET.NUM_SHOTS" or not k.startswith(unneeded)}

    def recipe(self) -> str:
        """The same for prompts that differ only in their seed; for those of unknown training, the prompts' own."""
        known = self.settings.get("DATASET.NAME")
        settings = {key: value for key, value in self.settings.items() if key != "SEED"}
        return files.digest(settings, self.trained_on, self.epoch, "" if known else self.digest())[:8]

    def digest(self) -> str:
        hashed = hashlib.sha256()
        for name, tensor in sorted(self.tensors.items()):
            hashed.update(name.encode() + tensor.detach().cpu().float().numpy().tobytes())
        return hashed.hexdigest()

    def load_into(self, model: Method) -> None:
        """Refuses prompts that were learned for anything but this model's backbone, shapes and sentences."""
        own = model.learned()
        faults = [f"it lacks {name}" for name in own if name not in self.tensors]
        faults += [f"it also has {name}" for name in self.tensors if name not in own]
        faults += [
            f"its {name} is {list(tensor.shape)}, not {list(own[name].shape)}"
            for name, tensor in self.tensors.items()
            if name in own and tensor.shape != own[name].shape
        ]
        if self.backbone not in ("", model.clip.name) or not originals.fits(self.start_token, model.clip):
            faults = [f"it was learned on {self.backbone or 'another backbone'}, not {model.clip.name}"]
        if not faults and "[1]" in self.layout and self.layout != (layout := layout_of(model)):
            faults = [f"its sentences are laid out as '{self.layout}', not '{layout}'"]
        if not all(torch.isfinite(tensor).all() for tensor in self.tensors.values()):
            faults = ["its values are not finite"]
        if faults:
            raise UserError(f"{self.path} does not fit these settings: {some(faults, 3)}.")
        model.load_state_dict(self.tensors, strict=False)


def layout_of(model: Method) -> str:
    """Where the prompts stand among the words, whatever the classes."""
    classes = Classes(("class",) * len(model.classes), model.classes.template)
    own, model.classes = model.classes, classes  # a method may accept only its own classes
    try:
        return model.clip.tokenizer.describe(model.tokenize(classes))
    finally:
        model.classes = own


def locate(path: Path, epoch: int | None = None) -> Path:
    """The prompts in a run's folder, ours or an original's; or `path` itself if it is a file."""
    if path.is_file():
        return path
    if not path.is_dir():
        raise UserError(f"There is no prompt file or run folder {path}.")
    folder = RunFolder(path)
    kept = [] if epoch is None else [folder.prompts_at(epoch)]
    for candidate in (*kept, folder.prompts, *originals.checkpoints(path, epoch)):
        if candidate.is_file():
            return candidate
    wanted = "" if epoch is None else f" of epoch {epoch}"
    raise UserError(f"{path} holds no prompts{wanted}. If its training was cut short, run it again to finish it.")


def read_prompts(path: str | Path, epoch: int | None = None) -> PromptFile:
    file = locate(Path(path).expanduser(), epoch)
    if originals.is_checkpoint(file):
        original = originals.read(file)
        trained_on = [{"dataset": "unknown", "trainer": original.method}]
        prompts = PromptFile(original.tensors, epoch=original.epoch, trained_on=trained_on, path=file)
        prompts.start_token = original.start_token
    else:
        prompts = _read_ours(file)
    if epoch not in (None, prompts.epoch):
        raise UserError(f"{file} is from epoch {prompts.epoch}, not {epoch}. TRAIN.CHECKPOINT_FREQ keeps other epochs.")
    return prompts


def _read_ours(file: Path) -> PromptFile:
    tensors, metadata = tensor_file.read(file)
    try:
        text: dict[str, Any] = {name: metadata[name] for name in ("method", "backbone", "layout")}
        data = {
            name: json.loads(metadata[name]) for name in ("settings", "preprocessing", "labels", "epoch", "trained_on")
        }
        classes = Classes(tuple(json.loads(metadata["classnames"])), metadata["template"], metadata["dataset"])
    except (KeyError, ValueError):
        raise tensor_file.Damaged(f"{file} is not a prompt file. A run's is called prompts.safetensors.") from None
    return PromptFile(tensors, **text, **data, classes=classes, path=file)


def load_prompts(path: str | Path) -> PromptFile:
    """For uses that have no settings of their own."""
    prompts = read_prompts(path)
    if prompts.classes is None:
        raise UserError(f"{path} is an original's checkpoint, with no settings. Convert it with `vlprompt import`.")
    return prompts
