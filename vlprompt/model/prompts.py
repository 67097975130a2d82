"""The value that tells a tower what its prompts are, and the parameters that most methods make it from."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn


class QKV(NamedTuple):
    """A layer's prompts [n, W], apart for each input of its attention. The residual stream carries `query`."""

    query: Tensor
    key: Tensor
    value: Tensor


class Prompts(NamedTuple):
    """
    input: [n, W]; for text also [G, n, W], which encodes every sentence once a group.
    deep: an entry for each layer after the first, [n, W] or QKV, that overwrites the prompts' rows at its input.
    """

    input: Tensor
    deep: Iterable[Tensor | QKV] = ()

    def deep_tensors(self, dtype: torch.dtype) -> list[Tensor]:
        """The query, key and value prompts of each deep layer in turn."""
        triples = (layer if isinstance(layer, QKV) else (layer,) * 3 for layer in self.deep)
        return [part.to(dtype) for triple in triples for part in triple]


def by_layer(first: Tensor, deep: Sequence[Tensor]) -> list[QKV]:
    """Every prompted layer's prompts, from the input layer's rows and `deep_tensors`."""
    return [QKV(first, first, first), *(QKV(*deep[i : i + 3]) for i in range(0, len(deep), 3))]


def random_prompts(*shape: int) -> Tensor:
    return 0.02 * torch.randn(shape)


class DeepPrompts(nn.Module):
    """One tower's learned prompts: `start` [n, W] at the input, and random ones down to `depth`."""

    def __init__(self, start: Tensor, depth: int) -> None:
        super().__init__()
        self.input = nn.Parameter(start)
        self.deep = nn.Parameter(random_prompts(depth - 1, *start.shape))

    def forward(self) -> Prompts:
        return Prompts(self.input, self.deep)
