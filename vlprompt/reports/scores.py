"""What a report knows of each run."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

ZERO_SHOT = "ZeroshotCLIP"
BACKBONE, INIT = "MODEL.BACKBONE.NAME", "MODEL.INIT_WEIGHTS"
# Settings that give a run its place in a table, and so are not among those that tell rows apart.
PLACING = {"SEED", "DATASET.NAME", "DATASET.NUM_SHOTS", "DATASET.SUBSAMPLE_CLASSES", "TRAINER.NAME"}

Facts = dict[str, Any]  # with hashable values; a key that is absent is unknown


@dataclass(eq=False)
class Score:
    """One run on one choice of images. With no `metrics`, a run that has not finished."""

    folder: Path
    protocol: str
    dataset: str
    shots: int
    trainer: str
    recipe: str
    seed: int
    scoring: str = "test"  # `test` or `val`, with `_first<n>` for a subset
    variant: str = ""
    tag: str = ""
    pretrained_on: tuple[str, ...] = ()
    given: tuple[str, ...] = ()  # what the method gets beyond the few shots
    foreign: bool = False  # read from another codebase's log

    settings: Facts = field(default_factory=dict)
    overridden: frozenset[str] = frozenset()  # the settings in which the command departed from its recipe
    varying: frozenset[str] | None = None  # the settings that the recipe changes by dataset or shots, if known
    identity: Facts = field(default_factory=dict)  # code, edited, engine, init, and `<role> weights`
    data: Facts = field(default_factory=dict)  # dataset, `images <metric>` and `count <metric>`
    model: str = ""  # equal for copies of one training

    metrics: dict[str, float] = field(default_factory=dict)
    zero_shot: dict[str, float] = field(default_factory=dict)
    not_counted: int = 0  # training images that were found among the scored ones
    training_images: int | None = None
    collapsed: bool = False
    evaluations: dict[str, str] = field(default_factory=dict)
    results: dict[str, Any] = field(default_factory=dict)  # results.json, for costs and losses
    sources: tuple[Path, ...] = ()  # the runs that gave the metrics; none for a zero-shot score taken from a run

    @property
    def seedless(self) -> bool:
        """Whether it would be the same at any seed."""
        return self.trainer in (ZERO_SHOT, "ZeroshotCLIP2") and self.scoring.startswith("test")


class LeftOut(NamedTuple):
    path: Path
    reason: str


def only_trains(key: str) -> bool:
    """Whether a setting has no effect on how given prompts are scored."""
    return key.startswith(("OPTIM.", "DATALOADER.", "TRAIN.", "TEST.FINAL", "INPUT.TRANSF", "INPUT.RRC", "INPUT.VIEWS"))


def shown(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.12g}"
    return str(list(value) if isinstance(value, tuple) else value)
