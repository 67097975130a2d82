"""Saves figures as PDF files, or with the tables as one HTML page that needs no other file."""

import base64
import html
import io
from collections.abc import Iterator, Sequence
from pathlib import Path

import matplotlib

from vlprompt import files
from vlprompt.reports.collect import Score
from vlprompt.reports.figures import STYLE, figures
from vlprompt.reports.table import Table
from vlprompt.reports.text import render

PAGE = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>vlprompt report</title>
<style>
body {{ font: 15px/1.4 system-ui, sans-serif; color: #222; max-width: 70rem; margin: 2rem auto; padding: 0 1rem }}
h2 {{ font-size: 1.05rem; margin: 2rem 0 .5rem }}
table {{ border-collapse: collapse; display: block; overflow-x: auto; font-variant-numeric: tabular-nums }}
th, td {{ padding: .3rem 1.4rem .3rem 0; text-align: left; border-bottom: 1px solid #ddd }}
td + td {{ white-space: nowrap }}
p {{ color: #555 }}
img {{ display: block; max-width: 100%; margin: 1.5rem 0 }}
</style>
<h1>Results</h1>
{tables}
<h1>Figures</h1>
{figures}
</html>
"""


def _saved(tables: Sequence[Table], scores: Sequence[Score], form: str) -> Iterator[tuple[str, bytes]]:
    with matplotlib.rc_context(STYLE):
        for name, figure in figures(tables, scores):
            figure.savefig(stream := io.BytesIO(), format=form)
            yield name, stream.getvalue()


def save_figures(tables: Sequence[Table], scores: Sequence[Score], folder: Path) -> None:
    for name, content in _saved(tables, scores, "pdf"):
        files.write(folder / f"{name}.pdf", content)


def page(tables: Sequence[Table], scores: Sequence[Score]) -> str:
    images = [
        f'<img alt="{html.escape(name)}" src="data:image/svg+xml;base64,{base64.b64encode(content).decode()}">'
        for name, content in _saved(tables, scores, "svg")
    ]
    return PAGE.format(tables=render(tables, "html"), figures="\n".join(images))
