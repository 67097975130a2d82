"""A file of learned prompts, with what it takes to use them alone."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from yacs.config import CfgNode

from vlprompt import files
from vlprompt.classes import Classes
from vlprompt.errors import UserError, some
from vlprompt.model.backbone import Backbone
from vlprompt.model.method import Method
from vlprompt.settings.build import build_transform
from vlprompt.settings.resolution import training_settings
from vlprompt.storage import tensor_file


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

    @classmethod
    def of(
        cls, cfg: CfgNode, model: Method, labels: Sequence[str], epoch: int, trained_on: list[dict[str, Any]]
    ) -> "PromptFile":
        """The model's parameters as they are now."""
        preprocessing = build_transform(cfg, model.clip, photos=False).describe()
        about = (cfg.TRAINER.NAME, model.clip.name, training_settings(cfg), preprocessing)
        return cls(model.learned(), *about, model.classes, list(labels), model.layout(), epoch, trained_on)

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
        return files.digest(settings, self.trained_on, self.epoch, "" if known else tensors_digest(self.tensors))[:8]

    def was_learned_on(self, clip: Backbone) -> bool:
        if self.start_token is None:
            return self.backbone in ("", clip.name)
        token = clip.text.embed(clip.tokenizer.start).flatten()
        return token.shape == self.start_token.shape and torch.allclose(token, self.start_token, 2e-3, 1e-6)

    def load_into(self, model: Method) -> None:
        """Refuses prompts that were learned for anything but this model's backbone, shapes and sentences."""
        for name, buffer in model.named_buffers():
            if not buffer.numel() and name in self.tensors:  # its size comes from the training data
                buffer.resize_(self.tensors[name].shape)
        expected = model.learned()
        faults = [f"it lacks {name}" for name in expected if name not in self.tensors]
        faults += [f"it also has {name}" for name in self.tensors if name not in expected]
        faults += [
            f"its {name} is {list(tensor.shape)}, not {list(expected[name].shape)}"
            for name, tensor in self.tensors.items()
            if name in expected and tensor.shape != expected[name].shape
        ]
        if not self.was_learned_on(model.clip):
            faults = [f"it was learned on {self.backbone or 'another backbone'}, not {model.clip.name}"]
        if not faults and "[1]" in self.layout and self.layout != (layout := model.layout()):
            faults = [f"its sentences are laid out as '{self.layout}', not '{layout}'"]
        if not all(torch.isfinite(tensor).all() for tensor in self.tensors.values()):
            faults = ["its values are not finite"]
        if faults:
            raise UserError(f"{self.path} does not fit these settings: {some(faults, 3)}.")
        model.load_state_dict(self.tensors, strict=False)


def tensors_digest(tensors: Mapping[str, Tensor]) -> str:
    hashed = hashlib.sha256()
    for name, tensor in sorted(tensors.items()):
        hashed.update(name.encode() + tensor.detach().cpu().float().numpy().tobytes())
    return hashed.hexdigest()


def read(file: Path) -> PromptFile:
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
