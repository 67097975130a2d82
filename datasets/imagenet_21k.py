"""
ImageNet-21K (Deng et al., 2009), for pretraining. Its classes are the folders present, named by their first lemma.

The processed release (Ridnik et al., 2021) has 10,450 classes and a test set. The full release has 21,841 and none.
"""

from vlprompt.data.base import Splits
from vlprompt.data.listing import subfolders
from vlprompt.data.wordnet import WordNetDataset, first_lemma, wnids
from vlprompt.errors import UserError, some
from vlprompt.registry import DATASET_REGISTRY


@DATASET_REGISTRY.register()
class ImageNet21K(WordNetDataset):
    key = "imagenet_21k"
    folder = "imagenet21k_resized"
    train_folder = "imagenet21k_train"
    test_folder = "imagenet21k_val"
    terms = "non-commercial research and education, after a login at image-net.org"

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
