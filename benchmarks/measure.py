"""Timing, memory, and trainers on real architectures with random weights."""

import multiprocessing
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from vlprompt import TRAINER_REGISTRY, Trainer
from vlprompt.classes import Classes
from vlprompt.model.backbone import Backbone, build_model
from vlprompt.settings.resolution import resolve
from vlprompt.train.batches import Inputs
from vlprompt.world import get_world

BACKBONE = "ViT-B/16"
TEACHER_WIDTH = 768


class Timing(NamedTuple):
    seconds: float
    peak_gb: float


def timed(work: Callable[[], object], budget: float = 3.0) -> Timing:
    """The best of the runs that fit in `budget` seconds, and of one at least."""
    world, best, began = get_world(), float("inf"), time.perf_counter()
    world.reset_peak_memory()
    while best == float("inf") or time.perf_counter() - began < budget:
        start = time.perf_counter()
        work()
        if world.device.type != "cpu":
            torch.accelerator.synchronize()
        best = min(best, time.perf_counter() - start)
    return Timing(best, world.peak_memory() / 1e9)


def in_a_new_process(function: Callable[..., Any], *args: Any) -> Any:
    """So that its peak memory is its own."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


@cache
def backbone() -> Backbone:
    device = get_world().device
    return Backbone(BACKBONE, build_model(BACKBONE).to(device), half=device.type == "cuda")


def trainer_on(clip: Backbone, name: str, names: Sequence[str], **own: Any) -> Trainer:
    """RPP gets stand-in class features for its teacher."""
    cls = TRAINER_REGISTRY.get(name)
    trainer = cls(resolve([({"TRAINER.NAME": name, cls.section(): own}, "")]))
    trainer.setup(cls.module(trainer.settings, clip, Classes(tuple(names))).to(clip.device), dataset=None)
    if name == "RPP":
        trainer.model.teacher_classes = 100 * unit_vectors(len(names), TEACHER_WIDTH)
    return trainer


def unit_vectors(count: int, width: int) -> torch.Tensor:
    return F.normalize(torch.randn(count, width, device=get_world().device), dim=-1)


def random_images(count: int) -> torch.Tensor:
    return torch.randn(count, 3, *backbone().preprocessing["size"], device=get_world().device)


def step_of(trainer: Trainer, batch: int, *, cached: bool = False) -> Callable[[], object]:
    """A whole training step, optimiser included. With `cached` it is given image features, not pixels."""
    model, device = trainer.model, trainer.device
    count = len(model.classes)
    inputs = Inputs(
        unit_vectors(batch, model.clip.width) if cached else random_images(batch),
        unit_vectors(batch, TEACHER_WIDTH),
        torch.randint(count, (batch,), device=device),
        model.tokenize(model.classes),
        torch.arange(count, device=device),
        torch.zeros((), device=device),
    )
    return lambda: trainer.step(inputs)
