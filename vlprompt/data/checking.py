"""Checks that a dataset on disk is whole."""

from pathlib import Path
from typing import NamedTuple

from vlprompt.data.base import DatasetBase
from vlprompt.errors import UserError, some


class Counts(NamedTuple):
    classes: int
    train: int
    val: int
    test: int

    def __str__(self) -> str:
        return f"{self.classes:,} classes; {self.train:,} train, {self.val:,} val, {self.test:,} test"


# The table of datasets in CoOp's paper (arXiv 2109.01134). ImageNet's validation folder is its test set.
PUBLISHED_COUNTS = {
    "imagenet": Counts(1000, 1_281_167, 0, 50_000),
    "caltech101": Counts(100, 4128, 1649, 2465),
    "oxford_pets": Counts(37, 2944, 736, 3669),
    "stanford_cars": Counts(196, 6509, 1635, 8041),
    "oxford_flowers": Counts(102, 4093, 1633, 2463),
    "food101": Counts(101, 50_500, 20_200, 30_300),
    "fgvc_aircraft": Counts(100, 3334, 3333, 3333),
    "sun397": Counts(397, 15_880, 3970, 19_850),
    "dtd": Counts(47, 2820, 1128, 1692),
    "eurosat": Counts(10, 13_500, 5400, 8100),
    "ucf101": Counts(101, 7639, 1898, 3783),
    "imagenetv2": Counts(1000, 0, 0, 10_000),
    "imagenet_sketch": Counts(1000, 0, 0, 50_889),
    "imagenet_a": Counts(200, 0, 0, 7500),
    "imagenet_r": Counts(200, 0, 0, 30_000),
}


def check(dataset: DatasetBase) -> str:
    """The counts of an unsampled dataset. Raises UserError if they are not as published, or images are missing."""
    key, where = dataset.key, dataset.image_dir
    counts = Counts(dataset.num_classes, len(dataset.train_x), len(dataset.val), len(dataset.test))
    published = PUBLISHED_COUNTS.get(key, counts)
    if counts != published and counts == published._replace(train=0):
        raise UserError(f"{key} can be scored, but has no training images. Expected: {dataset.layout()}.")
    if counts != published:
        raise UserError(
            f"{key} in {dataset.directory} has {counts}, and the published dataset has {published}. "
            "Its results are not comparable with the papers'. Move it away, and get it again."
        )
    if dataset.name != dataset.name_in(dataset.cfg):
        raise UserError(f"{key} in {where} is no known release, so results call it {dataset.name}. It has {counts}.")
    items = [*dataset.train_x, *dataset.val, *dataset.test]
    if missing := [dataset.relative(item) for item in items if not Path(item.impath).is_file()]:
        raise UserError(f"{key} lacks {len(missing):,} of its images in {where}: {some(missing, 3)}.")
    return f"{key}: {counts}"
