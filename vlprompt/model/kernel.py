"""
A kernel head: what it stores, and how it scores. `kernel_fit` makes one.

B images, M landmarks, C classes. An image's features are K blocks side by side, D wide in all.
"""

from collections.abc import Iterator, Sequence
from functools import reduce
from typing import NamedTuple

import torch
from torch import Tensor


class Block(NamedTuple):
    """Some columns of the features. `final` tells a tower's output from a middle layer. `reach` widens the kernel."""

    width: int
    final: bool
    reach: float = 1.0


class KernelHead(NamedTuple):
    """Zero-shot scores, corrected by kernel ridge regression. Every field is a float32 tensor."""

    mean: Tensor  # [D]
    spread: Tensor  # [D]: features are standardised as (x - mean) / spread
    landmarks: Tensor  # [M, D], standardised
    mix: Tensor  # [K], each block's weight in the kernel
    coefficients: Tensor  # [M, C]
    offsets: Tensor  # [C], larger for classes with fewer images
    trust: Tensor  # [], the weight of zero-shot
    sharpness: Tensor  # [], from scores to calibrated logits
    variance_factor: Tensor  # [M, M], or [M, 0] for a head that was not asked for `familiarity`

    def kernel(self, features: Tensor, blocks: Sequence[Block]) -> Tensor:
        """[B, M] from features [B, D]."""
        return mixed_kernel((features - self.mean) / self.spread, self.landmarks, blocks, self.mix)

    def scores(self, kernel: Tensor, zero_shot: Tensor) -> Tensor:
        """[B, C], near 1 for the right class and 0 for the others, from zero-shot logits [B, C]."""
        return self.trust * prior(zero_shot) + kernel @ self.coefficients + self.offsets

    def logits(self, kernel: Tensor, zero_shot: Tensor) -> Tensor:
        """[B, C], whose softmax is calibrated for classes that are equally common."""
        return self.sharpness * self.scores(kernel, zero_shot)

    def familiarity(self, kernel: Tensor, zero_shot: Tensor) -> Tensor:
        """[B]: the top score less the posterior variance. It is low for an image that is like no class."""
        variance = 1 - (kernel @ self.variance_factor).square().sum(-1)
        return self.scores(kernel, zero_shot).amax(-1) - variance


def prior(zero_shot: Tensor) -> Tensor:
    """
    Zero-shot logits [B, C] on the targets' scale. The softmax leaves nothing to correct where zero-shot is sure and
    right, and the linear part keeps the order of the classes that it rules out.
    """
    both = (zero_shot / 2).softmax(-1) + zero_shot / 50
    return both - both.mean(-1, keepdim=True)


def block_kernels(x: Tensor, y: Tensor, blocks: Sequence[Block]) -> Iterator[Tensor]:
    """A Gaussian kernel [len(x), len(y)] for each block of standardised features."""
    widths = [block.width for block in blocks]
    for a, b in zip(x.split(widths, -1), y.split(widths, -1), strict=True):
        yield torch.exp(2 * a @ b.T - a.square().sum(-1, keepdim=True) - b.square().sum(-1))


def mixed_kernel(x: Tensor, y: Tensor, blocks: Sequence[Block], mix: Tensor) -> Tensor:
    return reduce(torch.add, map(torch.mul, block_kernels(x, y, blocks), mix.unbind()))


def joined(head: Tensor, zero_shot: Tensor, seen: Tensor) -> Tensor:
    """
    Logits [B, C] from a head's in the columns where `seen` [C] is true, and zero-shot's in the others.

    The seen classes keep the probability that zero-shot gives them together, and the head divides it among them.
    """
    head_total, zero_shot_total = (x.masked_fill(~seen, -1e4).logsumexp(-1, keepdim=True) for x in (head, zero_shot))
    return (head - head_total + zero_shot_total).where(seen, zero_shot)
