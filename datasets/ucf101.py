"""UCF101 (Soomro et al., 2012): the middle frames of videos of 101 actions."""

from vlprompt.data.base import SplitFileDataset
from vlprompt.data.sources import Part, drive, mirror, split_file
from vlprompt.registry import DATASET_REGISTRY


@DATASET_REGISTRY.register()
class UCF101(SplitFileDataset):
    folder = "ucf101"
    images = "UCF-101-midframes"
    split = "split_zhou_UCF101.json"
    template = "a photo of a person doing {}."

    gigabytes = 0.14
    parts = (
        Part(
            images,
            (
                mirror("ucf101", "sha256:2fe1bd40e64408d02ff173badf744da557033ae6c75dd4ea51519366551f3ae6"),
                drive("10Jqome3vtUA2keJkNanAiFpgbyC9Hc2O"),
            ),
            marker="Apply_Eye_Makeup",
        ),
        split_file(
            split,
            "1I0S0q91hJfsV9Gf4xDIjgDq4AqBNJb1y",
            "sha256:d78cb834f7c5792ceaff2c5ee2d7c76a9e4086e48a3a6b01232989d29cbefdd8",
        ),
    )
