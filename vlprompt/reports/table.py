"""A table of means over seeds, before it has any format."""

import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean, harmonic_mean

import numpy as np

from vlprompt.reports.datasets import usual_name


@dataclass
class Cell:
    """
    by_seed: the figure of each seed. For H or an average, of each seed alone, if all its parts have the same seeds.
    missing: runs that were planned and have no result.
    gain, p_value: over the baseline's row, and of the paired t-test over the seeds that both have.
    quoted: the mean is a published figure. seedless: it would be the same at any seed.
    objection: why no published figure may stand beside it. withheld: whether there is one that otherwise would.
    """

    mean: float | None = None
    seeds: int = 0
    by_seed: Mapping[int, float] = field(default_factory=dict)
    missing: int = 0
    collapsed: int = 0
    published: float | None = None
    gain: float | None = None
    p_value: float | None = None
    best: bool = False
    quoted: bool = False
    seedless: bool = False
    objection: str = ""
    withheld: bool = False

    @classmethod
    def of(cls, by_seed: Mapping[int, float]) -> "Cell":
        return cls(fmean(by_seed.values()) if by_seed else None, len(by_seed), by_seed)

    @classmethod
    def combined(cls, cells: Sequence["Cell"], *, harmonic: bool = False) -> "Cell":
        """A mean of means, which needs every one of them. Its count is the least of theirs."""
        average: Callable[[list[float]], float] = harmonic_mean if harmonic else fmean
        means = [cell.mean for cell in cells if cell.mean is not None]
        whole = cls(
            mean=float(average(means)) if len(means) == len(cells) else None,
            seeds=min(cell.seeds for cell in cells),
            missing=max(cell.missing for cell in cells),
            collapsed=max(cell.collapsed for cell in cells),
            seedless=all(cell.seedless for cell in cells),
            objection=next((cell.objection for cell in cells if cell.objection), ""),
        )
        if all(cell.by_seed.keys() == cells[0].by_seed.keys() for cell in cells):
            whole.by_seed = {seed: float(average([cell.by_seed[seed] for cell in cells])) for seed in cells[0].by_seed}
        return whole

    @property
    def interval(self) -> float | None:
        """Half the width of Student's 95% interval over seeds."""
        if len(self.by_seed) < 2 or self.seedless:
            return None
        from scipy.special import stdtrit  # scipy.stats takes longer to import than a report takes to make

        count = len(self.by_seed)
        return float(stdtrit(count - 1, 0.975) * np.std(list(self.by_seed.values()), ddof=1)) / math.sqrt(count)

    @property
    def difference(self) -> float | None:
        return None if self.mean is None or self.published is None else self.mean - self.published

    def compare(self, baseline: "Cell") -> None:
        from scipy.stats import ttest_rel

        if self.mean is None or baseline.mean is None:
            return
        self.gain = self.mean - baseline.mean
        ours = dict.fromkeys(baseline.by_seed, self.mean) if self.seedless else self.by_seed
        theirs = dict.fromkeys(self.by_seed, baseline.mean) if baseline.seedless else baseline.by_seed
        pairs = [(ours[seed], theirs[seed]) for seed in ours.keys() & theirs.keys()]
        if len({round(a - b, 9) for a, b in pairs}) > 1:  # the test needs differences that vary
            with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # of a side that is constant
                self.p_value = float(ttest_rel(*zip(*pairs, strict=True)).pvalue)


@dataclass
class Table:
    """
    kind: base2new, fewshot, xd, dg, scores, sweep, cost or left_out.
    title: with `{}` where the dataset's name goes. heading: what it has in common with the other datasets' tables.
    trainers: of each row.
    """

    kind: str
    title: str
    heading: str
    dataset: str
    scoring: str
    columns: list[str]
    rows: dict[str, list[Cell | str]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    trainers: dict[str, str] = field(default_factory=dict)

    def titled(self, name: Callable[[str], str] = usual_name) -> str:
        return self.title.replace("{}", name(self.dataset), 1)

    def cells(self, label: str) -> list[Cell]:
        return [cell for cell in self.rows[label] if isinstance(cell, Cell)]

    def means(self, label: str) -> list[float | None]:
        return [cell.mean for cell in self.cells(label)]

    def compare(self, baseline: str = "") -> None:
        """Marks the best of each column, and compares each cell with the row `baseline`."""
        for column in zip(*map(self.cells, self.rows), strict=True):
            cells = {label: cell for label, cell in zip(self.rows, column, strict=True) if cell.mean is not None}
            best = max((cell.mean or 0 for cell in cells.values()), default=None)
            for label, cell in cells.items():
                cell.best = len(cells) > 1 and cell.mean == best
                if baseline in cells and label != baseline:
                    cell.compare(cells[baseline])
