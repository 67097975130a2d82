"""ImageNetV2, matched frequency (Recht et al., 2019): a new test set, in folders named by label."""

from vlprompt.data.sources import Part, Source
from vlprompt.data.wordnet import WordNetDataset, imagenet_names
from vlprompt.registry import DATASET_REGISTRY

URL = "https://huggingface.co/datasets/vaishaal/ImageNetV2/resolve/main/imagenetv2-matched-frequency.tar.gz"


@DATASET_REGISTRY.register()
class ImageNetV2(WordNetDataset):
    folder = "imagenetv2"
    images = "imagenetv2-matched-frequency-format-val"

    gigabytes = 1.3
    parts = (Part(images, (Source(URL),), marker="999"),)

    def names(self) -> dict[str, str]:
        return {str(label): name for label, name in enumerate(imagenet_names().values())}
