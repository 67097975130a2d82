"""ImageNet-R (Hendrycks et al., 2021): renditions of 200 ImageNet classes, scored among those."""

from vlprompt.data.sources import Part, Source, mirror
from vlprompt.data.wordnet import WordNetDataset
from vlprompt.registry import DATASET_REGISTRY

URL = "https://people.eecs.berkeley.edu/~hendrycks/imagenet-r.tar"
CHECKSUM = "md5:a61312130a589d0ca1a8fca1f2bd3337"


@DATASET_REGISTRY.register()
class ImageNetR(WordNetDataset):
    key = "imagenet_r"
    folder = "imagenet-rendition"
    images = "imagenet-r"
    subset = "imagenet_r"

    gigabytes = 2.2
    parts = (Part(images, (Source(URL, CHECKSUM), mirror("imagenet-rendition")), marker="n01443537"),)
