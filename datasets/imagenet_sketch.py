"""ImageNet-Sketch (Wang et al., 2019): sketches of ImageNet's classes."""

from vlprompt.data.sources import Part, Source, mirror
from vlprompt.data.wordnet import WordNetDataset
from vlprompt.registry import DATASET_REGISTRY

URL = "https://huggingface.co/datasets/songweig/imagenet_sketch/resolve/main/data/ImageNet-Sketch.zip"
CHECKSUM = "sha256:4d3ce6b82a7c48aabf14aeac105eb533e75707f152cc858f55bfc022031a72ed"


@DATASET_REGISTRY.register()
class ImageNetSketch(WordNetDataset):
    key = "imagenet_sketch"
    folder = "imagenet-sketch"
    images = "images"

    gigabytes = 7.6
    parts = (Part(images, (Source(URL, CHECKSUM), mirror("imagenet-sketch")), marker="n01440764"),)
