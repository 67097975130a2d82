"""Gets one file from one source: resumed where the server allows, and checked."""

import hashlib
import os
import time
from pathlib import Path

import gdown
import requests

from vlprompt.data.sources import HUB, BadSource, Source
from vlprompt.errors import one_line

RETRIES = 3  # in a row: an attempt that gets further than any before it starts the count again
TIMEOUT = 30  # seconds of silence


def fetch(source: Source, file: Path) -> None:
    """Writes `file`, or raises BadSource. The bytes of a transfer that was cut short are kept for the next call."""
    url, failures, furthest = address(source), 0, 0
    while not file.exists():
        before = _received(file)
        try:
            gdown.download(url, str(file), resume=True, use_cookies=False, timeout=TIMEOUT)
        except (gdown.exceptions.DownloadError, requests.RequestException) as error:
            received = _received(file)
            failures = 1 if received > furthest else failures + 1
            furthest = max(furthest, received)
            if failures > RETRIES or _is_refusal(error):
                raise BadSource(one_line(error)) from None
            if received and received == before:
                _settle_partial(url, file)
            time.sleep(2 ** (failures - 1))
    check(file, source.checksum)


def address(source: Source) -> str:
    """The source's URL, on the server that HF_ENDPOINT names if it is on the Hugging Face hub."""
    if not source.url.startswith(f"{HUB}/"):
        return source.url
    return (os.environ.get("HF_ENDPOINT") or HUB).rstrip("/") + source.url.removeprefix(HUB)


def check(file: Path, checksum: str) -> None:
    """Raises BadSource for a web page, or for content that does not have `checksum`."""
    with file.open("rb") as stream:
        if stream.read(256).lstrip().lower().startswith((b"<!doctype html", b"<html")):
            raise BadSource("it sent a web page, not the file")
        if checksum:
            kind, expected = checksum.split(":")
            hashed = hashlib.sha1(b"blob %d\0" % file.stat().st_size) if kind == "git" else hashlib.new(kind)
            stream.seek(0)
            if hashlib.file_digest(stream, lambda: hashed).hexdigest() != expected:
                raise BadSource(f"its {kind} checksum is wrong")


def _partials(file: Path) -> list[Path]:
    return list(file.parent.glob(f"{file.name}*.part"))


def _received(file: Path) -> int:
    return sum(partial.stat().st_size for partial in _partials(file))


def _is_refusal(error: Exception) -> bool:
    """Whether asking again would get the same answer."""
    if isinstance(error, requests.HTTPError) and error.response is not None:
        return error.response.status_code < 500 and error.response.status_code not in (408, 429)
    return isinstance(error, gdown.exceptions.FileURLRetrievalError)


def _settle_partial(url: str, file: Path) -> None:
    """
    Asks the server for the rest, since gdown keeps a partial file whatever the answer.

    If there is no rest, the file is whole. If the server cannot resume, it is removed. If the server is down, it stays.
    """
    partials, received = _partials(file), _received(file)
    headers = {"Range": f"bytes={received}-", "Accept-Encoding": "identity"}
    try:
        with requests.get(url, headers=headers, stream=True, timeout=TIMEOUT) as response:
            offered = response.headers.get("Content-Range", "")
    except requests.RequestException:
        return
    is_down = not response.ok and response.status_code != 416
    if len(partials) == 1 and offered == f"bytes */{received}":
        partials[0].rename(file)
    elif len(partials) > 1 or not (is_down or offered.startswith(f"bytes {received}-")):
        for partial in partials:
            partial.unlink()
