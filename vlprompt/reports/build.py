"""From an output folder to a report's tables."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vlprompt.errors import UserError, some, suggest
from vlprompt.reports import published
from vlprompt.reports.board import Board
from vlprompt.reports.collect import Collection, collect
from vlprompt.reports.costs import costs
from vlprompt.reports.leaderboards import leaderboards
from vlprompt.reports.records import records
from vlprompt.reports.rows import Row, grouped
from vlprompt.reports.scores import LeftOut, Score
from vlprompt.reports.table import Table


@dataclass
class Report:
    """Each run under the folder is in one of the `tables`, or is named with the reason in `left_out`."""

    boards: list[Board]
    tables: list[Table]
    costs: list[Table]
    left_out: Table

    @property
    def everything(self) -> list[Table]:
        return [*self.tables, *self.costs, *([self.left_out] if self.left_out.rows else [])]


def report(
    output: str | Path | None = None,
    *,
    by: str = "",
    baseline: str = "",
    rows: Sequence[str] = (),
    rename: Mapping[str, str] | None = None,
    published: Sequence[str] = (),
) -> list[dict[str, Any]]:
    """
    A record for each cell of `vlprompt report`, and for each run that it leaves out. All have the same keys, so
    `pandas.DataFrame` takes the list as it is. `output` is $OUTPUT or ./output by default.
    """
    directory = Path(output or os.environ.get("OUTPUT") or "./output")
    rows, published = ([names] if isinstance(names, str) else names for names in (rows, published))
    return records(build(directory, by, baseline, rows, rename or {}, published).everything)


def build(
    directory: Path, by: str, baseline: str, rows: Sequence[str], rename: Mapping[str, str], quoted: Sequence[str]
) -> Report:
    """`rows`, `baseline` and the keys of `rename` are labels, or trainers' names. `quoted` names published rows."""
    found = collect(directory)
    if not (found.scores or found.left_out):
        raise UserError(f"There are no runs under {directory}.")
    by = by and _full_key(by, found.scores)
    boards = _boards(found, by)
    trainers = [_published_trainer(name) for name in quoted]
    for board in boards:
        board.quote(list(dict.fromkeys(trainers)))
    new_names = {new.lower(): old for old, new in rename.items()}
    baselines = _one_row(boards, new_names.get(baseline.lower(), baseline)) if baseline else {}
    renamed = [(_one_row(boards, old), new) for old, new in rename.items()]
    if rows:
        _choose(boards, [new_names.get(name.lower(), name) for name in rows], baselines)

    tables = []
    for board in boards:
        board.labels |= {at[board]: new for at, new in renamed if at.get(board) in board.labels}
        if len(set(map(board.label, board.labels))) < len(board.labels):
            raise UserError("--rename would give two rows one name.")
        for table in leaderboards(board):
            table.compare(board.label(baselines[board]) if board in baselines else "")
            tables.append(table)
    if absent := [name for name in trainers if not any(_quotes(table, name) for table in tables)]:
        raise UserError(
            f"No published figure of {some(absent)} fits these tables, which need its protocol, dataset, shots and "
            "whole test set."
        )
    return Report(boards, tables, [] if by else costs(boards), _left_out(found, boards, directory.resolve(), by))


def _boards(found: Collection, by: str) -> list[Board]:
    groups = grouped((score for score in found.scores if score.metrics), lambda score: (score.protocol, score.scoring))
    for protocol in {score.protocol for score in found.unfinished} - {protocol for protocol, _ in groups}:
        groups[protocol, "test"] = []
    return [
        Board(protocol, scoring, scores, [score for score in found.unfinished if score.protocol == protocol], by)
        for (protocol, scoring), scores in sorted(groups.items())
    ]


def _full_key(by: str, scores: Sequence[Score]) -> str:
    known = sorted({key for score in scores for key in score.settings})
    matches = [key for key in known if f".{key.lstrip('-')}".upper().endswith(f".{by.upper()}")]
    if len(matches) > 1:  # other codebases' logs list every trainer's section
        sections = {f"TRAINER.{score.trainer.upper()}." for score in scores}
        matches = [key for key in matches if key.startswith(tuple(sections))] or matches
    if len(matches) > 1:
        raise UserError(f"--by {by} could be {' or '.join(matches)}.")
    if not matches:
        raise UserError(f"No run has a setting {by}.{suggest(by, known)}")
    return matches[0]


def _published_trainer(name: str) -> str:
    known = published.trainers()
    if found := [trainer for trainer in known if trainer.lower() == name.lower()]:
        return found[0]
    raise UserError(f"There are no published figures of {name!r}. There are of: {', '.join(known)}.")


def _quotes(table: Table, trainer: str) -> bool:
    return any(name == trainer and table.cells(label)[0].quoted for label, name in table.trainers.items())


def _rows_called(boards: Sequence[Board], name: str) -> dict[Board, list[Row]]:
    """On each board, the row with this label, or else the rows of this trainer."""
    found = {}
    for board in boards:
        exact = [row for row in board.labels if board.label(row).lower() == name.lower()]
        found[board] = exact or [row for row in board.labels if row.family.trainer.lower() == name.lower()]
    if not any(found.values()):
        labels = sorted({board.label(row) for board in boards for row in board.labels})
        raise UserError(f"No row is called {name!r}. The rows are: {'; '.join(labels)}")
    return found


def _one_row(boards: Sequence[Board], name: str) -> dict[Board, Row]:
    found = _rows_called(boards, name)
    for board, rows in found.items():
        if len(rows) > 1:
            raise UserError(f"{name!r} could be any of these rows: {'; '.join(map(board.label, rows))}")
    return {board: rows[0] for board, rows in found.items() if rows}


def _choose(boards: Sequence[Board], names: Sequence[str], baselines: Mapping[Board, Row]) -> None:
    """Published rows and the baseline come first, unless they are named."""
    found = [_rows_called(boards, name) for name in names]
    for board in boards:
        chosen = list(dict.fromkeys(row for rows in found for row in rows[board]))
        implied = [row for row in board.labels if (row.quoted or row is baselines.get(board)) and row not in chosen]
        board.keep(implied + chosen)


def _left_out(found: Collection, boards: Sequence[Board], directory: Path, by: str) -> Table:
    counted = {path for board in boards for path in board.counted}
    entries = [*found.left_out, *(entry for board in boards for entry in board.left_out)]
    # A run can belong to two rows, of which one was chosen.
    entries = [entry for entry in entries if not (entry.reason.endswith("chosen") and entry.path in counted)]
    accounted = counted | {entry.path for entry in entries}
    for score in found.scores:
        reason = f"it has no setting {by}" if by else f"no table has its metrics, {some(list(score.metrics))}"
        reason = reason if score.metrics else "it was not scored"
        entries += [LeftOut(path, reason) for path in score.sources if path not in accounted]
    table = Table("left_out", "Left out", "Left out", "", "", ["Reason"])
    for path, reason in sorted(set(entries)):
        name = Path(os.path.relpath(path, directory)).as_posix()
        table.rows[name] = [f"{table.rows[name][0]}; {reason}" if name in table.rows else reason]
    return table
