"""The benchmarks' usual names, and the sizes of the splits that the published figures were measured on."""

import math
from typing import NamedTuple

from vlprompt.data.checking import PUBLISHED_COUNTS

AVERAGE = "average"


class Benchmark(NamedTuple):
    name: str
    classes: int
    test_images: int
    base_images: int = 0  # the test images of the first half of the classes

    def images(self, metric: str) -> int:
        return {"base": self.base_images, "new": self.test_images - self.base_images}.get(metric, self.test_images)

    def training_images(self, protocol: str, shots: int) -> int:
        """No class of theirs has fewer than 16."""
        return shots * (math.ceil(self.classes / 2) if protocol == "base2new" else self.classes)


# Each one's name, and the test images of its base classes.
_NAMED = {
    "imagenet": ("ImageNet", 25_000),
    "caltech101": ("Caltech101", 1549),
    "oxford_pets": ("OxfordPets", 1881),
    "stanford_cars": ("StanfordCars", 4002),
    "oxford_flowers": ("Flowers102", 1053),
    "food101": ("Food101", 15_300),
    "fgvc_aircraft": ("FGVCAircraft", 1666),
    "sun397": ("SUN397", 9950),
    "dtd": ("DTD", 864),
    "eurosat": ("EuroSAT", 4200),
    "ucf101": ("UCF101", 1934),
    "imagenetv2": ("ImageNetV2", 0),
    "imagenet_sketch": ("ImageNet-Sketch", 0),
    "imagenet_a": ("ImageNet-A", 0),
    "imagenet_r": ("ImageNet-R", 0),
}
OFFICIAL = {
    key: Benchmark(name, PUBLISHED_COUNTS[key].classes, PUBLISHED_COUNTS[key].test, base_images)
    for key, (name, base_images) in _NAMED.items()
}
OFFICIAL["imagenet_21k"] = Benchmark("ImageNet-21K", 10_450, 50 * 10_450)  # the processed release that POMP uses


def usual_name(key: str) -> str:
    """As papers spell it. Any other name is returned as it is."""
    if key.endswith(" (source)"):
        return f"{usual_name(key.removesuffix(' (source)'))} (source)"
    return OFFICIAL[key].name if key in OFFICIAL else key
