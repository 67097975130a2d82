"""A folder of values that can always be computed again, so a fault in it costs time and nothing else."""

import os
import sys
import zlib
from contextlib import suppress
from functools import cache
from pathlib import Path

from vlprompt import files
from vlprompt.errors import UserError

DEFAULT_LIMIT_GB = 10
_written = float("inf")  # bytes since the last trim; a process trims at its first write


def folder() -> Path:
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("VLPROMPT_CACHE") or home / "vlprompt").expanduser()


def limit() -> float:
    """The most bytes to keep."""
    setting = os.environ.get("VLPROMPT_CACHE_GB") or DEFAULT_LIMIT_GB
    try:
        return float(setting) * 1e9
    except ValueError:
        raise UserError(f"VLPROMPT_CACHE_GB must be a number of gigabytes, not {setting!r}.") from None


def _path(key: str) -> Path:
    return folder() / key[:2] / f"{key}.entry"


def has(key: str) -> bool:
    return os.access(_path(key), os.R_OK)


def get(key: str) -> bytes | None:
    """The value, or None if it is absent or damaged."""
    try:
        stored = _path(key).read_bytes()
    except OSError:
        return None
    with suppress(OSError):
        os.utime(_path(key))  # trimming drops what has been unused for longest
    return stored[4:] if stored[:4] == _checksum(stored[4:]) else None


def put(key: str, value: bytes) -> None:
    global _written
    try:
        files.write(_path(key), _checksum(value) + value)
    except OSError as error:
        _warn_once(f"Going on without the cache in {folder()}: {error.strerror}. VLPROMPT_CACHE moves it.")
        return
    _written += len(value)
    if _written > limit() / 20:
        _written = 0
        trim(limit())


def entries() -> list[tuple[float, int, Path]]:
    """Time of last use, size and path of each entry, oldest first. Other files in the folder are not ours."""
    found = []
    for pattern in ("??/*.entry", "??/.*.tmp"):
        for path in folder().glob(pattern):
            with suppress(FileNotFoundError):  # another process has trimmed it
                status = path.stat()
                found.append((status.st_mtime, status.st_size, path))
    return sorted(found)


def trim(most: float) -> None:
    held = entries()
    total = sum(size for _, size, _ in held)
    for _, size, path in held:
        if total <= most:
            break
        path.unlink(missing_ok=True)
        total -= size


def _checksum(value: bytes) -> bytes:
    return zlib.crc32(b"entry" + value).to_bytes(4)


@cache
def _warn_once(message: str) -> None:
    print(message, file=sys.stderr)
