"""Users' lists and tables, as spreadsheets and editors save them."""

import csv
import io
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path

from vlprompt import files
from vlprompt.classes import MAX_CLASSES, check_class_count
from vlprompt.errors import UserError, some

SEPARATORS = ",;\t|"
LABEL_HEADERS = {"class", "classes", "label", "labels", "category"}
NAME_HEADERS = {"name", "names", "classname", "classnames"}
LIST_HEADERS = LABEL_HEADERS | NAME_HEADERS
Row = tuple[int, list[str]]  # line number, cells


def clean(text: str) -> str:
    """One spelling of spaces and accents, whichever system wrote them."""
    return unicodedata.normalize("NFC", text).replace("\xa0", " ").strip()


def header_word(cell: str) -> str:
    return "".join(filter(str.isalnum, cell.lower()))


def read_rows(path: Path) -> Iterator[Row]:
    """The rows that are not empty, split by the separator that splits the most of them."""
    text = files.read_text(path)
    sample = text[:100_000]
    separator = max(SEPARATORS, key=lambda s: _rows_split(sample, s))
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True)
    try:
        for cells in ([clean(cell) for cell in row] for row in reader):
            if any(cells) and not cells[0].lower().startswith("sep="):
                yield reader.line_num, cells
    except csv.Error as error:
        raise UserError(f"{path}, line {reader.line_num}: {error}. Save it as CSV.") from None


def _class_rows(path: Path) -> list[Row]:
    """Of a file with a row a class. Reading stops once it is past the limit, whatever headings and comments it has."""
    rows = list(islice(read_rows(path), 2 * MAX_CLASSES + 2))
    check_class_count(len(rows) // 2, path)
    return rows


def _rows_split(text: str, separator: str) -> int:
    try:
        rows = csv.reader(io.StringIO(text, newline=""), delimiter=separator)
        widths = Counter(len(row) for row in rows if len(row) > 1)
    except csv.Error:
        return 0
    return max(widths.values(), default=0)


def read_lines(path: Path) -> list[str]:
    """One entry a line. A spreadsheet's quotes and empty cells around it are dropped, and so are # comments."""
    entries = []
    for number, line in enumerate(files.read_text(path).splitlines(), 1):
        entry = clean(clean(line).strip(SEPARATORS))
        if entry.startswith('"') and entry.count('"') % 2:
            raise UserError(f"{path}, line {number}: a quote is not closed. Keep each entry on one line.")
        if len(entry) > 1 and entry[0] == entry[-1] == '"':
            entry = clean(entry[1:-1].replace('""', '"'))
        if entry and not entry.startswith("# ") and entry.lower() != "sep=":
            entries.append(entry)
    return entries


def read_class_list(path: Path) -> list[str]:
    """One name a line, or the column under a heading such as `class`. A title may stand above a heading."""
    rows = [row for row in _class_rows(path) if not row[1][0].startswith("# ")]
    at = next((i for i, (_, cells) in enumerate(rows[:4]) if LIST_HEADERS & set(map(header_word, cells))), None)
    if at is None:
        names = read_lines(path)
    else:
        line, heading = rows[at]
        if sum(map(bool, heading)) > 1:
            column = _headed(heading, NAME_HEADERS)
            column = _headed(heading, LABEL_HEADERS) if column is None else column
            names = ["".join(cells[column : column + 1]) for _, cells in rows[at + 1 :]] if column is not None else []
        elif at and rows[at - 1][0] == line - 1:
            raise UserError(
                f"{path}, line {line}: is {''.join(heading)!r} a class or a heading? "
                "Start the file with the heading `class`, and no title."
            )
        else:
            names = read_lines(path)[at + 1 :]
    if not names:
        raise UserError(f"{path} names no class. It needs one name a line.")
    return names


def read_renames(path: Path, labels: Sequence[str]) -> dict[str, str]:
    """Rows of a label and the name that CLIP should read for it, under any title and heading."""
    rows = _class_rows(path)
    known = {loosely(label): label for label in labels} | {label: label for label in labels}
    at = next((i for i, (_, cells) in enumerate(rows) if sum(map(bool, cells)) > 1), len(rows))
    heading, rows = (rows[at][1], rows[at + 1 :]) if rows[at:] else ([], [])
    old, new = _headed(heading, LABEL_HEADERS | {"old", "from"}), _headed(heading, NAME_HEADERS | {"new", "to"})
    if heading and old is None and new is None:
        rows.insert(0, (at + 1, heading))
    renames: dict[str, str] = {}
    for line, cells in rows:
        columns = dict(enumerate(cells))
        written, *names = (
            filter(None, cells) if old is None or new is None else (columns.get(old, ""), columns.get(new))
        )
        label = known.get(written or "") or known.get(loosely(written or ""))
        if label is None:
            raise UserError(f"{path}, line {line}: there is no class {written!r}. The classes are {some(labels)}.")
        if len(names) != 1 or not names[0] or renames.setdefault(label, names[0]) != names[0]:
            raise UserError(f"{path}, line {line}: {written!r} needs exactly one name. Head the columns label, name.")
    if not renames:
        raise UserError(f"{path} renames nothing. It needs rows of: label, name.")
    return renames


def _headed(heading: Sequence[str], words: set[str]) -> int | None:
    """The one column that is headed by any of `words`."""
    columns = [i for i, cell in enumerate(heading) if header_word(cell) in words]
    return columns[0] if len(columns) == 1 else None


def loosely(label: str) -> str:
    return clean(label).casefold().replace("_", " ")
