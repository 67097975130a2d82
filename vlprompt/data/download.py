"""Downloads datasets. A file or folder gets its final name only when it is whole."""

import hashlib
import os
import shutil
import sys
from pathlib import Path

from filelock import FileLock

from vlprompt import files
from vlprompt.data.archives import unpack
from vlprompt.data.base import DatasetBase
from vlprompt.data.sources import BadSource, Part, Source
from vlprompt.errors import UserError, one_line


def missing_parts(dataset: type[DatasetBase], root: Path) -> list[Part]:
    return [part for part in dataset.parts if not (root / dataset.folder / part.target / part.marker).exists()]


def describe(dataset: type[DatasetBase]) -> str:
    return f"{dataset.key}: about {dataset.gigabytes:g} GB. Terms: {dataset.terms}."


def is_offline() -> bool:
    return os.environ.get("HF_HUB_OFFLINE", "").lower() in ("1", "true", "yes", "on")


def fetch_if_automatic(dataset: type[DatasetBase], root: Path) -> None:
    """Only a dataset that is wholly absent: a run never writes into an existing one's folder."""
    if dataset.automatic and not (root / dataset.folder).exists() and not is_offline():
        print(f"{root / dataset.folder} is missing, so it is being downloaded. {describe(dataset)}", file=sys.stderr)
        try:
            download(dataset, root)
        except (UserError, OSError) as error:  # its runs then fail, naming the layout, and the others go on
            print(error, file=sys.stderr)


def download(dataset: type[DatasetBase], root: Path) -> None:
    """Gets what is missing. A new dataset is assembled in a hidden folder, and appears all at once."""
    if not missing_parts(dataset, root):
        return
    if is_offline():
        raise UserError(f"{dataset.key} cannot be downloaded while HF_HUB_OFFLINE is set.")
    work, final = root / ".downloads" / dataset.key, root / dataset.folder
    work.mkdir(parents=True, exist_ok=True)
    with FileLock(work.with_suffix(".lock")):
        home = root if final.exists() else work
        for part in missing_parts(dataset, home):
            _get(part, work, home / dataset.folder)
        if home == work:
            (work / dataset.folder).rename(final)
        shutil.rmtree(work, ignore_errors=True)


def _get(part: Part, work: Path, folder: Path) -> None:
    target, faults = folder / part.target, []
    if part.target and target.is_dir() and any(target.iterdir()):
        raise UserError(f"{target} exists but lacks {part.marker}. Move it away, and download again.")
    work.mkdir(parents=True, exist_ok=True)
    for source in part.sources:
        file = work / files.digest(source.url)
        try:
            _transfer(source, file)
            _check(file, source.checksum)
            target.parent.mkdir(parents=True, exist_ok=True)
            if part.marker:
                unpack(file, work / "unpacked", part.marker, lambda found: _move_contents(found, target, part.marker))
            else:
                file.rename(target)
            return
        except BadSource as fault:
            file.unlink(missing_ok=True)
            faults.append(f"{source.url}: {fault}")
    raise UserError(f"Could not get {part.target or folder.name}. {'; '.join(faults)}. The same command resumes.")


def _transfer(source: Source, file: Path) -> None:
    import gdown
    import requests

    try:
        gdown.download(source.url, str(file), resume=True, use_cookies=False, timeout=30, retries=3)
    except (gdown.exceptions.DownloadError, requests.RequestException) as error:
        raise BadSource(one_line(error)) from None


def _check(file: Path, checksum: str) -> None:
    with file.open("rb") as stream:
        if stream.read(256).lstrip().lower().startswith((b"<!doctype html", b"<html")):
            raise BadSource("it sent a web page, not the file")
        if checksum:
            kind, expected = checksum.split(":")
            hashed = hashlib.sha1(b"blob %d\0" % file.stat().st_size) if kind == "git" else hashlib.new(kind)
            stream.seek(0)
            if hashlib.file_digest(stream, lambda: hashed).hexdigest() != expected:
                raise BadSource(f"its {kind} checksum is wrong")


def _move_contents(found: Path, target: Path, marker: str) -> None:
    """Into a folder that has other things, entries move one by one, and the marker, which says "whole", last."""
    if not target.exists() or not any(target.iterdir()):
        found.replace(target)
        return
    for entry in sorted(found.iterdir(), key=lambda entry: entry.name == marker):
        if not (target / entry.name).exists():
            entry.rename(target / entry.name)
