"""Moving data to a device without a wait, and seeding its random generators."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from vlprompt.seeds import seed_of


def send(values: np.ndarray | Tensor, device: torch.device) -> Tensor:
    """Only CUDA is known to have copied the source by the time that an asynchronous call returns."""
    return torch.as_tensor(values).to(device, non_blocking=device.type == "cuda")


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
