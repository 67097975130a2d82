"""
Fits a kernel head in closed form, with its settings chosen by exact leave-one-out.

N training images, C classes, K blocks of features. The constants were chosen on the development sets of
docs/kernel-probe.md.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from scipy.optimize import minimize_scalar
from torch import Tensor

from vlprompt.model.kernel import Block, KernelHead, block_kernels, mixed_kernel, prior
from vlprompt.model.kernel_ridge import ROWS_AT_ONCE, Ridge

LANDMARKS = 4096  # past this many images the regression is of low rank
SEARCHED = 1024  # the most images on which candidates are compared
RIDGES = (0.003, 0.03, 0.3)
RELIANCES = (0.35, 0.7, 1.05)  # multiples of the trust that zero-shot earns on the training images
SHARPNESSES = (3.0, 5.0, 8.0, 12.0, 18.0, 27.0)  # each candidate is judged at its best one
USUAL_SHARPNESS = 13.0
STEEPEST = 2.0  # zero-shot earns no more trust than this
EVIDENCE = 40  # the most images that a loss counts for, so that close candidates share the weight


class Choice(NamedTuple):
    mix: Tensor  # [K], summing to 1
    ridge: float
    reliance: float


@dataclass(frozen=True)
class KernelFit:
    """
    A head, and what it says of each training image when fitted without that image's group. The standardisation, the
    landmarks, the choice, the trust and the offsets stay those of the whole set.

    measured: [N], whether the image's class has another group. If not, its left-out scores are of an unseen class.
    """

    head: KernelHead
    choice: Choice
    labels: Tensor
    zero_shot: Tensor
    measured: Tensor
    scores: Tensor  # [N, C]
    variances: Tensor  # [N]

    @property
    def probabilities(self) -> Tensor:
        return (self.head.sharpness * self.scores).softmax(-1)

    @property
    def familiarity(self) -> Tensor:
        return self.scores.amax(-1) - self.variances

    @property
    def margins(self) -> Tensor:
        """[N]: the label's score less the best other class's. The lowest are the likeliest wrong labels."""
        columns = self.labels[:, None]
        return self.scores.gather(1, columns)[:, 0] - self.scores.scatter(1, columns, -torch.inf).amax(-1)

    def of_first(self, count: int) -> "KernelFit":
        """The same head, with what it says of the first `count` rows alone."""
        rows = (self.labels, self.zero_shot, self.measured, self.scores, self.variances)
        return KernelFit(self.head, self.choice, *(tensor[:count] for tensor in rows))

    def figures(self) -> dict[str, float]:
        """The chosen values and, if any image is measured, the leave-one-out accuracy."""
        figures = {"ridge": self.choice.ridge, "trust": self.head.trust.item(), "sharpness": self.head.sharpness.item()}
        figures |= {f"mix_{i}": weight for i, weight in enumerate(self.choice.mix.tolist())}
        if self.measured.any():
            right = self.scores.argmax(-1) == self.labels
            figures["left_out_accuracy"] = 100 * right[self.measured].float().mean().item()
        return figures


@torch.no_grad()
def fit_kernel(
    features: Tensor,
    blocks: Sequence[Block],
    zero_shot: Tensor,
    labels: Tensor,
    groups: Tensor | None = None,
    *,
    landmarks: int = LANDMARKS,
    familiarity: bool = False,
) -> KernelFit:
    """
    Fits features [N, D] and zero-shot logits [N, C] to labels [N]. The same input gives the same fit.

    groups: [N] integers, equal for copies or views of one image. By default each image stands alone.
    familiarity: also store the [M, M] tensor that `KernelHead.familiarity` needs.
    """
    classes = zero_shot.shape[1]
    groups = torch.arange(len(labels), device=labels.device) if groups is None else groups.to(labels.device)
    mean, spread = _standardisation(features, blocks)

    def standardised(rows: Tensor) -> Tensor:
        return (features[rows] - mean) / spread

    distinct = _first_of_each(groups)
    searched = distinct[_in_turns(labels[distinct], 16)[:SEARCHED]]
    choice = _choose(standardised(searched), blocks, zero_shot[searched], labels[searched])

    points = standardised(_in_turns(labels, 1)[:landmarks])
    parts = torch.arange(len(labels)).split(ROWS_AT_ONCE)
    rows = (mixed_kernel(standardised(part), points, blocks, choice.mix) for part in parts)
    ridge = Ridge(_kernel_among(points, blocks, choice.mix), rows, choice.ridge, groups)

    targets, start = _targets(labels, classes), prior(zero_shot).double()
    trust = choice.reliance * _earned_trust(start, ridge.residuals(start), targets)
    remainder = targets - trust * start
    counts = torch.stack([labels, groups]).unique(dim=1)[0].bincount(minlength=classes)  # each class's groups
    offsets, measured = _offsets(counts), counts[labels] > 1
    scores = (targets - ridge.left_out_residuals(ridge.residuals(remainder)) + offsets).float()
    counted = distinct[measured[distinct]]
    fields = (
        *(mean, spread, points, choice.mix, ridge.coefficients(remainder), offsets, trust),
        mean.new_tensor(_calibrate(scores[counted], labels[counted])),
        ridge.variance_factor() if familiarity else points[:, :0],
    )
    head = KernelHead(*(field.float().contiguous() for field in fields))
    return KernelFit(head, choice, labels, zero_shot, measured, scores, ridge.left_out_variances().float())


def _standardisation(features: Tensor, blocks: Sequence[Block]) -> tuple[Tensor, Tensor]:
    """Evens out each block's columns, but for the faintest. Its mean squared distance becomes 1 / (2 reach^2)."""
    deviation, mean = torch.std_mean(features, dim=0, correction=0)
    spreads = []
    for block, part in zip(blocks, deviation.split([block.width for block in blocks]), strict=True):
        spread = part + part.mean() / 2
        spreads.append(2 * block.reach * spread * (part / spread).norm() if part.any() else torch.ones_like(part))
    return mean, torch.cat(spreads)


