"""Tensors in the cache."""

import torch
from safetensors.torch import load, save
from torch import Tensor

from vlprompt import cache
from vlprompt.devices import send

rows_found = 0  # by this process, so that a run can say whether the cache helped it


def get(key: str, device: torch.device) -> Tensor | None:
    global rows_found
    if (stored := cache.get(key)) is None:
        return None
    value = load(stored)["value"]
    rows_found += len(value)
    return send(value, device)


def put(key: str, value: Tensor) -> None:
    cache.put(key, save({"value": value.cpu().contiguous()}))
