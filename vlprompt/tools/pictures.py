"""The forms in which Python callers hand over an image."""

import io
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO

import numpy as np
from PIL import Image

from vlprompt.data.decoding import DECODER_ERRORS, opened
from vlprompt.errors import UserError, one_line

Picture = str | os.PathLike[str] | Image.Image | bytes | BinaryIO | np.ndarray
ENCODED = bytes | bytearray | memoryview


class _Bytes(io.BytesIO):
    def __str__(self) -> str:
        return f"of {len(self.getvalue()):,} bytes"


def is_one(given: Any) -> bool:
    """Whether it is one picture, and not several. An array of four dimensions is several."""
    if hasattr(given, "ndim"):
        return given.ndim < 4
    return isinstance(given, str | os.PathLike | Image.Image | ENCODED) or hasattr(given, "read")


def path_of(picture: Picture) -> str | None:
    name = picture if isinstance(picture, str | os.PathLike) else getattr(picture, "name", None)
    return os.fspath(name) if isinstance(name, str | os.PathLike) else None


@contextmanager
def as_image(picture: Any) -> Iterator[Image.Image]:
    """Faults in decoding it, inside the block too, are raised as UserError."""
    if hasattr(picture, "read"):
        picture = picture.read()
        if not isinstance(picture, ENCODED):
            raise UserError("Open an image's file in binary mode, with 'rb'.")
    if isinstance(picture, ENCODED | str | os.PathLike):
        source: Any = _Bytes(picture) if isinstance(picture, ENCODED) else os.fspath(picture)
        with opened(source) as image:
            yield image
        return
    try:
        yield picture if isinstance(picture, Image.Image) else _from_array(picture)
    except (*DECODER_ERRORS, TypeError) as error:
        raise UserError(f"Cannot read the image: {one_line(error)}") from None


def _from_array(given: Any) -> Image.Image:
    array = np.asarray(given)
    if array.ndim == 3 and array.shape[2] == 1:
        array = array[..., 0]
    if not array.size or not (array.ndim == 2 or (array.ndim == 3 and array.shape[2] in (3, 4))):
        kind = f"{type(given).__name__} of shape {list(array.shape)}"
        raise ValueError(f"give a path, bytes, a file, a PIL image or a [height, width, 3] array, not a {kind}")
    if array.dtype == np.uint16:
        array = (array >> 8).astype(np.uint8)
    elif array.dtype.kind == "f" and array.min() >= 0 and array.max() <= 1:
        array = (255 * array).round().astype(np.uint8)
    elif array.dtype != np.uint8:
        raise ValueError(f"an array holds uint8, uint16, or floats from 0 to 1, not this {array.dtype}")
    return Image.fromarray(array)
