"""Finds users' image files: under a folder, by a glob, or by the name that a table gives."""

import glob
import os
import sys
import unicodedata
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from vlprompt.data.listing import is_hidden, is_image
from vlprompt.data.tables import clean, note
from vlprompt.errors import UserError, some

SYSTEM_FILES = ("thumbs.db", "desktop.ini")
NOT_IMAGES = "not images, or in a format to convert to JPEG or PNG first"


def files_under(folder: Path, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    """The files that are not hidden: a folder's own, sorted, then its subfolders'. Links are followed."""
    real = folder.resolve()
    if folder.is_symlink() and any(parent.is_relative_to(real) for parent in above):
        note(f"Leaving out {folder}: it links to a folder that holds it.")
        return
    with os.scandir(folder) as listing:
        entries = sorted((entry.is_dir(), entry.name) for entry in listing if not is_hidden(entry.name))
    for is_folder, name in entries:
        if is_folder:
            yield from files_under(folder / name, (*above, real))
        elif name.lower() not in SYSTEM_FILES:
            yield folder / name


def images_under(folder: Path) -> Iterator[Path]:
    return _images_among(files_under(folder))


def expand(patterns: Iterable[str], report: Callable[[str], None]) -> Iterator[Path]:
    """The images that files, folders and globs stand for. `report` is told of each pattern that has none."""
    for pattern in patterns:
        path, found = Path(pattern).expanduser(), False
        for image in [path] if path.exists() and not path.is_dir() else _images_among(_matches(path)):
            found = True
            yield image
        if not found:
            report(f"There are no images at {pattern}.")


def _matches(pattern: Path) -> Iterator[Path]:
    matches = [pattern] if pattern.exists() else map(Path, glob.glob(str(pattern), recursive=True))  # noqa: PTH207
    covered = None  # the folder last walked, whose contents `**` matches again
    for match in sorted(matches):
        if covered and match.is_relative_to(covered):
            continue
        if match.is_dir():
            covered = match
            yield from files_under(match)
        else:
            yield match


def _images_among(paths: Iterable[Path]) -> Iterator[Path]:
    """The other files are named on stderr at the end."""
    others = []
    for path in paths:
        if is_image(path.name):
            yield path
        else:
            others.append(path)
    if others:
        print(f"Leaving out {by_kind(others)}: {NOT_IMAGES}.", file=sys.stderr)


def by_kind(paths: Iterable[Path]) -> str:
    """A few files of each suffix, so that a thousand notes do not hide one raw photo."""
    kinds: dict[str, list[Path]] = {}
    for path in paths:
        kinds.setdefault(path.suffix.lower(), []).append(path)
    return "; ".join(some(kind, 2) for kind in kinds.values())


class Finder:
    """Finds a path as any system wrote it: with either slash, and the file's name in any case or with no suffix."""

    def __init__(self) -> None:
        self._folders: dict[Path, dict[str, list[Path]]] = {}

    def find(self, folder: Path, written: str) -> Path | None:
        spellings = [
            folder / os.path.expanduser(unicodedata.normalize(form, spelling))  # noqa: PTH111  (Path's raises on ~a.jpg)
            for spelling in (written, written.replace("\\", "/"))
            for form in ("NFC", "NFD")
        ]
        found = next(([path] for path in spellings if os.path.isfile(path)), [])  # noqa: PTH113  (so does a long name)
        for path in spellings:
            found = found or self._images_in(path.parent).get(clean(path.name).casefold(), [])
        if len(found) > 1:
            raise UserError(f"{written} could be any of {some(found)}. Write the file's whole name.")
        return Path(os.path.normpath(found[0])) if found else None

    def _images_in(self, folder: Path) -> dict[str, list[Path]]:
        if folder not in self._folders:
            index = self._folders[folder] = {}
            for name in filter(is_image, sorted(glob.glob("*", root_dir=folder))):  # noqa: PTH207
                for key in (name, name.rpartition(".")[0]):
                    index.setdefault(clean(key).casefold(), []).append(folder / name)
        return self._folders[folder]
