"""
ProGrad (Zhu et al., 2023, arXiv 2205.14865).

CoOp, whose gradient loses its component against the gradient of KL(zero-shot CLIP || prompted CLIP) at every step
where the two conflict. That divergence is never minimised itself, and the logged loss is the cross-entropy.

As in the official code, the context starts as zeros followed by one token for each word before TEMPLATE's class name.
So where punctuation adds a token, the last token stays frozen. We leave out its random and class-specific contexts.
"""

from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn
from yacs.config import CfgNode

from vlprompt import TRAINER_REGISTRY, Batch, Method, Prompts, Trainer, UserError
from vlprompt.classes import Classes
from vlprompt.model.backbone import Backbone
from vlprompt.model.tokens import Piece


class ProGradModel(Method):
    start = "the template"

    def __init__(self, cfg: CfgNode, clip: Backbone, classes: Classes) -> None:
        super().__init__(cfg, clip, classes)
        phrase, placeholder, self.after_name = cfg.TEMPLATE.partition("{}")
        tokens, words = clip.tokenizer.encode(phrase), len(phrase.split())
        if not placeholder or not words:
            raise UserError(
                f"ProGrad's TEMPLATE needs words and then {{}}, as in 'a photo of a {{}}.': {cfg.TEMPLATE!r}"
            )
        if not words <= cfg.N_CTX < clip.tokenizer.context_length:
            most = clip.tokenizer.context_length - 1
            raise UserError(
                f"N_CTX must be from {words}, the words before TEMPLATE's {{}}, to {most}, not {cfg.N_CTX}."
            )
        if cfg.T <= 0:
            raise UserError("ProGrad's temperature T must be above 0.")
        self.frozen_tokens = tokens[words:]
        self.ctx = nn.Parameter(F.pad(clip.text.embed(tokens[:words]), (0, 0, cfg.N_CTX - words, 0)))

    def sentences(self, classes: Classes) -> list[list[Piece]]:
        return [[range(len(self.ctx)), self.frozen_tokens, name + self.after_name] for name in classes.words]

    def text_prompts(self) -> Prompts:
        return Prompts(self.ctx)

    def prepare(self, teacher: Backbone) -> None:
        self.written = F.normalize(teacher.encode_sentences(self.classes.sentences(self.cfg.TEMPLATE)), dim=-1)

    def loss(self, batch: Batch) -> dict[str, Tensor]:
        zero_shot = self.clip.scale * batch.image_features @ self.written[batch.class_ids].T
        return {"cross_entropy": batch.cross_entropy(), "divergence": batch.divergence(zero_shot, self.cfg.T)}


@TRAINER_REGISTRY.register()
class ProGrad(Trainer):
    """CoOp, with no step that moves against zero-shot CLIP."""

    module = ProGradModel
    defaults = {"N_CTX": 16, "TEMPLATE": "a photo of a {}.", "LAMBDA": 1.0, "T": 1.0}
    model: ProGradModel

    def step(self, inputs: Any) -> dict[str, Tensor]:
        figures = self.forward(inputs)
        general = F.normalize(self._gradient(figures["divergence"] * inputs.share), dim=0)
        gradient = self._gradient(figures["cross_entropy"] * inputs.share)
        gradient -= self.settings.LAMBDA * (gradient @ general).clamp(max=0) * general
        return {**figures, "loss": figures["cross_entropy"], "gradient_norm": self.update()}

    def _gradient(self, loss: Tensor) -> Tensor:
        """A flat view of the context's `grad` after `backward`. The graph is kept, so one forward pass serves twice."""
        stand_in = loss.detach().requires_grad_()
        stand_in.register_hook(lambda scale: loss.backward(scale, retain_graph=True))
        self.backward(stand_in)
        assert self.model.ctx.grad is not None
        return self.model.ctx.grad.view(-1)
