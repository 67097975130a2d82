"""The training loop, and the checkpoints that let it stop at any step and end the same."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only
from tqdm import tqdm

from vlprompt.devices import seeded
from vlprompt.errors import UserError, checking_settings
from vlprompt.interrupts import uninterrupted
from vlprompt.model import tensor_cache
from vlprompt.storage import tensor_file
from vlprompt.storage.curves import Curves
from vlprompt.storage.folder import RunFolder
from vlprompt.storage.prompt_file import PromptFile
from vlprompt.train.progress import Progress, Training
from vlprompt.train.trainer import Trainer


class Loop(Training):
    """
    With no `folder` nothing is stored.

    validate: the accuracy on validation images, as the model is now.
    prompts: the model as a prompt file of that epoch.
    """

    def __init__(
        self,
        trainer: Trainer,
        folder: RunFolder | None,
        say: Callable[[str], None],
        validate: Callable[[], float],
        prompts: Callable[[int], PromptFile],
    ) -> None:
        super().__init__(say)
        self.trainer, self.cfg, self.world, self.model = trainer, trainer.cfg, trainer.world, trainer.model
        self.folder, self.validate, self.prompts = folder, validate, prompts
        self.writes_to = folder if self.world.is_writer else None  # the other processes write nothing
        self.per_epoch, self.total = trainer.plan.steps_per_epoch, trainer.total_steps()
        self.final_epoch = self.epochs = -(-self.total // self.per_epoch)
        self.curves: Curves | None = None
        self._clock, self._hits = time.monotonic(), tensor_cache.rows_found

    def fit(self) -> None:
        self.world.reset_peak_memory()
        with seeded(self.world.device, self.cfg.SEED, "fit"):
            self.trainer.fit(self)
        self._take_stock()

    def run(self) -> None:
        trainer = self.trainer
        if not self.total:
            return
        with checking_settings():
            trainer.prepare()
        for group in trainer.optimizer.param_groups:
            group["ratio"] = group["lr"] / self.cfg.OPTIM.LR if self.cfg.OPTIM.LR else 1.0
        self._resume()
        if self.writes_to:
            self.curves = Curves(self.writes_to.curves, len(self.progress.history["loss"]) + 1)
        try:
            self._steps()
        except (KeyboardInterrupt, SystemExit):
            with uninterrupted():  # Slurm follows its notice with SIGTERM
                self._save()
                self.say(f"Stopped after step {self.progress.step:,} of {self.total:,}. The same command goes on.")
            raise
        if self.progress.best:
            self.final_epoch = max(self.progress.validation, key=self.progress.validation.__getitem__)
            self.model.load_state_dict(self.progress.best, strict=False)
            self.say(f"Keeping epoch {self.final_epoch}, the best on validation images.")

    def _steps(self) -> None:
        trainer, progress = self.trainer, self.progress
        steps = range(progress.step, self.total)
        hidden = None if self.writes_to else True
        self._after_step()  # a stop may have come between an epoch's last step and its end
        bar = tqdm(steps, "training", self.total, initial=steps.start, unit="step", leave=False, disable=hidden)
        for step, inputs in zip(bar, trainer.inputs(steps), strict=True):
            if step == steps.start and self.cfg.TRAIN.COMPILE:
                trainer.compile(inputs)
            # Dropout and the like depend on the step alone, so no generator's state needs saving.
            with uninterrupted(), seeded(self.world.device, self.cfg.SEED, "step", step, self.world.rank):
                self.model.train()
                for group in trainer.optimizer.param_groups:
                    group["lr"] = group["ratio"] * trainer.learning_rate(step)
                figures = {name: value.detach() * inputs.share for name, value in trainer.step(inputs).items()}
                self.world.add_up(list(figures.values()))
                for name, value in figures.items():
                    progress.sums[name] = progress.sums.get(name, 0) + value
                progress.step += 1
                progress.images += len(trainer.plan.batch(step)) * trainer.plan.copies
            self._after_step()

    def _after_step(self) -> None:
        progress, options = self.progress, self.cfg.TRAIN
        epoch = -(-progress.step // self.per_epoch)
        if epoch and (progress.step % self.per_epoch == 0 or progress.step == self.total):
            if len(progress.history["loss"]) < epoch:
                with uninterrupted():
                    self._end_epoch(epoch)
            every = 1 if self.cfg.TEST.FINAL_MODEL == "best_val" else options.VAL_FREQ
            if every and epoch % every == 0 and epoch not in progress.validation:
                self._validate(epoch)
            if self.writes_to and options.CHECKPOINT_FREQ and epoch % options.CHECKPOINT_FREQ == 0:
                self.prompts(epoch).save(self.writes_to.prompts_at(epoch))
            self._save()
        elif time.monotonic() - self._clock > options.CHECKPOINT_SECONDS:
            self._save()

    def _end_epoch(self, epoch: int) -> None:
        progress = self.progress
        self._check_finite()
        steps = progress.step - (epoch - 1) * self.per_epoch
        figures = {name: total.item() / steps for name, total in progress.sums.items()}
        figures["lr"] = self.trainer.learning_rate(progress.step - 1)
        with seeded(self.world.device, self.cfg.SEED, "end of epoch", epoch):
            self.trainer.end_epoch(epoch)
        progress.sums = {}
        for name, value in figures.items():
            progress.history.setdefault(name, []).append(value)
        if self.curves:
            self.curves.add(epoch, {f"train/{name}": value for name, value in figures.items()})
        elapsed = progress.seconds + time.monotonic() - self._clock
        left = tqdm.format_interval(elapsed * (self.total - progress.step) / progress.step)
        self.say(f"epoch [{epoch}/{self.epochs}] {' '.join(f'{k} {v:.4g}' for k, v in figures.items())} eta {left}")

    def _validate(self, epoch: int) -> None:
        progress = self.progress
        accuracy = self.validate()
        with uninterrupted():
            if self.cfg.TEST.FINAL_MODEL == "best_val" and accuracy > max(progress.validation.values(), default=-1):
                progress.best = {name: tensor.clone() for name, tensor in self.model.learned().items()}
            progress.validation[epoch] = accuracy
        if self.curves:
            self.curves.add(epoch, {"val/accuracy": accuracy})
        self.say(f"epoch [{epoch}/{self.epochs}] validation accuracy {accuracy:.2f}")

    def _check_finite(self) -> None:
        """A sum stays non-finite once a term is, so reading it here spares every step a wait for the device."""
        if not all(torch.isfinite(x).all() for x in (*self.progress.sums.values(), *self.model.learned().values())):
            raise UserError(
                f"The loss or the prompts stopped being finite by step {self.progress.step:,}. "
                "Any checkpoint is from before that. Lower OPTIM.LR, or set the trainer's PREC to fp32."
            )

    def _take_stock(self) -> None:
        """Adds the cost since the last call to `progress`."""
        progress, now, hits = self.progress, time.monotonic(), tensor_cache.rows_found
        progress.seconds += now - self._clock
        progress.cached_features += hits - self._hits
        progress.peak_memory = max(progress.peak_memory, self.world.peak_memory())
        self._clock, self._hits = now, hits

    def _save(self) -> None:
        self._take_stock()
        if self.writes_to and self.progress.step:
            self._check_finite()
            state = {**self.trainer.state_dict(), "progress": vars(self.progress)}
            with uninterrupted():
                tensor_file.write_nested(self.writes_to.checkpoint, state)

    def _resume(self) -> None:
        if not self.folder:
            return
        folders = [self.folder, *([RunFolder(self.cfg.RESUME)] if self.cfg.RESUME else [])]
        state = self.world.on_writer(lambda: self._read([folder.checkpoint for folder in folders]))
        if state:
            state = tree_map_only(Tensor, lambda tensor: tensor.to(self.world.device), state)
            self.trainer.load_state_dict(state)
            self.progress = Progress(**state["progress"])
            self.say(f"Resuming after step {self.progress.step:,} of {self.total:,}.")

    def _read(self, checkpoints: list[Path]) -> Any:
        for path in filter(Path.exists, checkpoints):
            try:
                return tensor_file.read_nested(path)
            except tensor_file.Damaged as error:
                self.say(f"{error} Going on without it.")
        return None
