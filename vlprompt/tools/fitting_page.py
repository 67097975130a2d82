"""What `fit` found, as one HTML page that needs no other file."""

import base64
import io
from collections import Counter
from collections.abc import Sequence
from html import escape
from pathlib import Path

from tabulate import tabulate

from vlprompt.tools.copies import thumbnail
from vlprompt.tools.fitting_results import Fit, Mistake

MOST_CLASSES = 40  # in the confusion matrix
MOST_PICTURES = 200  # in each gallery
PICTURE = (160, 160)
HEAD = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>vlprompt fit</title>
<style>
body { font: 15px/1.4 system-ui, sans-serif; color: #222; max-width: 70rem; margin: 2rem auto; padding: 0 1rem }
h2 { font-size: 1.15rem; margin: 2.2rem 0 .4rem }
p { margin: .3rem 0; overflow-wrap: anywhere }
.score { font-size: 1.3rem; font-weight: 600 }
.note, small { color: #555 }
table { border-collapse: collapse; display: block; overflow-x: auto; font-variant-numeric: tabular-nums }
th, td { padding: .25rem 1.4rem .25rem 0; text-align: left; border-bottom: 1px solid #ddd }
.matrix td { min-width: 1.9rem; padding: .2rem 0; text-align: center; border: 1px solid #eee }
.matrix th { padding: .2rem .4rem; border: 0; font-weight: 400; text-align: right; white-space: nowrap }
.matrix thead th { vertical-align: bottom; text-align: center; padding: .4rem 0 }
.matrix thead span { writing-mode: vertical-rl; rotate: 180deg }
.gallery { display: grid; grid-template-columns: repeat(auto-fill, 160px); gap: 1rem; margin-top: .8rem }
figure { margin: 0; overflow-wrap: anywhere }
img { display: block; width: 160px; height: 160px; object-fit: contain; background: #f3f3f3 }
</style>
"""


def page(fit: Fit) -> str:
    title, score, *notes = map(escape, fit.summary())
    parts = [f"<h1>{title}</h1>", f'<p class="score">{score}</p>', *(f'<p class="note">{note}</p>' for note in notes)]
    if fit.confusion:
        parts += ["<h2>Confusion matrix</h2>", _matrix(fit)]
    if fit.measured_on == "left-out":
        order = "The likeliest wrong labels come first."
        parts.append(_gallery("Mistakes and suspect labels", order, fit.suspects))
    else:
        parts.append(_gallery("Mistakes", "Measured images that got a wrong answer.", fit.mistakes))
        order = "Training images that look like another class. The likeliest wrong labels come first."
        parts.append(_gallery("Suspect labels", order, fit.suspects))
    headings, rows = fit.class_table()
    parts += ["<h2>Classes</h2>", tabulate(rows, headings, "html", disable_numparse=True), "</html>\n"]
    return HEAD + "\n".join(parts)


def _matrix(fit: Fit) -> str:
    errors: Counter[str] = Counter()
    for (label, said), count in fit.confusion.items():
        if label != said:
            errors.update({label: count, said: count})
    shown = set(sorted(fit.images, key=lambda label: -errors[label])[:MOST_CLASSES])
    labels, scores = [label for label in fit.images if label in shown], fit.per_class
    rows = []
    for label in labels:
        cells = [_cell(fit.confusion[label, said], scores[label][0].total, label == said) for said in labels]
        rows.append(f'<tr><th scope="row">{escape(label)}</th>{"".join(cells)}</tr>')
    heading = "".join(f'<th scope="col"><span>{escape(label)}</span></th>' for label in labels)
    note = "Rows are your labels, and columns are the answers."
    if len(labels) < len(fit.images):
        note += f" These are the {len(labels)} most confused of {len(fit.images):,} classes."
    table = f'<table class="matrix"><thead><tr><th></th>{heading}</tr></thead>{"".join(rows)}</table>'
    return f'<p class="note">{note}</p>{table}'


def _cell(count: int, total: int, right: bool) -> str:
    if not count:
        return "<td></td>"
    colour = "70 140 210" if right else "235 110 40"
    return f'<td style="background: rgb({colour} / {0.15 + 0.5 * count / total:.2f})">{count}</td>'


def _gallery(title: str, note: str, mistakes: Sequence[Mistake]) -> str:
    if not mistakes:
        return ""
    if len(mistakes) > MOST_PICTURES:
        note += f" The first {MOST_PICTURES} are shown."
    figures = "\n".join(map(_figure, mistakes[:MOST_PICTURES]))
    return f'<h2>{title} ({len(mistakes):,})</h2><p class="note">{note}</p><div class="gallery">{figures}</div>'


def _figure(mistake: Mistake) -> str:
    thumbnail(mistake.path, PICTURE, keep_shape=True).save(stream := io.BytesIO(), "JPEG", quality=85)
    path, label, said = map(escape, mistake)
    name = escape("/".join(Path(mistake.path).parts[-2:]))
    picture = f'<img alt="{name}" src="data:image/jpeg;base64,{base64.b64encode(stream.getvalue()).decode()}">'
    caption = f"Labelled <b>{label}</b><br>Looks like <b>{said}</b><br><small>{name}</small>"
    return f'<figure title="{path}">{picture}<figcaption>{caption}</figcaption></figure>'
