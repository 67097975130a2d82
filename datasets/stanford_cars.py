"""Stanford Cars (Krause et al., 2013): 196 models. Its authors' address no longer answers."""

from vlprompt.data.base import SplitFileDataset
from vlprompt.data.sources import Part, mirror, split_file
from vlprompt.registry import DATASET_REGISTRY


@DATASET_REGISTRY.register()
class StanfordCars(SplitFileDataset):
    key = "stanford_cars"
    folder = "stanford_cars"
    split = "split_zhou_StanfordCars.json"

    gigabytes = 2.0
    parts = (
        Part(
            "",
            (mirror("stanford_cars", "sha256:50812812f33534ef2906b992762f96e8a5bb57b0eedc53800e91b7ed599abf8e"),),
            marker="cars_train",
        ),
        split_file(
            split,
            "1ObCFbaAgVu0I-k_Au-gIUcefirdAuizT",
            "sha256:40acee7aa65c8e4727a32d90e884b7c3f8960b523422317e163f7af65432959d",
        ),
    )
