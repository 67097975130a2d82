"""EuroSAT (Helber et al., 2019): 10 kinds of land use, seen from a satellite."""

from vlprompt.data.base import SplitFileDataset
from vlprompt.data.sources import Part, Source, mirror, split_file
from vlprompt.registry import DATASET_REGISTRY


@DATASET_REGISTRY.register()
class EuroSAT(SplitFileDataset):
    folder = "eurosat"
    images = "2750"
    split = "split_zhou_EuroSAT.json"
    template = "a centered satellite photo of {}."

    gigabytes = 0.09
    terms = "MIT, with the Copernicus Sentinel data terms"
    automatic = True
    parts = (
        Part(
            images,
            (
                Source(
                    "https://huggingface.co/datasets/torchgeo/eurosat/resolve/c877bcd43f099cd0196738f714544e355477f3fd/EuroSAT.zip",
                    "md5:c8fa014336c82ac7804f0398fcb19387",
                ),
                mirror("eurosat"),
            ),
            marker="AnnualCrop",
        ),
        split_file(
            split,
            "1Ip7yaCWFi0eaOFUGga0lUdVi_DDQth1o",
            "sha256:541503a77d0b26b735d85ec7a3e672804fe0aa466c2e5f07da772cc6c0af8ad2",
        ),
    )
