"""Reads a file that lists labelled images: a table, or one of CoOp's split files."""

import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from vlprompt import files
from vlprompt.classes import check_class_count
from vlprompt.data.columns import SPLIT_NAMES, Table, in_lines
from vlprompt.data.image_files import Finder
from vlprompt.data.listing import subfolders
from vlprompt.data.tables import clean
from vlprompt.errors import UserError, some

# What spreadsheets, R, pandas and databases write for a missing value. `None` is a common class.
MISSING = re.compile(r"|#N/A|#[A-Z/0]+[!?]|NA|N/A|n/a|<NA>|NaN|nan|NULL|null")
PROBED_ROWS = 200  # enough to tell which folder holds the images, though some are missing


class Entry(NamedTuple):
    path: Path
    label: str
    split: str = "train"


class SourceOptions(NamedTuple):
    """The headings of a table's columns, and the folder that its paths count from. What is empty is looked for."""

    path_column: str = ""
    label_column: str = ""
    split_column: str = ""
    image_folder: str = ""


NO_OPTIONS = SourceOptions()


def words_in(name: str) -> list[str]:
    return re.findall(r"[^\W\d_]+", name.lower())


def split_in(name: str) -> str:
    """The split that a file or folder is named after, by a word of its name as in `seg_train`; or ""."""
    splits = {SPLIT_NAMES[word] for word in words_in(name) if word in SPLIT_NAMES}
    return splits.pop() if len(splits) == 1 else ""


def read_manifest(
    file: Path, options: SourceOptions, say: Callable[[str], None], split: str = "train", needs_heading: bool = False
) -> list[Entry]:
    """
    say: is told of the rows and columns that are not used.
    split: of every image, if the file gives none.
    needs_heading: take labels only from a column with a known heading, since the file may be about something else.
    """
    if file.suffix.lower() in (".xlsx", ".xls", ".ods", ".numbers", ".parquet", ".zip"):
        raise UserError(f"Cannot read a {file.suffix} file such as {file}. Give a folder, or save the table as CSV.")
    if file.suffix.lower() == ".json":
        names, labels, splits = _split_file(file)
    else:
        table = Table(file, [options.path_column, options.label_column], say)
        names = table.paths(options.path_column)
        splits = table.splits(options.split_column) or [split for _ in names]
        labels = table.labels(options.label_column, needs_heading)
        _check_rows(table, names, labels, splits)
        if table.unused:
            say(f"Not using these columns of {file}: {some([table.title(i) for i in table.unused], 20)}.")
    check_class_count(len({label.casefold() for label in labels}), file)
    finder = Finder()
    folder = _image_folder(file, options.image_folder, names[:: 1 + len(names) // PROBED_ROWS], finder)
    paths = [finder.find(folder, name) for name in names]
    if missing := [i for i, path in enumerate(paths) if path is None]:
        where = file if file.suffix.lower() == ".json" else f"{file}, {in_lines([table.lines[i] for i in missing])}"
        raise UserError(
            f"{where}: there is no image {some([names[i] for i in missing])}. "
            f"Paths count from {folder.absolute()}, or from the folder that --images names."
        )
    return [Entry(path, label, split) for path, label, split in zip(paths, labels, splits, strict=True) if path]


def _check_rows(table: Table, names: list[str], labels: list[str], splits: list[str]) -> None:
    """Names every row that has a fault, in one message."""
    classes = {label.casefold() for label in labels}
    faults: dict[str, list[int]] = {}
    for line, name, label, split in zip(table.lines, names, labels, splits, strict=True):
        if not name or not label:
            faults.setdefault("a row needs both an image's path and its label", []).append(line)
        elif MISSING.fullmatch(label):
            faults.setdefault(f"{label} marks a missing label, so fill it in or rename the class", []).append(line)
        elif _is_several(label.casefold(), classes):
            faults.setdefault("an image has several labels, and can have only one", []).append(line)
        elif not split:
            faults.setdefault("the split must be train, val or test", []).append(line)
    if faults:
        listed = "; ".join(f"{in_lines(lines)}: {fault}" for fault, lines in faults.items())
        raise UserError(f"{table.path}, {listed}.")


def _is_several(label: str, classes: set[str]) -> bool:
    """Whether it lists other classes. A comma is common within one name, so there every part must be a class."""
    if re.match(r"""\[['"\d].*,.*\]$|\{".*\}$""", label):
        return True
    known = [part.strip() in classes for part in re.split("[,;|]", label)]
    return len(known) > 1 and (all(known) if "," in label else any(known))


def _split_file(file: Path) -> tuple[list[str], list[str], list[str]]:
    """Each image's path, class name and split."""
    content: Any = files.read_json(file)
    try:
        rows = [
            (clean(path), clean(name), SPLIT_NAMES[split.lower()], int(number))
            for split, listed in content.items()
            for path, number, name in listed
        ]
    except (AttributeError, KeyError, TypeError, ValueError):
        rows = []
    if not rows or not all(name for _, name, _, _ in rows):
        raise UserError(f"{file} must hold train, val and test, each rows of [path, label, class name].")
    numbers: dict[str, int] = {}
    if shared := sorted({name for _, name, _, n in rows if numbers.setdefault(name.casefold(), n) != n}):
        raise UserError(f"{file} has several classes named {some(shared)}. Give each a name of its own.")
    return [row[0] for row in rows], [row[1] for row in rows], [row[2] for row in rows]


def _image_folder(file: Path, given: str, names: list[str], finder: Finder) -> Path:
    """The folder given; else the file's own; else the one beside the file that holds its images."""
    if given:
        if not Path(given).expanduser().is_dir():
            raise UserError(f"There is no folder of images {given}.")
        return Path(given).expanduser().absolute()

    def holds_images(folder: Path) -> bool:
        return any(finder.find(folder, name) for name in names)

    if holds_images(file.parent):
        return file.parent
    beside = [unwrapped(file.parent / name) for name in subfolders(file.parent)]
    found = list(filter(holds_images, beside))
    found = [folder for folder in found if split_in(folder.name) == split_in(file.stem) != ""] or found
    if len(found) > 1:
        raise UserError(f"The images of {file} could be those in any of {some(found)}. Name one with --images.")
    return found[0] if found else file.parent


def unwrapped(folder: Path) -> Path:
    """Unpacking an archive often gives `train/train`, of which the inner folder is meant."""
    inner = folder / folder.name
    return inner if os.path.isdir(inner) and subfolders(folder) == [folder.name] else folder  # noqa: PTH112
