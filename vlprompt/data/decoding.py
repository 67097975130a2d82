"""From an image file to RGB pixels."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from PIL import Image, ImageOps

from vlprompt.errors import UserError, one_line

MAX_ASPECT_RATIO = 500  # resizing the short side makes a thinner image enormous


@contextmanager
def opened(path: str) -> Iterator[Image.Image]:
    """Pillow refuses an image above 179 megapixels from its header, and warns of half that, which cameras reach."""
    try:
        with (
            warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning),
            Image.open(path) as image,
        ):
            yield image
    except (OSError, ValueError, SyntaxError, EOFError, Image.DecompressionBombError) as error:
        raise UserError(f"Cannot read the image {path}: {one_line(error)}") from None


def as_seen(image: Image.Image) -> Image.Image:
    """RGB as a viewer shows it: upright, on white where transparent, and 16 bits scaled, not clipped."""
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I"):
        image = Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def to_rgb(image: Image.Image, *, photo: bool) -> Image.Image:
    """The benchmarks' protocol converts as Pillow does, and users' photos are read as a viewer shows them."""
    if max(image.size) > MAX_ASPECT_RATIO * min(image.size):
        raise ValueError(f"one side is more than {MAX_ASPECT_RATIO} times the other")
    return as_seen(image) if photo else image.convert("RGB")
