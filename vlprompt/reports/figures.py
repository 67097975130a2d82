"""Figures of tables and runs."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from vlprompt import files
from vlprompt.reports.collect import Score
from vlprompt.reports.leaderboards import AVERAGE
from vlprompt.reports.rows import Row, labels, row_of
from vlprompt.reports.table import Cell, Table

# Names are text, never mathematics; fonts are embedded as papers' publishers ask.
STYLE: Any = {"text.parse_math": False, "pdf.fonttype": 42, "axes.spines.top": False, "axes.spines.right": False}
MARKERS = "osD^vP*X"
WORST_CLASSES, CONFUSED_PAIRS = 20, 10


def figures(tables: Sequence[Table], scores: Sequence[Score]) -> Iterator[tuple[str, Figure]]:
    """Each with a name fit for a file. Make and save them within `matplotlib.rc_context(STYLE)`."""
    seen: Counter[str] = Counter()
    for name, figure in (*_of_tables(tables), *_gains(tables), *_of_runs(scores)):
        name = re.sub(r"[^\w.+-]+", "_", name).strip("_")[:120]
        seen[name] += 1
        yield name + f"-{seen[name]}" * (seen[name] > 1), figure


def _axes(title: str, x: str, y: str) -> tuple[Figure, Any]:
    figure = Figure(figsize=(7.5, 3.8), layout="constrained")
    figure.suptitle(title, fontsize="medium", wrap=True)
    axes = figure.subplots()
    axes.set(xlabel=x, ylabel=y)
    axes.grid(alpha=0.25)
    axes.set_axisbelow(True)
    return figure, axes


def _legend(axes: Any) -> None:
    axes.legend(loc="center left", bbox_to_anchor=(1, 0.5), frameon=False, fontsize="small")


def _of_tables(tables: Sequence[Table]) -> Iterator[tuple[str, Figure]]:
    for table in tables:
        means = {label: np.array(table.means(label), dtype=float) for label in table.rows}
        means = {label: own for label, own in means.items() if not np.isnan(own).all()}
        if means and table.kind == "base2new":
            figure, axes = _axes(table.title, "Base accuracy (%)", "New accuracy (%)")
            axes.margins(0.15)
            for i, (label, own) in enumerate(means.items()):
                axes.plot(own[0], own[1], MARKERS[i % len(MARKERS)], markersize=8, label=label)
        elif means and table.kind in ("fewshot", "sweep"):
            shots = table.kind == "fewshot"
            figure, axes = _axes(table.title, "Images a class" if shots else "", "Accuracy (%)" if shots else "%")
            for i, (label, own) in enumerate(means.items()):
                errors = [(cell.interval or 0) if isinstance(cell, Cell) else 0 for cell in table.rows[label]]
                axes.errorbar(range(len(own)), own, errors, marker=MARKERS[i % len(MARKERS)], capsize=3, label=label)
            axes.set_xticks(range(len(table.columns)), [name.split()[0] if shots else name for name in table.columns])
        else:
            continue
        _legend(axes)
        yield f"{table.kind}-{table.dataset}-{table.scoring}", figure


def _gains(tables: Sequence[Table]) -> Iterator[tuple[str, Figure]]:
    """Of the last column: H, or the accuracy with the most shots."""
    gains: dict[tuple[str, str], dict[str, dict[str, float]]] = defaultdict(lambda: defaultdict(dict))
    for table in tables:
        last = {label: mean for label in table.rows if (mean := table.means(label)[-1]) is not None}
        plain = [label for label in last if label.partition(" (")[0] == "ZeroshotCLIP"]
        if table.kind in ("base2new", "fewshot") and len(plain) == 1 and table.dataset != AVERAGE:
            for label in last.keys() - plain:
                gains[table.columns[-1], table.scoring][label][table.dataset] = last[label] - last[plain[0]]
    for (column, scoring), by_label in gains.items():
        datasets = list(dict.fromkeys(name for own in by_label.values() for name in own))
        figure, axes = _axes(
            f"Gain over zero-shot: {column} ({scoring.replace('_first', ', SUBSET: first ')})", "", "Points"
        )
        width = 0.8 / len(by_label)
        for i, (label, own) in enumerate(sorted(by_label.items())):
            axes.bar([datasets.index(name) - 0.4 + (i + 0.5) * width for name in own], own.values(), width, label=label)
        axes.set_xticks(range(len(datasets)), datasets, rotation=30, ha="right")
        axes.set_xlim(-1, len(datasets))
        axes.axhline(0, color="black", linewidth=0.8)
        _legend(axes)
        yield f"gains-{column}-{scoring}", figure


def _of_runs(scores: Sequence[Score]) -> Iterator[tuple[str, Figure]]:
    """For each protocol and dataset, at its most shots: every row's loss, and the classes of its best row."""
    places: dict[tuple[str, str], list[Score]] = defaultdict(list)
    for score in scores:
        if score.evaluations:
            places[score.protocol, score.dataset].append(score)
    for (protocol, dataset), own in places.items():
        shots, groups = max(score.shots for score in own), defaultdict[Row, list[Score]](list)
        for score in own:
            if score.shots == shots:
                groups[row_of(score)].append(score)
        names = labels(groups)
        figure, axes = _axes(f"Training loss: {protocol} on {dataset}, mean over seeds", "Epoch", "Loss")
        for row, runs in sorted(groups.items()):
            losses = list({run.folder: run.results["train_loss"] for run in runs}.values())
            if len(losses[0]) > 1 and len({len(loss) for loss in losses}) == 1:
                axes.plot(np.arange(1, len(losses[0]) + 1), np.mean(losses, axis=0), label=names[row])
        if axes.lines:
            axes.xaxis.get_major_locator().set_params(integer=True)
            _legend(axes)
            yield f"loss-{protocol}-{dataset}", figure
        scoring = Counter(run.scoring for runs in groups.values() for run in runs).most_common(1)[0][0]
        alike = {row: found for row, runs in groups.items() if (found := [r for r in runs if r.scoring == scoring])}
        best = max(alike, key=lambda row: float(np.mean([list(run.metrics.values()) for run in alike[row][:1]])))
        if classes := _classes(
            alike[best], f"{names[best]} on {dataset} ({scoring.replace('_first', ', SUBSET: first ')})"
        ):
            yield f"classes-{protocol}-{dataset}", classes


