"""Reading and writing files so that a crash loses nothing."""

import hashlib
import json
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from vlprompt.errors import UserError, one_line

FORMAT_VERSION = 2  # of every file that a run stores: see docs/formats.md
MAX_TEXT_BYTES = 256 * 2**20


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yields a temporary path that becomes `path` only if the block ends well."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with _naming(path):
            yield temporary
            with temporary.open("r+b") as file:
                os.fsync(file.fileno())
            temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


@contextmanager
def _naming(path: Path) -> Iterator[None]:
    """The system's error for a full disk names no file."""
    try:
        yield
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), str(path)) from error


def _encoded(content: str | bytes) -> bytes:
    return content.encode(errors="backslashreplace") if isinstance(content, str) else content


def write(path: Path, content: str | bytes) -> None:
    with atomic(path) as temporary:
        temporary.write_bytes(_encoded(content))


def append(path: Path, content: str | bytes) -> None:
    """For logs, which can do without their last line."""
    with _naming(path), path.open("ab") as file:
        file.write(_encoded(content))


def refuse_to_replace(path: Path, force: bool) -> None:
    if path.exists() and not force:
        raise UserError(f"{path} exists. Choose another name, or pass --force to replace it.")


def write_json(path: Path, record: dict[str, Any]) -> None:
    write(path, json.dumps({**record, "format_version": FORMAT_VERSION}) + "\n")


def read_record(path: Path) -> dict[str, Any] | None:
    """What `write_json` wrote; None if the file is missing or damaged."""
    try:
        record = json.loads(path.read_bytes())
        version = int(record["format_version"])
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        return None
    check_version(version, path)
    return record


def check_version(version: int, path: Path) -> None:
    if version > FORMAT_VERSION:
        raise UserError(
            f"{path} has format version {version}, and this vlprompt reads up to {FORMAT_VERSION}. Upgrade vlprompt."
        )


def read_text(path: Path, most: int = MAX_TEXT_BYTES) -> str:
    """A user's text file, in UTF-8, UTF-16 or Windows-1252."""
    from bs4 import UnicodeDammit

    if not path.is_file():
        raise UserError(f"There is no file {path}.")
    if path.stat().st_size > most:
        raise UserError(f"{path} is larger than the limit of {most // 1024:,} KiB for this kind of file.")
    return UnicodeDammit(path.read_bytes(), user_encodings=["utf-8", "cp1252"]).unicode_markup or ""


def read_json(path: Path) -> Any:
    try:
        return json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is not valid JSON: {one_line(error)}.") from None


def digest(*values: object) -> str:
    """A hash of JSON-like values that is the same in every process."""
    return hashlib.sha256(json.dumps(values, sort_keys=True, default=str).encode()).hexdigest()[:32]
