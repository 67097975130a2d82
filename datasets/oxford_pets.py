"""Oxford-IIIT Pet (Parkhi et al., 2012): 37 breeds."""

from vlprompt.data.base import SplitFileDataset
from vlprompt.data.sources import Part, Source, mirror, split_file
from vlprompt.registry import DATASET_REGISTRY


@DATASET_REGISTRY.register()
class OxfordPets(SplitFileDataset):
    key = "oxford_pets"
    folder = "oxford_pets"
    images = "images"
    split = "split_zhou_OxfordPets.json"
    template = "a photo of a {}, a type of pet."

    gigabytes = 0.8
    parts = (
        Part(
            images,
            (
                Source(
                    "https://www.robots.ox.ac.uk/~vgg/data/pets/data/images.tar.gz",
                    "md5:5c4f3ee8e5d25df40f4fd59a7f44e54c",
                ),
                mirror("oxford_pets"),
            ),
            marker="Abyssinian_1.jpg",
        ),
        split_file(
            split,
            "1501r8Ber4nNKvmlFVQZ8SeUHTcdTTEqs",
            "sha256:d7f3ffe65b3919f95132e51422894ae18686b83c331fd8c0adcdc3dc2de6301e",
        ),
    )
