"""Describable Textures (Cimpoi et al., 2014): 47 textures."""

from vlprompt.data.base import SplitFileDataset
from vlprompt.data.sources import Part, Source, mirror, split_file
from vlprompt.registry import DATASET_REGISTRY


@DATASET_REGISTRY.register()
class DescribableTextures(SplitFileDataset):
    key = "dtd"
    folder = "dtd"
    images = "images"
    split = "split_zhou_DescribableTextures.json"
    template = "{} texture."

    gigabytes = 0.63
    parts = (
        Part(
            images,
            (
                Source(
                    "https://www.robots.ox.ac.uk/~vgg/data/dtd/download/dtd-r1.0.1.tar.gz",
                    "md5:fff73e5086ae6bdbea199a49dfb8a4c1",
                ),
                mirror("dtd"),
            ),
            marker="banded",
        ),
        split_file(
            split,
            "1u3_QfB467jqHgNXC00UIzbLZRQCg2S7x",
            "sha256:f26ebeccd2b58e68d70f07a0dc39fe49bf7b69024bac34396b954dfd87969c38",
        ),
    )
