"""The benchmarks' usual names, and the sizes of the splits that the published figures were measured on."""

import math
from typing import NamedTuple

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


OFFICIAL = {
    "imagenet": Benchmark("ImageNet", 1000, 50_000, 25_000),
    "caltech101": Benchmark("Caltech101", 100, 2465, 1549),
    "oxford_pets": Benchmark("OxfordPets", 37, 3669, 1881),
    "stanford_cars": Benchmark("StanfordCars", 196, 8041, 4002),
    "oxford_flowers": Benchmark("Flowers102", 102, 2463, 1053),
    "food101": Benchmark("Food101", 101, 30_300, 15_300),
    "fgvc_aircraft": Benchmark("FGVCAircraft", 100, 3333, 1666),
    "sun397": Benchmark("SUN397", 397, 19_850, 9950),
    "dtd": Benchmark("DTD", 47, 1692, 864),
    "eurosat": Benchmark("EuroSAT", 10, 8100, 4200),
    "ucf101": Benchmark("UCF101", 101, 3783, 1934),
    "imagenetv2": Benchmark("ImageNetV2", 1000, 10_000),
    "imagenet_sketch": Benchmark("ImageNet-Sketch", 1000, 50_889),
    "imagenet_a": Benchmark("ImageNet-A", 200, 7500),
    "imagenet_r": Benchmark("ImageNet-R", 200, 30_000),
    "imagenet_21k": Benchmark("ImageNet-21K", 10_450, 522_500),
}


def usual_name(key: str) -> str:
    """As papers spell it. Any other name is returned as it is."""
    if key.endswith(" (source)"):
        return f"{usual_name(key.removesuffix(' (source)'))} (source)"
    return OFFICIAL[key].name if key in OFFICIAL else key
