"""Unpacks tar and zip archives, within limits and never outside their folder."""

import shutil
import tarfile
import zipfile
import zlib
from collections.abc import Callable
from pathlib import Path

from vlprompt.data.listing import is_hidden
from vlprompt.data.sources import BadSource
from vlprompt.errors import one_line

MAX_EXPANSION = 20  # images hardly compress, so an archive that grows more than this is not one of ours
MAX_MEMBERS = 2_000_000
ARCHIVES = (".tar", ".tar.gz", ".tgz", ".zip")


def unpack(archive: Path, scratch: Path, marker: str, use: Callable[[Path], None]) -> None:
    """Calls `use` with the shallowest folder in the archive, or in an archive inside it, that holds `marker`."""
    shutil.rmtree(scratch, ignore_errors=True)
    try:
        extract(archive, scratch)
        if not _holders(scratch, marker):
            for inner in [
                path for path in scratch.rglob("*") if path.name.endswith(ARCHIVES) and not is_hidden(path.name)
            ]:
                extract(inner, inner.parent)
        if not (found := _holders(scratch, marker)):
            raise BadSource(f"its archive has no {marker}")
        use(min(found, key=lambda folder: len(folder.parts)))
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def _holders(folder: Path, marker: str) -> list[Path]:
    return [path.parent for path in folder.rglob(marker) if not any(map(is_hidden, path.relative_to(folder).parts))]


def extract(archive: Path, folder: Path) -> None:
    """Refuses members that would land outside `folder`, and archives past the limits, before writing them."""
    budget, count = MAX_EXPANSION * archive.stat().st_size + 2**20, 0

    def admit(size: int) -> None:
        nonlocal budget, count
        budget, count = budget - size, count + 1
        if budget < 0 or count > MAX_MEMBERS:
            raise BadSource(f"its archive grows more than {MAX_EXPANSION} times, or has over {MAX_MEMBERS:,} members")

    def safely(member: tarfile.TarInfo, path: str) -> tarfile.TarInfo | None:
        admit(member.size)
        return tarfile.data_filter(member, path)

    try:
        if tarfile.is_tarfile(archive):
            with tarfile.open(archive) as tar:
                tar.extractall(folder, filter=safely)
        else:
            with zipfile.ZipFile(archive) as zipped:
                for member in zipped.infolist():
                    admit(member.file_size)
                    if not (folder / member.filename).resolve().is_relative_to(folder.resolve()):
                        raise BadSource(f"its archive would write outside its folder: {member.filename}")
                zipped.extractall(folder)
    except (tarfile.TarError, zipfile.BadZipFile, zlib.error, EOFError) as error:
        raise BadSource(f"its archive is damaged or unsafe ({one_line(error)})") from None
