"""Scores sorted into rows, datasets and shots, beside what is published for them."""

import csv
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from importlib import resources

from vlprompt.data.base import BENCHMARKS
from vlprompt.reports.collect import Score
from vlprompt.reports.rows import Row, fill_in, labels, row_of, rows_of, shared_note
from vlprompt.reports.table import Cell, Table

ZERO_SHOT = "ZeroshotCLIP"


@cache
def published() -> dict[tuple[str, ...], float]:
    """By table, trainer, what it was pretrained on, backbone, dataset, shots and metric."""
    lines = resources.files("vlprompt.reports").joinpath("published.csv").read_text(encoding="utf-8").splitlines()
    return {tuple(row[:7]): float(row[7]) for row in list(csv.reader(lines))[1:]}


class Board:
    """The scores of one protocol on one choice of images, in rows."""

    def __init__(self, scores: Sequence[Score], unfinished: Sequence[Score], ignored: str = "") -> None:
        self.scoring, self.protocol = (scores or unfinished)[0].scoring, (scores or unfinished)[0].protocol
        groups: dict[Row, list[Score]] = defaultdict(list)
        rows = rows_of(scores, ignored)
        for score, row in zip(scores, rows, strict=True):
            groups[row].append(score)
        fill_in(groups)
        self._add_zero_shot(groups, ignored)
        # A run with no results is known only by its folders' names.
        by_folder = {(s.trainer, s.recipe, row.shots): row for row, s in zip(rows, scores, strict=True)}
        self.missing: Counter[tuple[Row, str, int]] = Counter()
        for score in unfinished:
            guess = row_of(score, ignored)
            row = by_folder.get((score.trainer, score.recipe, guess.shots), guess)
            self.missing[row, score.dataset, score.shots] += 1
            groups.setdefault(row, [])
        self.groups = dict(
            sorted(groups.items(), key=lambda item: (not item[0].trainer.startswith("Zeroshot"), item[0]))
        )
        self.labels = labels(self.groups)
        self.scores: dict[tuple[Row, str, int], list[Score]] = defaultdict(list)
        for row, own in self.groups.items():
            for score in own:
                self.scores[row, score.dataset, score.shots].append(score)
        places = {*self.scores, *self.missing}
        order = {name: i for i, name in enumerate(BENCHMARKS)}
        self.datasets = sorted(
            {dataset for _, dataset, _ in places}, key=lambda name: (order.get(name, len(order)), name)
        )
        self.shots = sorted({shots for _, _, shots in places})

    def _add_zero_shot(self, groups: dict[Row, list[Score]], ignored: str) -> None:
        """Every run scores zero-shot too, which gives the row where no run of its own does."""
        if ignored or any(row.trainer == ZERO_SHOT and row.as_published for row in groups):
            return
        plain = {
            (row.backbone, s.dataset, s.shots if s.protocol == "fewshot" else 0): s
            for row, own in groups.items()
            for s in own
            if s.zero_shot
            and not any(key.startswith(("DATASET.", "INPUT.PIXEL", "INPUT.INTER")) for key, _ in row.overrides)
        }
        for (backbone, _, shots), score in plain.items():
            zero = replace(score, trainer=ZERO_SHOT, shots=shots, metrics=score.zero_shot, collapsed=False, results={})
            groups[Row(ZERO_SHOT, "default", backbone=backbone)].append(zero)

    def cell(self, kind: str, row: Row, dataset: str, metric: str, shots: int | None = None, target: str = "") -> Cell:
        """`target` is the dataset that `metric` was measured on, where that is not the one trained on."""
        place = (row, dataset, row.shots if shots is None else shots)
        scores = self.scores.get(place, [])
        values = [score.metrics[metric] for score in scores if metric in score.metrics]
        cell = Cell.of(values, self.missing[place] + len(scores) - len(values), sum(s.collapsed for s in scores))
        return self.with_published(cell, kind, row, target or dataset, "accuracy" if target else metric, shots)

    def with_published(
        self, cell: Cell, kind: str, row: Row, dataset: str, metric: str, shots: int | None = None
    ) -> Cell:
        if row.as_published and self.scoring.startswith("test") and cell.mean is not None:
            count = 0 if row.trainer == ZERO_SHOT else row.shots if shots is None else shots
            key = (kind, row.trainer, "+".join(row.pretrained_on), row.backbone, dataset, str(count), metric)
            cell.published = published().get(key)
        return cell

    def table(self, kind: str, title: str, dataset: str, columns: list[str], rows: dict[Row, list[Cell]]) -> Table:
        split, _, most = self.scoring.partition("_first")
        images = f"SUBSET: first {most} {split} images a class" if most else f"{split} images"
        table = Table(kind, f"{title} ({images})", dataset, self.scoring, columns, {}, shared_note(self.groups))
        for row, cells in rows.items():
            if any(cell.seeds or cell.missing for cell in cells):
                table.rows[self.labels[row]] = [*cells]
        return table
