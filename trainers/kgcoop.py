"""
KgCoOp (Yao et al., 2023, arXiv 2303.13283).

CoOp, plus the mean cosine distance between its class features and those of the hand-written prompts.
Those come from TEMPLATE, or if it is empty from the dataset's zero-shot template.
"""

import torch.nn.functional as F
from torch import Tensor

from vlprompt import TRAINER_REGISTRY, Batch
from vlprompt.model.backbone import Backbone
from vlprompt.trainers.coop import CoOp, CoOpModel


class KgCoOpModel(CoOpModel):
    def prepare(self, teacher: Backbone) -> None:
        self.written = teacher.encode_sentences(self.classes.sentences(self.cfg.TEMPLATE))

    def loss(self, batch: Batch) -> dict[str, Tensor]:
        distance = 1 - F.cosine_similarity(batch.class_features, self.written[batch.class_ids]).mean()
        return {"cross_entropy": batch.cross_entropy(), "knowledge": self.cfg.W * distance}


@TRAINER_REGISTRY.register()
class KgCoOp(CoOp):
    """CoOp, held near the hand-written prompts."""

    module = KgCoOpModel
    defaults = {**CoOp.defaults, "N_CTX": 4, "CTX_INIT": "a photo of a", "W": 8.0, "TEMPLATE": ""}
    recipe = {"OPTIM.MAX_EPOCH": 100}
