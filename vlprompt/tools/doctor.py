"""Each fast path beside the plain one, on this device, with random weights and no dataset."""

import platform
import subprocess
import tempfile
import time
from collections.abc import Callable
from copy import copy, deepcopy
from dataclasses import dataclass
from functools import partial
from importlib.metadata import version
from math import inf, nan
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from open_clip import IMAGENET_CLASSNAMES
from PIL import Image
from torch import Tensor
from torch.nn.utils import parameters_to_vector

from vlprompt import __version__
from vlprompt.classes import Classes
from vlprompt.data.decoded import DecodedImages, memory_budget
from vlprompt.data.loader import load_batches
from vlprompt.data.transforms import View
from vlprompt.devices import seeded
from vlprompt.errors import one_line
from vlprompt.model import products
from vlprompt.model.backbone import Backbone, build_model
from vlprompt.model.plain import plain_backbone
from vlprompt.model.tower import RowBudget
from vlprompt.registry import TRAINER_REGISTRY
from vlprompt.settings.resolution import resolve
from vlprompt.train.batches import Inputs
from vlprompt.train.graph import GraphedStep
from vlprompt.train.trainer import Trainer
from vlprompt.world import get_world

BATCH = 4
CLASSES_ON_GPU, CLASSES_ELSEWHERE = 100, 20
STEPS = 8  # enough to capture a graph, check it, and replay it at a new rate
SECONDS_A_TIMING = 1.0
LIMIT_IN_HALF, LIMIT_IN_FULL = 0.05, 1e-3  # of the difference, relative to the plain result's norm

Work = Callable[[], list[Tensor]]


class Pair(NamedTuple):
    plain: Work
    fast: Work
    exact: bool = False


@dataclass
class Finding:
    name: str
    fault: str = ""
    difference: float = nan
    plain_seconds: float = nan
    fast_seconds: float = nan

    def row(self) -> list[str]:
        times = [f"{1000 * seconds:,.1f}" for seconds in (self.plain_seconds, self.fast_seconds)]
        ratio = f"{self.plain_seconds / self.fast_seconds:.1f}x"
        return [self.name, "FAILED" if self.fault else "ok", f"{self.difference:.1e}", *times, ratio]


def installation() -> list[str]:
    """The packages, the wheel and the driver. It takes no device."""
    packages = ", ".join(f"{name} {version(name)}" for name in ("torchvision", "open_clip_torch", "pillow"))
    built_for = f"CUDA {torch.version.cuda}" if torch.version.cuda else "no CUDA"
    query = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    try:
        cards = subprocess.run(query, capture_output=True, text=True, check=True, timeout=30).stdout.splitlines()
    except (OSError, subprocess.SubprocessError):
        cards = []
    lines = [
        f"vlprompt {__version__}, Python {platform.python_version()}, {platform.platform()}",
        f"torch {torch.__version__}, built for {' '.join([built_for, *torch.cuda.get_arch_list()])}; {packages}",
        f"GPU and driver: {'; '.join(sorted(set(cards))) or 'nvidia-smi shows none'}",
    ]
    if cards and not torch.cuda.is_available():
        lines.append("torch cannot use that GPU. Check CUDA_VISIBLE_DEVICES, or install a build that suits the driver.")
    return lines


