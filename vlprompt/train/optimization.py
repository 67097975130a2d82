"""Dassl's optimisers and learning-rate schedule."""

import math
from typing import Any

import torch
from torch.optim import SGD, Adam, AdamW, Optimizer
from yacs.config import CfgNode


def build_optimizer(groups: list[dict[str, Any]], options: CfgNode) -> Optimizer:
    """Fused, which is one kernel for all parameters, and lets a CUDA graph take the rate from the device."""
    common = {"lr": options.LR, "weight_decay": options.WEIGHT_DECAY, "fused": True}
    if options.NAME != "sgd":
        return {"adam": Adam, "adamw": AdamW}[options.NAME](groups, **common)
    optimizer = SGD(groups, momentum=options.MOMENTUM, **common)
    for group in optimizer.param_groups:
        for parameter in group["params"]:  # so that the first step is like any other
            optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
    return optimizer


def scheduled_rate(options: CfgNode, epoch: int) -> float:
    """The cosine starts after the warm-up, and its period is all the epochs, so it never reaches zero."""
    warmup = max(0, options.WARMUP_EPOCH)
    if epoch < warmup:
        if options.WARMUP_TYPE == "constant":
            return options.WARMUP_CONS_LR
        return options.LR * epoch / warmup if epoch else options.WARMUP_MIN_LR
    if options.LR_SCHEDULER == "constant":
        return options.LR
    return options.LR * (1 + math.cos(math.pi * (epoch - warmup) / options.MAX_EPOCH)) / 2
