"""Reads a folder of labelled images: a folder a class, or the tables that tools put beside the images."""

import re
from collections import Counter
from collections.abc import Callable
from pathlib import Path

from vlprompt.classes import check_class_count
from vlprompt.data.columns import SPLIT_NAMES, NoLabels
from vlprompt.data.image_files import NOT_IMAGES, by_kind, files_under
from vlprompt.data.listing import is_image, subfolders
from vlprompt.data.manifests import NO_OPTIONS, Entry, SourceOptions, read_manifest, split_in, unwrapped, words_in
from vlprompt.data.tables import clean, note
from vlprompt.errors import UserError, some

METADATA = re.compile(r"metadata\.(csv|jsonl)|_classes\.csv", re.IGNORECASE)  # Hugging Face's and Roboflow's
TABLE_NAMES = re.compile(r"split_.*\.json|.*labels\.[ct]sv", re.IGNORECASE)  # CoOp's and Kaggle's, beside train.csv
UNSPLIT = "unsplit"  # stands for the split of a table's image until its folder has been looked at


def read_folder(source: Path, options: SourceOptions) -> list[Entry]:
    """Class folders give the labels if there are several, unless `options` asks for the tables."""
    check_class_count(len(subfolders(source)), source)
    paths = list(files_under(source))
    images = [path for path in paths if is_image(path.name)]
    root, splits = _split_folders(source, images)
    parents = splits or {root: "train"}
    entries = [entry for folder, split in parents.items() for entry in _in_subfolders(folder, images, split)]
    tables = [path for path in paths if _is_table(path, [source, root, *splits])]
    if options != NO_OPTIONS and not tables:
        raise UserError(f"Columns and --images go with a table, and {source} is a folder. Give the table's path.")
    if tables and (options != NO_OPTIONS or not _folders_decide(source, entries, tables, splits)):
        entries, reason = _read_tables(tables, splits, options, note), "in no table of labels"
    else:
        reason = "in no class's folder"
        if tables:
            note(f"Taking the labels from the folders of {source}, and not from {some(tables)}.")
        for folder in parents:
            if empty := sorted(set(subfolders(folder)) - set(_with_images(folder, images))):
                note(f"Leaving out {some(empty)} in {folder}: no images.")
    used = {entry.path for entry in entries}
    if unused := [path for path in images if path not in used]:
        note(f"Leaving out {some(unused, 3)}: {reason}.")
    if others := sorted(set(paths) - {*images, *tables}):
        note(f"Leaving out {by_kind(others)}: {NOT_IMAGES}.")
    return entries


def _in_subfolders(folder: Path, images: list[Path], split: str = "train") -> list[Entry]:
    """Those of `images` that are in a subfolder of `folder`, at any depth, labelled with its name."""
    check_class_count(len(subfolders(folder)), folder)
    depth = len(folder.parts)
    inside = [path for path in images if len(path.parts) > depth + 1 and path.parts[:depth] == folder.parts]
    return [Entry(path, clean(path.parts[depth]), split) for path in inside]


def _with_images(folder: Path, images: list[Path]) -> list[str]:
    """The names of the subfolders that hold any of `images`."""
    return sorted({entry.path.parts[len(folder.parts)] for entry in _in_subfolders(folder, images)})


def _split_folders(source: Path, images: list[Path]) -> tuple[Path, dict[Path, str]]:
    """The folder that holds the splits or the classes, and the split of each split folder in it, if there are any."""
    root = unwrapped(source)
    names = _with_images(root, images)
    splits = {name: split_in(name) for name in names if split_in(name)}
    if len(names) == 1 and not splits and (inner := _split_folders(root / names[0], images))[1]:
        return inner  # as in Hugging Face's data/train

    # `train station` and `test tube` are classes. `seg_train` and `seg_test` differ only in the split's word.
    families: dict[str, dict[str, str]] = {}
    for name, split in splits.items():
        families.setdefault(" ".join(word for word in words_in(name) if word not in SPLIT_NAMES), {})[name] = split
    alike = [family for _, family in sorted(families.items()) if len(set(family.values())) > 1]
    nested = [name for name in splits if _with_images(root / name, images)]
    if nested and len(names) == len(set(splits.values())):
        chosen = splits
    elif alike and (nested or "train" in alike[0].values()):
        chosen = alike[0]
    elif trains := [name for name in nested if SPLIT_NAMES.get(name.lower()) == "train"]:
        if others := [name for name in names if name not in trains]:
            raise UserError(f"{root} has images in {some(others)} beside its train, val and test folders. Move them.")
        chosen = splits
    else:
        chosen = {}  # `train` may be a class, as in vehicles
    return root, {unwrapped(root / name): split for name, split in chosen.items()}


def _is_table(path: Path, folders: list[Path]) -> bool:
    """Metadata may be at any depth. Other tables are in one of `folders`, and known by their names."""
    if METADATA.fullmatch(path.name):
        return True
    names_split = path.suffix.lower() in (".csv", ".tsv") and split_in(path.stem)
    return bool(names_split or TABLE_NAMES.fullmatch(path.name)) and path.parent in folders


def _read_tables(
    tables: list[Path], splits: dict[Path, str], options: SourceOptions, say: Callable[[str], None]
) -> list[Entry]:
    """An image's split is that of its row; else of its table's name; else of the split folder that it is in."""

    def split_of(path: Path) -> str:
        return next((split for folder, split in splits.items() if path.is_relative_to(folder)), "train")

    places = Counter((table.parent, split_in(table.stem) or "train") for table in tables)
    if rivals := [table for table in tables if places[table.parent, split_in(table.stem) or "train"] > 1]:
        raise UserError(f"The labels could be in any of {some(rivals)}. Give one of these in place of the folder.")
    entries = []
    for table in tables:
        try:
            entries += read_manifest(table, options, say, split_in(table.stem) or UNSPLIT, needs_heading=True)
        except NoLabels:
            if len(tables) == 1 or (split_in(table.stem) or split_of(table)) == "train":
                raise
            say(f"Leaving out {table}: it has no labels.")
    return [entry._replace(split=split_of(entry.path)) if entry.split == UNSPLIT else entry for entry in entries]


def _folders_decide(source: Path, entries: list[Entry], tables: list[Path], splits: dict[Path, str]) -> bool:
    """Whether there are class folders to read, and no table that sorts their images into other classes."""
    if len({entry.label.casefold() for entry in entries}) < 2:
        return False
    try:
        listed = _read_tables(tables, splits, NO_OPTIONS, lambda line: None)
    except UserError as error:  # a table of captions, say
        note(str(error))
        return True
    folders = {entry.path: entry.label.casefold() for entry in entries}
    pairs = {(folders[entry.path], entry.label.casefold()) for entry in listed if entry.path in folders}
    if len(pairs) == len({folder for folder, _ in pairs}) == len({label for _, label in pairs}):
        return True
    raise UserError(
        f"The folders of {source} and {some(tables)} sort the images into different classes. "
        "To use the table, give its path or --label-column; to use the folders, move the table away."
    )
