"""A trainer's whole step, optimiser included, as one CUDA graph that is checked against eager steps."""

import gc
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache

import torch
from torch import Tensor
from torch.optim import SGD, Adam, AdamW

from vlprompt.errors import one_line
from vlprompt.train.batches import Inputs
from vlprompt.train.host_state import HostState, host_generators
from vlprompt.train.trainer import Trainer

Figures = dict[str, Tensor]

CHECKED_REPLAYS = 2  # of each capture; and the first at another rate
WARM_UP_STEPS = 3  # the most that may go to making what is made once, such as an optimiser's state
TOLERANCE = 0.05  # of the size of an update: atomic adds make even two eager steps differ


@dataclass
class Capture:
    """A graph, with the tensors that it reads and writes, which must outlive it."""

    graph: torch.cuda.CUDAGraph
    inputs: Inputs
    rates: list[Tensor]
    figures: Figures
    state: HostState
    gradients: list[Tensor | None]
    first_rates: list[float]
    checks_left: int = CHECKED_REPLAYS
    rate_checked: bool = False


class GraphedStep:
    """
    Stands in for `trainer.step`, whose outcome it always has. Where the step cannot be captured, or a replay
    differs from it, it says why and calls `trainer.step` from then on.

    The figures that it returns are overwritten by the next step.

    replayed: whether the last step was a replay alone.
    """

    def __init__(self, trainer: Trainer, say: Callable[[str], None]) -> None:
        self.trainer, self.say = trainer, say
        self.replayed, self.refusal = False, ""
        self._capture: Capture | None = None
        self._warm_ups, self._suspect = 0, False

    def __call__(self, inputs: Inputs) -> Figures:
        capture = self._capture
        if capture and (inputs.text is not capture.inputs.text or self._state_changed(capture)):
            capture = self._capture = None
        self._suspect = self.replayed = False
        if capture is None:
            if not self.refusal and (obstacle := self._obstacle(inputs)):
                self._refuse(obstacle)
            return self.trainer.step(inputs) if self.refusal else self._warm_up(inputs)
        new_rate = not capture.rate_checked and self._rates() != capture.first_rates
        if capture.checks_left or new_rate:
            capture.checks_left = max(0, capture.checks_left - 1)
            capture.rate_checked |= new_rate
            del capture  # so that its memory can be given back
            return self._checked(inputs)
        self.replayed = True
        return self._replay(inputs)

    def after_other_hooks(self) -> None:
        """They may have changed a value that the graph holds, in which case the next step captures it again."""
        self._suspect = True

    def _state_changed(self, capture: Capture) -> bool:
        return self._suspect and HostState(self.trainer) != capture.state

    def _obstacle(self, inputs: Inputs) -> str:
        trainer, optimizer = self.trainer, self.trainer.optimizer
        if trainer.device.type != "cuda":
            return "it needs a CUDA device"
        if trainer.world.size > 1:
            return "it needs a run in one process"
        if inputs.offsets.dim():
            return "each step samples other classes"
        if type(optimizer) not in (SGD, Adam, AdamW) or not all(group["fused"] for group in optimizer.param_groups):
            return "only torch's SGD, Adam and AdamW with fused=True take their rate from the device"
        return ""

    def _refuse(self, reason: str) -> None:
        self.refusal, self._capture = reason, None
        self.say(f"TRAIN.COMPILE: going on without a CUDA graph, since {reason}.")

    def _warm_up(self, inputs: Inputs) -> Figures:
        """An eager step. If it leaves Python's state as it was, the step is captured for the next call."""
        state, generators = HostState(self.trainer), host_generators()
        with _on_side_stream(self.trainer.device):
            figures = {name: value.detach() for name, value in self.trainer.step(inputs).items()}
        self._warm_ups += 1
        if host_generators() != generators:
            self._refuse("the step draws random numbers on the host")
        elif HostState(self.trainer) == state:
            self._warm_ups = 0
            try:
                self._capture = self._record(inputs, state)
            except Exception as error:  # the same step has just run eagerly, so it is the capture that failed
                self._refuse(f"the step cannot be captured ({one_line(error)})")
        elif self._warm_ups == WARM_UP_STEPS:
            self._refuse("the step keeps state in Python, which a replay would not update")
        return figures

    def _record(self, inputs: Inputs, state: HostState) -> Capture:
        """Capturing runs the step's Python, and none of its kernels."""
        trainer, groups, graph = self.trainer, self.trainer.optimizer.param_groups, torch.cuda.CUDAGraph()
        copies = {name: getattr(inputs, name).clone() for name in ("images", "teacher_features", "labels")}
        static = replace(inputs, **copies, other_features={key: x.clone() for key, x in inputs.other_features.items()})
        rates, before = [torch.zeros((), device=trainer.device) for _ in groups], [dict(group) for group in groups]
        gc.collect()  # an earlier graph, or an earlier step's autograd nodes, must not be met during the capture
        try:
            for group, rate in zip(groups, rates, strict=True):
                group.update(lr=rate, capturable=True)
            with (
                _on_side_stream(trainer.device) as stream,
                # thread_local, since the loader's thread pins memory meanwhile
                torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"),
                _waits_refused(),
            ):
                figures = {name: value.detach() for name, value in trainer.step(static).items()}
        finally:
            for group, options in zip(groups, before, strict=True):
                group.clear()
                group.update(options)
        gradients = [parameter.grad for group in groups for parameter in group["params"]]
        return Capture(graph, static, rates, figures, state, gradients, self._rates())

    def _rates(self) -> list[float]:
        return [group["lr"] for group in self.trainer.optimizer.param_groups]

    def _replay(self, inputs: Inputs) -> Figures:
        assert self._capture is not None
        for static, given in zip(_changing(self._capture.inputs), _changing(inputs), strict=True):
            static.copy_(given)
        for static, rate in zip(self._capture.rates, self._rates(), strict=True):
            static.fill_(rate)
        self._capture.graph.replay()
        return self._capture.figures

    def _checked(self, inputs: Inputs) -> Figures:
        """Takes the step by replay, undoes it, and takes it eagerly. The eager step is the one that counts."""
        assert self._capture is not None
        tensors, device = self._capture.state.tensors, self.trainer.device
        start = [tensor.detach().clone() for tensor in tensors]
        with torch.random.fork_rng([device], device_type="cuda"):
            replayed = {name: value.clone() for name, value in self._replay(inputs).items()}
        replayed_tensors = [tensor.detach().clone() for tensor in tensors]
        _restore(tensors, start)
        try:
            with torch.random.fork_rng([device], device_type="cuda"):
                figures = self.trainer.step(inputs)
        except torch.OutOfMemoryError:
            self._refuse("the GPU has no room for both the graph and the eager step that checks it")
        else:
            if not (_same_figures(replayed, figures) and _same_update(start, replayed_tensors, tensors)):
                self._refuse("a replay differed from the eager step")
            return figures
        _restore(tensors, start)
        return self.trainer.step(inputs)


