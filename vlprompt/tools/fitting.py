"""Learns from a user's own images, and measures the result on images that it did not learn from."""

import os
import shutil
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from yacs.config import CfgNode

from vlprompt import files
from vlprompt.data.base import Datum, Splits
from vlprompt.data.decoding import check_readable
from vlprompt.data.own import hold_out
from vlprompt.datasets.own_images import OwnImages
from vlprompt.errors import UserError, command_line, some
from vlprompt.evaluate.classifier import OUTPUTS, MethodClassifier, zero_shot
from vlprompt.evaluate.scoring import ImageSet, classify, predict
from vlprompt.registry import TRAINER_REGISTRY
from vlprompt.runs.run import Run
from vlprompt.settings import recipes
from vlprompt.settings.resolution import OWN_IMAGES
from vlprompt.storage.folder import RunFolder
from vlprompt.storage.log import Log
from vlprompt.storage.prompt_file import PromptFile
from vlprompt.tools.copies import copy_groups
from vlprompt.tools.fitting_page import page
from vlprompt.tools.fitting_results import Fit, Mistake
from vlprompt.tools.outputs import check_output, files_named
from vlprompt.trainers.kernel_probe import KernelProbe

BACKBONE = "ViT-B-16-SigLIP2"
COMPANION = "timm:vit_small_patch14_dinov2.lvd142m"
KERNEL_PROBE = {"FAMILIARITY": True, "CROPS": False, "TEXTURE": False}
HELD_OUT = 0.25  # of each class, for methods with no leave-one-out


class _Measured(NamedTuple):
    """Images, with the labels that a method and zero-shot gave them."""

    on: str
    items: Sequence[Datum]
    said: Sequence[int]
    zero_shot: Sequence[int]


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
    report: str | os.PathLike[str] | None = None,
    seed: int = 1,
    settings: Mapping[str, Any] | None = None,
    say: Callable[[str], None] = lambda line: None,
) -> Fit:
    """
    Learns from a folder a class or a table of labels, and saves the result at `output`.

    trainer: KernelProbe by default, over SigLIP 2 and DINOv2 unless a backbone is named.
    names: readable names for the text tower, by label.
    report: where to write a page of the results.
    settings: changes, by their keys in docs/configuration.md.
    """
    given = {"DATASET.NAME": OWN_IMAGES, "DATASET.SOURCE": str(Path(source).expanduser().absolute()), "SEED": seed}
    if backbone:
        given["MODEL.BACKBONE.NAME"] = backbone
    path, page_path = (None if name is None else Path(name).expanduser() for name in (output, report))
    job = _Job(TRAINER_REGISTRY.get(trainer or "KernelProbe"), given | dict(settings or {}), names or {}, say)
    job.check_outputs([place for place in (path, page_path) if place])
    job.find_copies()
    work = path and path.with_name(f".{path.name}.fit")
    result = job.with_leave_one_out() if issubclass(job.trainer, KernelProbe) else job.with_held_out_images(work)
    if path and work:
        result.prompts.save(path)
        shutil.rmtree(work, ignore_errors=True)
    if page_path:
        files.write(page_path, page(result))
    return result


