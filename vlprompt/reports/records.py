"""Tables as flat records, for CSV, JSON and pandas."""

from collections.abc import Sequence
from typing import Any

from vlprompt.reports.table import Cell, Table

WHERE = ("table", "dataset", "scoring", "row", "column")
NUMBERS = (
    "mean", "seeds", "interval", "missing", "collapsed", "published", "gain", "best", "difference", "p_value", "quoted",
)  # fmt: skip
FIELDS = (*WHERE, *NUMBERS[:9], "text", *NUMBERS[9:], "trainer", "title", "notes")


def records(tables: Sequence[Table]) -> list[dict[str, Any]]:
    """One for each cell that has anything to say."""
    found = []
    for table in tables:
        about = {**dict.fromkeys(FIELDS), "title": table.titled(str), "notes": " ".join(table.notes)}
        for label, row in table.rows.items():
            for column, cell in zip(table.columns, row, strict=True):
                where = dict(zip(WHERE, (table.kind, table.dataset, table.scoring, label, column), strict=True))
                record = {**about, **where, "trainer": table.trainers.get(label)}
                if not isinstance(cell, Cell):
                    found.append(record | {"text": cell})
                elif cell.seeds or cell.missing or cell.mean is not None:
                    text = f"No published figure: {cell.objection}." if cell.withheld else None
                    found.append(record | {name: getattr(cell, name) for name in NUMBERS} | {"text": text})
    return found
