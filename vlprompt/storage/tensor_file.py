"""Safetensors files with JSON metadata and a format version. Reading one never runs code."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from vlprompt import files
from vlprompt.errors import UserError, one_line


class Damaged(UserError):
    """Not a whole file of ours."""


def write(path: Path, tensors: Mapping[str, Tensor], fields: Mapping[str, Any]) -> None:
    """Text fields are stored as they are, and all others as JSON."""
    metadata = {key: value if isinstance(value, str) else json.dumps(value) for key, value in fields.items()}
    copies = {name: tensor.detach().to("cpu", copy=True).contiguous() for name, tensor in tensors.items()}
    files.write(path, save(copies, {"format_version": str(files.FORMAT_VERSION), **metadata}))


def read(path: Path) -> tuple[dict[str, Tensor], dict[str, str]]:
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            if "format_version" not in metadata:
                raise Damaged(f"{path} was not written by vlprompt.")
            files.check_version(int(metadata["format_version"]), path)
            return {name: file.get_tensor(name).clone() for name in file.keys()}, metadata  # noqa: SIM118
    except (SafetensorError, ValueError) as error:
        raise Damaged(f"{path} is damaged, or is not a safetensors file ({one_line(error)}).") from None


def write_nested(path: Path, state: Any) -> None:
    """For dicts, lists and tuples of tensors and JSON's own values, such as an optimiser's state."""
    tensors: dict[str, Tensor] = {}

    def pack(value: Any) -> Any:
        if isinstance(value, Tensor):
            tensors[name := str(len(tensors))] = value
            return {"tensor": name}
        if isinstance(value, Mapping):
            return {"dict": [[key, pack(item)] for key, item in value.items()]}
        if isinstance(value, tuple):
            return {"tuple": [pack(item) for item in value]}
        return [pack(item) for item in value] if isinstance(value, list) else value

    write(path, tensors, {"state": json.dumps(pack(state))})


def read_nested(path: Path) -> Any:
    tensors, metadata = read(path)

    def unpack(packed: dict[str, Any]) -> Any:
        ((kind, content),) = packed.items()
        return tensors[content] if kind == "tensor" else dict(content) if kind == "dict" else tuple(content)

    return json.loads(metadata["state"], object_hook=unpack)
