"""
CoOp (Zhou et al., 2022, arXiv 2109.01134).

The words around the class name become learned vectors: one context for all classes, or one for each.
Unlike the official code, a phrase can start class-specific contexts too.
"""

from torch import nn
from yacs.config import CfgNode

from vlprompt import TRAINER_REGISTRY, Method, Prompts, Trainer, UserError
from vlprompt.classes import Classes
from vlprompt.model.backbone import Backbone
from vlprompt.model.context import whole_phrase
from vlprompt.model.prompts import random_prompts
from vlprompt.model.tokens import Piece


class CoOpModel(Method):
    def __init__(self, cfg: CfgNode, clip: Backbone, classes: Classes) -> None:
        super().__init__(cfg, clip, classes)
        if cfg.CLASS_TOKEN_POSITION not in ("end", "middle", "front"):
            raise UserError(f"CLASS_TOKEN_POSITION must be end, middle or front, not {cfg.CLASS_TOKEN_POSITION!r}.")
        ctx, _, self.start = whole_phrase(clip, cfg.CTX_INIT, cfg.N_CTX)
        if cfg.CSC:
            ctx = ctx.repeat(len(classes), 1, 1) if cfg.CTX_INIT else random_prompts(len(classes), *ctx.shape)
        self.ctx = nn.Parameter(ctx)  # [n, W] or [C, n, W]

    def sentences(self, classes: Classes) -> list[list[Piece]]:
        if self.cfg.CSC:
            self.require_own(classes, "With CSC each class has a context of its own")
        n = self.ctx.shape[-2]
        before = {"end": n, "middle": n // 2, "front": 0}[self.cfg.CLASS_TOKEN_POSITION]
        sentences: list[list[Piece]] = []
        for label, name in enumerate(classes.words):
            slots = range(label * n, (label + 1) * n) if self.cfg.CSC else range(n)
            sentences.append([slots, f"{name}."] if before == n else [slots[:before], name, slots[before:], "."])
        return sentences

    def text_prompts(self) -> Prompts:
        return Prompts(self.ctx.flatten(end_dim=-2))


@TRAINER_REGISTRY.register()
class CoOp(Trainer):
    """Learned words around the class name."""

    module = CoOpModel
    defaults = {"N_CTX": 16, "CTX_INIT": "", "CSC": False, "CLASS_TOKEN_POSITION": "end"}
