"""
Centring, for a dataset's classes that have no training images.

Much of CLIP's error in a new domain is a bias towards a few classes. Subtracting a share of the domain's mean image
feature removes it (Zhou et al., 2023, "Distribution Normalization"). Another domain's mean does harm.

N images, C classes, features E wide and of unit norm.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

SHARES = tuple(tenths / 10 for tenths in range(11))
USUAL_SHARE, ITS_WEIGHT = 0.5, 5  # a few classes say little of the share, so this counts as so many more
JUDGED_CLASSES, ROWS_AT_ONCE = 1000, 4096


def choose_centre(images: Tensor, labels: Tensor, classes: Tensor, scale: float) -> tuple[Tensor, float]:
    """What to subtract from an image's feature [E], and its share of the mean over classes of `images` [N, E]."""
    present, labels, counts = labels.unique(return_inverse=True, return_counts=True)
    means = images.new_zeros(len(present), images.shape[1]).index_add_(0, labels, images) / counts[:, None]
    share, judged = USUAL_SHARE, min(len(present), JUDGED_CLASSES)
    if judged > 2:
        weights, rows = scale * classes[present[:judged]], (labels < judged).nonzero()[:, 0]
        bias, losses = left_out_bias(means[:judged] @ weights.T), images.new_zeros(len(SHARES))
        for part in rows.split(ROWS_AT_ONCE):
            logits, right = images[part] @ weights.T, labels[part]
            each = torch.stack([F.cross_entropy(logits - s * bias[right], right, reduction="none") for s in SHARES])
            losses += (each / counts[right]).sum(1)
        share = (judged * SHARES[int(losses.argmin())] + ITS_WEIGHT * USUAL_SHARE) / (judged + ITS_WEIGHT)
    return share * means.mean(0), share


def left_out_bias(logits: Tensor) -> Tensor:
    """
    From the `logits` [C, C] of each class's mean image: at [a, b], how much the other classes' images favour b over a.

    Two unseen classes are both missing from the mean, so both are left out here. With only an image's own class left
    out, the mean would count against its rivals alone, and the largest share would nearly always win.
    """
    towards = (logits.sum(0) - logits.diagonal() - logits) / (len(logits) - 2)
    return towards - towards.T
