"""ImageNet-Sketch (Wang et al., 2019): sketches of ImageNet's classes."""

from vlprompt.data.sources import Part, Source
from vlprompt.data.wordnet import WordNetDataset
from vlprompt.registry import DATASET_REGISTRY


@DATASET_REGISTRY.register()
class ImageNetSketch(WordNetDataset):
    key = "imagenet_sketch"
    folder = "imagenet-sketch"
    images = "images"

    gigabytes = 7.6
    parts = (
        Part(
            images,
            (Source("https://huggingface.co/datasets/songweig/imagenet_sketch/resolve/main/data/ImageNet-Sketch.zip"),),
            marker="n01440764",
        ),
    )
