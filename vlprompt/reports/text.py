"""Tables as text. Names from users are escaped for each format, and so stay text."""

import csv
import html
import io
import json
import re
from collections.abc import Callable, Sequence
from dataclasses import asdict, fields
from typing import Any, NamedTuple

from tabulate import tabulate

from vlprompt.reports.table import Cell, Table

LATEX = {
    **{char: f"\\{char}" for char in "&%$#_{}"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "|": r"\textbar{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "[": "{[}",
    "]": "{]}",
    "±": r"$\pm$",
}
LEGEND = (
    "Means over n seeds, ± Student's 95% interval. H is of the means. "
    "In brackets: the published figure, and our difference from it."
)


class Style(NamedTuple):
    table_format: str
    escape: Callable[[str], str]
    bold: str
    frame: str  # around a title, a table and its notes
    note: str


STYLES = {
    "terminal": Style("simple", str, "*{}*", "{title}\n{table}\n{notes}", "{}\n"),
    "markdown": Style(
        "pipe",
        lambda text: re.sub(r"([\\`*_|<>\[\]&~$])", r"\\\1", text),
        "**{}**",
        "**{title}**\n\n{table}\n{notes}",
        "\n{}\n",
    ),
    "latex": Style(
        "latex_raw",
        lambda text: "".join(LATEX.get(char, char) for char in text),
        r"\textbf{{{}}}",
        "\\begin{{table}}\n\\centering\n\\caption{{{title}.{notes}}}\n{table}\n\\end{{table}}\n",
        " {}",
    ),
    "html": Style("unsafehtml", html.escape, "<b>{}</b>", "<h2>{title}</h2>\n{table}\n{notes}", "<p>{}</p>\n"),
}


def render(tables: Sequence[Table], form: str) -> str:
    if form == "json":
        return json.dumps(_records(tables), indent=1) + "\n"
    if form == "csv":
        stream = io.StringIO()
        names = ["table", "dataset", "scoring", "row", "column", *(f.name for f in fields(Cell)), "difference", "text"]
        writer = csv.DictWriter(stream, names, lineterminator="\n")
        writer.writeheader()
        writer.writerows(
            {k: spreadsheet_safe(v) if isinstance(v, str) else v for k, v in r.items()} for r in _records(tables)
        )
        return stream.getvalue()
    style = STYLES[form]
    legend = f"% {LEGEND}\n" if form == "latex" else style.note.format(style.escape(LEGEND))
    return "\n".join([*(_table(table, style) for table in tables), legend])


def spreadsheet_safe(text: str) -> str:
    """A spreadsheet would run a cell that starts like a formula."""
    return (
        f"'{text}" if text.startswith(("=", "+", "-", "@", "\t", "\r")) and not re.fullmatch(r"-[\d.]+", text) else text
    )


def _table(table: Table, style: Style) -> str:
    def escape(text: str) -> str:
        return style.escape(" ".join(text.split()))

    rows = [
        [escape(label), *(escape(c) if isinstance(c, str) else _cell(c, style) for c in row)]
        for label, row in table.rows.items()
    ]
    body = tabulate(rows, ["Method", *map(escape, table.columns)], style.table_format, disable_numparse=True)
    notes = "".join(style.note.format(escape(note)) for note in table.notes)
    return style.frame.format(title=escape(table.title), table=body, notes=notes)


def _cell(cell: Cell, style: Style) -> str:
    if cell.mean is None:
        return "missing" if cell.missing else "-"
    counts = (
        f"n={cell.seeds}"
        + f", {cell.missing} missing" * bool(cell.missing)
        + f", {cell.collapsed} collapsed" * bool(cell.collapsed)
    )
    parts = [
        "" if cell.interval is None else f"±{cell.interval:.2f}",
        f"({counts})",
        "" if cell.gain is None else f"gain {cell.gain:+.2f}",
        "" if cell.published is None else f"[{cell.published:.2f}, {cell.mean - cell.published:+.2f}]",
    ]
    mean = f"{cell.mean:.2f}"
    return f"{style.bold.format(mean) if cell.best else mean} {style.escape(' '.join(filter(None, parts)))}"


def _records(tables: Sequence[Table]) -> list[dict[str, Any]]:
    """One for each cell that has anything to say."""
    records: list[dict[str, Any]] = []
    for table in tables:
        for label, row in table.rows.items():
            for column, cell in zip(table.columns, row, strict=True):
                where = {
                    "table": table.kind,
                    "dataset": table.dataset,
                    "scoring": table.scoring,
                    "row": label,
                    "column": column,
                }
                if isinstance(cell, str):
                    records.append({**where, "text": cell})
                elif cell.seeds or cell.missing:
                    difference = None if cell.mean is None or cell.published is None else cell.mean - cell.published
                    records.append({**where, **asdict(cell), "difference": difference})
    return records
