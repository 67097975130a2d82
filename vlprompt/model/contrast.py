"""POMP's local contrast and correction: each step tells an image's class from a sample of the others."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

MASKED = -1e4  # finite, since minus infinity makes a KL term NaN


class Sample(NamedTuple):
    class_ids: np.ndarray  # [K - 1 + B]: the shared negatives, then each image's own class
    labels: np.ndarray  # [B] columns
    offsets: np.ndarray  # [B, K - 1 + B]: 0 at the own class, the correction at negatives, MASKED elsewhere


@dataclass(frozen=True)
class LocalContrast:
    """
    classes: K, which counts an image's own class. With K >= C nothing is sampled.
    log_base: of the correction m = log((C - 1) / (K - 1 - r)); None for no correction.
    """

    classes: int
    log_base: float | None

    def draw(self, labels: np.ndarray, total: int, seed: int) -> Sample | None:
        if self.classes >= total:
            return None
        negatives = np.random.default_rng(seed).choice(total, self.classes - 1, replace=False)
        own = labels[:, None] == negatives
        margin = np.zeros((len(labels), 1))
        if self.log_base:
            left = (self.classes - 1 - own.sum(1, keepdims=True)).clip(min=1)
            margin = np.log((total - 1) / left) / np.log(self.log_base)
        offsets = np.hstack([np.where(own, MASKED, margin), np.where(np.eye(len(labels)), 0, MASKED)])
        columns = len(negatives) + np.arange(len(labels))
        return Sample(np.concatenate([negatives, labels]), columns, offsets.astype(np.float32))
