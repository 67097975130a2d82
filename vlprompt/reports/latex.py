"""A paper's tables: one for each protocol, with its datasets side by side in bands, in booktabs style."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import product

from vlprompt.reports.datasets import AVERAGE, usual_name
from vlprompt.reports.table import Cell, Table

ESCAPES = {
    **{char: f"\\{char}" for char in "&%$#_{}"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "|": r"\textbar{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "[": "{[}",
    "]": "{]}",
    "*": "{*}",
}
BANDED = ("base2new", "fewshot", "sweep")
MOST_COLUMNS = 15  # of bare numbers, across a page
NARROW_COLUMNS = 6  # of bare numbers, across one of its two columns
MOST_LINES = 52  # down a page, with room for the caption
SIGNIFICANT = 0.05

FLOAT = r"""\begin{{{environment}}}[tp]
\centering\small
\setlength{{\tabcolsep}}{{4pt}}
\caption{{{caption}}}\smallskip
\resizebox{{\ifdim\width>\linewidth\linewidth\else\width\fi}}{{!}}{{%
\begin{{tabular}}{{l*{{{columns}}}{{c}}}}
\toprule
{body}
\bottomrule
\end{{tabular}}}}
\end{{{environment}}}
"""


def escape(text: str) -> str:
    return "".join(ESCAPES.get(char, char) for char in " ".join(text.split()))


def paper(tables: Sequence[Table], left_out: Table, *, intervals: bool = False) -> str:
    """Runs that are left out are listed in comments."""
    groups = defaultdict(list)
    for table in tables:
        groups[table.kind, table.heading if table.kind in BANDED else table.titled(), *table.columns].append(table)
    parts = ["% Needs \\usepackage{booktabs,graphicx}\n"]
    parts += [text for alike in groups.values() for text in _Layout(alike, intervals).floats()]
    parts += [f"% Left out: {' '.join(f'{path}: {reason}'.split())}" for path, (reason,) in left_out.rows.items()]
    return "\n".join(parts).rstrip() + "\n"


class _Layout:
    """Of tables that have the same columns."""

    def __init__(self, tables: Sequence[Table], intervals: bool) -> None:
        self.tables, self.intervals, self.columns = tables, intervals, tables[0].columns
        self.banded = tables[0].kind in BANDED
        self.cells = [cell for table in tables for label in table.rows for cell in table.cells(label)]
        counts = Counter(cell.seeds for cell in self.cells if cell.seeds and not cell.seedless)
        self.usual_seeds = max(counts, key=lambda seeds: (counts[seeds], seeds), default=0)
        # A cell's width, in bare numbers.
        self.width = 1 + sum(0.6 for shown in (intervals, any(cell.gain is not None for cell in self.cells)) if shown)

    def floats(self) -> Iterator[str]:
        """One, unless it would be taller than a page."""
        fitting = max(1, int(MOST_COLUMNS / self.width / len(self.columns)))
        band_count = math.ceil(len(self.tables) / fitting)
        across = math.ceil(len(self.tables) / band_count)
        pages: list[list[str]] = [[]]
        for start in range(0, len(self.tables), across):
            band = self.tables[start : start + across]
            labels = _labels(band)
            for first in range(0, len(labels), MOST_LINES - 4):
                lines = self._band(band, labels[first : first + MOST_LINES - 4])
                if pages[-1] and len(pages[-1]) + len(lines) > MOST_LINES:
                    pages.append([])
                pages[-1] += [r"\midrule", *lines] if pages[-1] else lines
        columns = across * len(self.columns)
        longest = max(len(label) for table in self.tables for label in table.rows)
        narrow = columns * self.width + longest / 6 <= NARROW_COLUMNS + 3
        for number, lines in enumerate(pages):
            caption = f"{escape(self._title())}, continued." if number else self._caption()
            environment = "table" if narrow else "table*"
            yield FLOAT.format(environment=environment, caption=caption, columns=columns, body="\n".join(lines))

    def _band(self, band: Sequence[Table], labels: Sequence[str]) -> list[str]:
        width = len(self.columns)
        if not self.banded:
            lines = [_line("Method", self._targets())]
        elif width == 1:
            lines = [_line("Method", _headers([_name(table) for table in band]))]
        else:
            names = [rf"\multicolumn{{{width}}}{{c}}{{{escape(_name(table))}}}" for table in band]
            rules = "".join(rf"\cmidrule(lr){{{2 + i * width}-{1 + (i + 1) * width}}}" for i in range(len(band)))
            short = [name.split()[0] if band[0].kind == "fewshot" else name for name in self.columns]
            lines = [f"{_line('', names)} {rules}", _line("Method", [escape(name) for _, name in product(band, short)])]
        lines[-1] += r" \midrule"
        for label in labels:
            cells = [c for table in band for c in (table.cells(label) if label in table.rows else [Cell()] * width)]
            quoted = any(cell.quoted for cell in cells)
            name = escape(label.removesuffix(" (published)")) + r"$^\dagger$" if quoted else escape(label)
            lines.append(_line(name, [self._cell(cell) for cell in cells]))
        return lines

    def _targets(self) -> list[str]:
        names = [usual_name(column) for column in self.columns]
        if self.tables[0].kind == "dg":
            names = [name.replace("ImageNetV2", "-V2").replace("ImageNet-", "-") for name in names]
        return _headers(["Source" if name.endswith(" (source)") else name for name in names])

    def _cell(self, cell: Cell) -> str:
        if cell.mean is None:
            return "--"
        text = rf"\textbf{{{cell.mean:.2f}}}" if cell.best else f"{cell.mean:.2f}"
        marks = [str(cell.seeds)] if self._other_seeds(cell) else []
        if cell.collapsed:
            marks.append(r"\downarrow")
        if marks:
            text += f"$^{{{''.join(marks)}}}$"
        if self.intervals and (interval := cell.interval) is not None:
            text += rf"{{\scriptsize$\,\pm${interval:.2f}}}"
        if cell.gain is not None:
            star = r"^\ast" if cell.p_value is not None and cell.p_value < SIGNIFICANT else ""
            text += rf" {{\scriptsize(${cell.gain:+.2f}{star}$)}}"
        return text

    def _other_seeds(self, cell: Cell) -> bool:
        return bool(cell.seeds) and cell.seeds != self.usual_seeds and not cell.seedless

    def _title(self) -> str:
        return self.tables[0].heading if self.banded else self.tables[0].titled()

    def _caption(self) -> str:
        sentences = [f"{escape(self._title())}."]
        if self.tables[0].kind == "fewshot":
            sentences.append(f"With {self.columns[0]}." if len(self.columns) == 1 else "Columns are shots.")
        if self.usual_seeds:
            means = "One seed" if self.usual_seeds == 1 else f"Means over {self.usual_seeds} seeds"
            others = ", or as many as a superscript says" if any(map(self._other_seeds, self.cells)) else ""
            sentences.append(f"{means}{others}.")
        tested = any(cell.p_value is not None for cell in self.cells)
        explanations = {
            r"$\pm$: Student's 95\% interval.": self.intervals,
            "In parentheses: the gain over the baseline.": any(cell.gain is not None for cell in self.cells),
            rf"$^\ast$: $p < {SIGNIFICANT}$ in a paired $t$-test over seeds.": tested,
            r"$^\downarrow$: a run ended below zero-shot.": any(cell.collapsed for cell in self.cells),
            r"$^\dagger$: published figures, not run here.": any(cell.quoted for cell in self.cells),
        }
        sentences += [sentence for sentence, needed in explanations.items() if needed]
        datasets = defaultdict(list)
        for table in self.tables:
            for note in table.notes:
                datasets[note].append(_name(table))
        for note, names in datasets.items():
            sentences.append(escape(note if len(names) == len(self.tables) else f"{', '.join(names)}: {note}"))
        return " ".join(sentences)


def _name(table: Table) -> str:
    return "Average" if table.dataset == AVERAGE else usual_name(table.dataset)


def _labels(tables: Sequence[Table]) -> list[str]:
    """Of all their rows, each after the one that it follows where it has one."""
    merged: list[str] = []
    for table in tables:
        position = 0
        for label in table.rows:
            if label not in merged:
                merged.insert(position, label)
            position = merged.index(label) + 1
    return merged


def _headers(names: Sequence[str]) -> list[str]:
    """Many are turned, as is usual for a row of datasets."""
    if len(names) > NARROW_COLUMNS:
        return [rf"\rotatebox{{90}}{{{escape(name)}}}" for name in names]
    return [escape(name) for name in names]


def _line(first: str, cells: Sequence[str]) -> str:
    return " & ".join([first, *cells]) + r" \\"
