"""
python -m benchmarks.results rewrites the docs' accuracy tables and their figure from results.csv.

A row of that file is one run.

test: the test images that were scored: `whole` or `subset` (the first 100 a class). Any other word is a
    small trial, which is described beside its table.
seed: a number; empty for zero-shot; or `mean`, where only the mean over the seeds' rows was kept for some metric.
base, new, accuracy: percent. Base-to-new has the first two.
cpu_seconds: training on one core, with no image features cached. `timing`: `measured`, or `scaled` (an estimate).
commit: the code that gave the accuracy.

In a page, the table after a line such as `<!-- results: dataset=eurosat test=whole -->` is of the rows that match.
"""

import csv
import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, harmonic_mean

import matplotlib
from matplotlib.figure import Figure

from vlprompt.reports import published

CHECKOUT = Path(__file__).parents[1]
PAGES = [CHECKOUT / "README.md", *sorted((CHECKOUT / "docs").glob("*.md"))]
FIGURE = CHECKOUT / "docs/figures/eurosat.svg"
TABLE = re.compile(r"^(<!-- results: (.+) -->\n)(?:\n(?:\|.*\n)+)?", re.MULTILINE)
ZERO_SHOT = "ZeroshotCLIP"
TESTS = {"whole": "whole test set", "subset": "100 test images a class"}

Row = dict[str, str]


@dataclass
class Result:
    """One method's runs at one count of shots."""

    method: str
    shots: int
    rows: list[Row]

    @property
    def runs(self) -> list[Row]:
        return [row for row in self.rows if row["seed"] != "mean"]

    @property
    def metrics(self) -> tuple[str, ...]:
        """The last is the one that ranks methods."""
        return ("base", "new", "h") if self.rows[0]["protocol"] == "base2new" else ("accuracy",)

    @property
    def timings(self) -> set[str]:
        return {row["timing"] for row in self.rows if row["timing"]}

    def mean(self, column: str) -> float:
        """As in the papers, H is the harmonic mean of the mean base and new accuracies."""
        if column == "h":
            return harmonic_mean([self.mean("base"), self.mean("new")])
        recorded = [row for row in self.rows if row["seed"] == "mean" and row[column]]
        return fmean(float(row[column]) for row in recorded or self.runs)

    def published(self) -> list[float]:
        first = self.rows[0]
        about = (first["protocol"], self.method, "", first["backbone"], first["dataset"], self.shots)
        keys = (published.Figure(*about, metric) for metric in self.metrics if first["test"] in TESTS)
        return [published.figures()[key] for key in keys if key in published.figures()]


def read() -> list[Row]:
    return list(csv.DictReader(Path(__file__).with_suffix(".csv").read_text().splitlines()))


def grouped(rows: Iterable[Row], *columns: str) -> dict[tuple[str, ...], list[Row]]:
    groups = defaultdict(list)
    for row in rows:
        groups[tuple(row[column] for column in columns)].append(row)
    return groups


def results_of(rows: Iterable[Row]) -> list[Result]:
    return [Result(method, int(shots), runs) for (method, shots), runs in grouped(rows, "method", "shots").items()]


def table(rows: list[Row]) -> str:
    """Markdown, for rows of one protocol. A column that would be empty is left out."""
    lines = []
    for result in results_of(rows):
        by_seed = "new" if "new" in result.metrics else "accuracy"
        runs = [f"{float(row[by_seed]):.1f}" for row in result.runs]
        line = {"Method": "Zero-shot" if result.method == ZERO_SHOT else result.method}
        line["Shots"] = str(result.shots) if by_seed == "accuracy" else ""
        line["Runs"] = str(len(runs))
        line |= {metric.capitalize(): f"{result.mean(metric):.1f}" for metric in result.metrics}
        line[f"{by_seed.capitalize()} by run"] = ", ".join(runs) if 1 < len(runs) <= 3 else ""
        line["Training, s"] = f"{result.mean('cpu_seconds'):,.0f}" if result.timings else ""
        line["Published"] = ", ".join(f"{value:.2f}" for value in result.published())
        lines.append(line)
    headings = [heading for heading in lines[0] if any(line[heading] for line in lines)]
    rule = ["---", *("--:" for _ in headings[1:])]
    cells = [headings, rule, *([line[heading] for heading in headings] for line in lines)]
    return "".join(f"| {' | '.join(line)} |\n" for line in cells)


def with_tables(page: str, rows: list[Row]) -> str:
    """The page with each marked table made afresh."""

    def remade(match: re.Match[str]) -> str:
        wanted = dict(pair.split("=") for pair in match[2].split())
        return f"{match[1]}\n{table([row for row in rows if wanted.items() <= row.items()])}"

    return TABLE.sub(remade, page)


def figure(rows: list[Row]) -> Figure:
    """A panel for each task with training times of several methods. A hollow point's time is an estimate."""
    tasks = grouped(rows, "dataset", "protocol", "test")
    tasks = {task: runs for task, runs in tasks.items() if len({row["method"] for row in runs if row["timing"]}) > 1}
    drawing = Figure(figsize=(7.5, 4.6 * len(tasks)), layout="constrained")
    for axes, (task, runs) in zip(drawing.subplots(len(tasks), squeeze=False).flat, tasks.items(), strict=True):
        dataset, protocol, test = task
        points = {}
        for result in results_of(runs):
            metric, timings = result.metrics[-1], result.timings
            score = result.mean(metric)
            if result.method == ZERO_SHOT:
                axes.axhline(score, color="grey", linestyle=":")
                axes.text(0.01, score, "Zero-shot", transform=axes.get_yaxis_transform(), va="bottom", color="grey")
            elif timings:
                point = (result.mean("cpu_seconds"), score)
                label = result.method if metric == "h" else f"{result.method}, {result.shots}-shot"
                axes.plot(*point, "o", color="C0", fillstyle="none" if "scaled" in timings else "full", label=label)
                points[label] = point
        for label, (x, y) in points.items():
            crowded = any(x < other_x < 2 * x and abs(other_y - y) < 1 for other_x, other_y in points.values())
            side, offset = ("right", (0, -13)) if crowded else ("left", (6, 0))
            axes.annotate(label, (x, y), offset, textcoords="offset points", ha=side, va="center", fontsize=8)
        axes.set(title=f"{dataset}, {protocol}, {TESTS[test]}", ylabel=f"{metric.capitalize()} (%)")
        axes.set(xscale="log", xlabel="Training time on one CPU core, s (hollow: estimated)")
        axes.xaxis.set_major_formatter("{x:,g}")
        axes.xaxis.set_minor_formatter("")
        axes.margins(0.25, 0.1)
        axes.grid(alpha=0.25, which="both")
        axes.spines[["top", "right"]].set_visible(False)
    return drawing


def main() -> None:
    rows = read()
    for page in PAGES:
        page.write_text(with_tables(page.read_text(), rows))
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "results"}):
        figure(rows).savefig(FIGURE, metadata={"Date": None})


if __name__ == "__main__":
    main()
