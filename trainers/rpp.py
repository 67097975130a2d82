"""
RPP (Chen et al., 2024, "Revisiting Prompt Pretraining of Vision-Language Models", arXiv 2409.06166).

Below the input layer, the query, key and value of attention each get prompts of their own. A larger frozen CLIP
teaches: the loss is cross-entropy plus KL(teacher || student), both over POMP's sampled classes.

No code or weights are public. The formulas are reconstructed from the paper's prose, and the teacher, the weight,
the temperature and the schedule are our choices: see docs/methods.md.
"""

from torch import Tensor, nn

from vlprompt import QKV, TRAINER_REGISTRY, Batch, Prompts, UserError
from vlprompt.data.sentences import class_sentences
from vlprompt.model.backbone import Backbone
from vlprompt.model.contrast import LocalContrast
from vlprompt.model.ensemble import ensemble
from vlprompt.model.prompts import random_prompts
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


class RPPModel(IVLPModel):
    tower_prompts = QKVPrompts

    def prompts_images(self) -> bool:
        return self.clip.image.promptable and super().prompts_images()

    def prepare(self, teacher: Backbone) -> None:
        if self.cfg.TEMPERATURE <= 0:
            raise UserError("TEMPERATURE must be above 0.")
        if self.cfg.TEACHER and self.cfg.KD_WEIGHT:
            self.teacher_classes = teacher.scale * ensemble(teacher, class_sentences(self.classes, self.cfg))

    def loss(self, batch: Batch) -> dict[str, Tensor]:
        terms = {"cross_entropy": batch.cross_entropy()}
        if self.cfg.TEACHER and self.cfg.KD_WEIGHT:
            teacher_logits = batch.teacher_features @ self.teacher_classes[batch.class_ids].T
            t = self.cfg.TEMPERATURE
            terms["distillation"] = self.cfg.KD_WEIGHT * t**2 * batch.divergence(teacher_logits, t)
        return terms


@TRAINER_REGISTRY.register()
class RPP(IVLP):
    """Separate query, key and value prompts, taught by a larger CLIP."""

    module = RPPModel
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
        # The teacher's sentences
        "TEMPLATES": "clip60",
        "TEMPLATES_FILE": "",
        "DESCRIPTIONS_FILE": "",
        "WORDNET": False,
    }

    def teacher_name(self) -> str:
        return self.settings.TEACHER if self.settings.KD_WEIGHT else ""

    def local_contrast(self) -> LocalContrast | None:
        return contrast_from(self.settings)
