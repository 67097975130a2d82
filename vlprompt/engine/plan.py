"""Which views each training step sees: a function of the settings alone, so any step can be the first."""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import chain, islice

import numpy as np
import torch
from torch import Tensor
from yacs.config import CfgNode

from vlprompt.data.base import Datum
from vlprompt.data.transforms import RANDOM_STEPS, View
from vlprompt.devices import send
from vlprompt.engine.features import BLOCK, Features
from vlprompt.seeds import seed_of


class Plan:
    """The batch size is global: process `rank` of `processes` takes its share of each batch."""

    def __init__(self, items: Sequence[Datum], cfg: CfgNode, rank: int = 0, processes: int = 1) -> None:
        self.items, self.seed, self.rank, self.processes = items, cfg.SEED, rank, processes
        self.labels = np.array([item.label for item in items])
        self.batch_size, self.copies = cfg.DATALOADER.TRAIN_X.BATCH_SIZE, cfg.DATALOADER.K_TRANSFORMS
        self.random = bool(RANDOM_STEPS & set(cfg.INPUT.TRANSFORMS))
        self.period = cfg.INPUT.VIEWS if self.random else 1  # epochs after which views repeat; 0 for never
        whole, rest = divmod(len(items), self.batch_size)
        self.steps_per_epoch = max(1, whole + bool(rest and not cfg.DATALOADER.TRAIN_X.DROP_LAST))
        self._order = lru_cache(maxsize=3)(self._shuffle)  # the loader runs ahead of the step

    def _shuffle(self, epoch: int) -> np.ndarray:
        return np.random.default_rng(seed_of(self.seed, "order", epoch)).permutation(len(self.items))

    def batch(self, step: int) -> np.ndarray:
        """Indices of the images of all processes."""
        epoch, number = divmod(step, self.steps_per_epoch)
        return self._order(epoch)[number * self.batch_size : (number + 1) * self.batch_size]

    def share(self, step: int) -> tuple[np.ndarray, float]:
        """This process's image for each of its views, and their part of the batch. Left with none, it borrows one."""
        batch = self.batch(step)
        own = batch[self.rank :: self.processes]
        return (own if len(own) else batch[:1]).repeat(self.copies), len(own) / len(batch)

    def views(self, step: int) -> list[View]:
        epoch = step // self.steps_per_epoch
        return [self._view(index, epoch, i % self.copies) for i, index in enumerate(self.share(step)[0])]

    def _view(self, index: int, epoch: int, copy: int) -> View:
        key = (self.seed, "view", epoch % self.period if self.period else epoch, index, copy)
        return View(self.items[index].impath, seed_of(*key) if self.random else 0)

    def features(self, tower: Features, steps: range) -> Iterator[Tensor]:
        """A frozen tower's features of each step's views."""
        return self._from_tables(tower, steps) if self.period else self._from_stream(tower, steps)

    def _from_tables(self, tower: Features, steps: range) -> Iterator[Tensor]:
        tables: dict[int, Tensor] = {}  # [images x copies, E] for each epoch of the period
        items = [item for item in self.items for _ in range(self.copies)]
        for step in steps:
            phase = step // self.steps_per_epoch % self.period
            if phase not in tables:
                views = [self._view(i, phase, copy) for i in range(len(self.items)) for copy in range(self.copies)]
                tables[phase] = tower.of(items, views)
            indices = self.share(step)[0]
            rows = indices * self.copies + np.arange(len(indices)) % self.copies
            yield tables[phase].index_select(0, send(rows, tower.device))

    def _from_stream(self, tower: Features, steps: range) -> Iterator[Tensor]:
        """Blocks are counted from each epoch's start, so a resumed run computes the same ones."""
        epoch, done = divmod(steps.start, self.steps_per_epoch)
        skipped, used = divmod(done * len(self.share(steps.start - done)[0]), BLOCK)
        blocks = islice(self._blocks(epoch, steps.stop), skipped, None)
        rows = islice(chain.from_iterable(tower.stream(blocks)), used, None)
        for step in steps:
            yield torch.stack(list(islice(rows, len(self.share(step)[0]))))

    def _blocks(self, epoch: int, stop: int) -> Iterator[list[View]]:
        for first in range(epoch * self.steps_per_epoch, stop, self.steps_per_epoch):
            views = chain.from_iterable(map(self.views, range(first, min(first + self.steps_per_epoch, stop))))
            while block := list(islice(views, BLOCK)):
                yield block
