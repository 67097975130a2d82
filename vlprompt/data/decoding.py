"""From an image file to RGB pixels."""

import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import numpy as np
from pi_heif import register_heif_opener
from PIL import Image, ImageOps

from vlprompt.errors import UserError, one_line

MAX_ASPECT_RATIO = 500  # resizing the short side makes a thinner image enormous
DECODER_ERRORS = (OSError, ValueError, SyntaxError, EOFError, RuntimeError, Image.DecompressionBombError)

register_heif_opener()


@contextmanager
def opened(path: str) -> Iterator[Image.Image]:
    """Pillow refuses an image above 179 megapixels from its header, and warns of half that, which cameras reach."""
    try:
        with (
            warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning),
            Image.open(path) as image,
        ):
            yield image
    except DECODER_ERRORS as error:
        cause = "it is empty, or not an image" if isinstance(error, Image.UnidentifiedImageError) else one_line(error)
        raise UserError(f"Cannot read the image {path}: {cause}") from None


def check_readable(paths: Iterable[str]) -> None:
    """Decodes every file, and raises one UserError that names all that cannot be read, each with its cause."""
    faults = []
    for path in paths:
        try:
            with opened(path) as image:
                _check_shape(image)
                image.draft(None, (1, 1))  # a JPEG is read to its end, but decoded at an eighth of its size
                image.load()
        except UserError as error:
            faults.append(str(error).removeprefix("Cannot read the image "))
    if faults:
        raise UserError(f"Cannot read {len(faults):,} of the images. Replace or remove {'; '.join(faults)}")


def _check_shape(image: Image.Image) -> None:
    if max(image.size) > MAX_ASPECT_RATIO * min(image.size):
        raise ValueError(f"one side is more than {MAX_ASPECT_RATIO} times the other")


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
    _check_shape(image)
    return as_seen(image) if photo else image.convert("RGB")
