"""Tables as text. Names from users are escaped for each format, and so stay text."""

import csv
import html
import io
import json
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

from tabulate import tabulate

from vlprompt.errors import some
from vlprompt.reports.datasets import usual_name
from vlprompt.reports.records import FIELDS, records
from vlprompt.reports.table import Cell, Table

LEGEND = (
    "Means over n seeds, ± Student's 95% interval. H is of the means. "
    "In brackets: the published figure, and our difference from it."
)
PAIRED_TEST = "p is of a two-sided paired t-test over the seeds that a row and the baseline both have."
MOST_LISTED = 10  # left-out runs with one reason, in the formats that people read


class Style(NamedTuple):
    table_format: str
    escape: Callable[[str], str]
    name: Callable[[str], str]  # of a dataset
    bold: str
    frame: str  # around a title, a table and its notes
    note: str


STYLES = {
    "terminal": Style("simple", str, str, "*{}*", "{title}\n{table}\n{notes}", "{}\n"),
    "markdown": Style(
        "pipe",
        lambda text: re.sub(r"([\\`*_|<>\[\]&~$])", r"\\\1", text),
        usual_name,
        "**{}**",
        "**{title}**\n\n{table}\n{notes}",
        "\n{}\n",
    ),
    "html": Style(
        "unsafehtml", html.escape, usual_name, "<b>{}</b>", "<h3>{title}</h3>\n{table}\n{notes}", "<p>{}</p>\n"
    ),
}


def render(tables: Sequence[Table], form: str) -> str:
    """`form` is terminal, markdown, csv or json."""
    if form == "json":
        return json.dumps(records(tables), indent=1) + "\n"
    if form == "csv":
        stream = io.StringIO()
        writer = csv.DictWriter(stream, FIELDS, lineterminator="\n")
        writer.writeheader()
        for record in records(tables):
            writer.writerow({k: spreadsheet_safe(v) if isinstance(v, str) else v for k, v in record.items()})
        return stream.getvalue()
    style = STYLES[form]
    shortened = [_shortened(table) if table.kind == "left_out" else table for table in tables]
    return "\n".join(
        [*(one_table(table, style) for table in shortened), style.note.format(style.escape(legend(tables)))]
    )


def legend(tables: Sequence[Table]) -> str:
    tested = any(cell.p_value is not None for table in tables for label in table.rows for cell in table.cells(label))
    return f"{LEGEND} {PAIRED_TEST}" if tested else LEGEND


def spreadsheet_safe(text: str) -> str:
    """A spreadsheet would run a cell that starts like a formula."""
    return (
        f"'{text}" if text.startswith(("=", "+", "-", "@", "\t", "\r")) and not re.fullmatch(r"-[\d.]+", text) else text
    )


def one_table(table: Table, style: Style, *, brief: bool = False) -> str:
    """With `brief` it has bare numbers, and nothing about published figures."""

    def escape(text: str) -> str:
        return style.escape(" ".join(text.split()))

    cell_text, withheld = (_bare, []) if brief else (_in_full, _withheld(table))
    rows = [
        [escape(label), *(escape(c) if isinstance(c, str) else cell_text(c, style) for c in row)]
        for label, row in table.rows.items()
    ]
    columns = table.columns if table.kind == "sweep" else map(style.name, table.columns)
    headers = ["Run" if table.kind == "left_out" else "Method", *map(escape, columns)]
    body = tabulate(rows, headers, style.table_format, disable_numparse=True)
    notes = "".join(style.note.format(escape(note)) for note in (*table.notes, *withheld))
    return style.frame.format(title=escape(table.titled(style.name)), table=body, notes=notes)


def _bare(cell: Cell, style: Style) -> str:
    if cell.mean is None:
        return "missing" if cell.missing else "-"
    return style.bold.format(f"{cell.mean:.2f}") if cell.best else f"{cell.mean:.2f}"


def _in_full(cell: Cell, style: Style) -> str:
    if cell.mean is None:
        return _bare(cell, style)
    counts = [f"n={cell.seeds}"]
    counts += [f"{n} {word}" for n, word in ((cell.missing, "missing"), (cell.collapsed, "collapsed")) if n]
    parts = [
        "" if (interval := cell.interval) is None else f"±{interval:.2f}",
        "" if cell.quoted else f"({', '.join(counts)})",
        "" if cell.gain is None else f"gain {cell.gain:+.2f}",
        "" if cell.p_value is None else f"p={cell.p_value:.2g}",
        "" if cell.published is None else f"[{cell.published:.2f}, {cell.difference:+.2f}]",
    ]
    return f"{_bare(cell, style)} {style.escape(' '.join(filter(None, parts)))}".rstrip()


def _withheld(table: Table) -> list[str]:
    labels = defaultdict(list)
    for label in table.rows:
        for objection in dict.fromkeys(cell.objection for cell in table.cells(label) if cell.withheld):
            labels[objection].append(label)
    return [
        f"No published figure beside {'any row' if len(names) == len(table.rows) > 1 else some(names, 3)}: {objection}."
        for objection, names in labels.items()
    ]


def _shortened(left_out: Table) -> Table:
    by_reason = defaultdict(list)
    for path, (reason,) in left_out.rows.items():
        by_reason[str(reason)].append(path)
    table = Table(left_out.kind, left_out.title, left_out.heading, "", "", left_out.columns)
    for reason, paths in by_reason.items():
        table.rows |= {path: [reason] for path in paths[:MOST_LISTED]}
        if len(paths) > MOST_LISTED:
            table.notes.append(f"And {len(paths) - MOST_LISTED:,} more where {reason}; --format csv lists them all.")
    return table
