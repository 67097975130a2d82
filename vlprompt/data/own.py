"""Reads a user's labelled images: a folder a class, with or without train/val/test above it, or a CSV file."""

import os
import sys
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from vlprompt.classes import check_class_count
from vlprompt.data import sampling
from vlprompt.data.base import Datum, Splits
from vlprompt.data.listing import is_hidden, is_image, subfolders
from vlprompt.data.tables import LIST_HEADERS, Row, clean, header_word, read_rows
from vlprompt.errors import UserError, some
from vlprompt.seeds import seed_of

SPLIT_NAMES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}
UNSUPPORTED = (".heic", ".heif", ".dng", ".cr2", ".nef", ".arw", ".jxl", ".svg")


class Entry(NamedTuple):
    path: Path
    label: str
    split: str = "train"


def read_source(source: Path) -> Splits:
    """Classes and files are sorted, so a folder and a CSV file of the same images give the same rows."""
    if not source.exists():
        raise UserError(f"There is no folder or CSV file {source}.")
    entries = list(_from_folders(source) if source.is_dir() else _from_table(source))
    # CLIP reads no letter case, so spellings that differ only in it are one class, under the commonest.
    spellings = Counter(sorted(entry.label for entry in entries))
    spelling = {label.casefold(): label for label, _ in reversed(spellings.most_common())}
    labels = {folded: number for number, folded in enumerate(sorted(spelling))}
    if len(labels) < 2:
        raise UserError(
            f"{source} has {len(labels)} classes, and needs at least 2: a folder a class, or rows of path, label."
        )
    trained = {entry.label.casefold() for entry in entries if entry.split == "train"}
    if untrained := [spelling[folded] for folded in labels if folded not in trained]:
        raise UserError(f"{source} has no training images of {some(untrained)}.")
    rows: dict[str, dict[str, Datum]] = {split: {} for split in Splits._fields}
    seen: dict[Path, tuple[str, str]] = {}
    for path, label, split in entries:
        folded = label.casefold()
        if seen.setdefault(path, (folded, split)) != (folded, split):
            raise UserError(f"{source} lists {path} twice, with different labels or splits.")
        rows[split][str(path)] = Datum(str(path), labels[folded], classname=spelling[folded])
    return Splits(*(sorted(own.values(), key=lambda item: (item.label, item.impath)) for own in rows.values()))


def hold_out(items: Sequence[Datum], fraction: float, seed: int = 0) -> tuple[list[Datum], list[Datum]]:
    """The images kept and those held out. Each class keeps one at least, and gives one if it has two."""
    kept, held = [], []
    for rows in sampling.by_label(items).values():
        rows = sorted(rows, key=lambda item: seed_of(seed, "hold out", Path(item.impath).name))
        count = min(max(1, round(fraction * len(rows))), len(rows) - 1)
        held += rows[:count]
        kept += rows[count:]
    return kept, held


def images_under(folder: Path) -> Iterator[Path]:
    """In sorted order, at any depth."""

    def fail(error: OSError) -> None:
        raise error

    for parent, folders, names in os.walk(folder, onerror=fail):
        folders[:] = sorted(name for name in folders if not is_hidden(name))
        yield from (Path(parent, name) for name in sorted(names) if is_image(name))
        if others := [name for name in names if name.lower().endswith(UNSUPPORTED) and not is_hidden(name)]:
            print(f"Leaving out {some(others, 3)} in {parent}: convert them to JPEG or PNG.", file=sys.stderr)


def _from_folders(source: Path) -> Iterator[Entry]:
    top = subfolders(source)
    splits = {source / name: SPLIT_NAMES[name.lower()] for name in top if name.lower() in SPLIT_NAMES}
    if "train" not in splits.values() or not any(subfolders(folder) for folder in splits):
        splits = {source: "train"}  # `train` may be a class, as in vehicles
    elif others := [name for name in top if name.lower() not in SPLIT_NAMES and any(images_under(source / name))]:
        raise UserError(f"{source} has images in {some(others)} beside its train, val and test folders. Move them.")
    for folder, split in splits.items():
        if loose := [path.name for path in folder.iterdir() if is_image(path.name) and path.is_file()]:
            print(f"Leaving out {some(loose, 3)} in {folder}: they are in no class's folder.", file=sys.stderr)
        check_class_count(len(names := subfolders(folder)), folder)
        for name in names:
            paths = list(images_under(folder / name))
            if not paths:
                print(f"Leaving out {folder / name}: it holds no images.", file=sys.stderr)
            yield from (Entry(path, clean(name), split) for path in paths)


def _from_table(source: Path) -> Iterator[Entry]:
    rows = list(read_rows(source))
    first = next((i for i, (_, cells) in enumerate(rows) if any(map(is_image, cells))), None)
    if first is None:
        raise UserError(f"{source} names no image files. It needs a column of paths and a column of labels.")
    header = next((cells for _, cells in reversed(rows[:first]) if sum(map(bool, cells)) > 1), [])
    data = [(line, cells) for line, cells in rows[first:] if cells != header and not _is_comment(cells)]
    path_column, label_column, split_column = _columns(source, [header_word(cell) for cell in header], data)
    check_class_count(len({"".join(cells[label_column:][:1]).casefold() for _, cells in data}), source)
    for line, cells in data:
        where, cell = f"{source}, line {line}", dict(enumerate(cells))
        if header and any(cells[len(header) :]):
            raise UserError(
                f"{where} has more cells than the heading. Put quotes around text that holds the separator."
            )
        if not cell.get(path_column) or not cell.get(label_column):
            raise UserError(f"{where} needs both an image's path and its label.")
        split = "train" if split_column is None else SPLIT_NAMES.get(cell.get(split_column, "").lower())
        if split is None:
            raise UserError(f"{where}: the split must be train, val or test.")
        yield Entry(_existing(source.parent, cell[path_column], where), cell[label_column], split)


def _is_comment(cells: list[str]) -> bool:
    return cells[0].startswith("#") and not any(map(is_image, cells))


def _columns(source: Path, header: list[str], data: list[Row]) -> tuple[int, int, int | None]:
    filled = Counter(i for _, cells in data for i, cell in enumerate(cells) if cell)
    images = Counter(i for _, cells in data for i, cell in enumerate(cells) if is_image(cell))
    paths = [i for i, count in images.items() if 2 * count > len(data)] or list(images)
    paths = [i for i in paths if i < len(header) and "path" in header[i]] or paths
    split = next((i for i, word in enumerate(header) if word in ("split", "set", "subset") and i in filled), None)
    others = [i for i in filled if i not in images and i != split]
    named = [i for i in others if i < len(header) and header[i] in LIST_HEADERS]
    labels = named or others
    if len(paths) != 1 or len(labels) != 1:
        raise UserError(f"Cannot tell the columns of {source} apart. Head exactly one `path` and one `label`.")
    return paths[0], labels[0], split


def _existing(folder: Path, written: str, where: str) -> Path:
    for spelling in (written, written.replace("\\", "/")):
        for form in ("NFC", "NFD"):
            if (path := folder / Path(unicodedata.normalize(form, spelling)).expanduser()).is_file():
                return Path(os.path.normpath(path))
    raise UserError(f"{where}: there is no image {written}. Paths count from the file's own folder.")
