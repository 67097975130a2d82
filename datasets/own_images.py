"""The user's own folder or CSV file, at DATASET.SOURCE. Passing its path for a dataset's name selects this."""

import os
from pathlib import Path

from yacs.config import CfgNode

from vlprompt.data.base import DatasetBase, Splits
from vlprompt.data.manifests import SourceOptions
from vlprompt.data.own import hold_out, read_source
from vlprompt.errors import UserError
from vlprompt.registry import DATASET_REGISTRY


@DATASET_REGISTRY.register()
class OwnImages(DatasetBase):
    key = "own_images"
    terms = "your own"

    @classmethod
    def name_in(cls, cfg: CfgNode) -> str:
        """Never a benchmark's name, or its results would be taken for that benchmark's."""
        source = Path(cfg.DATASET.SOURCE)
        is_file = source.suffix.lower() in (".csv", ".tsv", ".txt", ".json", ".jsonl")
        name = (source.stem if is_file else source.name).lstrip(".")
        return f"own_{name}" if name in DATASET_REGISTRY else name

    def given(self, training: bool = True) -> Splits:
        """As the user has split them, if at all. Only `training` needs two classes, each with a training image."""
        if not self.cfg.DATASET.SOURCE:
            raise UserError("Give the path of your folder or CSV file as the dataset, or set DATASET.SOURCE.")
        source = Path(os.path.abspath(self.cfg.DATASET.SOURCE))  # noqa: PTH100  (links stay as they are)
        self.directory = source if source.is_dir() else source.parent
        options = SourceOptions(*(self.cfg.DATASET[field.upper()] for field in SourceOptions._fields))
        return read_source(source, options, training=training)

    def read(self) -> Splits:
        """Missing splits are held out of the training images, the same for every seed, in CoOp's 50:20:30."""
        train, val, test = self.given()
        if not test and val:
            val, test = [], val
        if not test:
            train, test = hold_out(train, 0.3)
        if not val:
            train, val = hold_out(train, 2 / 7)
        return Splits(train, val, test)
