"""
ImageNet-21K (Deng et al., 2009), for pretraining. Its classes are the folders present, named by their first lemma.

The full releases have 21,841 classes (fall 2011) or 19,167 (winter 2021), and no test set. Their processed forms
(Ridnik et al., 2021) have 11,221 and 10,450, and a test set. Any other set of classes gets another name.
"""

from collections.abc import Sequence

from yacs.config import CfgNode

from vlprompt.data.base import Splits
from vlprompt.data.listing import subfolders
from vlprompt.data.wordnet import WordNetDataset, first_lemma, wnids
from vlprompt.errors import UserError, some
from vlprompt.registry import DATASET_REGISTRY

LISTED_RELEASES = ("imagenet22k", "imagenet21k_miil", "imagenet21k_miil_w21")  # timm's names for their classes
WINTER_CLASSES = 19_167  # timm has no list of these


def is_release(folders: Sequence[str]) -> bool:
    return len(folders) == WINTER_CLASSES or any(sorted(folders) == wnids(name) for name in LISTED_RELEASES)


@DATASET_REGISTRY.register()
class ImageNet21K(WordNetDataset):
    key = "imagenet_21k"
    folder = "imagenet21k_resized"
    train_folder = "imagenet21k_train"
    test_folder = "imagenet21k_val"
    terms = "non-commercial research and education, after a login at image-net.org"

    def __init__(self, cfg: CfgNode) -> None:
        super().__init__(cfg)
        folders = subfolders(self.image_dir / self.train_folder)
        if not is_release(folders):
            self.name = f"unknown_21k_release_{len(folders)}_classes"

    def how_to_get(self) -> str:
        return f"Get it from image-net.org. Put the full release's class folders in {self.train_folder} alone."

    def names(self) -> dict[str, str]:
        train = self.image_dir / self.train_folder
        self.require(train)
        folders = subfolders(train)
        if unknown := sorted(set(folders) - set(wnids("imagenet22k"))):
            raise UserError(f"{train} has folders that are not ImageNet-21K classes: {some(unknown)}.")
        return {wnid: first_lemma(wnid) for wnid in folders}

    def sample(self, shots: int, seed: int) -> Splits:
        if (self.image_dir / self.test_folder).exists():
            return super().sample(shots, seed)
        return Splits(*self.draw(self.image_dir / self.train_folder, self.names(), shots, seed), test=[])
