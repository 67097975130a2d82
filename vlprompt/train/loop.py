"""The training loop, and the checkpoints that let it stop at any step and end the same."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only
from tqdm import tqdm

from vlprompt.devices import explaining_memory, seeded
from vlprompt.errors import UserError, checking_settings
from vlprompt.interrupts import uninterrupted
from vlprompt.model import tensor_cache
from vlprompt.observers import EPOCH_CALLBACKS
from vlprompt.storage import tensor_file
from vlprompt.storage.curves import Curves
from vlprompt.storage.folder import RunFolder
from vlprompt.storage.prompt_file import PromptFile
from vlprompt.train import scaling
from vlprompt.train.batches import Inputs
from vlprompt.train.graph import GraphedStep
from vlprompt.train.progress import Progress, Training
from vlprompt.train.trainer import Trainer

STEPS_BETWEEN_CHECKS = 100  # for an overflow: each check waits for the device, and at most so many steps are redone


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
        self.graph = GraphedStep(trainer, say) if self.cfg.TRAIN.COMPILE else None
        self._sound: dict[str, Any] = {}  # in half precision, a copy of the state when it was last checked
        self._clock, self._hits = time.monotonic(), tensor_cache.rows_found
        self._lap = 0, 0.0  # the step and the seconds of training when an epoch last ended

    def fit(self) -> None:
        self.world.reset_peak_memory()
        with explaining_memory(), seeded(self.world.device, self.cfg.SEED, "fit"):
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
            self._after_step()  # a stop may have come between an epoch's last step and its end
            while self.progress.step < self.total:
                self._steps()
        except (KeyboardInterrupt, SystemExit):
            with uninterrupted():  # Slurm follows its notice with SIGTERM
                self._undo_overflow()
                self._save()
                self.say(f"Stopped after step {self.progress.step:,} of {self.total:,}. The same command goes on.")
            raise
        finally:
            trainer.plan.forget_decoded()
        if self.progress.graphed_steps:
            self.say(f"{self.progress.graphed_steps:,} of {self.total:,} steps were replays of a CUDA graph.")
        if self.progress.best:
            self.final_epoch = max(self.progress.validation, key=self.progress.validation.__getitem__)
            self.model.load_state_dict(self.progress.best, strict=False)
            self.say(f"Keeping epoch {self.final_epoch}, the best on validation images.")

    def _steps(self) -> None:
        """Takes steps until the last, or until some have been undone."""
        steps = range(self.progress.step, self.total)
        hidden = None if self.writes_to else True
        bar = tqdm(steps, "training", self.total, initial=steps.start, unit="step", leave=False, disable=hidden)
        self._keep_sound_state()
        for step, inputs in zip(bar, self.trainer.inputs(steps), strict=True):
            # Dropout and the like depend on the step alone, so no generator's state needs saving.
            with uninterrupted(), seeded(self.world.device, self.cfg.SEED, "step", step, self.world.rank):
                self._step(step, inputs)
            checks = self._ends_epoch() or self.progress.step % STEPS_BETWEEN_CHECKS == 0  # in all processes at once
            if checks and self._undo_overflow():
                return
            self._after_step()
            if checks:
                self._keep_sound_state()

    def _step(self, step: int, inputs: Inputs) -> None:
        trainer, progress, size = self.trainer, self.progress, len(self.trainer.plan.batch(step))
        self.model.train()
        for group in trainer.optimizer.param_groups:
            group["lr"] = group["ratio"] * trainer.learning_rate(step)
        if trainer.loss_scale and progress.loss_scales:
            trainer.loss_scale.factor.fill_(scaling.scale_at(step, progress.loss_scales))
        if self.graph and size == len(trainer.plan.batch(0)):  # an epoch's last batch may be smaller
            figures = self.graph(inputs)
            progress.graphed_steps += self.graph.replayed
        else:
            figures = trainer.step(inputs)
        if trainer.loss_scale:
            trainer.loss_scale.count_step()
        self._add_to_sums(figures, inputs.share)
        progress.step += 1
        progress.images += size * trainer.plan.copies

    def _add_to_sums(self, figures: dict[str, Tensor], share: float) -> None:
        """In two calls to the device, however many figures there are."""
        sums, shares = self.progress.sums, torch._foreach_mul([value.detach() for value in figures.values()], share)
        self.world.add_up(shares)
        added = dict(zip(figures, shares, strict=True))
        if known := [name for name in added if name in sums]:
            totals = torch._foreach_add([sums[name] for name in known], [added[name] for name in known])
            added.update(zip(known, totals, strict=True))
        sums.update(added)

    def _keep_sound_state(self) -> None:
        if self.trainer.loss_scale:
            counts = {name: getattr(self.progress, name) for name in ("step", "sums", "images", "graphed_steps")}
            self._sound = tree_map_only(Tensor, Tensor.clone, {**self.trainer.state_dict(), "progress": counts})

    def _spoiled_steps(self) -> int:
        return self.trainer.loss_scale.spoiled_steps() if self.trainer.loss_scale else 0

    def _undo_overflow(self) -> bool:
        """If a step has overflowed, goes back to before it and lowers its loss scale."""
        if not (self.trainer.loss_scale and (spoiled := self._spoiled_steps())):
            return False
        progress, step = self.progress, self.progress.step - spoiled
        cuts = scaling.with_cut(step, progress.loss_scales)
        if cuts[step] < 1:
            raise UserError(
                f"The gradients of step {step + 1:,} are not finite in half precision, even with no loss scaling. "
                "Any checkpoint is from before that. Lower OPTIM.LR, or set the trainer's PREC to fp32."
            )
        with uninterrupted():
            self.trainer.load_state_dict(self._sound)
            self.trainer.loss_scale.clear()
            vars(progress).update(self._sound["progress"], loss_scales=cuts)
        self.say(
            f"Step {step + 1:,} overflowed in half precision. It is taken again at a loss scale of {cuts[step]:g}."
        )
        return True

    def _ends_epoch(self) -> bool:
        return self.progress.step % self.per_epoch == 0 or self.progress.step == self.total

    def _after_step(self) -> None:
        progress, options = self.progress, self.cfg.TRAIN
        epoch = -(-progress.step // self.per_epoch)
        if epoch and self._ends_epoch():
            if len(progress.history["loss"]) < epoch:
                with uninterrupted():
                    self._end_epoch(epoch)
            every = 1 if self.cfg.TEST.FINAL_MODEL == "best_val" else options.VAL_FREQ
            if every and epoch % every == 0 and epoch not in progress.validation:
                self._validate(epoch)
            if self.writes_to and options.CHECKPOINT_FREQ and epoch % options.CHECKPOINT_FREQ == 0:
                self.prompts(epoch).save(self.writes_to.prompts_at(epoch))
            self._save()
            if self.graph:
                self.graph.after_other_hooks()
        elif time.monotonic() - self._clock > options.CHECKPOINT_SECONDS and not self._spoiled_steps():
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
            for callback in EPOCH_CALLBACKS.values():
                callback(self.cfg, epoch, dict(figures))
        left = tqdm.format_interval(self._last_pace() * (self.total - progress.step))
        self.say(f"epoch [{epoch}/{self.epochs}] {' '.join(f'{k} {v:.4g}' for k, v in figures.items())} eta {left}")

    def _last_pace(self) -> float:
        """Seconds a step since the last call. The first epochs are no guide: they also compute frozen features."""
        step, seconds = self.progress.step, self.progress.seconds + time.monotonic() - self._clock
        (earlier_step, earlier_seconds), self._lap = self._lap, (step, seconds)
        return (seconds - earlier_seconds) / (step - earlier_step)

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
