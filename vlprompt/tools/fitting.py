"""Learns from a user's own images: compares methods on held-out images, and trains the best on all of them."""

import os
import shutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from scipy.stats import binomtest
from tabulate import tabulate
from yacs.config import CfgNode

from vlprompt import files
from vlprompt.data.base import Splits
from vlprompt.data.own import hold_out
from vlprompt.datasets.own_images import OwnImages
from vlprompt.errors import UserError, some
from vlprompt.evaluate.classifier import MethodClassifier, zero_shot
from vlprompt.evaluate.scoring import ImageSet, predict
from vlprompt.registry import TRAINER_REGISTRY
from vlprompt.runs.run import Run
from vlprompt.settings import recipes
from vlprompt.settings.resolution import OWN_IMAGES, resolve
from vlprompt.storage.folder import RunFolder
from vlprompt.storage.log import Log
from vlprompt.storage.prompt_file import PromptFile
from vlprompt.tools.predictor import Predictor, predictor_for

CANDIDATES = ("ZeroshotCLIP", "CoOp", "LinearProbe")  # a tie goes to the first, which carry over to new classes
HELD_OUT = 0.25


@dataclass
class Score:
    correct: int
    total: int

    @property
    def accuracy(self) -> float:
        return 100 * self.correct / self.total

    @property
    def interval(self) -> tuple[float, float]:
        """Wilson's, at 95%."""
        low, high = binomtest(self.correct, self.total).proportion_ci(method="wilson")
        return 100 * low, 100 * high

    def __str__(self) -> str:
        low, high = self.interval
        return f"{self.accuracy:.1f}% ({self.correct}/{self.total}; 95% interval {low:.1f} to {high:.1f})"


@dataclass
class Fit:
    """
    candidates: each method's score on the held-out images, trained without them.
    measured_on: `test` if the source has test images, and `held-out` if not. The fields after it are of those.
    per_class: by label, the chosen method's score and zero-shot's.
    mistakes: path, label, and what was said.
    """

    trainer: str
    candidates: dict[str, Score]
    measured_on: str
    score: Score
    zero_shot: Score
    per_class: dict[str, tuple[Score, Score]]
    mistakes: list[tuple[str, str, str]]
    prompts: PromptFile

    def predictor(self) -> Predictor:
        return predictor_for(self.prompts)

    def __str__(self) -> str:
        lines = ["On held-out images:", tabulate([(k, str(v)) for k, v in self.candidates.items()], tablefmt="plain")]
        lines += ["", f"{self.trainer} on {self.measured_on} images: {self.score}", f"Zero-shot: {self.zero_shot}"]
        if self.measured_on != "test":
            lines.append(
                "These images also made the choices, so the figure may be a little high. A test folder avoids that."
            )
        rows = [
            (label, str(own.total), *(f"{s.accuracy:.1f}" if s.total else "-" for s in (own, plain)))
            for label, (own, plain) in self.per_class.items()
        ]
        lines += ["", tabulate(rows, ["class", "images", self.trainer, "zero-shot"], disable_numparse=True)]
        if self.mistakes:
            lines += ["", tabulate(self.mistakes, ["misclassified", "label", "said"], disable_numparse=True)]
        return "\n".join(lines)


class _Fold(OwnImages):
    """The source's images, split as the fit needs them."""

    grows = True

    def __init__(self, cfg: CfgNode, splits: Splits | None, names: Mapping[str, str]) -> None:
        self.splits, self.names = splits, names
        super().__init__(cfg)

    def read(self) -> Splits:
        return self.splits or self.given()

    def renames(self, labels: list[str]) -> Mapping[str, str]:
        if unknown := sorted(self.names.keys() - labels):
            raise UserError(f"There is no class {some(unknown)} to name. The classes are {some(labels)}.")
        return self.names or super().renames(labels)


