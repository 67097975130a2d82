"""ImageNetV2, matched frequency (Recht et al., 2019): a new test set, in folders named by label."""

from vlprompt.data.sources import Part, Source, mirror
from vlprompt.data.wordnet import WordNetDataset, imagenet_names
from vlprompt.registry import DATASET_REGISTRY

URL = "https://huggingface.co/datasets/vaishaal/ImageNetV2/resolve/d626240be2538720e83103a0e1178d24aca8b12c/imagenetv2-matched-frequency.tar.gz"
CHECKSUM = "sha256:f0c37fdf925916b19ea1323cd9a2208cdb6959ba2c32eef2a7fc393835c9ca7c"


@DATASET_REGISTRY.register()
class ImageNetV2(WordNetDataset):
    folder = "imagenetv2"
    images = "imagenetv2-matched-frequency-format-val"

    gigabytes = 1.3
    parts = (Part(images, (Source(URL, CHECKSUM), mirror("imagenetv2")), marker="999"),)

    def names(self) -> dict[str, str]:
        return {str(label): name for label, name in enumerate(imagenet_names().values())}
