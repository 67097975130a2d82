"""
Five colours times five shapes, drawn on first use. The shapes are washed out on a noisy grey gradient, so that
zero-shot CLIP has room to improve. Classes alternate like a chessboard, so each half has every colour and shape.
"""

import os
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from vlprompt import cache, files
from vlprompt.data.base import DatasetBase, Datum, Splits
from vlprompt.registry import DATASET_REGISTRY
from vlprompt.seeds import seed_of

COLOURS = {
    "red": (220, 30, 30),
    "green": (30, 170, 50),
    "blue": (30, 70, 220),
    "yellow": (235, 215, 30),
    "purple": (150, 40, 190),
}
SHAPES = ("circle", "square", "triangle", "cross", "ring")
COUNTS = {"train": 16, "val": 4, "test": 8}
SIDE = 96


@DATASET_REGISTRY.register()
class Shapes(DatasetBase):
    folder = "shapes"
    terms = "MIT; drawn on first use"

    def read(self) -> Splits:
        if self.directory.parent.exists() and not os.access(self.directory.parent, os.W_OK):
            self.directory = cache.folder() / self.folder
        cells = [((i + j) % 2, colour, shape) for i, colour in enumerate(COLOURS) for j, shape in enumerate(SHAPES)]
        classes = [cell[1:] for cell in sorted(cells, key=lambda cell: cell[0])]
        return Splits(
            *(
                [
                    Datum(str(self._image(colour, shape, f"{split}_{i}")), label, classname=f"{colour} {shape}")
                    for label, (colour, shape) in enumerate(classes)
                    for i in range(count)
                ]
                for split, count in COUNTS.items()
            )
        )

    def _image(self, colour: str, shape: str, name: str) -> Path:
        path = self.directory / f"{colour}_{shape}" / f"{name}.png"
        if not path.exists():
            with files.atomic(path) as temporary:
                draw(colour, shape, seed_of(colour, shape, name)).save(temporary, "png", compress_level=1)
        return path


def draw(colour: str, shape: str, seed: int) -> Image.Image:
    generator = np.random.default_rng(seed)
    angle, ramp = generator.uniform(0, 2 * np.pi), np.linspace(-1, 1, SIDE)
    grey = generator.uniform(110, 150) + 30 * (np.cos(angle) * ramp + np.sin(angle) * ramp[:, None])
    opacity = generator.uniform(0.14, 0.26) * _mask(shape, generator)[..., None]
    pixels = (1 - opacity) * grey[..., None] + opacity * COLOURS[colour] + generator.normal(0, 14, (SIDE, SIDE, 1))
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))


def _mask(shape: str, generator: np.random.Generator) -> np.ndarray:
    r = generator.uniform(0.18, 0.32) * SIDE
    x, y = generator.uniform(r + 2, SIDE - r - 2, 2)
    mask = Image.new("F", (SIDE, SIDE))
    pen, box = ImageDraw.Draw(mask), (x - r, y - r, x + r, y + r)
    match shape:
        case "circle":
            pen.ellipse(box, fill=1)
        case "ring":
            pen.ellipse(box, outline=1, width=round(r / 3))
        case "square":
            pen.rectangle(box, fill=1)
        case "triangle":
            pen.polygon([(x, y - r), (x + r, y + r), (x - r, y + r)], fill=1)
        case "cross":
            pen.rectangle((x - r, y - r / 4, x + r, y + r / 4), fill=1)
            pen.rectangle((x - r / 4, y - r, x + r / 4, y + r), fill=1)
    return np.asarray(mask)