class _Job:
    """One source's images, and trainings on parts of them."""

    def __init__(self, trainer: Any, given: dict[str, Any], names: Mapping[str, str], say: Callable[[str], None]):
        if hasattr(trainer, "requests"):
            run = command_line("run", "fewshot", "--trainer", trainer.__name__, "--dataset", given["DATASET.SOURCE"])
            raise UserError(f"`fit` does not ask a generative model. Use {run}.")
        self.trainer, self.given, self.names, self.say = trainer, given, names, say
        if issubclass(trainer, KernelProbe):
            defaults: dict[str, Any] = {f"{trainer.section()}.{name}": value for name, value in KERNEL_PROBE.items()}
            if "MODEL.BACKBONE.NAME" not in given:
                defaults |= {"MODEL.BACKBONE.NAME": BACKBONE, f"{trainer.section()}.COMPANION": COMPANION}
            self.given = defaults | given
        self.cfg = self._settings({})
        whole = _Fold(self.cfg, None, names)
        self.labels = whole.given_names
        self.train, self.val, self.test = (
            [item._replace(classname=self.labels[item.label]) for item in items]
            for items in (whole.train_x, whole.val, whole.test)
        )
        self.items = [*self.train, *self.val, *self.test]
        say(f"{len(self.items):,} images of {len(self.labels):,} classes")

    def check_outputs(self, outputs: Sequence[Path]) -> None:
        if len({path.resolve() for path in outputs}) < len(outputs):
            raise UserError("The report and the prompt file need different names.")
        source = Path(self.cfg.DATASET.SOURCE)
        inputs: list[str | Path] = [source, *files_named(self.cfg), *(item.impath for item in self.items)]
        for path in outputs:
            if path.resolve().is_relative_to(source.resolve()) and path.suffix not in (".safetensors", ".html"):
                inputs.append(path)  # the folder's own tables
            check_output(path, inputs)
            files.write(probe := path.with_name(f".{path.name}.probe"), b"")  # fails now, and not after the work
            probe.unlink()

    def find_copies(self) -> None:
        try:
            self.group = dict(zip((item.impath for item in self.items), copy_groups(self.items), strict=True))
        except UserError:
            check_readable(item.impath for item in self.items)
            raise

    def with_leave_one_out(self) -> Fit:
        train = [*self.train, *self.val]
        test, uncounted = self._apart(self.test, train)
        run = self._run(Splits(train, [], test), {})
        assert isinstance(run.trainer, KernelProbe)
        run.trainer.groups = torch.tensor([self.group[item.impath] for item in train])
        prompts, left_out = self._train(run, None), run.trainer.left_out
        said, plain = left_out.scores.argmax(-1).tolist(), left_out.zero_shot.argmax(-1).tolist()
        ranked = [i for i in left_out.margins.argsort(stable=True).tolist() if left_out.measured[i]]
        suspects = self._mistakes([train[i] for i in ranked], [said[i] for i in ranked])
        if test:
            scored = classify(_classifier(run), ImageSet(run.dataset), run.world, OUTPUTS)
            plain = run.trainer.model.zero_shot(scored["image_features"].to(run.world.device)).argmax(-1).tolist()
            measured = _Measured("test", test, scored["predictions"].tolist(), plain)
        else:
            distinct = set(self._apart(train, [])[0])
            rows = [i for i in ranked if train[i] in distinct]
            measured = _Measured("left-out", *([column[i] for i in rows] for column in (train, said, plain)))
        return self._result(measured, suspects, uncounted, prompts)

    def with_held_out_images(self, work: Path | None) -> Fit:
        """`work` holds checkpoints, so that a fit that is cut short resumes."""
        everything = [*self.train, *self.val]
        (held, repeated), (test, uncounted) = self._apart(self.val, self.train), self._apart(self.test, everything)
        held = held or hold_out(self._apart(everything, [])[0], HELD_OUT, self.cfg.SEED)[1]
        if not held:
            raise UserError(f"{self.trainer.__name__} needs a second image of some class to hold out. Drop --trainer.")
        held_groups = {self.group[item.impath] for item in held}
        trial = self._run(Splits([i for i in everything if self.group[i.impath] not in held_groups], held, []), {})
        self._train(trial, work)
        measured = None if test else _measure(trial, "held-out", "val")
        final = self._run(Splits(everything, held, test), trial.trainer.tuned())
        prompts = self._train(final, work)
        return self._result(measured or _measure(final, "test", "test"), [], [*repeated, *uncounted], prompts)

    def _apart(self, items: Sequence[Datum], trained: Iterable[Datum]) -> tuple[list[Datum], list[str]]:
        """One of each image among `items` that copies none of `trained`, and the paths of those that do."""
        known = {self.group[item.impath] for item in trained}
        distinct: dict[tuple[int, int], Datum] = {}
        for item in items:
            if self.group[item.impath] not in known:
                distinct.setdefault((self.group[item.impath], item.label), item)
        return list(distinct.values()), [item.impath for item in items if self.group[item.impath] in known]

    def _settings(self, tuned: Mapping[str, Any]) -> CfgNode:
        name = self.trainer.__name__
        recipe = recipes.find(name, "fit" if "fit" in recipes.names(name) else "", "fewshot", "")
        return recipes.from_files(None, recipe, {**self.given, "TRAINER.NAME": name, "DATASET.NUM_SHOTS": -1, **tuned})

    def _run(self, splits: Splits, tuned: Mapping[str, Any]) -> Run:
        cfg = self._settings(tuned)
        return Run(cfg, dataset=_Fold(cfg, splits, self.names))

    def _train(self, run: Run, work: Path | None) -> PromptFile:
        if run.trainer.learns:
            self.say(f"Training {self.trainer.__name__} on {len(run.dataset.train_x):,} images")
        folder = RunFolder(work / files.digest(run.identity.record())) if work else None
        return run.fit(folder, Log(None, silent=True))[1]

    def _mistakes(self, items: Sequence[Datum], said: Sequence[int]) -> list[Mistake]:
        pairs = zip(items, said, strict=True)
        return [Mistake(item.impath, item.classname, self.labels[i]) for item, i in pairs if i != item.label]

    def _result(self, measured: _Measured, suspects: list[Mistake], uncounted: list[str], prompts: PromptFile) -> Fit:
        confusions = [
            Counter((item.classname, self.labels[i]) for item, i in zip(measured.items, said, strict=True))
            for said in (measured.said, measured.zero_shot)
        ]
        counts, sets = Counter(item.classname for item in (*self.train, *self.val)), defaultdict(list)
        for path, group in self.group.items():
            sets[group].append(path)
        return Fit(
            trainer=self.trainer.__name__,
            measured_on=measured.on,
            images={label: counts[label] for label in self.labels},
            confusion=confusions[0],
            zero_shot_confusion=confusions[1],
            mistakes=self._mistakes(measured.items, measured.said),
            suspects=suspects,
            copies=[paths for paths in sets.values() if len(paths) > 1],
            uncounted=uncounted,
            prompts=prompts,
        )


def _classifier(run: Run) -> MethodClassifier:
    return MethodClassifier(run.cfg, run.model, run.dataset.classes, photos=True)


def _measure(run: Run, on: str, split: str) -> _Measured:
    images = ImageSet(run.dataset, split)
    classifiers = _classifier(run), zero_shot(run.cfg, run.dataset.classes, photos=True)
    return _Measured(on, images.items, *(predict(classifier, images, run.world) for classifier in classifiers))
