"""Loss scaling for fp16 towers. A step that overflows is taken again at a lower scale, never skipped."""

import torch
from torch import Tensor

START = 1024.0  # ViT-B/16's first steps overflow from about 16,000
CUT = 4  # an overflow divides the scale by this
DOUBLING_STEPS = 1000  # after a cut, until the scale is back at its start


class LossScale:
    """Notes overflows on the device, so that no step waits to hear of one."""

    def __init__(self, device: torch.device) -> None:
        self.factor = torch.full((), START, device=device)
        self.overflowed = torch.zeros((), device=device)  # 1 from the first overflow on
        self.spoiled = torch.zeros((), device=device)  # steps since then, that one included

    def unscale(self, gradients: list[Tensor]) -> None:
        """In place. What overflowed becomes 0, so that the steps until it is noticed still compute with numbers."""
        torch._amp_foreach_non_finite_check_and_unscale_(gradients, self.overflowed, self.factor.reciprocal())
        for gradient in gradients:
            gradient.nan_to_num_(0, 0, 0)

    def count_step(self) -> None:
        self.spoiled += self.overflowed

    def spoiled_steps(self) -> int:
        """How many of the last steps must be taken again. This waits for the device."""
        return int(self.spoiled)

    def clear(self) -> None:
        self.overflowed.zero_()
        self.spoiled.zero_()


def scale_at(step: int, cuts: dict[int, float]) -> float:
    """`cuts` has the lowered scale of each step that overflowed, so a resumed run scales as an unbroken one does."""
    last = max((at for at in cuts if at <= step), default=None)
    if last is None:
        return START
    return min(START, cuts[last] * 2 ** min((step - last) // DOUBLING_STEPS, 16))


def with_cut(step: int, cuts: dict[int, float]) -> dict[int, float]:
    """`cuts` after an overflow at `step`."""
    return {at: scale for at, scale in cuts.items() if at < step} | {step: scale_at(step, cuts) / CUT}
