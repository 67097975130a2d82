"""A table of means over seeds, before it has any format."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean, harmonic_mean, stdev


@dataclass
class Cell:
    """
    interval: half the width of Student's 95% interval over seeds.
    missing: runs that were planned and have no result.
    gain: over the baseline's row.
    """

    mean: float | None = None
    seeds: int = 0
    interval: float | None = None
    missing: int = 0
    collapsed: int = 0
    published: float | None = None
    gain: float | None = None
    best: bool = False

    @classmethod
    def of(cls, values: Sequence[float], missing: int = 0, collapsed: int = 0) -> "Cell":
        from scipy.special import stdtrit

        n = len(values)
        interval = float(stdtrit(n - 1, 0.975)) * stdev(values) / math.sqrt(n) if n > 1 else None
        return cls(fmean(values) if n else None, n, interval, missing, collapsed)

    @classmethod
    def combined(cls, cells: Sequence["Cell"], *, harmonic: bool = False) -> "Cell":
        """A mean of means, which needs every one of them. Its count is the least of theirs."""
        means = [cell.mean for cell in cells if cell.mean is not None]
        mean = float((harmonic_mean if harmonic else fmean)(means)) if len(means) == len(cells) else None
        seeds, missing = min(cell.seeds for cell in cells), max(cell.missing for cell in cells)
        return cls(mean, seeds, None, missing, max(cell.collapsed for cell in cells))


@dataclass
class Table:
    """kind: base2new, fewshot, xd, dg, pretrain, scores, sweep or cost."""

    kind: str
    title: str
    dataset: str
    scoring: str
    columns: list[str]
    rows: dict[str, list[Cell | str]]
    notes: list[str] = field(default_factory=list)

    def means(self, label: str) -> list[float | None]:
        return [cell.mean if isinstance(cell, Cell) else None for cell in self.rows[label]]

    def compare(self, baseline: str = "") -> None:
        """Marks the best of each column, and each cell's gain over the row `baseline`."""
        for i in range(len(self.columns)):
            cells = {name: c for name, row in self.rows.items() if isinstance(c := row[i], Cell) and c.mean is not None}
            means = {name: cell.mean or 0.0 for name, cell in cells.items()}
            for name, cell in cells.items():
                cell.best = len(cells) > 1 and means[name] == max(means.values())
                if baseline in means and name != baseline:
                    cell.gain = means[name] - means[baseline]
