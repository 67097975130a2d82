"""Food-101 (Bossard et al., 2014): 101 dishes."""

from vlprompt.data.base import SplitFileDataset
from vlprompt.data.sources import Part, Source, mirror, split_file
from vlprompt.registry import DATASET_REGISTRY


@DATASET_REGISTRY.register()
class Food101(SplitFileDataset):
    folder = "food-101"
    images = "images"
    split = "split_zhou_Food101.json"
    template = "a photo of {}, a type of food."

    gigabytes = 5.0
    parts = (
        Part(
            images,
            (
                Source("http://data.vision.ee.ethz.ch/cvl/food-101.tar.gz", "md5:85eeb15f3717b99a5da872d97d918f87"),
                mirror("food101"),
            ),
            marker="apple_pie",
        ),
        split_file(split, "1QK0tGi096I0Ba6kggatX1ee6dJFIcEJl", "git:39557040ee6501bd32aa8b5dfd75f7941a32f0a7"),
    )
