"""Tensors in the cache."""

import torch
from safetensors.torch import load, save
from torch import Tensor

from vlprompt import cache


def get(key: str, device: torch.device) -> Tensor | None:
    stored = cache.get(key)
    return None if stored is None else load(stored)["value"].to(device, non_blocking=True)


def put(key: str, value: Tensor) -> None:
    cache.put(key, save({"value": value.cpu().contiguous()}))
