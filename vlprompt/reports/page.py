"""Saves figures as PDF files, or with the tables as one HTML page that needs no other file."""

import base64
import html
import io
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import matplotlib

from vlprompt import files
from vlprompt.reports import text
from vlprompt.reports.build import Report
from vlprompt.reports.datasets import AVERAGE
from vlprompt.reports.figures import STYLE, figures
from vlprompt.reports.table import Cell, Table

PAGE = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>vlprompt report</title>
<style>
body {{ font: 15px/1.4 system-ui, sans-serif; color: #222; margin: 0 }}
nav {{ padding: 1rem; background: #f5f5f5; box-sizing: border-box }}
nav a {{ display: block; padding: .25rem 0; color: #1a5490; text-decoration: none }}
main {{ max-width: 80rem; padding: 0 1.5rem 2rem }}
@media (min-width: 60rem) {{
  nav {{ position: fixed; width: 14rem; height: 100vh; overflow-y: auto }}
  main {{ margin-left: 14rem }}
}}
h2 {{ margin: 0; padding-top: 1.5rem }}
h3 {{ font-size: 1rem; margin: 1.5rem 0 .4rem }}
table {{ border-collapse: collapse; display: block; overflow-x: auto; font-variant-numeric: tabular-nums }}
th, td {{ padding: .25rem .8rem .25rem 0; text-align: left; border-bottom: 1px solid #ddd; font-size: .9rem }}
th {{ font-size: .75rem }}
td + td {{ white-space: nowrap }}
p {{ color: #555; margin: .4rem 0 }}
img {{ display: block; max-width: 100%; margin: 1.5rem 0 }}
</style>
<nav>
{links}
</nav>
<main>
{sections}
</main>
</html>
"""
HTML = text.STYLES["html"]


def _saved(report: Report, form: str) -> Iterator[tuple[str, bytes]]:
    with matplotlib.rc_context(STYLE):
        for name, figure in figures(report):
            figure.savefig(stream := io.BytesIO(), format=form)
            yield name, stream.getvalue()


def save_figures(report: Report, folder: Path) -> None:
    for name, content in _saved(report, "pdf"):
        files.write(folder / f"{name}.pdf", content)


def page(report: Report) -> str:
    groups = defaultdict(list)
    for table in report.everything:
        groups[table.heading].append(table)
    sections = {"Summary": _summary(report, list(groups.values()))}
    legend = HTML.note.format(html.escape(text.legend(report.tables)))
    for heading, tables in groups.items():
        explanation = legend if tables[0] in report.tables else ""
        sections[heading] = explanation + "\n".join(text.one_table(table, HTML) for table in tables)
    for name, content in _saved(report, "svg"):
        heading = {"loss": "Training loss", "classes": "Hardest classes"}.get(name.partition("-")[0], "Figures")
        image = f'<img alt="{html.escape(name)}" src="data:image/svg+xml;base64,{base64.b64encode(content).decode()}">'
        sections[heading] = f"{sections.get(heading, '')}\n{image}"
    headings = [html.escape(heading) for heading in sections]
    return PAGE.format(
        links="\n".join(f'<a href="#section{i}">{heading}</a>' for i, heading in enumerate(headings)),
        sections="\n".join(
            f'<h2 id="section{i}">{headings[i]}</h2>\n{content}' for i, content in enumerate(sections.values())
        ),
    )


def _summary(report: Report, groups: Sequence[list[Table]]) -> str:
    """Each protocol's main figure, for every row and dataset."""
    counted = len({path for board in report.boards for path in board.counted})
    parts = [HTML.note.format(f"Runs counted: {counted:,}. Left out: {len(report.left_out.rows):,}.")]
    for tables in groups:
        if tables[0].kind in ("base2new", "fewshot"):
            parts.append(text.one_table(_last_columns(tables), HTML, brief=True))
        elif tables[0] in report.tables:
            parts += [text.one_table(table, HTML, brief=True) for table in tables]
    return "\n".join(parts)


def _last_columns(tables: Sequence[Table]) -> Table:
    """H, or the accuracy with the most shots, with the datasets as columns."""
    first = tables[0]
    labels = dict.fromkeys(label for table in tables for label in table.rows)
    return replace(
        first,
        title=f"{first.heading}: {first.columns[-1]}",
        columns=["Average" if table.dataset == AVERAGE else table.dataset for table in tables],
        rows={label: [table.rows.get(label, [Cell()])[-1] for table in tables] for label in labels},
        notes=list(dict.fromkeys(note for table in tables for note in table.notes)),
    )
