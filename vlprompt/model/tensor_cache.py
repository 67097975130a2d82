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


def get_rows(key: str) -> dict[str, Tensor]:
    stored = cache.get(key)
    return load(stored) if stored else {}


def add_rows(key: str, rows: dict[str, Tensor]) -> None:
    """If two processes add at once, one's rows are lost, and computed again when they are next needed."""
    cache.put(key, save(get_rows(key) | {name: row.clone() for name, row in rows.items()}))
