"""From an image file to pixels. Every random choice comes from the view's own seed."""

import random
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image, ImageEnhance, ImageOps
from torch import Tensor
from torchvision.transforms import InterpolationMode, RandomResizedCrop
from torchvision.transforms import functional as TF

from vlprompt.devices import send
from vlprompt.errors import UserError, one_line

MAX_ASPECT_RATIO = 500  # resizing the short side makes a thinner image enormous
RANDOM_STEPS = {"random_resized_crop", "random_flip", "randaugment2"}


class View(NamedTuple):
    path: str
    seed: int = 0


@dataclass(frozen=True)
class Transform:
    """`steps` run in a fixed order whatever their own: crop, flip, RandAugment. With no crop the image is squashed."""

    size: tuple[int, int]
    interpolation: str
    mean: tuple[float, ...]
    std: tuple[float, ...]
    steps: tuple[str, ...] = ("center_crop",)
    scale: tuple[float, float] = (0.08, 1.0)
    photos: bool = False

    def describe(self) -> dict[str, object]:
        """For files that others will read."""
        return {key: getattr(self, key) for key in ("size", "interpolation", "mean", "std", "steps")}

    def load(self, view: View) -> Tensor:
        with opened(view.path) as image:
            return self(image, view.seed)

    def __call__(self, image: Image.Image, seed: int = 0) -> Tensor:
        """uint8 [3, height, width]."""
        if max(image.size) > MAX_ASPECT_RATIO * min(image.size):
            raise ValueError(f"one side is more than {MAX_ASPECT_RATIO} times the other")
        image = as_seen(image) if self.photos else image.convert("RGB")
        mode, generator = InterpolationMode(self.interpolation), random.Random(seed)
        if "random_resized_crop" in self.steps:
            with torch.random.fork_rng(devices=[]):
                torch.default_generator.manual_seed(generator.getrandbits(32))
                box = RandomResizedCrop.get_params(image, self.scale, (3 / 4, 4 / 3))
            image = TF.resized_crop(image, *box, self.size, mode)
        elif "center_crop" in self.steps:
            image = TF.center_crop(TF.resize(image, max(self.size), mode), self.size)
        else:
            image = TF.resize(image, self.size, mode)
        if "random_flip" in self.steps and generator.random() < 0.5:
            image = ImageOps.mirror(image)
        if "randaugment2" in self.steps:
            image = rand_augment(image, generator)
        return TF.pil_to_tensor(image)

    def normalize(self, pixels: Tensor, device: torch.device) -> Tensor:
        """Moves uint8 [B, 3, height, width], a quarter of the bytes, and normalises on the device."""
        mean, std = send(torch.tensor([self.mean, self.std]), device)[..., None, None]
        return send(pixels, device).div(255).sub_(mean).div_(std)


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


def _affine(
    image: Image.Image, *, shear: tuple[float, float] = (0, 0), shift: tuple[float, float] = (0, 0)
) -> Image.Image:
    matrix = (1, shear[0], shift[0] * image.width, shear[1], 1, shift[1] * image.height)
    return image.transform(image.size, Image.Transform.AFFINE, matrix)


# Each takes a magnitude from -1 to 1.
OPERATIONS: tuple[Callable[[Image.Image, float], Image.Image], ...] = (
    lambda image, m: image,
    lambda image, m: ImageOps.autocontrast(image),
    lambda image, m: ImageOps.equalize(image),
    lambda image, m: ImageOps.invert(image),
    lambda image, m: ImageOps.posterize(image, int(6 + 2 * m)),
    lambda image, m: ImageOps.solarize(image, int(128 + 128 * m)),
    lambda image, m: ImageEnhance.Brightness(image).enhance(1 + 0.9 * m),
    lambda image, m: ImageEnhance.Color(image).enhance(1 + 0.9 * m),
    lambda image, m: ImageEnhance.Contrast(image).enhance(1 + 0.9 * m),
    lambda image, m: ImageEnhance.Sharpness(image).enhance(1 + 0.9 * m),
    lambda image, m: image.rotate(30 * m),
    lambda image, m: _affine(image, shear=(0.3 * m, 0)),
    lambda image, m: _affine(image, shear=(0, 0.3 * m)),
    lambda image, m: _affine(image, shift=(0.3 * m, 0)),
    lambda image, m: _affine(image, shift=(0, 0.3 * m)),
)


def rand_augment(image: Image.Image, generator: random.Random) -> Image.Image:
    """Dassl's `randaugment2`: two operations, each applied with probability 0.6 at a uniform magnitude."""
    for operation in generator.choices(OPERATIONS, k=2):
        if generator.random() < 0.6:
            image = operation(image, generator.uniform(-1, 1))
    return image
