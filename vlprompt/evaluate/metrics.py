"""Figures from labels and predictions, in percent."""

from collections.abc import Sequence
from typing import Any

import numpy as np


def accuracy(labels: Sequence[int], predictions: Sequence[int]) -> float:
    return 100 * int(np.equal(labels, predictions).sum()) / len(labels)


def summary(labels: Sequence[int], predictions: Sequence[int], classes: int) -> dict[str, Any]:
    """Macro F1 is over the classes that have images, as in Dassl."""
    totals, predicted = np.bincount(labels, minlength=classes), np.bincount(predictions, minlength=classes)
    correct = np.bincount(np.compress(np.equal(labels, predictions), labels), minlength=classes)
    present = totals > 0
    return {
        "total": len(labels),
        "correct": int(correct.sum()),
        "accuracy": accuracy(labels, predictions),
        "macro_f1": float(100 * np.mean(2 * correct[present] / (totals + predicted)[present])),
        "class_totals": totals.tolist(),
        "class_correct": correct.tolist(),
    }
