"""A table of images: where its heading is, and which columns hold the paths, the labels and the splits."""

import json
from collections.abc import Callable
from pathlib import Path

from vlprompt import files
from vlprompt.data.listing import IMAGE_SUFFIXES
from vlprompt.data.tables import (
    LABEL_HEADERS,
    NAME_HEADERS,
    Row,
    cell_at,
    check_width,
    clean,
    filled,
    headed,
    header_word,
    read_rows,
)
from vlprompt.errors import UserError, some

SPLIT_NAMES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev"), "val"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation"), "test"),
}
PATH_HEADERS = {"path", "paths", "filepath", "filepaths", "imagepath", "file", "filename", "image", "imagename", "img"}
ID_HEADERS = {"id", "imageid", "idcode"}
TARGET_HEADERS = {"target", "species", "breed", "diagnosis"}  # Kaggle's, for a table with no other heading of labels
SPLIT_HEADERS = {"split", "set", "subset"}
LOOSE_SPLIT_HEADERS = {"dataset", "partition"}  # these and the flags may also head labels or notes
FLAG_HEADERS = {"isvalid": ("train", "val"), "istest": ("train", "test"), "istrain": ("test", "train")}  # no, yes
TRUTH = {"0": 0, "0.0": 0, "false": 0, "no": 0, "1": 1, "1.0": 1, "true": 1, "yes": 1}
TITLE_ROWS = 20


class NoLabels(UserError):
    """A table lists images and no labels, as a competition's test.csv does."""


class Table:
    """
    A CSV or JSON lines file. `paths`, `splits` and `labels` each take one column, and are called in that order.

    lines: each row's line in the file.
    unused: the cells of each column that is not empty and not yet taken, by its number.
    """

    def __init__(self, path: Path, named: list[str], say: Callable[[str], None]) -> None:
        self.path = path
        is_json = path.suffix.lower() == ".jsonl"
        self.heading, rows = _json_rows(path) if is_json else _csv_rows(path, named, say)
        if not rows:
            raise UserError(f"{path} names no image files. It needs a column of paths and a column of labels.")
        self.lines = [line for line, _ in rows]
        numbers = sorted({i for _, cells in rows for i, cell in enumerate(cells) if cell})
        self.unused = {i: [cell_at(cells, i) for _, cells in rows] for i in numbers}

    def paths(self, name: str) -> list[str]:
        """The column of image files' names; failing that, the one with a known heading."""
        counts = {i: sum(map(_names_image, cells)) for i, cells in self.unused.items()}
        images = [i for i in counts if 2 * counts[i] > len(self.lines)] or [i for i in counts if counts[i]]
        images = [i for i in images if "path" in header_word(cell_at(self.heading, i))] or images
        images = [i for i in images if i in self._headed(PATH_HEADERS)] or images
        columns = images or self._headed(PATH_HEADERS) or self._headed(ID_HEADERS) or self._headed({"name"})
        return self.unused.pop(self._one(columns, name, "path"))

    def splits(self, name: str) -> list[str] | None:
        """Each row's split, or "" where its cell is none; None if no column holds splits."""
        known = self._headed(SPLIT_HEADERS)
        if len(self.unused) > 1:
            known += self._headed({*LOOSE_SPLIT_HEADERS, *FLAG_HEADERS})
        columns = [i for i in known if 2 * filled(self._splits_in(i)) > len(self.lines)][:1] or self._headed({"split"})
        if not name and not columns:
            return None
        column = self._one(columns, name, "split")
        splits = self._splits_in(column)
        del self.unused[column]
        return splits

    def labels(self, name: str, needs_heading: bool) -> list[str]:
        """
        The column with a known heading; or a column of 0 and 1 for each class; or, unless `needs_heading`, the only
        column left. Several labels of one image come as a JSON list.
        """
        known = self._headed(LABEL_HEADERS) or self._headed(NAME_HEADERS) or self._headed(TARGET_HEADERS)
        is_roboflows = self.path.name == "_classes.csv"
        stray = self._first_stray_cell()
        if not name and stray and is_roboflows and not known:
            raise UserError(f"{self.path}, {stray}: each class needs a heading, and 0 or 1 in every row.")
        if not name and not stray and (is_roboflows or (not known and len(self.unused) > 1)):
            marks = {self.heading[i]: self.unused.pop(i) for i in list(self.unused)}
            return [_text([c for c in marks if TRUTH.get(marks[c][row].lower())]) for row in range(len(self.lines))]
        if known:
            known = self._in_words(known)
        elif not needs_heading and not headed(self.heading, LABEL_HEADERS):
            known = [i for i, cells in self.unused.items() if not all(map(_names_image, cells))]
            known = [i for i in known if i not in self._headed(ID_HEADERS | {"", "index"})] or known
        if not self.unused or (not known and not name):
            raise NoLabels(f"{self.path} has no column of labels. {self._advice('label')}")
        return self.unused.pop(self._one(known, name, "label"))

    def title(self, column: int) -> str:
        return cell_at(self.heading, column) or f"number {column + 1}"

    def _headed(self, words: set[str]) -> list[int]:
        return [i for i in headed(self.heading, words) if i in self.unused]

    def _one(self, columns: list[int], name: str, role: str) -> int:
        if name:
            exact = [i for i in self.unused if cell_at(self.heading, i) == name]
            columns = exact or self._headed({header_word(name)})
            if not columns:
                raise UserError(f"{self.path} has no {role} column {name!r}. {self._advice(role)}")
        if len(columns) != 1:
            raise UserError(f"Cannot tell which column of {self.path} holds the {role}s. {self._advice(role)}")
        return columns[0]

    def _advice(self, role: str) -> str:
        if choices := [self.heading[i] for i in self.unused if cell_at(self.heading, i)]:
            return f"Pass --{role}-column with one of: {some(choices, 20)}."
        return "Head exactly one column `path` and one `label`."

    def _splits_in(self, column: int) -> list[str]:
        meanings = SPLIT_NAMES
        if answers := FLAG_HEADERS.get(header_word(self.heading[column])):
            meanings = {word: answers[truth] for word, truth in TRUTH.items()}
        return [meanings.get(cell.lower(), "") for cell in self.unused[column]]

    def _first_stray_cell(self) -> str:
        """Where the unused columns are not classes marked with 0 and 1; "" if they are throughout."""
        for i, cells in self.unused.items():
            for line, cell in zip(self.lines, cells, strict=True):
                if cell and not (cell_at(self.heading, i) and cell.lower() in TRUTH):
                    return f"line {line}, column {self.title(i)}"
        return ""

    def _in_words(self, columns: list[int]) -> list[int]:
        """Where one column numbers the classes and another names the same classes, the one that names them."""
        candidates = sorted({*columns, *self._headed(NAME_HEADERS)})
        worded = [i for i in candidates if not all(cell.replace(".", "").isdigit() for cell in self.unused[i])]
        pairs = set(zip(*(self.unused[i] for i in candidates), strict=True))
        agree = all(len(set(self.unused[i])) == len(pairs) for i in candidates)
        return worded if agree and len(worded) == 1 else columns


