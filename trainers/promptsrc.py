"""
PromptSRC (Khattak et al., 2023, arXiv 2307.06948).

IVLP, held near frozen CLIP by losses on its text features, image features and logits. The final prompts are a
Gaussian-weighted mean over epochs.
"""

import torch
import torch.nn.functional as F
from open_clip import OPENAI_IMAGENET_TEMPLATES
from torch import Tensor

from vlprompt import TRAINER_REGISTRY, Batch, UserError
from vlprompt.model.backbone import Backbone
from vlprompt.model.ensemble import ensemble
from vlprompt.trainers.ivlp import IVLP, IVLPModel


class PromptSRCModel(IVLPModel):
    def prepare(self, teacher: Backbone) -> None:
        if self.cfg.GPA_STD <= 0:
            raise UserError("GPA_STD must be above 0.")
        templates = [template("{}") for template in OPENAI_IMAGENET_TEMPLATES[:60]]
        self.frozen_classes = ensemble(teacher, self.classes.fill(templates), normalize_each=False)

    def loss(self, batch: Batch) -> dict[str, Tensor]:
        frozen_classes, frozen_images = self.frozen_classes[batch.class_ids], batch.teacher_features
        return {
            "cross_entropy": batch.cross_entropy(),
            "text": self.cfg.TEXT_LOSS_WEIGHT * F.l1_loss(batch.class_features, frozen_classes),
            "image": self.cfg.IMAGE_LOSS_WEIGHT * F.l1_loss(batch.image_features, frozen_images),
            "logits": batch.divergence(self.clip.scale * frozen_images @ frozen_classes.T) / len(frozen_classes),
        }


@TRAINER_REGISTRY.register()
class PromptSRC(IVLP):
    """IVLP, regularised towards frozen CLIP."""

    module = PromptSRCModel
    defaults = {
        **IVLP.defaults,
        "N_CTX_TEXT": 4,
        "N_CTX_VISION": 4,
        "TEXT_LOSS_WEIGHT": 25.0,
        "IMAGE_LOSS_WEIGHT": 10.0,
        "GPA_MEAN": 15.0,
        "GPA_STD": 1.0,
    }

    def teacher_name(self) -> str:
        return self.cfg.MODEL.BACKBONE.NAME

    def end_epoch(self, epoch: int) -> None:
        epochs = torch.arange(1, self.cfg.OPTIM.MAX_EPOCH + 1, dtype=torch.float64)
        weights = (-0.5 * ((epochs - self.settings.GPA_MEAN) / self.settings.GPA_STD) ** 2).softmax(0)
        for name, prompts in self.model.learned().items():
            self.state[name] = self.state.get(name, 0) + weights[epoch - 1].item() * prompts
        if epoch == len(epochs):
            self.model.load_state_dict(self.state)