def _kernel_among(points: Tensor, blocks: Sequence[Block], mix: Tensor) -> Tensor:
    """In float64: float32's rounding would leave a kernel among near copies indefinite."""
    points, kernel = points.double(), points.new_empty(len(points), len(points), dtype=torch.float64)
    for rows, part in zip(kernel.split(ROWS_AT_ONCE), points.split(ROWS_AT_ONCE), strict=True):
        rows.copy_(mixed_kernel(part, points, blocks, mix.double()))
    return kernel


def _choose(features: Tensor, blocks: Sequence[Block], zero_shot: Tensor, labels: Tensor) -> Choice:
    """The mean of the candidates, weighted by their leave-one-out loss: equally, if no class has two images."""
    present, labels = labels.unique(return_inverse=True)
    classes, features = len(present), features.double()
    targets, start = _targets(labels, classes), prior(zero_shot[:, present]).double()
    kernels = torch.stack(list(block_kernels(features, features, blocks)), dim=-1)
    counts = labels.bincount()
    measured, offsets = counts[labels] > 1, _offsets(counts)
    evidence = min(int(measured.sum()), EVIDENCE) * int((counts > 1).sum()) / classes
    candidates, losses = [], []
    for mix in _mixes(blocks).to(kernels):
        kernel = kernels @ mix
        for ridge in RIDGES:
            inverse = torch.cholesky_inverse(torch.linalg.cholesky(kernel.diagonal_scatter(kernel.diagonal() + ridge)))
            of_targets, of_start = inverse @ targets, inverse @ start
            earned = _earned_trust(start, of_start, targets)
            for reliance in RELIANCES:
                residuals = (of_targets - reliance * earned * of_start) / inverse.diagonal()[:, None]
                scores = (targets - residuals + offsets)[measured].float()
                losses.append(min(_balanced_loss(s * scores, labels[measured]) for s in SHARPNESSES))
                candidates.append([*mix.tolist(), math.log(ridge), reliance])
    weights = (-evidence * torch.tensor(losses)).softmax(0)
    *mean_mix, log_ridge, reliance = (weights @ torch.tensor(candidates)).tolist()
    return Choice(features.new_tensor(mean_mix).float(), math.exp(log_ridge), reliance)


def _mixes(blocks: Sequence[Block]) -> Tensor:
    """[K + 1, K]: final features and middle layers in equal shares, then that mix halfway towards each block."""
    finals = sum(block.final for block in blocks)
    even = F.normalize(torch.tensor([1 / (finals if b.final else len(blocks) - finals) for b in blocks]), p=1, dim=0)
    return torch.cat([even[None], (even + torch.eye(len(blocks))) / 2])


def _earned_trust(start: Tensor, whitened_start: Tensor, targets: Tensor) -> Tensor:
    """
    The generalised least-squares slope of the targets on zero-shot's scores: about 1 where those are good, and 0
    where the classes' names mean nothing. It needs no second image of a class. A slope below 1 is squared.
    """
    slope = (whitened_start * targets).sum() / (whitened_start * start).sum().clamp(min=1e-12)
    return slope.clamp(0, STEEPEST) * slope.clamp(0, 1)


def _calibrate(scores: Tensor, labels: Tensor) -> float:
    """The most probable sharpness. Its log-normal prior decides where no image is measured, or none is wrong."""

    def objective(log_ratio: float) -> float:
        return len(labels) * _balanced_loss(USUAL_SHARPNESS * math.exp(log_ratio) * scores, labels) + 2 * log_ratio**2

    return USUAL_SHARPNESS * math.exp(minimize_scalar(objective, bounds=(-4, 2), options={"xatol": 1e-3}).x)


def _balanced_loss(logits: Tensor, labels: Tensor) -> float:
    """Cross-entropy in which each class counts equally; 0 for no images."""
    if not len(labels):
        return 0.0
    counts = labels.bincount(minlength=logits.shape[1])
    return F.cross_entropy(logits, labels, weight=1 / counts.clamp(min=1)).item()


def _targets(labels: Tensor, classes: int) -> Tensor:
    return F.one_hot(labels, classes).double() - 1 / classes


def _offsets(counts: Tensor) -> Tensor:
    """The regression favours a class for having more images, which cover more ground. This takes that back."""
    return 0.6 * counts.clamp(min=1) ** -0.25


def _first_of_each(groups: Tensor) -> Tensor:
    sizes = groups.unique(return_counts=True)[1]
    return groups.argsort(stable=True)[sizes.cumsum(0) - sizes]


def _in_turns(labels: Tensor, turn: int) -> Tensor:
    """A fixed, shuffled order of the images in which the classes take turns, `turn` images at a time."""
    generator, classes = torch.Generator().manual_seed(0), int(labels.max()) + 1
    shuffled = torch.randperm(len(labels), generator=generator).to(labels.device)
    by_class = shuffled[labels[shuffled].argsort(stable=True)]
    ranks = torch.cat([torch.arange(count) for count in labels.bincount().tolist()]).to(labels.device)
    places = torch.randperm(classes, generator=generator).to(labels.device)
    return by_class[(ranks // turn * classes + places[labels[by_class]]).argsort(stable=True)]
