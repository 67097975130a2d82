"""SUN397 (Xiao et al., 2010): 397 scenes. Its authors' address no longer answers."""

from vlprompt.data.base import SplitFileDataset
from vlprompt.data.sources import Part, mirror, split_file
from vlprompt.registry import DATASET_REGISTRY


@DATASET_REGISTRY.register()
class SUN397(SplitFileDataset):
    folder = "sun397"
    images = "SUN397"
    split = "split_zhou_SUN397.json"

    gigabytes = 39
    parts = (
        Part(
            images,
            (mirror("sun397", "sha256:ce6dee6685c9f1d592c8297e193dde885aa9c50d008fd998a38ccc57a3dda722"),),
            marker="a",
        ),
        split_file(split, "1y2RD81BYuiyvebdN-JymPfyWYcd8_MUq", "git:8d5725db8f70bcf02245665304f863e68f96a24c"),
    )
