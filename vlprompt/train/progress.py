"""What a trainer's `fit` is given, and what it leaves."""

from collections.abc import Callable
from dataclasses import dataclass, field

from torch import Tensor


@dataclass
class Progress:
    """All that is checkpointed beside the trainer's own state."""

    step: int = 0
    sums: dict[str, Tensor] = field(default_factory=dict)  # this epoch's figures, kept on the device
    history: dict[str, list[float]] = field(default_factory=lambda: {"loss": [], "accuracy": [], "lr": []})
    validation: dict[int, float] = field(default_factory=dict)  # accuracy by epoch
    best: dict[str, Tensor] = field(default_factory=dict)
    loss_scales: dict[int, float] = field(default_factory=dict)  # the lowered scale of each step that overflowed
    graphed_steps: int = 0
    images: int = 0
    cached_features: int = 0
    seconds: float = 0.0
    peak_memory: int = 0


class Training:
    """`fit` either calls `run`, or solves the problem itself and calls `solved`. `say` writes a line of the log."""

    def __init__(self, say: Callable[[str], None]) -> None:
        self.say, self.progress, self.final_epoch = say, Progress(), 0

    def run(self) -> None:
        """Takes every step, from the last checkpoint on."""
        raise NotImplementedError

    def solved(self, images: int, **figures: float) -> None:
        """Records a fit to that many images. `figures`, such as `loss` and searched values, go in the history."""
        self.progress.history.update({name: [value] for name, value in figures.items()})
        self.progress.images, self.final_epoch = images, 1
