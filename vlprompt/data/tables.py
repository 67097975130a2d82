"""Users' lists and tables, as spreadsheets and editors save them."""

import csv
import io
import re
import sys
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cache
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


def loosely(label: str) -> str:
    return clean(label).casefold().replace("_", " ")


@cache
def note(line: str) -> None:
    """Tells the user what is left out: once, though each run of a grid reads the same files."""
    print(line, file=sys.stderr)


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
    """A JSON list, one name a line, one line of names, or a table's column under a heading such as `class`."""
    if path.suffix.lower() == ".json":
        names = files.read_json(path)
        if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
            raise UserError(f'{path} must be a list of names, such as ["cat", "dog"].')
        check_class_count(len(names), path)
    else:
        names = _listed_classes(path)
    if not names or not all(map(clean, names)):
        raise UserError(f"{path} names no class, or has a row with no name. It needs one name a line.")
    return [clean(name) for name in names]


def _listed_classes(path: Path) -> list[str]:
    rows = [row for row in _class_rows(path) if not row[1][0].startswith("# ")]
    if len(rows) == 1 and not set(map(header_word, rows[0][1])) <= {*LIST_HEADERS, "id", ""}:
        return [cell for cell in rows[0][1] if cell]
    at = next((i for i, (_, cells) in enumerate(rows[:4]) if LIST_HEADERS & set(map(header_word, cells))), None)
    if at is None:
        return _classes_with_no_heading(path, rows)
    line, heading = rows[at]
    if filled(heading) == 1:
        if at > 1 or (at and rows[0][0] == line - 1):  # only one line, set apart, can be told from a class
            raise UserError(
                f"{path}, line {line}: is {''.join(heading)!r} a class or a heading? "
                "Start the file with the heading `class`, and no title."
            )
        names = read_lines(path)[at + 1 :]
    else:
        columns = headed(heading, NAME_HEADERS) or headed(heading, LABEL_HEADERS)
        if len(columns) != 1:
            raise UserError(f"{path}, line {line}: several columns could hold the classes. Head only one `name`.")
        check_width(path, heading, rows[at + 1 :])
        if others := [cell for i, cell in enumerate(heading) if cell and i not in columns]:
            note(f"Taking the classes of {path} from the column {heading[columns[0]]}, and not {some(others)}.")
        names = [cell_at(cells, columns[0]) for _, cells in rows[at + 1 :]]
    if at:
        note(f"Leaving out what is above the heading in line {line} of {path}.")
    return names


def _classes_with_no_heading(path: Path, rows: list[Row]) -> list[str]:
    """Whole lines, since a name may hold a comma and a space; or the second column, if the first counts the rows."""
    lines = read_lines(path)
    if not rows or any(filled(cells) == 1 for _, cells in rows[1:]):
        return lines
    numbered = [cells[1] for _, cells in rows if cells[0].isdigit() and filled(cells) == 2]
    if len(numbered) == len(rows):
        return numbered
    if len(numbered) == len(rows) - 1 and header_word(rows[0][1][0]) in ("", "id", "index"):
        return numbered
    if numbered or all(re.search(r"[;\t|]|,\S", line) for line in lines[1:]):
        raise UserError(f"{path} has several columns. Head the one that holds the classes `name`.")
    return lines


def read_renames(path: Path, labels: Sequence[str]) -> dict[str, str]:
    """
    The name that CLIP should read for each label, from a JSON object or rows of: label, name. The file may name only
    some of `labels`, or all of them and others too. A file that does neither may hold a typo, and is refused.
    """
    known = {loosely(label): label for label in labels} | {label: label for label in labels}
    renames: dict[str, str] = {}
    unknown: dict[str, str] = {}
    for where, written, name in _json_renames(path) if path.suffix.lower() == ".json" else _table_renames(path):
        label = known.get(written) or known.get(loosely(written))
        if label is None:
            unknown[written] = where
        elif not name or renames.setdefault(label, name) != name:
            raise UserError(
                f"{where}: {written!r} needs exactly one name. Head the columns label, name, "
                "and put quotes around a name that holds the separator."
            )
    unnamed = [label for label in labels if label not in renames]
    if unknown and unnamed:
        written, where = next(iter(unknown.items()))
        raise UserError(f"{where}: there is no class {written!r}. The classes with no name are {some(unnamed)}.")
    if not renames:
        raise UserError(f"{path} renames nothing. It needs rows of: label, name.")
    if unknown:
        note(f"Leaving out {some(list(unknown))} in {path}: there is no such class.")
    return renames


def _json_renames(path: Path) -> list[tuple[str, str, str]]:
    names = files.read_json(path)
    if not isinstance(names, dict) or not all(isinstance(name, str) for name in names.values()):
        raise UserError(f'{path} must give each label a name, such as {{"1": "rose", "2": "tulip"}}.')
    return [(str(path), clean(label), clean(name)) for label, name in names.items()]


def _table_renames(path: Path) -> Iterator[tuple[str, str, str]]:
    """Where each row is, its label, and its name if it has exactly one."""
    rows = _class_rows(path)
    at = next((i for i, (_, cells) in enumerate(rows) if filled(cells) > 1), 0)
    old: list[int] = []
    new: list[int] = []
    if at:
        note(f"Leaving out what is above line {rows[at][0]} of {path}.")
    if rows := rows[at:]:
        heading = rows[0][1]
        old, new = headed(heading, LABEL_HEADERS | {"old", "from"}), headed(heading, NAME_HEADERS | {"new", "to"})
        if len(old) == 1 or len(new) == 1:
            rows = rows[1:]
            check_width(path, heading, rows)
    for line, cells in rows:
        if len(old) == len(new) == 1:
            yield f"{path}, line {line}", cell_at(cells, old[0]), cell_at(cells, new[0])
        else:
            label, *names = filter(None, cells)
            yield f"{path}, line {line}", label, names[0] if len(names) == 1 else ""


def filled(cells: Sequence[str]) -> int:
    return sum(map(bool, cells))


def cell_at(cells: Sequence[str], column: int) -> str:
    return cells[column] if column < len(cells) else ""


def headed(heading: Sequence[str], words: set[str]) -> list[int]:
    """The columns that are headed by any of `words`."""
    return [i for i, cell in enumerate(heading) if header_word(cell) in words]


def check_width(path: Path, heading: Sequence[str], rows: Sequence[Row]) -> None:
    for line, cells in rows:
        if any(cells[len(heading) :]):
            raise UserError(
                f"{path}, line {line} has more cells than the heading. Put quotes around text that holds the separator."
            )
