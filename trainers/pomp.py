"""
POMP (Ren et al., 2023, arXiv 2304.04704): CoOp for tens of thousands of classes.

Each step contrasts an image's class with K - 1 sampled others, and a margin corrects for those left out.
The official code takes the margin's logarithm in base 10; the natural one is unbiased. We draw one sample for all
processes, where it draws one each, and we score the last epoch, where it picks the best on its test images.
"""

import math

from yacs.config import CfgNode

from vlprompt import TRAINER_REGISTRY, UserError
from vlprompt.model.contrast import LocalContrast
from vlprompt.trainers.coop import CoOp

SAMPLING = {"EPT": True, "UPDATE_CLASS_NUM": 1000, "LOCAL_CORRECTION": True, "LOG_BASE": "10"}


def contrast_from(cfg: CfgNode) -> LocalContrast | None:
    """With EPT off, every class takes part in every step."""
    if cfg.UPDATE_CLASS_NUM < 2:
        raise UserError("UPDATE_CLASS_NUM must be at least 2. EPT False uses every class.")
    if cfg.LOG_BASE not in ("10", "e"):
        raise UserError(f"LOG_BASE must be 10 or e, not {cfg.LOG_BASE!r}.")
    base = {"10": 10, "e": math.e}[cfg.LOG_BASE] if cfg.LOCAL_CORRECTION else None
    return LocalContrast(cfg.UPDATE_CLASS_NUM, base) if cfg.EPT else None


@TRAINER_REGISTRY.register()
class POMP(CoOp):
    """CoOp with sampled classes, for pretraining."""

    defaults = {**CoOp.defaults, **SAMPLING, "NEG_SAMPLING_MODE": "random"}

    def local_contrast(self) -> LocalContrast | None:
        if self.settings.NEG_SAMPLING_MODE != "random":
            raise UserError("NEG_SAMPLING_MODE must be random, which is the published recipe's.")
        return contrast_from(self.settings)
