"""Ctrl-C and SIGTERM both arrive as KeyboardInterrupt, and never in the middle of an update."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

# On SIGUSR2, submitit queues a Slurm job again and raises SystemExit.
ENDING = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGUSR2") if hasattr(signal, name)]


class Terminated(KeyboardInterrupt):
    """SIGTERM."""


def _terminate(*_: object) -> None:
    raise Terminated


@contextmanager
def _handled(handler: "signal._HANDLER", *signals: signal.Signals) -> Iterator[None]:
    in_main = threading.current_thread() is threading.main_thread()
    before = {number: signal.signal(number, handler) for number in signals if in_main}
    try:
        yield
    finally:
        for number, previous in before.items():
            signal.signal(number, previous)


@contextmanager
def terminable() -> Iterator[None]:
    with _handled(_terminate, signal.SIGTERM):
        yield


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Holds the signals that end a run until the block has ended."""
    held: list[int] = []
    with _handled(lambda number, _: held.append(number), *ENDING):
        yield
    if held:
        signal.raise_signal(held[0])
