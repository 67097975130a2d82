"""Lists a folder of class folders once, and again only where one has changed."""

import json
import os
import time
import zlib
from pathlib import Path

from vlprompt import cache, files

IMAGE_SUFFIXES = (
    ".jpg",
    ".jpeg",
    ".jpe",
    ".jfif",
    ".png",
    ".webp",
    ".bmp",
    ".gif",
    ".tif",
    ".tiff",
    ".ppm",
    ".pgm",
    ".avif",
    ".heic",
    ".heif",
    ".hif",
)
SETTLING_NS = 3 * 10**9  # a folder this fresh can change again within one tick of its clock


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name in ("__MACOSX", "@eaDir", "__pycache__")


def is_image(name: str) -> bool:
    return name.lower().endswith(IMAGE_SUFFIXES) and not is_hidden(name)


def subfolders(folder: Path) -> list[str]:
    with os.scandir(folder) as entries:
        return sorted(entry.name for entry in entries if entry.is_dir() and not is_hidden(entry.name))


class Listing:
    """The sorted image names in each subfolder, held as one string a folder, since there can be millions."""

    def __init__(self, folder: Path) -> None:
        key = files.digest("listing", str(folder))
        stored = cache.get(key)
        known = json.loads(zlib.decompress(stored)) if stored else {}
        self._entries = {name: _entry(folder / name, known.get(name)) for name in subfolders(folder)}
        if self._entries != known:
            cache.put(key, zlib.compress(json.dumps(self._entries).encode(), level=1))
        self.folders = list(self._entries)

    def __getitem__(self, folder: str) -> list[str]:
        names = self._entries[folder]["names"]
        return names.split("/") if names else []


def _entry(folder: Path, known: dict[str, str] | None) -> dict[str, str]:
    status = folder.stat()  # adding, removing or renaming a file changes its folder's times
    stamp = f"{status.st_ino} {status.st_mtime_ns} {status.st_ctime_ns}"
    if known and known["stamp"] == stamp:
        return known
    settled = time.time_ns() - status.st_ctime_ns > SETTLING_NS
    names = sorted(filter(is_image, os.listdir(folder)))  # noqa: PTH208  (a Path for each of millions is slow)
    return {"stamp": stamp if settled else "", "names": "/".join(names)}
