"""What each training step is given."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import repeat

import torch
from torch import Tensor

from vlprompt.devices import send
from vlprompt.engine.plan import Plan
from vlprompt.model.contrast import LocalContrast
from vlprompt.model.tokens import Text
from vlprompt.seeds import seed_of


@dataclass
class Inputs:
    images: Tensor  # normalised pixels; or their features, where the method leaves the image tower alone
    teacher_features: Tensor
    labels: Tensor
    text: Text
    class_ids: Tensor
    offsets: Tensor
    share: float = 1.0  # this process's part of the batch


def assemble(
    plan: Plan,
    steps: range,
    images: Iterator[Tensor],
    teacher: Iterator[Tensor] | None,
    text: Text,
    contrast: LocalContrast | None,
    device: torch.device,
) -> Iterator[Inputs]:
    """Joins each step's images with their labels and its classes. All processes draw the same classes."""
    total = len(text.classes)
    every_class, no_offsets = torch.arange(total, device=device), torch.zeros((), device=device)
    for step, own, taught in zip(steps, images, teacher or repeat(torch.empty(0, device=device)), strict=False):
        indices, share = plan.share(step)
        labels = plan.labels[indices]
        sample = contrast.draw(labels, total, seed_of(plan.seed, "classes", step)) if contrast else None
        if sample is None:
            yield Inputs(own, taught, send(labels, device), text, every_class, no_offsets, share)
        else:
            class_ids, columns, offsets = (send(part, device) for part in sample)
            yield Inputs(own, taught, columns, text.select(sample.class_ids), class_ids, offsets, share)
