"""ImageNet, ILSVRC2012 (Russakovsky et al., 2015). Its `val` folder is the test set."""

from vlprompt.data.wordnet import WordNetDataset
from vlprompt.errors import command_line
from vlprompt.registry import DATASET_REGISTRY


@DATASET_REGISTRY.register()
class ImageNet(WordNetDataset):
    folder = "imagenet"
    images = "images"
    train_folder = "train"
    test_folder = "val"

    gigabytes = 155
    terms = "non-commercial research and education, after a login at image-net.org"

    def how_to_get(self) -> str:
        arrange = command_line("data", "download", "imagenet", "--root", self.cfg.DATASET.ROOT, "--from", "FOLDER")
        return f"Get the ILSVRC2012 tars and devkit from image-net.org. {arrange} arranges them, or a flat val folder."
