"""
CoPrompt (Roy and Etemad, 2024, arXiv 2306.01195).

MaPLe with an adapter after each tower. Cosine distances hold its features near frozen CLIP's of perturbed inputs:
another view of each image, and a description of each class, drawn anew at every step.

The descriptions are yours to name in DESCRIPTIONS_FILE; the official ones are in that repository's gpt_file folder.
Unlike there, classes may have different numbers of them, and templates can stand in for them.
"""

from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from yacs.config import CfgNode

from vlprompt import TRAINER_REGISTRY, Batch, Trainer, UserError
from vlprompt.classes import Classes
from vlprompt.data.sentences import class_sentences
from vlprompt.model.backbone import Backbone
from vlprompt.model.ensemble import sentence_features
from vlprompt.model.tokens import Text
from vlprompt.trainers.clip_adapter import Adapter
from vlprompt.trainers.maple import MaPLe, MaPLeModel

SOURCES = {"DESCRIPTIONS_FILE": "", "WORDNET": False, "TEMPLATES_FILE": "", "TEMPLATES": ""}


class CoPromptModel(MaPLeModel):
    def __init__(self, cfg: CfgNode, clip: Backbone, classes: Classes) -> None:
        super().__init__(cfg, clip, classes)
        self.image_adapter = Adapter(clip.width, cfg.IMAGE_RATIO)
        self.text_adapter = Adapter(clip.width, cfg.TEXT_RATIO)

    def image_features(self, images: Tensor) -> Tensor:
        return self.image_adapter(super().image_features(images))

    def class_features(self, text: Text, images: Tensor | None = None) -> Tensor:
        return self.text_adapter(super().class_features(text))

    def prepare(self, teacher: Backbone) -> None:
        if not any(self.cfg[source] for source in SOURCES):
            raise UserError(
                "CoPrompt needs descriptions of the classes. Set TRAINER.COPROMPT.DESCRIPTIONS_FILE to a JSON file of "
                "them, as in github.com/ShuvenduRoy/CoPrompt's gpt_file, or TRAINER.COPROMPT.TEMPLATES to clip80."
            )
        features = list(sentence_features(teacher, class_sentences(self.classes, self.cfg)))
        self.described = torch.cat(features)  # all of the first class's, then all of the next's
        self.counts = torch.tensor([len(each) for each in features], device=teacher.device)
        self.firsts = self.counts.cumsum(0) - self.counts

    def loss(self, batch: Batch) -> dict[str, Tensor]:
        drawn = self.firsts + torch.randint(2**30, (), device=self.counts.device) % self.counts
        described = self.described[drawn[batch.class_ids]]
        return {
            "cross_entropy": batch.cross_entropy(),
            "text": self.cfg.W * (1 - F.cosine_similarity(batch.class_features, described).mean()),
            "image": self.cfg.W * (1 - F.cosine_similarity(batch.image_features, batch.teacher_features).mean()),
        }


@TRAINER_REGISTRY.register()
class CoPrompt(Trainer):
    """MaPLe with adapters, held near frozen CLIP's features of descriptions and of other views."""

    module = CoPromptModel
    defaults = {**MaPLe.defaults, "W": 1.0, "IMAGE_RATIO": 0.1, "TEXT_RATIO": 0.2, **SOURCES}

    def teacher_name(self) -> str:
        return self.cfg.MODEL.BACKBONE.NAME

    def forward(self, inputs: Any) -> dict[str, Tensor]:
        """Of each image's K_TRANSFORMS views, the prompted tower sees the first, and the frozen one's is the last."""
        views = self.cfg.DATALOADER.K_TRANSFORMS
        images, labels, taught = inputs.images[::views], inputs.labels[::views], inputs.teacher_features
        return super().forward(
            replace(inputs, images=images, labels=labels, teacher_features=taught[views - 1 :: views])
        )
