"""
CLIP-Adapter (Gao et al., 2021, arXiv 2110.04544).

A two-layer bottleneck on the frozen image feature is mixed with that feature. The text is the dataset's template.

The official code adapts the raw feature. The adapter has only ReLUs and no bias, so the input's length does not
change the output's direction, and we adapt the cached unit-norm feature.
"""

import torch.nn.functional as F
from torch import Tensor, nn
from yacs.config import CfgNode

from vlprompt import TRAINER_REGISTRY, Method, Trainer, UserError
from vlprompt.classes import Classes
from vlprompt.model.backbone import Backbone

REDUCTION = 4


class Adapter(nn.Module):
    """From features of any length to unit-norm ones, of which `ratio` comes through the bottleneck."""

    def __init__(self, width: int, ratio: float) -> None:
        super().__init__()
        if not 0 <= ratio <= 1:
            raise UserError(f"An adapter's RATIO must be from 0 to 1, not {ratio}.")
        self.ratio = ratio
        self.down = nn.Linear(width, width // REDUCTION, bias=False)
        self.up = nn.Linear(width // REDUCTION, width, bias=False)

    def forward(self, features: Tensor) -> Tensor:
        adapted = self.up(self.down(features).relu()).relu()
        return F.normalize(self.ratio * adapted + (1 - self.ratio) * features, dim=-1)


class CLIPAdapterModel(Method):
    def __init__(self, cfg: CfgNode, clip: Backbone, classes: Classes) -> None:
        super().__init__(cfg, clip, classes)
        self.adapter = Adapter(clip.width, cfg.RATIO)

    def logits(self, images: Tensor, classes: Tensor, seen: bool) -> Tensor:
        return super().logits(self.adapter(images), classes, seen)


@TRAINER_REGISTRY.register()
class CLIPAdapter(Trainer):
    """A small network on the frozen image feature."""

    module = CLIPAdapterModel
    defaults = {"RATIO": 0.2}