def _names_image(cell: str) -> bool:
    return cell.lower().endswith(IMAGE_SUFFIXES)


def _csv_rows(path: Path, named: list[str], say: Callable[[str], None]) -> tuple[list[str], list[Row]]:
    """The heading, if there is one, and the rows of data."""
    rows = list(read_rows(path))
    words = PATH_HEADERS | ID_HEADERS | LABEL_HEADERS | TARGET_HEADERS | {header_word(name) for name in named if name}
    first = next((i for i, (_, cells) in enumerate(rows) if any(map(_names_image, cells))), None)
    above = [i for i, (_, cells) in enumerate(rows[: TITLE_ROWS if first is None else first]) if filled(cells) > 1]
    known = {i: len(headed(rows[i][1], words)) for i in above}
    if first is None:  # the rows hold ids, so only its words mark the heading
        at = max(above, key=lambda i: known[i], default=0 if rows else None)
    else:  # the row just above the first image, unless one further up is plainly the heading
        at = max(above, key=lambda i: (known[i] > 1, i), default=None)
    start, heading = (first or 0, []) if at is None else (at, rows[at][1])
    is_known = bool(headed(heading, words | NAME_HEADERS))
    data, skipped = [], []
    for i, (line, cells) in enumerate(rows):
        is_title = i < start or (i < (first or 0) and filled(cells) == 1)
        is_comment = cells[0].startswith("#") and not any(map(_names_image, cells))
        if not (is_title or is_comment or cells == heading):
            data.append((line, cells))
        elif cells != heading or not is_known:
            skipped.append(line)
    if skipped:
        say(f"Taking {in_lines(skipped)} of {path} for a title, a heading or a comment.")
    if heading:
        check_width(path, heading, data)
    return heading, data


def _json_rows(path: Path) -> tuple[list[str], list[Row]]:
    records = []
    for line, text in enumerate(files.read_text(path).split("\n"), 1):
        try:
            if text.strip():
                records.append((line, {key: _text(value) for key, value in json.loads(text).items()}))
        except (ValueError, AttributeError, RecursionError):
            raise UserError(f'{path}, line {line} must be like {{"file_name": "a.jpg", "label": "cat"}}.') from None
    heading = list(dict.fromkeys(key for _, record in records for key in record))
    return heading, [(line, [record.get(key, "") for key in heading]) for line, record in records]


def _text(value: object) -> str:
    """A JSON value as a cell."""
    if isinstance(value, list) and len(value) == 1:
        value = value[0]
    if value is None or value == []:
        return ""
    return clean(value) if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def in_lines(lines: list[int]) -> str:
    return f"line {lines[0]}" if len(lines) == 1 else f"lines {some(lines, 10)}"
