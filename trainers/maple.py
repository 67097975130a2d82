"""
MaPLe (Khattak et al., 2023, arXiv 2210.03117).

The text tower has deep prompts, and each layer's visual prompts are a linear map of that layer's text prompts.
As in the official code, the maps of the deep layers start as copies of one.
"""

from copy import deepcopy

from torch import nn
from yacs.config import CfgNode

from vlprompt import TRAINER_REGISTRY, Method, Prompts, Trainer
from vlprompt.classes import Classes
from vlprompt.model.backbone import Backbone
from vlprompt.model.context import start_of_phrase
from vlprompt.model.prompts import DeepPrompts
from vlprompt.model.tokens import Piece


class MaPLeModel(Method):
    def __init__(self, cfg: CfgNode, clip: Backbone, classes: Classes) -> None:
        super().__init__(cfg, clip, classes)
        first, deeper = (nn.Linear(clip.text.width, clip.image.width) for _ in range(2))
        for tower in (clip.text, clip.image):
            tower.check_depth(cfg.PROMPT_DEPTH, "PROMPT_DEPTH")
        ctx, self.before_name, self.start = start_of_phrase(clip, cfg.CTX_INIT, cfg.N_CTX)
        self.text = DeepPrompts(ctx, cfg.PROMPT_DEPTH)
        self.couplings = nn.ModuleList([first, *(deepcopy(deeper) for _ in range(cfg.PROMPT_DEPTH - 1))])

    def sentences(self, classes: Classes) -> list[list[Piece]]:
        return [[*self.before_name, f"{name}."] for name in classes.words]

    def text_prompts(self) -> Prompts:
        return self.text()

    def image_prompts(self) -> Prompts:
        layers = [self.text.input, *self.text.deep.unbind()]
        first, *deep = (couple(prompts) for couple, prompts in zip(self.couplings, layers, strict=True))
        return Prompts(first, deep)


@TRAINER_REGISTRY.register()
class MaPLe(Trainer):
    """Deep text prompts, mapped into the image tower."""

    module = MaPLeModel
    defaults = {"N_CTX": 2, "PROMPT_DEPTH": 9, "CTX_INIT": "a photo of a"}