class Examination:
    def __init__(self, device: str, backbone: str) -> None:
        self.asked, self.device = device, get_world(device).device
        self.on_gpu = self.device.type == "cuda"
        self.name, self.model = backbone, build_model(backbone)
        self.clip = self._backbone(half=self.on_gpu)
        self.classes = Classes(tuple(IMAGENET_CLASSNAMES[: CLASSES_ON_GPU if self.on_gpu else CLASSES_ELSEWHERE]))
        self.images = torch.randn(BATCH, 3, *self.clip.transform(photos=False).size).to(self.device)

    def describe(self) -> str:
        name = f"{torch.cpu.get_capabilities().get('cpu_name', platform.machine())}, {torch.get_num_threads()} threads"
        if self.on_gpu:
            card = torch.cuda.get_device_properties(self.device)
            name = f"{card.name}, sm_{card.major}{card.minor}, {card.total_memory / 1e9:.0f} GB"
        work = f"{'fp16' if self.on_gpu else 'fp32'}, {len(self.classes)} classes, batch {BATCH}"
        return f"Device: {self.device} ({name})\n{self.clip.name} with random weights, {work}"

    def paths(self) -> dict[str, Callable[[], Pair]]:
        """Those that this device has, by name."""
        found: dict[str, Callable[[], Pair]] = {
            "Prefix tree, CoOp's gradient": partial(self._against_padding, "CoOp"),
            "Both towers, MaPLe's gradient": partial(self._against_padding, "MaPLe"),
            "Recomputing, to save memory": self._recomputing,
        }
        if self.device.type == "cpu" and products.USE_ONEDNN:
            found["oneDNN's products"] = self._onednn
        if self.on_gpu:
            found["Half precision"] = self._half_precision
            found[f"CUDA graph, {STEPS} MaPLe steps"] = partial(self._graph, "MaPLe", "sgd")
            found[f"CUDA graph, {STEPS} CLIP-LoRA steps"] = partial(self._graph, "CLIPLoRA", "adamw")
        if memory_budget() > 0:
            found["Images kept decoded, 32 crops"] = self._kept_images
        return found

    def check(self, name: str) -> Finding:
        finding = Finding(name)
        try:
            pair = self.paths()[name]()
            results = zip(pair.fast(), pair.plain(), strict=True)
            finding.difference = torch.stack([(a - b).norm() / b.norm() for a, b in results]).max().item()
            finding.plain_seconds, finding.fast_seconds = self._seconds(pair.plain), self._seconds(pair.fast)
            limit = 0 if pair.exact else LIMIT_IN_HALF if self.on_gpu else LIMIT_IN_FULL
            if not finding.difference <= limit:
                finding.fault = f"it differs from the plain path by more than {limit:g}"
        except Exception as error:  # whatever it is, the report needs it, and the other checks
            finding.fault = f"{type(error).__name__}: {one_line(error)}"
        return finding

    def _seconds(self, work: Work) -> float:
        best, began = inf, time.perf_counter()
        while best == inf or time.perf_counter() - began < SECONDS_A_TIMING:
            start = time.perf_counter()
            work()[0].sum().item()  # waits for the device
            best = min(best, time.perf_counter() - start)
        return best

    def _backbone(self, *, half: bool, private: bool = False) -> Backbone:
        return Backbone(self.name, deepcopy(self.model).to(self.device), half=half, private=private)

    def _trainer(self, name: str, clip: Backbone, optimizer: str = "sgd") -> tuple[Trainer, Inputs]:
        """A trainer whose parameters start the same each time, and the inputs of a step."""
        settings = {"TRAINER.NAME": name, "DEVICE": self.asked, "OPTIM.NAME": optimizer}
        settings["TRAINER.MAPLE.PROMPT_DEPTH"] = str(min(9, clip.text.depth, clip.image.depth))
        trainer, count = TRAINER_REGISTRY.get(name)(resolve([(settings, "")])), len(self.classes)
        with seeded(self.device, "parameters"):
            model = trainer.module(trainer.settings, clip, self.classes).to(self.device)
        images = model.image_features(self.images) if model.frozen_images else self.images
        every_class, nothing = torch.arange(count, device=self.device), torch.zeros((), device=self.device)
        inputs = Inputs(images, nothing, every_class[:BATCH], model.tokenize(self.classes), every_class, nothing)
        return trainer.setup(model, None), inputs

    def _gradient(self, name: str, clip: Backbone) -> Work:
        trainer, inputs = self._trainer(name, clip)

        def work() -> list[Tensor]:
            loss = trainer.forward(inputs)["loss"]
            trainer.backward(loss)
            return [loss.detach(), torch.cat([parameter.grad.flatten() for parameter in _trained(trainer)])]

        return work

    def _against_padding(self, name: str) -> Pair:
        return Pair(self._gradient(name, plain_backbone(self.clip)), self._gradient(name, self.clip))

    def _recomputing(self) -> Pair:
        sparing = copy(self.clip)
        sparing.text, sparing.image = copy(self.clip.text), copy(self.clip.image)
        sparing.text.budget = sparing.image.budget = RowBudget(512, 0)
        return Pair(self._gradient("MaPLe", self.clip), self._gradient("MaPLe", sparing))

    def _onednn(self) -> Pair:
        work = self._gradient("MaPLe", self.clip)
        return Pair(patch.object(products, "USE_ONEDNN", False)(work), work)

    def _half_precision(self) -> Pair:
        return Pair(self._gradient("MaPLe", self._backbone(half=False)), self._gradient("MaPLe", self.clip))

    def _graph(self, name: str, optimizer: str) -> Pair:
        def steps(*, graphed: bool) -> Work:
            private = TRAINER_REGISTRY.get(name).module.changes_backbone
            clip = self._backbone(half=True, private=True) if private else self.clip
            trainer, inputs = self._trainer(name, clip, optimizer)
            step = GraphedStep(trainer, _fail) if graphed else trainer.step

            def work() -> list[Tensor]:
                start = parameters_to_vector(_trained(trainer)).detach()
                for number in range(STEPS):
                    trainer.optimizer.param_groups[0]["lr"] = 1e-4 * (1 + number)
                    with seeded(self.device, "step", number):
                        step(inputs)
                return [parameters_to_vector(_trained(trainer)).detach() - start]

            return work

        return Pair(steps(graphed=False), steps(graphed=True))

    def _kept_images(self) -> Pair:
        folder, kept = tempfile.TemporaryDirectory(), DecodedImages(memory_budget())
        bands = [Image.effect_noise((500, 375), 20) for _ in range(3)]
        Image.merge("RGB", bands).save(f"{folder.name}/photo.jpg", quality=90)
        transform = self.clip.transform(photos=False).augmented(["random_resized_crop", "random_flip"], (0.08, 1))

        def load(*, keep: bool) -> list[Tensor]:
            views = [View(f"{folder.name}/photo.jpg", seed, kept.slot(0) if keep else None) for seed in range(32)]
            return list(load_batches([views], transform, self.device, workers=0))

        return Pair(partial(load, keep=False), partial(load, keep=True), exact=True)


def _trained(trainer: Trainer) -> list[Any]:
    return trainer.optimizer.param_groups[0]["params"]


def _fail(line: str) -> None:
    raise RuntimeError(line)
