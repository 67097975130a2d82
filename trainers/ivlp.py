"""
Independent vision-language prompting, the baseline of MaPLe (Khattak et al., 2023, arXiv 2210.03117).

Each tower has deep prompts of its own. With N_CTX_VISION or PROMPT_DEPTH_VISION 0, only the text is prompted.
"""

from collections.abc import Callable

from torch import Tensor, nn
from yacs.config import CfgNode

from vlprompt import TRAINER_REGISTRY, Method, Prompts, Trainer
from vlprompt.classes import Classes
from vlprompt.model.backbone import Backbone
from vlprompt.model.context import start_of_phrase
from vlprompt.model.prompts import DeepPrompts, random_prompts
from vlprompt.model.tokens import Piece


class IVLPModel(Method):
    tower_prompts: Callable[[Tensor, int], nn.Module] = DeepPrompts

    def __init__(self, cfg: CfgNode, clip: Backbone, classes: Classes) -> None:
        super().__init__(cfg, clip, classes)
        ctx, self.before_name, self.start = start_of_phrase(clip, cfg.CTX_INIT, cfg.N_CTX_TEXT)
        clip.text.check_depth(cfg.PROMPT_DEPTH_TEXT, "PROMPT_DEPTH_TEXT")
        self.text = self.tower_prompts(ctx, cfg.PROMPT_DEPTH_TEXT)
        self.vision = None
        if self.prompts_images():
            start = random_prompts(cfg.N_CTX_VISION, clip.image.width)
            clip.image.check_depth(cfg.PROMPT_DEPTH_VISION, "PROMPT_DEPTH_VISION")
            self.vision = self.tower_prompts(start, cfg.PROMPT_DEPTH_VISION)

    def prompts_images(self) -> bool:
        return bool(self.cfg.N_CTX_VISION and self.cfg.PROMPT_DEPTH_VISION)

    def sentences(self, classes: Classes) -> list[list[Piece]]:
        return [[*self.before_name, f"{name}."] for name in classes.words]

    def text_prompts(self) -> Prompts:
        return self.text()

    def image_prompts(self) -> Prompts | None:
        return None if self.vision is None else self.vision()


@TRAINER_REGISTRY.register()
class IVLP(Trainer):
    """Independent deep prompts in both towers."""

    module = IVLPModel
    defaults = {
        "N_CTX_TEXT": 2,
        "N_CTX_VISION": 2,
        "PROMPT_DEPTH_TEXT": 9,
        "PROMPT_DEPTH_VISION": 9,
        "CTX_INIT": "a photo of a",
    }
