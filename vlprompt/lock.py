"""A lock that goes with its process, however that ends."""

import errno
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import BaseFileLock, FileLock, SoftFileLease, Timeout

NO_FLOCK = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)  # as on Lustre, and some NFS
LEASE_SECONDS = 30.0


def acquire(path: Path) -> BaseFileLock | None:
    """None if another process holds it. Where the file system has no locks, a file that is kept fresh stands in."""
    with suppress(Timeout):
        lock: BaseFileLock = FileLock(path, fallback_to_soft=False)
        try:
            lock.acquire(timeout=0.5)  # long enough to outlast a look by `is_held`
        except OSError as error:
            if error.errno not in NO_FLOCK:
                raise
            lock = SoftFileLease(_lease(path), lease_duration=LEASE_SECONDS)
            # A lease from another machine is given up only after it has been watched for its whole duration.
            lock.acquire(timeout=0.5 if _is_leased(path) else 2 * LEASE_SECONDS)
        return lock
    return None


@contextmanager
def waited_for(path: Path) -> Iterator[None]:
    while not (held := acquire(path)):
        pass
    try:
        yield
    finally:
        held.release()


def is_held(path: Path) -> bool:
    if not path.exists():
        return _is_leased(path)
    try:
        with FileLock(path, timeout=0, fallback_to_soft=False):
            return False
    except OSError as error:  # a folder that cannot be written to is not one that we are working in
        return isinstance(error, Timeout) or _is_leased(path)


def _is_leased(path: Path) -> bool:
    with suppress(FileNotFoundError):
        return time.time() - _lease(path).stat().st_mtime < LEASE_SECONDS
    return False


def _lease(path: Path) -> Path:
    return path.with_name(path.name.removesuffix(".lock") + ".lease")
