"""Users' lists and tables, as spreadsheets and editors save them."""

import csv
import io
import unicodedata
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from vlprompt import files
from vlprompt.errors import UserError, some

SEPARATORS = ",;\t|"
LIST_HEADERS = {"class", "classes", "classname", "classnames", "label", "labels", "name", "names", "category"}
Row = tuple[int, list[str]]  # line number, cells


def clean(text: str) -> str:
    """One spelling of spaces and accents, whichever system wrote them."""
    return unicodedata.normalize("NFC", text).replace("\xa0", " ").strip()


def header_word(cell: str) -> str:
    return "".join(filter(str.isalnum, cell.lower()))


def read_rows(path: Path) -> list[Row]:
    """The rows that are not empty, split by the separator that splits the most of them."""
    text = files.read_text(path)
    sample = text[:100_000]
    separator = max(SEPARATORS, key=lambda s: _rows_split(sample, s))
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True)
    try:
        rows = [(reader.line_num, [clean(cell) for cell in cells]) for cells in reader]
    except csv.Error as error:
        raise UserError(f"{path}, line {reader.line_num}: {error}. Save it as CSV.") from None
    return [(line, cells) for line, cells in rows if any(cells) and not cells[0].lower().startswith("sep=")]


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
    for line in files.read_text(path).splitlines():
        entry = clean(clean(line).strip(SEPARATORS))
        if len(entry) > 1 and entry[0] == entry[-1] == '"':
            entry = clean(entry[1:-1].replace('""', '"'))
        if entry and not entry.startswith("# ") and entry.lower() != "sep=":
            entries.append(entry)
    return entries


def read_class_list(path: Path) -> list[str]:
    """One name a line. Under a heading such as `class`, what stands above it is a title."""
    names = read_lines(path)
    heading = next((i for i, name in enumerate(names[:4]) if header_word(name) in LIST_HEADERS), -1)
    if not names[heading + 1 :]:
        raise UserError(f"{path} names no class. It needs one name a line.")
    return names[heading + 1 :]


def read_renames(path: Path, labels: Sequence[str]) -> dict[str, str]:
    """Rows of a label and the name that CLIP should read for it. Rows above the first known label are headings."""
    exact, loose = set(labels), {loosely(label): label for label in labels}
    renames: dict[str, str] = {}
    for line, cells in read_rows(path):
        written, *names = [cell for cell in cells if cell]
        label = written if written in exact else loose.get(loosely(written))
        if label is None and not renames and (not names or header_word(written) in {*LIST_HEADERS, "old", "from"}):
            continue
        if label is None:
            raise UserError(f"{path}, line {line}: there is no class {written!r}. The classes are {some(labels)}.")
        if len(names) != 1 or renames.setdefault(label, names[0]) != names[0]:
            raise UserError(f"{path}, line {line}: {written!r} needs exactly one new name, in the second column.")
    if not renames:
        raise UserError(f"{path} renames nothing. It needs rows of: label, name.")
    return renames


def loosely(label: str) -> str:
    return clean(label).casefold().replace("_", " ")
