"""Tensors in the cache."""

import json

import torch
from safetensors.torch import load, save
from torch import Tensor

from vlprompt import cache, files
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
    cache.put_later(key, save({"value": value.cpu().contiguous()}))


def get_rows(key: str) -> dict[str, Tensor]:
    """Named rows of one shape. They are stored as one tensor, which is far quicker to read than one each."""
    if (stored := cache.get(files.digest("rows", key))) is None:
        return {}
    names, _, rows = stored.partition(b"\n")
    return dict(zip(json.loads(names), load(rows)["value"].unbind(), strict=True))


def add_rows(key: str, rows: dict[str, Tensor]) -> None:
    """If two processes add at once, one's rows are lost, and computed again when they are next needed."""
    rows = get_rows(key) | rows
    value = save({"value": torch.stack(list(rows.values()))})
    cache.put_later(files.digest("rows", key), json.dumps(list(rows)).encode() + b"\n" + value)
