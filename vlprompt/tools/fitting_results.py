"""What `fit` found, and its summary as text."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from scipy.stats import binomtest
from tabulate import tabulate

from vlprompt.errors import some
from vlprompt.storage.prompt_file import PromptFile
from vlprompt.tools.predictor import Predictor, predictor_for

SUSPECTS_SHOWN = 10
MEASURED_ON = {
    "test": "your test images",
    "left-out": "each image, left out in turn",
    "held-out": "held-out images",
}


class Mistake(NamedTuple):
    path: str
    label: str
    said: str


@dataclass(frozen=True)
class Score:
    """A balanced accuracy, from each class's count of right answers and of measured images."""

    counts: Sequence[tuple[int, int]]

    @property
    def correct(self) -> int:
        return sum(correct for correct, _ in self.counts)

    @property
    def total(self) -> int:
        return sum(total for _, total in self.counts)

    @property
    def accuracy(self) -> float:
        """In percent: the mean over the classes that were measured, or NaN if none was."""
        rates = [100 * correct / total for correct, total in self.counts if total]
        return sum(rates) / len(rates) if rates else math.nan

    @cached_property
    def interval(self) -> tuple[float, float]:
        """
        At 95%, for the mean over all classes. Each measured class's Wilson interval is combined in quadrature
        (Zou and Donner, 2008), and an unmeasured class may be anything from all wrong to all right.
        """
        tests = [binomtest(correct, total) for correct, total in self.counts if total]
        bounds = [(test.statistic, test.proportion_ci(method="wilson")) for test in tests]
        middle, unmeasured = sum(rate for rate, _ in bounds), len(self.counts) - len(tests)
        low = middle - math.hypot(*(rate - wilson.low for rate, wilson in bounds))
        high = middle + math.hypot(*(wilson.high - rate for rate, wilson in bounds)) + unmeasured
        return 100 * max(low, 0) / len(self.counts), 100 * high / len(self.counts)

    def __str__(self) -> str:
        if not self.total:
            return "not measured"
        measured = sum(total > 0 for _, total in self.counts)
        interval = "{:.1f} to {:.1f}".format(*self.interval)
        if measured < len(self.counts):
            scope = f"on {measured} of {len(self.counts)} classes; 95% interval for all of them"
            return f"{self.accuracy:.1f}% ({self.correct}/{self.total} {scope} {interval})"
        return f"{self.accuracy:.1f}% ({self.correct}/{self.total}; 95% interval {interval})"


@dataclass
class Fit:
    """
    measured_on: `test`, `left-out` or `held-out`.
    images: each label's count of training images.
    confusion, zero_shot_confusion: how many measured images have each pair of a label and an answer.
    mistakes: among the measured images.
    suspects: training images whose labels the others contradict, the likeliest wrong first. KernelProbe finds them.
    copies: each set of images that are copies of each other.
    uncounted: test or `val` images that copy a training image, and so were not measured.
    """

    trainer: str
    measured_on: str
    images: dict[str, int]
    confusion: Counter[tuple[str, str]]
    zero_shot_confusion: Counter[tuple[str, str]]
    mistakes: list[Mistake]
    suspects: list[Mistake]
    copies: list[list[str]]
    uncounted: list[str]
    prompts: PromptFile

    @cached_property
    def score(self) -> Score:
        return self._score(self.confusion)

    @cached_property
    def zero_shot(self) -> Score:
        return self._score(self.zero_shot_confusion)

    @property
    def per_class(self) -> dict[str, tuple[Score, Score]]:
        """By label, the method's score and zero-shot's."""
        rows = zip(self.images, self.score.counts, self.zero_shot.counts, strict=True)
        return {label: (Score([fitted]), Score([plain])) for label, fitted, plain in rows}

    @property
    def unmeasured(self) -> list[str]:
        return [label for label, (_, total) in zip(self.images, self.score.counts, strict=True) if not total]

    def predictor(self) -> Predictor:
        return predictor_for(self.prompts)

    def summary(self) -> list[str]:
        """The scores, and what limits them, a sentence a line."""
        lines = [
            f"Balanced accuracy on {MEASURED_ON[self.measured_on]}",
            f"{self.trainer}: {self.score}",
            f"Zero-shot: {self.zero_shot}",
        ]
        if self.unmeasured and self.measured_on == "test":
            lines.append(f"Not measured, for want of test images: {', '.join(self.unmeasured)}.")
        elif self.unmeasured:
            lines.append(f"Too few different images to measure: {', '.join(self.unmeasured)}. Add some.")
        if self.copies:
            sets = some([" = ".join(paths) for paths in self.copies], 3)
            lines.append(f"Copies of one image count once, and were never on both sides of a measurement: {sets}.")
        if self.uncounted:
            lines.append(f"Not counted, since they copy training images: {some(self.uncounted, 3)}.")
        return lines

    def class_table(self) -> tuple[list[str], list[list[str]]]:
        """Its headings and rows."""
        rows = []
        for label, scores in self.per_class.items():
            accuracies = [f"{score.accuracy:.1f}" if score.total else "-" for score in scores]
            rows.append([label, str(self.images[label]), str(scores[0].total), *accuracies])
        return ["class", "trained on", "measured on", self.trainer, "zero-shot"], rows

    def __str__(self) -> str:
        headings, rows = self.class_table()
        parts = ["\n".join(self.summary()), tabulate(rows, headings, disable_numparse=True)]
        if self.mistakes:
            order = ", likeliest wrong label first" if self.measured_on == "left-out" else ""
            parts.append(tabulate(self.mistakes, [f"misclassified{order}", "label", "said"], disable_numparse=True))
        if self.suspects and self.measured_on != "left-out":
            shown = self.suspects[:SUSPECTS_SHOWN]
            heading = f"suspect labels: {len(shown)} of {len(self.suspects):,}"
            parts.append(tabulate(shown, [heading, "label", "looks like"], disable_numparse=True))
        return "\n\n".join(parts)

    def _score(self, confusion: Counter[tuple[str, str]]) -> Score:
        totals: Counter[str] = Counter()
        for (label, _), count in confusion.items():
            totals[label] += count
        return Score([(confusion[label, label], totals[label]) for label in self.images])
