"""The papers' tables, from scores."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from vlprompt.data.base import BENCHMARKS, IMAGENET_VARIANTS
from vlprompt.errors import UserError, some, suggest
from vlprompt.reports.board import Board
from vlprompt.reports.collect import Score
from vlprompt.reports.rows import Row, shown
from vlprompt.reports.table import Cell, Table

AVERAGE = "average"
TITLES = {"base2new": "Base-to-new", "fewshot": "Few-shot", "pretrain": "Pretraining", "train": "Runs of train.py"}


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
    builders = {"base2new": _base_to_new, "fewshot": _few_shot, "xd": _transfer, "transfer": _transfer}
    tables: list[Table] = []
    for (protocol, _), own in sorted(groups.items()):
        board = Board(own, [score for score in unfinished if score.protocol == protocol], key)
        builder = builders.get(protocol, _plain)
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
            averaged = kind != "scores" and len(present) == len(targets)
            known = kind if source in ("", "imagenet") else ""  # what is published starts from ImageNet
            rows = {}
            for row in board.groups if present else []:
                own = [board.cell(known, row, source or t, "accuracy" if whole else t, target=t) for t in present]
                if averaged:
                    own.append(board.with_published(Cell.combined(own), known, row, AVERAGE, "accuracy"))
                rows[row] = own if whole else [board.cell(known, row, source, "accuracy"), *own]
            columns = [*([] if whole else [f"{source} (source)"]), *present, *(["Average"] if averaged else [])]
            yield board.table(kind, f"{title} from {source or 'saved prompts'}", source, columns, rows)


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
    for dataset in board.datasets:
        found: dict[tuple[Row, int], dict[str, list[Score]]] = defaultdict(lambda: defaultdict(list))
        values = {}
        for (row, own_dataset, shots), own in board.scores.items():
            for score in own if own_dataset == dataset else []:
                if (value := score.results.get("settings", {}).get(key)) is not None:
                    values[shown(value)] = value
                    found[row, 0 if key == "DATASET.NUM_SHOTS" else shots][shown(value)].append(score)
        columns = sorted(values, key=lambda name: values[name] if isinstance(values[name], int | float) else name)
        title = f"{'H' if board.protocol == 'base2new' else 'Accuracy'} on {dataset} by {key}"
        table, several = board.table("sweep", title, dataset, columns, {}), len({shots for _, shots in found}) > 1
        for (row, shots), by_value in found.items():
            label = board.labels[row] + (f", {shots} shots" if several and board.protocol == "fewshot" else "")
            table.rows[label] = [_headline(by_value[column], board.protocol) for column in columns]
        if lacking := sum(count for (_, name, _), count in board.missing.items() if name == dataset):
            table.notes.append(f"{lacking} planned runs have no result.")
        yield table


def _headline(scores: Sequence[Score], protocol: str) -> Cell:
    def cell(metric: str) -> Cell:
        return Cell.of([score.metrics[metric] for score in scores], collapsed=sum(score.collapsed for score in scores))

    return Cell.combined([cell("base"), cell("new")], harmonic=True) if protocol == "base2new" else cell("accuracy")
