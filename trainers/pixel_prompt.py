"""
Pixel prompts (Bahng et al., 2022, "Exploring Visual Prompts for Adapting Large-Scale Models", arXiv 2203.17274).

One learned frame is added to every normalised image, so any image tower will do. The text is fixed. The rate rises
for WARMUP_STEPS steps and then follows a cosine at every step, whatever OPTIM says of the schedule.

The official code keeps its best epoch on the test images, and we keep the last. We leave out its patch prompts.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from yacs.config import CfgNode

from vlprompt import TRAINER_REGISTRY, Method, Trainer, UserError
from vlprompt.classes import Classes
from vlprompt.data.templates import check_template
from vlprompt.model.backbone import Backbone
from vlprompt.model.tokens import Piece


class PixelPromptModel(Method):
    def __init__(self, cfg: CfgNode, clip: Backbone, classes: Classes) -> None:
        super().__init__(cfg, clip, classes)
        (height, width), size = clip.transform(photos=False).size, cfg.PROMPT_SIZE
        if not 1 <= size <= min(height, width) // 2:
            raise UserError(f"PROMPT_SIZE is {size}, but this backbone's images allow 1 to {min(height, width) // 2}.")
        check_template(cfg.TEMPLATE, "TEMPLATE")
        self.top_and_bottom = nn.Parameter(torch.randn(2, 3, size, width))
        self.left_and_right = nn.Parameter(torch.randn(2, 3, height - 2 * size, size))

    def sentences(self, classes: Classes) -> list[list[Piece]]:
        return [[self.cfg.TEMPLATE.replace("{}", name.replace("-", " "))] for name in classes.words]

    def image_features(self, images: Tensor) -> Tensor:
        (top, bottom), (left, right) = self.top_and_bottom.unbind(), self.left_and_right.unbind()
        middle = torch.cat([F.pad(left, (0, top.shape[-1] - 2 * left.shape[-1])), right], dim=-1)
        return super().image_features(images + torch.cat([top, middle, bottom], dim=-2))


@TRAINER_REGISTRY.register()
class PixelPrompt(Trainer):
    """A learned frame of pixels around the image."""

    module = PixelPromptModel
    defaults = {"PROMPT_SIZE": 30, "TEMPLATE": "This is a photo of a {}", "WARMUP_STEPS": 1000}

    def learning_rate(self, step: int) -> float:
        warmup = max(0, self.settings.WARMUP_STEPS)
        if step < warmup:
            return self.cfg.OPTIM.LR * (step + 1) / warmup
        return self.cfg.OPTIM.LR * (1 + math.cos(math.pi * (step - warmup) / (self.total_steps() - warmup))) / 2
