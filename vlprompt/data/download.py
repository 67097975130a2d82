"""Downloads datasets. A file or folder gets its final name only when it is whole."""

import os
import shutil
import sys
from contextlib import suppress
from pathlib import Path

from vlprompt import files, lock
from vlprompt.data import archives
from vlprompt.data.base import DatasetBase
from vlprompt.data.sources import BadSource, Part
from vlprompt.errors import UserError


def missing_parts(dataset: type[DatasetBase], root: Path) -> list[Part]:
    return [part for part in dataset.parts if not (root / dataset.folder / part.target / part.marker).exists()]


def describe(dataset: type[DatasetBase]) -> str:
    size = f"about {dataset.gigabytes:g} GB, and {peak_gigabytes(dataset):g} GB while it unpacks"
    return f"{dataset.key}: {size if dataset.gigabytes else 'size unknown'}. Terms: {dataset.terms}."


def peak_gigabytes(dataset: type[DatasetBase]) -> float:
    """An archive stays on disk until its images are in place."""
    return 2 * dataset.gigabytes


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
    work.parent.mkdir(parents=True, exist_ok=True)
    with lock.waited_for(work.with_suffix(".lock")):
        work.mkdir(exist_ok=True)
        home = root if final.exists() else work
        for part in dataset.parts:
            if part in missing_parts(dataset, home):  # an earlier part's archive may have held it
                _get(part, dataset, work, home)
        if home == work:
            (work / dataset.folder).rename(final)
        shutil.rmtree(work, ignore_errors=True)


def _get(part: Part, dataset: type[DatasetBase], work: Path, home: Path) -> None:
    """Installs `part` under `home`: from its sources in turn, and then from an archive of the whole dataset."""
    from vlprompt.data import transfer

    folder = home / dataset.folder
    target, scratch, faults = folder / part.target, work / "unpacked", []
    if part.target and target.is_dir() and any(target.iterdir()):
        raise UserError(f"{target} exists but lacks {part.marker}. Move it away, and download again.")
    target.parent.mkdir(parents=True, exist_ok=True)
    whole = [source for other in dataset.parts for source in other.sources if source.whole]
    for source in dict.fromkeys([*part.sources, *whole]):
        file = work / files.digest(source.url)
        shutil.rmtree(scratch, ignore_errors=True)
        try:
            transfer.fetch(source, file)
            if part.marker or source.whole:
                archives.extract(file, scratch, only="" if part.marker else target.name)
                _install(part, scratch, folder)
                for other in missing_parts(dataset, home) if source.whole else ():
                    with suppress(BadSource):  # its turn comes, with its own sources
                        _install(other, scratch, folder)
                file.unlink()
            else:
                file.rename(target)
            return
        except BadSource as fault:
            file.unlink(missing_ok=True)
            faults.append(f"{transfer.address(source)}: {fault}")
        finally:
            shutil.rmtree(scratch, ignore_errors=True)
    raise UserError(f"Could not get {part.target or folder.name}. {'; '.join(faults)}. The same command resumes.")


def _install(part: Part, unpacked: Path, folder: Path) -> None:
    """Moves `part` from an unpacked archive to the dataset's folder. A single file must have its usual checksum."""
    from vlprompt.data import transfer

    target = folder / part.target
    if part.marker:
        _move_contents(archives.find(unpacked, part.marker).parent, target, part.marker)
    else:
        found = archives.find(unpacked, target.name)
        transfer.check(found, part.sources[0].checksum)
        found.rename(target)


def _move_contents(found: Path, target: Path, marker: str) -> None:
    """Into a folder that has other things, entries move one by one, and the marker, which says "whole", last."""
    if not target.exists() or not any(target.iterdir()):
        found.replace(target)
        return
    for entry in sorted(found.iterdir(), key=lambda entry: entry.name == marker):
        if not (target / entry.name).exists():
            entry.rename(target / entry.name)
