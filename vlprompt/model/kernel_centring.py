"""
Zero-shot scores for classes with no training images, and how they stand beside a head's scores for the others.

Much of CLIP's error in a new domain is a bias towards a few classes. Subtracting a share of the domain's mean image
feature removes it (Zhou et al., 2023, "Distribution Normalization").
"""

import torch.nn.functional as F
from torch import Tensor

SHARES = tuple(tenths / 10 for tenths in range(11))


def choose_centre(images: Tensor, labels: Tensor, classes: Tensor, scale: float) -> tuple[Tensor, float]:
    """
    What to subtract from an image's feature [E], and its share of the mean over classes of `images` [N, E].

    The share has the least zero-shot loss against `classes` [C, E] when each class is left out of its own mean, as
    an unseen class will be. Features are unit-norm, and each class counts equally.
    """
    counts = labels.bincount(minlength=len(classes)).to(images)
    means = (F.one_hot(labels, len(classes)).to(images) / counts.clamp(min=1)).T @ images
    present, total = int(counts.count_nonzero()), means.sum(0)
    logits = scale * images @ classes.T
    bias = (scale * (total - means) / max(present - 1, 1) @ classes.T)[labels]
    weights = 1 / counts.clamp(min=1)
    share = min(SHARES, key=lambda share: F.cross_entropy(logits - share * bias, labels, weights).item())
    return share * total / present, share


def joined(head: Tensor, zero_shot: Tensor, seen: Tensor) -> Tensor:
    """
    Logits [B, C] from a head's in the columns where `seen` [C] is true, and zero-shot's in the others.

    The seen classes keep the probability that zero-shot gives them together, and the head divides it among them.
    """
    head_total, zero_shot_total = (x.masked_fill(~seen, -1e4).logsumexp(-1, keepdim=True) for x in (head, zero_shot))
    return (head - head_total + zero_shot_total).where(seen, zero_shot)
