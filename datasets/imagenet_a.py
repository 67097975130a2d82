"""ImageNet-A (Hendrycks et al., 2021): hard photographs of 200 ImageNet classes, scored among those."""

from vlprompt.data.sources import Part, Source, mirror
from vlprompt.data.wordnet import WordNetDataset
from vlprompt.registry import DATASET_REGISTRY

URL = "https://people.eecs.berkeley.edu/~hendrycks/imagenet-a.tar"
CHECKSUM = "md5:c3e55429088dc681f30d81f4726b6595"


@DATASET_REGISTRY.register()
class ImageNetA(WordNetDataset):
    key = "imagenet_a"
    folder = "imagenet-adversarial"
    images = "imagenet-a"
    subset = "imagenet_a"

    gigabytes = 0.7
    parts = (Part(images, (Source(URL, CHECKSUM), mirror("imagenet-adversarial")), marker="n01498041"),)