def _changing(inputs: Inputs) -> list[Tensor]:
    tensors = (inputs.images, inputs.teacher_features, inputs.labels, *inputs.other_features.values())
    return [tensor for tensor in tensors if tensor.numel()]


@torch.no_grad()
def _restore(tensors: list[Tensor], values: list[Tensor]) -> None:
    for tensor, value in zip(tensors, values, strict=True):
        if not torch.equal(tensor, value):  # a constant may be a view that cannot be written to
            tensor.copy_(value)


def _same_figures(replayed: Figures, eager: Figures) -> bool:
    return replayed.keys() == eager.keys() and all(
        torch.allclose(replayed[name].float(), value.float(), rtol=0.01, atol=1e-4, equal_nan=True)
        for name, value in eager.items()
    )


@torch.no_grad()
def _same_update(start: list[Tensor], replayed: list[Tensor], eager: list[Tensor]) -> bool:
    """Parameters are judged apart from the optimiser's state, whose changes are far larger."""
    errors, updates = [0.0, 0.0], [0.0, 0.0]
    for before, by_replay, after in zip(start, replayed, eager, strict=True):
        errors[after.requires_grad] += float((by_replay.float() - after.float()).nan_to_num().square().sum())
        updates[after.requires_grad] += float((before.float() - after.float()).nan_to_num().square().sum())
        if not torch.equal(by_replay.isnan(), after.isnan()):
            return False
    return all(error <= TOLERANCE**2 * update for error, update in zip(errors, updates, strict=True))


@cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """One for the process, since cuBLAS keeps a workspace for each stream that it has seen."""
    return torch.cuda.Stream(device)


@contextmanager
def _on_side_stream(device: torch.device) -> Iterator[torch.cuda.Stream]:
    """The default stream cannot be captured, and libraries must have set up for the one that is."""
    side, main = _side_stream(device), torch.cuda.current_stream(device)
    side.wait_stream(main)
    try:
        with torch.cuda.stream(side):
            yield side
    finally:
        main.wait_stream(side)


@contextmanager
def _waits_refused() -> Iterator[None]:
    """torch then raises before the driver sees a wait. That would void the capture, which torch does not clean up."""
    with warnings.catch_warnings(action="ignore"):  # that the mode is a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")
