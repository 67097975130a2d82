"""The papers' tables, from a board's rows."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from vlprompt.data.base import BENCHMARKS, IMAGENET_VARIANTS
from vlprompt.errors import some
from vlprompt.reports.board import Board
from vlprompt.reports.datasets import AVERAGE
from vlprompt.reports.labels import shots_text
from vlprompt.reports.rows import SHOTS, Row
from vlprompt.reports.scores import Score, shown
from vlprompt.reports.table import Cell, Table

TITLES = {"base2new": "Base-to-new", "fewshot": "Few-shot", "pretrain": "Pretraining", "train": "Runs of train.py"}


def leaderboards(board: Board) -> list[Table]:
    builders = {"base2new": _base_to_new, "fewshot": _few_shot, "xd": _transfer, "transfer": _transfer}
    builder = _sweeps if board.by else builders.get(board.protocol, _plain)
    return [table for table in builder(board) if table.rows]


def _with_average(board: Board, columns: list[str], cells: dict[str, dict[Row, list[Cell]]]) -> Iterator[Table]:
    """A table a dataset, after one of averages for the rows that have all 11."""
    kind, title, averages = board.protocol, TITLES[board.protocol], {}
    keys = [(c.lower(), None) for c in columns] if kind == "base2new" else [("accuracy", k) for k in board.shots]
    for row in board.labels:
        parts = [cells[name][row] for name in BENCHMARKS if name in cells]
        if len(parts) == len(BENCHMARKS) and (row.quoted or all(any(cell.seeds for cell in part) for part in parts)):
            means = [Cell.combined(column) for column in zip(*parts, strict=True)]
            if kind == "base2new":
                means[2] = Cell.combined(means[:2], harmonic=True)
            pairs = zip(means, keys, strict=True)
            averages[row] = [board.with_published(cell, kind, row, AVERAGE, *key) for cell, key in pairs]
    table = board.table(kind, f"{title}: average of 11 datasets", title, AVERAGE, columns, averages)
    if lacking := [board.label(row) for row in board.labels if row not in averages]:
        table.notes.append(f"No average from fewer than 11 datasets: {some(lacking)}.")
    yield table
    for dataset, rows in cells.items():
        yield board.table(kind, f"{title}: {{}}", title, dataset, columns, rows)


def _base_to_new(board: Board) -> Iterator[Table]:
    def three(row: Row, dataset: str) -> list[Cell]:
        halves = [board.cell("base2new", row, dataset, metric) for metric in ("base", "new")]
        return [*halves, board.with_published(Cell.combined(halves, harmonic=True), "base2new", row, dataset, "h")]

    cells = {dataset: {row: three(row, dataset) for row in board.labels} for dataset in board.datasets}
    yield from _with_average(board, ["Base", "New", "H"], cells)
    rows = [row for row in board.labels if any("joint" in score.metrics for score in row.scores)]
    joint = {row: [board.cell("joint", row, dataset, "joint") for dataset in board.datasets] for row in rows}
    title = "Base and new classes together"
    yield board.table("joint", title, title, "", board.datasets, joint)


def _few_shot(board: Board) -> Iterator[Table]:
    shots = board.shots
    cells = {
        dataset: {row: [board.cell("fewshot", row, dataset, "accuracy", k) for k in shots] for row in board.labels}
        for dataset in board.datasets
    }
    return _with_average(board, [shots_text(k) for k in shots], cells)


def _transfer(board: Board) -> Iterator[Table]:
    """In `xd` a run has a metric for each target; in `transfer` each target is a run."""
    for source in [""] if board.protocol == "transfer" else board.datasets:
        runs = [score for row in board.labels for score in row.scores if score.dataset == source]
        scored = {metric for score in runs for metric in score.metrics} if source else set(board.datasets)
        others = sorted(scored - {"accuracy", *BENCHMARKS[1:], *IMAGENET_VARIANTS})
        kinds = {
            "xd": ("Cross-dataset", BENCHMARKS[1:]),
            "dg": ("Domain generalisation", IMAGENET_VARIANTS),
            "scores": ("Transfer", others),
        }
        for kind, (title, targets) in kinds.items():
            present = [target for target in targets if target in scored]
            if not present and not (kind == "xd" and scored <= {"accuracy"}):
                continue
            averaged = kind != "scores" and len(present) == len(targets)
            known = kind if source in ("", "imagenet") else ""  # what is published starts from ImageNet
            rows = {}
            for row in board.labels:
                cells = [board.cell(known, row, source or t, t if source else "accuracy", target=t) for t in present]
                if averaged:
                    cells.append(board.with_published(Cell.combined(cells), known, row, AVERAGE, "accuracy"))
                rows[row] = [board.cell(known, row, source, "accuracy"), *cells] if source else cells
            columns = [*([f"{source} (source)"] if source else []), *present, *(["Average"] if averaged else [])]
            origin = "{}" if source else "saved prompts"
            yield board.table(kind, f"{title} from {origin}", title, source, columns, rows)


def _plain(board: Board) -> Iterator[Table]:
    datasets, title = board.datasets, TITLES.get(board.protocol, board.protocol)
    rows = {row: [board.cell(board.protocol, row, name, "accuracy") for name in datasets] for row in board.labels}
    yield board.table("scores", title, title, "", datasets, rows)


def _sweeps(board: Board) -> Iterator[Table]:
    """A column for each value of the setting `board.by`."""
    key, measure = board.by, "H" if board.protocol == "base2new" else "Accuracy"
    by_shots = board.protocol == "fewshot" and key != SHOTS
    found: dict[tuple[str, int], dict[tuple[Row, object], list[Score]]] = defaultdict(lambda: defaultdict(list))
    for row in board.labels:
        for score in row.scores:
            if (value := score.settings.get(key)) is not None:
                found[score.dataset, score.shots if by_shots else 0][row, value].append(score)
    for (dataset, shots), scores in sorted(found.items()):
        values = sorted({value for _, value in scores}, key=_numbers_first)
        cells = {row: [_headline(board, scores.get((row, value), [])) for value in values] for row in board.labels}
        by = f"by {key}, {shots_text(shots)}" if by_shots else f"by {key}"
        title = f"{measure} on {{}} {by}"
        yield board.table("sweep", title, f"{measure} {by}", dataset, [shown(value) for value in values], cells)


def _numbers_first(value: object) -> tuple[bool, float, str]:
    return (False, value, "") if isinstance(value, int | float) else (True, 0, shown(value))


def _headline(board: Board, scores: Sequence[Score]) -> Cell:
    if board.protocol == "base2new":
        return Cell.combined([board.mean_of(scores, "base"), board.mean_of(scores, "new")], harmonic=True)
    return board.mean_of(scores, "accuracy")
