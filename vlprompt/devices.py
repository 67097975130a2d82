"""Moves data to a device without making the host wait for it."""

import numpy as np
import torch
from torch import Tensor


def send(values: np.ndarray | Tensor, device: torch.device) -> Tensor:
    """Only CUDA is known to have copied the source by the time that an asynchronous call returns."""
    return torch.as_tensor(values).to(device, non_blocking=device.type == "cuda")