def fit(
    source: str | os.PathLike[str],
    output: str | os.PathLike[str] | None = None,
    *,
    trainer: str | None = None,
    backbone: str = "",
    names: Mapping[str, str] | None = None,
    seed: int = 1,
    settings: Mapping[str, Any] | None = None,
    say: Callable[[str], None] = lambda line: None,
) -> Fit:
    """
    Learns from a folder a class or a CSV file, and saves the result at `output`.

    trainer: one method; by default the best of zero-shot, CoOp and a linear probe.
    names: readable names for CLIP, by label.
    settings: changes, by their keys in docs/configuration.md.
    """
    given = {"DATASET.NAME": OWN_IMAGES, "DATASET.SOURCE": str(Path(source).expanduser().absolute()), "SEED": seed}
    given |= {**({"MODEL.BACKBONE.NAME": backbone} if backbone else {}), **(settings or {})}
    path = None if output is None else Path(output).expanduser()
    if path and path.is_dir():
        raise UserError(f"{path} is a folder. Name a file, such as prompts.safetensors.")
    contenders = [TRAINER_REGISTRY.get(name).__name__ for name in ([trainer] if trainer else CANDIDATES)]
    job = _Job(given, names or {}, path and path.with_name(f".{path.name}.fit"), say)
    train, val, test = job.splits
    kept, held = (train, val) if val else hold_out(train, HELD_OUT, seed)
    if not held:
        raise UserError(f"Every class of {source} has one image, so none can be held out. Add a second to one.")

    trials = {name: job.train(name, Splits(kept, held, [])) for name in contenders}
    said = {name: _predictions(run, "val") for name, (run, _) in trials.items()}
    candidates = {name: _score([item.label for item in held], guesses) for name, guesses in said.items()}
    best = max(candidates, key=lambda name: candidates[name].correct)
    final, prompts = job.train(best, Splits([*kept, *held], held, test), trials[best][0].trainer.tuned())
    if path:
        prompts.save(path)
        shutil.rmtree(job.work or "", ignore_errors=True)

    images = ImageSet(final.dataset, "test" if test else "val")
    labels, truth = final.dataset.given_names, images.labels
    own = _predictions(final, "test") if test else said[best]
    plain = predict(zero_shot(final.cfg, final.dataset.classes, photos=True), images, final.world)
    said_of = zip(images.items, own, strict=True)
    mistakes = [(item.impath, labels[item.label], labels[guess]) for item, guess in said_of if guess != item.label]
    scores = _score(truth, own), _score(truth, plain), _per_class(labels, truth, own, plain)
    return Fit(best, candidates, "test" if test else "held-out", *scores, mistakes, prompts)


class _Job:
    """Trains on subsets of one source. `work` holds checkpoints, so that a fit that is cut short resumes."""

    def __init__(self, given: dict[str, Any], names: Mapping[str, str], work: Path | None, say: Callable[[str], None]):
        self.given, self.names, self.work, self.say = given, names, work, say
        whole = _Fold(resolve([({**given, "TRAINER.NAME": CANDIDATES[0]}, "")]), None, names)
        splits = whole.train_x, whole.val, whole.test
        self.splits = Splits(*([i._replace(classname=whole.given_names[i.label]) for i in items] for items in splits))
        if work:
            work.mkdir(parents=True, exist_ok=True)  # a place that cannot be written to is found now, not at the end
        say(f"{sum(map(len, self.splits)):,} images of {whole.num_classes:,} classes")

    def train(self, name: str, splits: Splits, tuned: Mapping[str, Any] | None = None) -> tuple[Run, PromptFile]:
        recipe = recipes.find(name, "fit" if "fit" in recipes.names(name) else "", "fewshot", "")
        cfg = recipes.from_files(
            None, recipe, {**self.given, "TRAINER.NAME": name, "DATASET.NUM_SHOTS": -1, **(tuned or {})}
        )
        run = Run(cfg, dataset=_Fold(cfg, splits, self.names))
        if run.trainer.learns:
            self.say(f"Training {name} on {len(splits.train):,} images")
        folder = RunFolder(self.work / files.digest(run.identity.record())) if self.work else None
        return run, run.fit(folder, Log(None, silent=True))[1]


def _predictions(run: Run, split: str) -> list[int]:
    classifier = MethodClassifier(run.cfg, run.model, run.dataset.classes, photos=True)
    return predict(classifier, ImageSet(run.dataset, split), run.world)


def _score(truth: Sequence[int], said: Sequence[int]) -> Score:
    return Score(sum(a == b for a, b in zip(truth, said, strict=True)), len(truth))


def _per_class(labels: list[str], truth: list[int], own: list[int], plain: list[int]) -> dict[str, tuple[Score, Score]]:
    scores = {label: (Score(0, 0), Score(0, 0)) for label in labels}
    for label, *guesses in zip(truth, own, plain, strict=True):
        for score, guess in zip(scores[labels[label]], guesses, strict=True):
            score.total += 1
            score.correct += guess == label
    return scores
