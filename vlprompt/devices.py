"""Moving data to a device without a wait, its memory, and seeding its random generators."""

import os
import random
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import numpy as np
import torch
from torch import Tensor

from vlprompt.errors import UserError
from vlprompt.seeds import seed_of


def send(values: np.ndarray | Tensor, device: torch.device) -> Tensor:
    """Only CUDA is known to have copied the source by the time that an asynchronous call returns."""
    return torch.as_tensor(values).to(device, non_blocking=device.type == "cuda")


def gpu_bytes(device: torch.device) -> float:
    """The memory to plan for. It goes by the card's size, not by what is free, so that it is the same on resuming."""
    return gpu_share() * torch.cuda.get_device_properties(device).total_memory


def gpu_share() -> float:
    setting = os.environ.get("VLPROMPT_GPU_SHARE") or "1"
    with suppress(ValueError):
        if 0 < (share := float(setting)) <= 1:
            return share
    raise UserError(f"VLPROMPT_GPU_SHARE must be a number above 0 and at most 1, not {setting!r}.")


@contextmanager
def explaining_memory() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise UserError(
            "The GPU ran out of memory. If other programs use it, set VLPROMPT_GPU_SHARE to the part that is free, "
            "such as 0.5. Otherwise lower DATALOADER.TRAIN_X.BATCH_SIZE, or take a smaller backbone."
        ) from None


@contextmanager
def seeded(device: torch.device, *key: object) -> Iterator[None]:
    """Within the block, Python's, NumPy's and torch's global generators depend on `key` alone."""
    seed, python, numpy = seed_of(*key), random.getstate(), np.random.get_state()
    accelerators = [] if device.type == "cpu" else [device]
    with torch.random.fork_rng(accelerators, device_type=device.type):
        random.seed(seed)
        np.random.seed(seed)
        torch.default_generator.manual_seed(seed)
        if accelerators:
            torch.get_device_module(device).manual_seed(seed)
        try:
            yield
        finally:
            random.setstate(python)
            np.random.set_state(numpy)
