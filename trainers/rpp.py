"""
RPP (Chen et al., 2024, "Revisiting Prompt Pretraining of Vision-Language Models", arXiv 2409.06166).

Below the input layer, the query, key and value of attention each get prompts of their own. A larger frozen CLIP
teaches: the loss is cross-entropy plus KL(teacher || student), both over POMP's sampled classes.

No code or weights are public, so the formulas are reconstructed from the paper's prose. With few classes that loss
lets the class features drift far from CLIP's. Our recipes therefore add PromptSRC's two L1 anchors to the student's
frozen features, clip the gradient, average the last epochs, and correct the scores of the dataset's unseen classes.
`defaults` give the paper's method alone: see docs/rpp.md.
"""

from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from vlprompt import QKV, TRAINER_REGISTRY, Batch, Prompts, UserError
from vlprompt.data.sentences import class_sentences
from vlprompt.model.backbone import Backbone
from vlprompt.model.contrast import LocalContrast
from vlprompt.model.ensemble import ensemble
from vlprompt.model.prompts import random_prompts
from vlprompt.model.unseen import CorrectsUnseen
from vlprompt.trainers.ivlp import IVLP, IVLPModel
from vlprompt.trainers.pomp import SAMPLING, contrast_from


class QKVPrompts(nn.Module):
    """
    The three start equal, where the layer is IVLP's. A query prompt reaches only rows that the next prompted layer
    overwrites, so all but the last have no gradient, and the towers never compute them.
    """

    def __init__(self, start: Tensor, depth: int) -> None:
        super().__init__()
        self.input = nn.Parameter(start)
        deep = random_prompts(depth - 1, *start.shape)
        self.query, self.key, self.value = (nn.Parameter(deep.clone()) for _ in range(3))

    def forward(self) -> Prompts:
        layers = zip(self.query.unbind(), self.key.unbind(), self.value.unbind(), strict=True)
        return Prompts(self.input, [QKV(*layer) for layer in layers])


class RPPModel(CorrectsUnseen, IVLPModel):
    tower_prompts = QKVPrompts

    def prompts_images(self) -> bool:
        return self.clip.image.promptable and super().prompts_images()

    def prepare(self, teacher: Backbone) -> None:
        if self.cfg.TEMPERATURE <= 0:
            raise UserError("TEMPERATURE must be above 0.")
        for name in ("KD_WEIGHT", "TEXT_LOSS_WEIGHT", "IMAGE_LOSS_WEIGHT", "VISION_LR_MULTIPLE"):
            if self.cfg[name] < 0:
                raise UserError(f"{name} must be 0 or more.")
        if not 0 <= self.cfg.AVERAGED_SHARE <= 1:
            raise UserError("AVERAGED_SHARE must be from 0 to 1.")
        if self.cfg.TEACHER and self.cfg.KD_WEIGHT:
            self.teacher_classes = teacher.scale * ensemble(teacher, class_sentences(self.classes, self.cfg))
        if self.cfg.TEXT_LOSS_WEIGHT:
            self.frozen_classes = ensemble(self.clip, class_sentences(self.classes, self.cfg))

    def loss(self, batch: Batch) -> dict[str, Tensor]:
        terms = {"cross_entropy": batch.cross_entropy()}
        if self.cfg.TEACHER and self.cfg.KD_WEIGHT:
            teacher_logits = batch.teacher_features @ self.teacher_classes[batch.class_ids].T
            t = self.cfg.TEMPERATURE
            terms["distillation"] = self.cfg.KD_WEIGHT * t**2 * batch.divergence(teacher_logits, t)
        if weight := self.cfg.TEXT_LOSS_WEIGHT:
            # Sampled classes are followed by each image's own, which would make the mean depend on the processes.
            drawn = slice(-len(batch.labels) if batch.offsets.dim() else None)
            terms["text"] = weight * F.l1_loss(batch.class_features[drawn], self.frozen_classes[batch.class_ids[drawn]])
        if weight := self.cfg.IMAGE_LOSS_WEIGHT:
            terms["image"] = weight * F.l1_loss(batch.image_features, batch.other_features["anchor"])
        return terms


@TRAINER_REGISTRY.register()
class RPP(IVLP):
    """Separate query, key and value prompts, taught by a larger CLIP."""

    module = RPPModel
    model: RPPModel
    defaults = {
        **IVLP.defaults,
        **SAMPLING,
        "N_CTX_TEXT": 4,
        "N_CTX_VISION": 4,
        "PROMPT_DEPTH_TEXT": 12,
        "PROMPT_DEPTH_VISION": 12,
        "TEACHER": "ViT-L/14",
        "KD_WEIGHT": 1.0,
        "TEMPERATURE": 1.0,
        # Not the paper's
        "TEXT_LOSS_WEIGHT": 0.0,
        "IMAGE_LOSS_WEIGHT": 0.0,
        "VISION_LR_MULTIPLE": 1.0,  # the visual prompts' rate, over OPTIM.LR
        "CORRECT_UNSEEN": False,
        "AVERAGED_SHARE": 0.0,  # the final prompts are the mean over this share of the epochs, the last ones
        # The sentences of the teacher and of the text anchor
        "TEMPLATES": "clip60",
        "TEMPLATES_FILE": "",
        "DESCRIPTIONS_FILE": "",
        "WORDNET": False,
    }

    def teacher_name(self) -> str:
        return self.settings.TEACHER if self.settings.KD_WEIGHT else ""

    def other_towers(self) -> dict[str, str]:
        return {"anchor": self.cfg.MODEL.BACKBONE.NAME} if self.settings.IMAGE_LOSS_WEIGHT else {}

    def local_contrast(self) -> LocalContrast | None:
        return contrast_from(self.settings)

    def parameter_groups(self) -> list[dict[str, Any]]:
        (group,), multiple = super().parameter_groups(), self.settings.VISION_LR_MULTIPLE
        if multiple == 1 or self.model.vision is None:
            return [group]
        visual = dict.fromkeys(self.model.vision.parameters())
        others = [parameter for parameter in group["params"] if parameter not in visual]
        return [{"params": others}, {"params": list(visual), "lr": multiple * self.cfg.OPTIM.LR}]

    def prepare(self) -> None:
        super().prepare()
        self.model.measure_bias(self.dataset, self.frozen_features)

    def end_epoch(self, epoch: int) -> None:
        last = self.cfg.OPTIM.MAX_EPOCH
        count = round(self.settings.AVERAGED_SHARE * last)
        if count < 2 or epoch <= last - count:
            return
        sums = self.state.setdefault("mean_prompts", {})
        for name, prompts in self.model.named_parameters():
            sums[name] = sums.get(name, 0) + prompts.detach() / count
        if epoch == last:
            self.model.load_state_dict(sums, strict=False)
