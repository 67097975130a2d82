"""Caltech 101 (Fei-Fei et al., 2004): 100 kinds of object."""

from vlprompt.data.base import SplitFileDataset
from vlprompt.data.sources import Part, Source, mirror, split_file
from vlprompt.registry import DATASET_REGISTRY


@DATASET_REGISTRY.register()
class Caltech101(SplitFileDataset):
    folder = "caltech-101"
    images = "101_ObjectCategories"
    split = "split_zhou_Caltech101.json"

    gigabytes = 0.14
    terms = "CC BY 4.0"
    automatic = True
    parts = (
        Part(
            images,
            (
                Source(
                    "https://data.caltech.edu/records/mzrjq-6wc02/files/caltech-101.zip",
                    "md5:3138e1922a9193bfa496528edbbc45d0",
                ),
                mirror("caltech-101"),
            ),
            marker="Faces",  # the archive's annotations have most of the other classes' folders too
        ),
        split_file(
            split,
            "1hyarUivQE36mY6jSomru6Fjd-JzwcCzN",
            "sha256:52ce83205ff8ff8a1a18119aad6376120ae35c36e783a984bc560cbf10e73fa5",
        ),
    )
