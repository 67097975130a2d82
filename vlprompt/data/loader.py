"""Decodes batches of views: ahead, in processes, where there are cores to spare, and else on the model's cores."""

import math
import os
import shutil
import signal
import sys
import warnings
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import chain
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from vlprompt.data.transforms import Transform, View
from vlprompt.errors import UserError

PREFETCHED = 2  # batches a worker


class _Decoder(Dataset[Tensor | np.ndarray | str]):
    """A worker hands over a tensor in shared memory, and an array through a pipe, which is slower."""

    def __init__(self, transform: Transform, threads: int, *, through_pipe: bool) -> None:
        self.transform, self.through_pipe = transform, through_pipe
        self.map = ThreadPoolExecutor(threads).map if threads > 1 else map  # Pillow releases the interpreter's lock

    def __getitem__(self, views: Sequence[View]) -> Tensor | np.ndarray | str:
        try:
            # Each thread sets this filter too, and they would undo it for each other.
            with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
                pixels = torch.stack(list(self.map(self.transform.load, views)))
        except UserError as error:  # raised in a worker, it would arrive with a traceback in its message
            return str(error)
        return pixels.numpy() if self.through_pipe else pixels


def _unchanged(batch: Any) -> Any:
    return batch


def _fits_shared_memory(size: int) -> bool:
    """Docker gives 64 MB. Other loaders, such as a teacher's, need their part too."""
    return sys.platform != "linux" or size <= shutil.disk_usage("/dev/shm").free / 4


def _leave_quietly(worker: int) -> None:
    """A scheduler signals every process. A worker's death by signal would break into the main one's last checkpoint."""
    signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
    if hasattr(signal, "SIGUSR2"):  # Slurm's notice of a time limit, on which only the main process must requeue
        signal.signal(signal.SIGUSR2, signal.SIG_IGN)


def load_batches(
    batches: Iterable[Sequence[View]], transform: Transform, device: torch.device, workers: int
) -> Iterator[Tensor]:
    """Normalised images on `device`. One set of workers serves all of `batches`, which may span epochs."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    spare = cores - (torch.get_num_threads() if device.type == "cpu" else 1)
    threads = min(workers, cores) if spare <= 0 else 0
    workers = max(0, min(workers, spare))
    batches = iter(batches)
    if (first := next(batches, None)) is None:
        return
    waiting = workers * PREFETCHED * len(first) * 3 * math.prod(transform.size)  # bytes
    loader = DataLoader(
        _Decoder(transform, threads, through_pipe=workers > 0 and not _fits_shared_memory(waiting)),
        sampler=chain([first], batches),
        batch_size=None,
        collate_fn=_unchanged,
        prefetch_factor=PREFETCHED if workers else None,
        num_workers=workers,
        # The default, in a process that was itself spawned, has every worker import torch again.
        multiprocessing_context="fork" if workers and sys.platform == "linux" else None,
        pin_memory=device.type == "cuda",
        generator=torch.Generator(),  # or it would draw from the generator that dropout uses
        worker_init_fn=_leave_quietly,
    )
    for pixels in loader:
        if isinstance(pixels, str):
            raise UserError(pixels)
        yield transform.normalize(torch.as_tensor(pixels), device)
