"""The papers' tables, from scores."""

import csv
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from importlib import resources

from vlprompt.data.base import BENCHMARKS, IMAGENET_VARIANTS
from vlprompt.errors import UserError, some, suggest
from vlprompt.report.collect import Score
from vlprompt.report.rows import Row, labels, row_of, shared_note, shown
from vlprompt.report.table import Cell, Table

ZERO_SHOT = "ZeroshotCLIP"
AVERAGE = "average"
TITLES = {"base2new": "Base-to-new", "fewshot": "Few-shot", "pretrain": "Pretraining", "train": "Runs of train.py"}


@cache
def published() -> dict[tuple[str, ...], float]:
    """By table, trainer, what it was pretrained on, backbone, dataset, shots and metric."""
    lines = resources.files("vlprompt.report").joinpath("published.csv").read_text(encoding="utf-8").splitlines()
    return {tuple(row[:7]): float(row[7]) for row in list(csv.reader(lines))[1:]}


class Board:
    """The scores of one protocol on one choice of images, in rows."""

    def __init__(self, scores: Sequence[Score], unfinished: Sequence[Score], ignored: str = "") -> None:
        self.scoring, self.protocol = (scores or unfinished)[0].scoring, (scores or unfinished)[0].protocol
        groups: dict[Row, list[Score]] = defaultdict(list)
        for score in scores:
            groups[row_of(score, ignored)].append(score)
        self._add_zero_shot(groups, ignored)
        # A run with no results is known only by its folders' names.
        by_folder = {(s.trainer, s.recipe, row.shots): row for row, own in groups.items() for s in own}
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


def leaderboards(scores: Sequence[Score], by: str = "", baseline: str = "") -> list[Table]:
    """With `by`, the columns are that setting's values."""
    key = _full_key(by, scores) if by else ""
    groups: dict[tuple[str, str], list[Score]] = defaultdict(list)
    for score in scores:
        if score.metrics:
            groups[score.protocol, score.scoring].append(score)
    unfinished = [score for score in scores if not score.metrics and not score.results.get("protocol")]
    for score in unfinished:
        if not any(protocol == score.protocol for protocol, _ in groups):
            groups[score.protocol, "test"] = []
    tables: list[Table] = []
    for (protocol, _), own in sorted(groups.items()):
        board = Board(own, [score for score in unfinished if score.protocol == protocol], key)
        builder = {"base2new": _base_to_new, "fewshot": _few_shot, "xd": _transfer, "transfer": _transfer}.get(
            protocol, _plain
        )
        tables += _sweeps(board, key) if key else builder(board)
    tables = [table for table in tables if table.rows]
    names = {name for table in tables for name in table.rows}
    chosen = next((name for name in names if name.lower() == baseline.lower()), "")
    if baseline and not chosen:
        raise UserError(f"No row is called {baseline!r}. The rows are: {'; '.join(sorted(names))}")
    for table in tables:
        table.compare(chosen)
    return tables


def _with_average(
    board: Board, kind: str, columns: list[str], cells: dict[str, dict[Row, list[Cell]]]
) -> Iterator[Table]:
    """A table a dataset, after one of averages for the rows that have all 11."""
    complete = [
        row
        for row in board.groups
        if all(name in cells and any(c.seeds for c in cells[name][row]) for name in BENCHMARKS)
    ]
    averages = {}
    for row in complete:
        own = [Cell.combined([cells[name][row][i] for name in BENCHMARKS]) for i in range(len(columns))]
        if kind == "base2new":
            own[2] = Cell.combined(own[:2], harmonic=True)
        for cell, column in zip(own, columns, strict=True):
            metric, shots = (column.lower(), None) if kind == "base2new" else ("accuracy", int(column.split()[0]))
            board.with_published(cell, kind, row, AVERAGE, metric, shots)
        averages[row] = own
    table = board.table(kind, f"{TITLES[kind]}: average of 11 datasets", AVERAGE, columns, averages)
    if left_out := [board.labels[row] for row in board.groups if row not in complete]:
        table.notes.append(f"No average from fewer than 11 datasets: {some(left_out)}.")
    yield table
    for dataset, rows in cells.items():
        yield board.table(kind, f"{TITLES[kind]}: {dataset}", dataset, columns, rows)


