"""Oxford Flowers (Nilsback and Zisserman, 2008): 102 species."""

from vlprompt.data.base import SplitFileDataset
from vlprompt.data.sources import Part, Source, mirror, split_file
from vlprompt.registry import DATASET_REGISTRY


@DATASET_REGISTRY.register()
class OxfordFlowers(SplitFileDataset):
    key = "oxford_flowers"
    folder = "oxford_flowers"
    images = "jpg"
    split = "split_zhou_OxfordFlowers.json"
    template = "a photo of a {}, a type of flower."

    gigabytes = 0.35
    parts = (
        Part(
            images,
            (
                Source(
                    "https://www.robots.ox.ac.uk/~vgg/data/flowers/102/102flowers.tgz",
                    "md5:52808999861908f626f3c1f4e79d11fa",
                ),
                mirror("oxford_flowers"),
            ),
            marker="image_00001.jpg",
        ),
        split_file(
            split,
            "1Pp0sRXzZFZq15zVOzKjKBu4A9i01nozT",
            "sha256:2f50c42fc1a17ca13c271cb4269b1347bdb43d2be672e34f74a4e4cbfbcca794",
        ),
    )
