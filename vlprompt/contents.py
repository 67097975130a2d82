"""Hashes of files' contents. A file is read again only if its size or times have changed."""

import hashlib
import json
import os
import time
from collections.abc import Iterable
from functools import lru_cache
from pathlib import Path

from vlprompt import cache, files

SETTLING_NS = 3 * 10**9  # a file this fresh can change again within one tick of its clock


def digests(paths: Iterable[str | Path]) -> list[str]:
    found, changed, here = [], {}, os.getcwd()  # noqa: PTH109  (Paths are slow)
    for path in paths:
        folder, separator, name = str(path).rpartition(os.sep)
        status, known = os.stat(path), _known(here, folder + separator)  # noqa: PTH116
        # The change time catches a replacement that restores the modification time.
        stamp = f"{status.st_ino} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
        stamped, digest = known.get(name, ("", ""))
        if stamped != stamp:
            settled = time.time_ns() - status.st_ctime_ns > SETTLING_NS
            with Path(path).open("rb") as file:
                digest = hashlib.file_digest(file, "sha256").hexdigest()
            if settled:
                known[name], changed[folder + separator] = (stamp, digest), known
        found.append(digest)
    for folder, known in changed.items():
        cache.put(_key(here, folder), json.dumps(known).encode())
    return found


def digest(path: str | Path) -> str:
    return digests([path])[0]


@lru_cache(maxsize=2**15)
def _known(here: str, folder: str) -> dict[str, tuple[str, str]]:
    return json.loads(cache.get(_key(here, folder)) or "{}")


def _key(here: str, folder: str) -> str:
    return files.digest("contents", Path(here, folder))
