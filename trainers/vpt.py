"""
Visual prompt tuning (Jia et al., 2022, arXiv 2203.12119), as the MaPLe repository applies it to CLIP.

Learned tokens join the image's patches, at the input (shallow) or at every layer down to a depth (deep).
The text is fixed, and is the same for every dataset.
"""

from yacs.config import CfgNode

from vlprompt import TRAINER_REGISTRY, Method, Prompts, Trainer, UserError
from vlprompt.classes import Classes
from vlprompt.model.backbone import Backbone
from vlprompt.model.prompts import DeepPrompts, random_prompts
from vlprompt.model.tokens import Piece


class VPTModel(Method):
    def __init__(self, cfg: CfgNode, clip: Backbone, classes: Classes) -> None:
        super().__init__(cfg, clip, classes)
        if not cfg.N_CTX_VISION:
            raise UserError("VPT has nothing to learn with N_CTX_VISION 0.")
        start = random_prompts(cfg.N_CTX_VISION, clip.image.width)
        clip.image.check_depth(cfg.PROMPT_DEPTH_VISION, "PROMPT_DEPTH_VISION")
        self.vision = DeepPrompts(start, cfg.PROMPT_DEPTH_VISION)

    def sentences(self, classes: Classes) -> list[list[Piece]]:
        return [[f"{self.cfg.CTX_INIT} {name}."] for name in classes.words]

    def image_prompts(self) -> Prompts:
        return self.vision()


@TRAINER_REGISTRY.register()
class VPT(Trainer):
    """Prompts in the image tower alone."""

    module = VPTModel
    defaults = {"N_CTX_VISION": 2, "PROMPT_DEPTH_VISION": 1, "CTX_INIT": "a photo of a"}
