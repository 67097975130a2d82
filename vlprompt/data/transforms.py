"""From an open image to a model's input. Every random choice comes from the view's own seed."""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from PIL import Image, ImageEnhance, ImageOps
from torch import Tensor
from torchvision.transforms import InterpolationMode, RandomResizedCrop
from torchvision.transforms import functional as TF

from vlprompt.data.decoding import opened, to_rgb
from vlprompt.devices import send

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

    def augmented(self, names: Sequence[str], scale: Sequence[float]) -> "Transform":
        """With the training steps of INPUT.TRANSFORMS, in which `center_crop` stands for this transform's own."""
        steps = set(names) - {"normalize", "center_crop"} | set(self.steps if "center_crop" in names else ())
        low, high = scale if "random_resized_crop" in steps else self.scale
        return replace(self, steps=tuple(sorted(steps)), scale=(low, high))

    def load(self, view: View) -> Tensor:
        with opened(view.path) as image:
            return self(image, view.seed)

    def __call__(self, image: Image.Image, seed: int = 0) -> Tensor:
        """uint8 [3, height, width]."""
        image = to_rgb(image, photo=self.photos)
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
