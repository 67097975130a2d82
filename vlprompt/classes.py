"""A set of classes, as methods and datasets both know it."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from vlprompt.errors import UserError

MAX_CLASSES = 100_000


@dataclass(frozen=True)
class Classes:
    """Classes in label order. A class is its label, since names repeat."""

    names: tuple[str, ...]
    template: str = "a photo of a {}."
    dataset: str = ""
    wnids: tuple[str, ...] = field(default=(), compare=False, repr=False)  # WordNet ids, in the ImageNet family
    ids: tuple[int, ...] = field(default=(), compare=False, repr=False)  # labels before the dataset was cut in half

    def __len__(self) -> int:
        return len(self.names)

    @property
    def words(self) -> list[str]:
        """The names as CLIP reads them."""
        return [name.replace("_", " ") for name in self.names]

    def sentences(self, template: str | None = None) -> list[str]:
        return [(template or self.template).replace("{}", words) for words in self.words]

    def fill(self, templates: Sequence[str]) -> list[list[str]]:
        """Each class's sentence in every template."""
        return [[template.replace("{}", words) for template in templates] for words in self.words]

    def among(self, others: "Classes") -> list[int]:
        """Each class's label among `others`, or -1. Classes of different datasets are different classes."""
        if self.dataset != others.dataset:
            return [-1] * len(self)
        mine, theirs = (c.ids if self.ids and others.ids else c.names for c in (self, others))
        labels: dict[object, list[int]] = defaultdict(list)
        for label, key in enumerate(theirs):
            labels[key].append(label)
        return [labels[key].pop(0) if labels[key] else -1 for key in mine]


def check_class_count(count: int, source: object) -> None:
    if count > MAX_CLASSES:
        raise UserError(f"{source} has more classes than the limit of {MAX_CLASSES:,}.")
