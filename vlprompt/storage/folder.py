"""A run's folder: its files, its lock, and the check that it holds the run that is asked for."""

import os
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from vlprompt import files
from vlprompt.errors import UserError
from vlprompt.settings import schema


class Busy(UserError):
    """Another process is doing this run."""


class OutOfDate(UserError):
    """The folder holds a run made with other code, data or settings."""


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self.identity = self.path / "identity.json"
        self.config = self.path / "config.yaml"
        self.log = self.path / "log.txt"
        self.checkpoint = self.path / "checkpoint.safetensors"
        self.training = self.path / "training.json"
        self.prompts = self.path / "prompts.safetensors"
        self.evaluations = self.path / "eval"
        self.curves = self.path / "tensorboard"
        self.results = self.path / "results.json"
        self.error = self.path / "error.txt"
        self._lock = self.path / ".lock"

    def prompts_at(self, epoch: int) -> Path:
        return self.path / f"prompts-epoch{epoch}.safetensors"

    @property
    def holds_training(self) -> bool:
        return self.checkpoint.exists() or self.prompts.exists()

    @contextmanager
    def locked(self) -> Iterator[None]:
        """The operating system holds the lock, so it goes with the process, however that ends."""
        self.path.mkdir(parents=True, exist_ok=True)
        lock = FileLock(self._lock)
        try:
            lock.acquire(timeout=0.5)  # long enough to outlast a look by `state`
        except Timeout:
            raise Busy(f"Another process is working in {self.path}.") from None
        try:
            for leftover in (*self.path.glob(".*.tmp"), *self.evaluations.glob(".*.tmp")):
                leftover.unlink()
            yield
        finally:
            lock.release()

    def state(self) -> str:
        if self._is_locked():
            return "running"
        if self.error.exists():
            return "failed"
        return "done" if files.read_record(self.results) else "waiting"

    def _is_locked(self) -> bool:
        if not self._lock.exists():
            return False
        try:
            with FileLock(self._lock, timeout=0):
                return False
        except OSError as error:  # a folder that cannot be written to is not one that we are working in
            return isinstance(error, Timeout)

    def differences(self, identity: Mapping[str, Any]) -> list[str]:
        """How the work in this folder differs from `identity`, in the parts that `identity` has."""
        if not (self.holds_training or self.results.exists()):
            return []
        stored = files.read_record(self.identity)
        if stored is None:
            return [f"{self.identity.name} is missing or damaged"]
        then = {**schema.TRAINING, **stored["settings"]}  # a setting added since had its default
        found = [
            f"{key} was {then[key]!r} and is now {now!r}"
            for key, now in identity["settings"].items()
            if key in then and files.digest(then[key]) != files.digest(now)
        ]
        if stored["code"] != identity["code"]:
            found.append("the method's code has changed")
        if not found and stored["data"] != identity.get("data", stored["data"]):
            found.append("the training images or class names have changed")
        return found

    def admit(self, identity: dict[str, Any], *, force: bool) -> None:
        """Makes this the folder of the run `identity`. With `force`, other work in it is set aside, not deleted."""
        if differences := self.differences(identity):
            if not force:
                raise OutOfDate(
                    f"{self.path} is out of date: {'; '.join(differences)}. "
                    "Pass --force to do it again, or keep both with --tag NAME or another output folder."
                )
            aside = self.path / ".replaced" / f"{time.strftime('%Y%m%d-%H%M%S')}-{time.time_ns() % 10**9:09}"
            aside.mkdir(parents=True)
            # results.json goes first and identity.json last, so that a kill on the way leaves the rest out of date.
            held = [self.results, self.training, self.checkpoint, *self.path.glob("prompts*.safetensors")]
            for path in (*held, self.evaluations, self.curves, self.log, self.config, self.identity):
                if path.exists():
                    path.rename(aside / path.name)
        if not (self.holds_training or self.results.exists()):
            files.write_json(self.identity, identity)


def record_grid(output: Path, folders: Sequence[Path]) -> None:
    """Notes which runs a command means to do, so that those it has not reached can be shown."""
    names = sorted(folder.relative_to(output.absolute()).as_posix() for folder in folders)
    path = output / ".grids" / f"{files.digest(names)}.json"
    if files.read_record(path) is None:
        files.write_json(path, {"runs": names})


def find_runs(directory: Path) -> list[RunFolder]:
    """The folders under `directory` that hold a run, or that a grid means to fill."""
    if not directory.is_dir():
        raise UserError(f"There is no folder {directory}.")
    directory, found = directory.resolve(), set()
    outputs = list(directory.parents)
    visited = set()
    for parent, folders, names in os.walk(directory, followlinks=True):
        if (real := os.path.realpath(parent)) in visited:
            folders.clear()
            continue
        visited.add(real)
        if ".grids" in folders:
            outputs.append(Path(parent))
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        if {"results.json", "identity.json", "error.txt", "log.txt"} & set(names):
            found.add(Path(parent))
            folders[:] = [name for name in folders if name != "tensorboard"]
    for output in outputs:
        for plan in output.glob(".grids/*.json"):
            planned = (output / name for name in (files.read_record(plan) or {}).get("runs", []))
            found.update(folder for folder in planned if folder.is_relative_to(directory))
    return [RunFolder(folder) for folder in sorted(found)]