def _classes(runs: Sequence[Score], title: str) -> Figure | None:
    totals: Counter[tuple[str, int, str]] = Counter()  # a class is its label, since names repeat
    right, confused = totals.copy(), Counter[str]()
    for run in runs:
        for metric in run.evaluations.keys() & {"accuracy", "base", "new"}:
            record = files.read_record(run.folder / "eval" / f"{run.evaluations[metric]}.json")
            for label, said in zip(record["labels"], record["predictions"], strict=True) if record else []:
                names = record["classnames"] if record else []
                totals[metric, label, names[label]] += 1
                right[metric, label, names[label]] += label == said
                confused[f"{names[label][:24]} → {names[said][:24]}"] += label != said
    if not totals:
        return None
    worst = sorted(totals, key=lambda key: right[key] / totals[key])[:WORST_CLASSES]
    pairs = (+confused).most_common(CONFUSED_PAIRS)
    figure = Figure(figsize=(10, 1.5 + 0.2 * max(len(worst), CONFUSED_PAIRS)), layout="constrained")
    figure.suptitle(title, fontsize="medium", wrap=True)
    left, other = figure.subplots(1, 2)
    left.barh(
        range(len(worst)), [100 * right[key] / totals[key] for key in worst], tick_label=[key[2][:32] for key in worst]
    )
    left.set(xlabel=f"Accuracy (%), lowest {len(worst)} of {len(totals)} classes", xlim=(0, 100))
    other.barh(range(len(pairs)), [count for _, count in pairs], color="C3")
    other.set_yticks(range(len(pairs)), [name for name, _ in pairs])
    other.set(xlabel="Images confused", visible=bool(pairs))
    for axes in (left, other):
        axes.invert_yaxis()
    return figure
