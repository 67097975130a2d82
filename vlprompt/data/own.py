"""Turns a user's labelled images, in a folder or listed in a file, into a dataset's rows."""

import os
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from vlprompt.data import sampling
from vlprompt.data.base import Datum, Splits
from vlprompt.data.image_files import images_under as images_under
from vlprompt.data.layouts import read_folder
from vlprompt.data.listing import is_image
from vlprompt.data.manifests import NO_OPTIONS, Entry, SourceOptions, read_manifest
from vlprompt.data.tables import note
from vlprompt.errors import UserError, some
from vlprompt.seeds import seed_of


def read_source(source: Path, options: SourceOptions = NO_OPTIONS, *, training: bool = True) -> Splits:
    """
    Classes and files are sorted, so a folder and a table of the same images give the same rows. Images that are in no
    split are training images. What is left out is said on stderr.

    training: require two classes or more, each with a training image.
    """
    if not source.exists():
        raise UserError(f"There is no folder or CSV file {source}.")
    source = Path(os.path.normpath(source))  # as a table's paths are
    entries = read_folder(source, options) if source.is_dir() else _read_file(source, options)
    spelling = _spellings([entry.label for entry in entries])
    numbers = {name: number for number, name in enumerate(sorted(set(spelling.values()), key=str.casefold))}
    if not entries or (training and len(numbers) < 2):
        found = f"only the class {some(list(numbers))}, and needs at least 2" if entries else "no labelled images"
        raise UserError(f"{source} has {found}. Give the folder that holds a folder a class, or a file of path, label.")
    trained = {spelling[entry.label] for entry in entries if entry.split == "train"}
    if training and (untrained := [name for name in numbers if name not in trained]):
        raise UserError(f"{source} has no training images of {some(untrained)}.")
    rows: dict[str, list[Datum]] = {split: [] for split in Splits._fields}
    seen: dict[Path, tuple[str, str]] = {}
    for path, label, split in entries:
        name = spelling[label]
        if path not in seen:
            seen[path] = name, split
            rows[split].append(Datum(str(path), numbers[name], classname=name))
        elif seen[path] != (name, split):
            raise UserError(f"{source} lists {path} twice, with different labels or splits.")
    if repeats := len(entries) - len(seen):
        note(f"Leaving out the rows of {source} that repeat another: {repeats:,} in all.")
    return Splits(*(sorted(items, key=lambda item: (item.label, item.impath)) for items in rows.values()))


def _read_file(source: Path, options: SourceOptions) -> list[Entry]:
    entries = read_manifest(source, options, note)
    listed = {entry.path for entry in entries}
    beside = {path for folder in {path.parent for path in listed} for path in folder.iterdir() if is_image(path.name)}
    if unlisted := sorted(beside - listed):
        note(f"Leaving out {some(unlisted, 3)}: not listed in {source}.")
    return entries


def _spellings(labels: list[str]) -> dict[str, str]:
    """Each label's class. CLIP reads no letter case, so the commonest case stands for all; and 1.0 beside 1 is 1."""
    counts = Counter(sorted(labels))
    commonest = {label.casefold(): label for label, _ in reversed(counts.most_common())}
    whole = {label: re.sub(r"^(-?\d+)\.0+$", r"\1", label) for label in counts}
    return {label: commonest.get(whole[label]) or commonest[label.casefold()] for label in counts}


def hold_out(items: Sequence[Datum], fraction: float, seed: int = 0) -> tuple[list[Datum], list[Datum]]:
    """The images kept and those held out. Each class keeps one at least, and gives one if it has two."""
    kept, held = [], []
    for rows in sampling.by_label(items).values():
        rows = sorted(rows, key=lambda item: seed_of(seed, "hold out", Path(item.impath).name))
        count = min(max(1, round(fraction * len(rows))), len(rows) - 1)
        held += rows[:count]
        kept += rows[count:]
    return kept, held
