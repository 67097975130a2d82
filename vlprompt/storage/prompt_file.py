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
from vlprompt.model.backbone import Backbone, last_seen, weights_digest
from vlprompt.model.behaviour import deviations
from vlprompt.model.behaviour_of_methods import for_predicting
from vlprompt.model.method import Method
from vlprompt.registry import TRAINER_REGISTRY
from vlprompt.settings.build import build_transform
from vlprompt.settings.resolution import names_prompts, training_settings
from vlprompt.settings.schema import flatten
from vlprompt.storage import tensor_file
from vlprompt.storage.folder import RunFolder
from vlprompt.storage.identity import code_differences, listed


@dataclass
class PromptFile:
    """
    Fields that an original's checkpoint does not record are empty.

    labels: what `predict` answers for each class, where that differs from the name that CLIP reads.
    trained_on: each training that these prompts have been through, first to last.
    identity: the `code`, `engine`, `weights` and seed-free `recipe` that made them, and the weights of the
        method's `other_towers` by their settings. It is empty in format 1.
    image_hashes: of the images that they learned from, if known.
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
    identity: dict[str, Any] = field(default_factory=dict)
    image_hashes: list[str] | None = None
    path: Path = Path()
    start_token: Tensor | None = None  # the embedding that an original's checkpoint holds, which tells its backbone

    @classmethod
    def of(
        cls, cfg: CfgNode, model: Method, labels: Sequence[str], epoch: int, trained_on: list[dict[str, Any]]
    ) -> "PromptFile":
        """The model's parameters as they are now."""
        preprocessing = build_transform(cfg, model.clip, photos=False).describe()
        about = (cfg.TRAINER.NAME, model.clip.name, training_settings(cfg), preprocessing)
        code, engine = TRAINER_REGISTRY.get(cfg.TRAINER.NAME).code.digest, deviations(for_predicting())
        identity = {"code": code, "engine": engine, "weights": weights_digest(cfg.MODEL.BACKBONE.NAME)}
        return cls(model.learned(), *about, model.classes, list(labels), model.layout(), epoch, trained_on, identity)

    def save(self, path: Path) -> None:
        classes = self.classes or Classes(())
        stored = ("method", "backbone", "settings", "preprocessing", "labels", "layout", "epoch", "trained_on")
        fields = {name: getattr(self, name) for name in (*stored, "identity", "image_hashes")}
        fields.update(classnames=classes.names, template=classes.template, dataset=classes.dataset)
        tensor_file.write(path, self.tensors, fields)

    def usable_settings(self) -> dict[str, Any]:
        """
        Without those that name the training data and other prompts, which need not be at hand. And without
        a server's address: the file may be anyone's, and must not choose where images are sent.
        """
        local = {key: value for key, value in flatten(self.settings) if not key.upper().endswith(".URL")}
        unneeded = {key for key in local if key.startswith("DATASET.") or names_prompts(key)}
        usable = {k: v for k, v in local.items() if k == "DATASET.NUM_SHOTS" or k not in unneeded}
        if (
            ":/" in self.backbone
            and not _is_at_hand(self.backbone)
            and (moved := last_seen(self.identity.get("weights", "")))
        ):
            usable["MODEL.BACKBONE.NAME"] = moved
        return usable

    def recipe(self) -> str:
        """The same for prompts that differ only in their seed; for those of unknown training, the prompts' own."""
        if "recipe" in self.identity:
            return files.digest(self.identity["recipe"], self.epoch)[:8]
        known = self.settings.get("DATASET.NAME")
        settings = {key: value for key, value in self.settings.items() if key != "SEED"}
        return files.digest(settings, self.trained_on, self.epoch, "" if known else tensors_digest(self.tensors))[:8]

    def digest(self) -> str:
        """A hash of what was learned, whatever the file that holds it and the paths in its settings."""
        return files.digest(tensors_digest(self.tensors), self.method, self.layout, self.preprocessing)

    def was_learned_on(self, clip: Backbone) -> bool:
        if weights := self.identity.get("weights"):
            return weights == weights_digest(clip.entry.name)
        if self.start_token is None:  # format 1 has only a name
            if self.backbone in ("", clip.name) or ":/" not in self.backbone:
                return self.backbone in ("", clip.name)
            # Local weights may have been moved, or copied.
            return not _is_at_hand(self.backbone) or weights_digest(self.backbone) == weights_digest(clip.entry.name)
        token = clip.text.embed(clip.tokenizer.start).flatten()
        return token.shape == self.start_token.shape and torch.allclose(token, self.start_token, 2e-3, 1e-6)

    def load_into(self, model: Method, *, whole: bool = True) -> None:
        """
        Refuses prompts that were learned for anything but this model's backbone, shapes and sentences.

        whole: whether the file must hold every tensor of the model.
        """
        foreign = self.classes is not None and self.classes.dataset != model.classes.dataset
        tensors = {name: tensor for name, tensor in self.tensors.items() if not (foreign and name in model.of_dataset)}
        for name, buffer in model.named_buffers():
            if not buffer.numel() and name in tensors:  # its size comes from the training data
                buffer.resize_(tensors[name].shape)
        for name, parameter in model.named_parameters():
            if parameter.shape == (0,) and name in tensors:  # or, for these, from a teacher
                parameter.data = parameter.new_empty(tensors[name].shape)
        expected = model.learned()
        faults = [f"it lacks {name}" for name in expected if whole and name not in {*tensors, *model.of_dataset}]
        faults += [f"it also has {name}" for name in tensors if name not in expected]
        faults += [
            f"its {name} is {list(tensor.shape)}, not {list(expected[name].shape)}"
            for name, tensor in tensors.items()
            if name in expected and tensor.shape != expected[name].shape
        ]
        if not self.was_learned_on(model.clip):
            other = self.backbone if self.backbone not in ("", model.clip.name) else "other weights"
            faults = [f"it was learned on {other}, not {model.clip.name} as that is now"]
        for key, weights in self.identity.get("other_towers", {}).items():
            if weights and model.cfg.get(key) and weights_digest(model.cfg[key]) not in ("", weights):
                faults = [f"it was learned with other weights than those of {model.cfg[key]}"]
        if not faults and "[1]" in self.layout and self.layout != (layout := model.layout()):
            faults = [f"its sentences are laid out as '{self.layout}', not '{layout}'"]
        if not all(torch.isfinite(tensor).all() for tensor in tensors.values()):
            faults = ["its values are not finite"]
        if faults:
            raise UserError(f"{self.path} does not fit these settings: {some(faults, 3)}.")
        model.load_state_dict(tensors, strict=False)

    def check_code(self, trainer: str) -> None:
        """Refuses prompts whose method has been edited since, unless their run has accepted the change."""
        if not self.identity or self.method != trainer:
            return
        code, engine = TRAINER_REGISTRY.get(trainer).code.digest, deviations(for_predicting())
        run = files.read_record(RunFolder(self.path.parent).identity) or {}
        accepted = any(change["code"] == self.identity["code"] for change in run.get("accepted", []))
        then = run if accepted else self.identity
        engine_then = {part: digest for part, digest in then["engine"].items() if part in for_predicting()}
        if differences := code_differences(then["code"], code, engine_then, engine):
            raise UserError(
                f"Since {self.path} was made, {listed(differences)}. "
                "Pass --accept if that cannot change what its prompts mean, or train it again."
            )


def _is_at_hand(backbone: str) -> bool:
    return Path(backbone.partition(":")[2]).exists()


def method_key(cfg: CfgNode, method: Method) -> str:
    """For caching a method's outputs. It covers its code, settings and parameters, and the seed."""
    code = TRAINER_REGISTRY.get(cfg.TRAINER.NAME).code.digest, deviations(for_predicting())
    return files.digest(tensors_digest(method.learned()), code, method.cfg, method.classes.names, cfg.SEED)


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
        data |= {name: json.loads(metadata[name]) for name in ("identity", "image_hashes") if name in metadata}
        classes = Classes(tuple(json.loads(metadata["classnames"])), metadata["template"], metadata["dataset"])
    except (KeyError, ValueError):
        raise tensor_file.Damaged(f"{file} is not a prompt file. A run's is called prompts.safetensors.") from None
    return PromptFile(tensors, **text, **data, classes=classes, path=file)