def _base_to_new(board: Board) -> Iterator[Table]:
    def three(row: Row, dataset: str) -> list[Cell]:
        halves = [board.cell("base2new", row, dataset, metric) for metric in ("base", "new")]
        return [*halves, board.with_published(Cell.combined(halves, harmonic=True), "base2new", row, dataset, "h")]

    cells = {dataset: {row: three(row, dataset) for row in board.groups} for dataset in board.datasets}
    return _with_average(board, "base2new", ["Base", "New", "H"], cells)


def _few_shot(board: Board) -> Iterator[Table]:
    cells = {
        dataset: {
            row: [board.cell("fewshot", row, dataset, "accuracy", k) for k in board.shots] for row in board.groups
        }
        for dataset in board.datasets
    }
    return _with_average(board, "fewshot", [f"{k} shot{'s' * (k != 1)}" for k in board.shots], cells)


def _transfer(board: Board) -> Iterator[Table]:
    """In `xd` a run has a metric for each target; in `transfer` each target is a run."""
    whole = board.protocol == "transfer"
    scored = set(board.datasets) if whole else {m for own in board.groups.values() for s in own for m in s.metrics}
    others = sorted(scored - {"accuracy", *BENCHMARKS[1:], *IMAGENET_VARIANTS})
    kinds = {
        "xd": ("Cross-dataset", BENCHMARKS[1:]),
        "dg": ("Domain generalisation", IMAGENET_VARIANTS),
        "scores": ("Transfer", others),
    }
    for source in [""] if whole else board.datasets:
        for kind, (title, targets) in kinds.items():
            present = [target for target in targets if target in scored]
            known = kind if source in ("", "imagenet") else ""  # what is published starts from ImageNet
            rows = {}
            for row in board.groups if present else []:
                own = [board.cell(known, row, source or t, "accuracy" if whole else t, target=t) for t in present]
                if kind != "scores" and len(present) == len(targets):
                    own.append(board.with_published(Cell.combined(own), known, row, AVERAGE, "accuracy"))
                rows[row] = own if whole else [board.cell(known, row, source, "accuracy"), *own]
            columns = (
                [f"{source} (source)"] * bool(source)
                + present
                + ["Average"] * (kind != "scores" and len(present) == len(targets))
            )
            yield board.table(
                kind, f"{title} from {source}" if source else f"{title} of saved prompts", source, columns, rows
            )


def _plain(board: Board) -> Iterator[Table]:
    rows = {row: [board.cell(board.protocol, row, name, "accuracy") for name in board.datasets] for row in board.groups}
    yield board.table("scores", TITLES[board.protocol], "", board.datasets, rows)


def _full_key(by: str, scores: Sequence[Score]) -> str:
    known = sorted({key for score in scores for key in score.results.get("settings", {})})
    matches = [key for key in known if f".{key}".endswith(f".{by.upper()}")]
    if len(matches) != 1:
        raise UserError(
            f"--by {by} could be {' or '.join(matches)}."
            if matches
            else f"No run has a setting {by}.{suggest(by, known)}"
        )
    return matches[0]


def _sweeps(board: Board, key: str) -> Iterator[Table]:
    metrics = ["base", "new"] if board.protocol == "base2new" else ["accuracy"]
    for dataset in board.datasets:
        found: dict[tuple[Row, int], dict[str, list[Score]]] = defaultdict(lambda: defaultdict(list))
        values = {}
        for (row, own_dataset, shots), own in board.scores.items():
            for score in own if own_dataset == dataset else []:
                if (value := score.results.get("settings", {}).get(key)) is not None:
                    values[shown(value)] = value
                    found[row, 0 if key == "DATASET.NUM_SHOTS" else shots][shown(value)].append(score)
        columns = sorted(values, key=lambda name: values[name] if isinstance(values[name], int | float) else name)
        table = board.table(
            "sweep", f"{'H' if len(metrics) > 1 else 'Accuracy'} on {dataset} by {key}", dataset, columns, {}
        )
        for (row, shots), by_value in found.items():
            cells = [
                [
                    Cell.of([s.metrics[m] for s in by_value[c]], 0, sum(s.collapsed for s in by_value[c]))
                    for m in metrics
                ]
                for c in columns
            ]
            label = board.labels[row] + f", {shots} shots" * (
                board.protocol == "fewshot" and len({k for _, k in found}) > 1
            )
            table.rows[label] = [own[0] if len(own) == 1 else Cell.combined(own, harmonic=True) for own in cells]
        if lacking := sum(count for (_, name, _), count in board.missing.items() if name == dataset):
            table.notes.append(f"{lacking} planned runs have no result.")
        yield table
