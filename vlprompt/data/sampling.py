"""The papers' few-shot samples. The order of the draws is part of the protocol: see docs/protocols.md."""

import random
from collections.abc import Iterable, Sequence
from typing import Protocol, TypeVar

VALIDATION_SHOTS = 4


class Labelled(Protocol):
    @property
    def label(self) -> int: ...


T = TypeVar("T")
Item = TypeVar("Item", bound=Labelled)


def by_label(items: Iterable[Item]) -> dict[int, list[Item]]:
    """In order of first appearance."""
    groups: dict[int, list[Item]] = {}
    for item in items:
        groups.setdefault(item.label, []).append(item)
    return groups


def draw(rows: Sequence[T], shots: int, generator: random.Random) -> list[T]:
    """A class with too few rows is kept whole, and takes nothing from the generator."""
    return generator.sample(rows, shots) if len(rows) >= shots else list(rows)


def few_shot(items: Iterable[Item], shots: int, generator: random.Random) -> list[Item]:
    return [item for rows in by_label(items).values() for item in draw(rows, shots, generator)]


def first_of_each(items: Iterable[Item], most: int) -> list[Item]:
    counts: dict[int, int] = {}
    kept = []
    for item in items:
        counts[item.label] = counts.get(item.label, 0) + 1
        if counts[item.label] <= most:
            kept.append(item)
    return kept
