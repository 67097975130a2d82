"""One run, from its settings to results.json. Each stage is skipped if the run's folder already holds its outcome."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import cached_property
from typing import Any

from yacs.config import CfgNode

from vlprompt import files
from vlprompt.data.base import DatasetBase
from vlprompt.errors import UserError
from vlprompt.evaluate.classifier import MethodClassifier
from vlprompt.evaluate.metrics import accuracy
from vlprompt.evaluate.scoring import ImageSet, predict
from vlprompt.interop.checkpoints import holds_checkpoints, read_prompts
from vlprompt.interrupts import terminable
from vlprompt.model.catalog import look_up
from vlprompt.model.method import Method
from vlprompt.registry import TRAINER_REGISTRY
from vlprompt.runs import results
from vlprompt.runs.evaluations import Evaluations
from vlprompt.runs.identity import identity_of, model_digest
from vlprompt.runs.protocols import protocol_named
from vlprompt.settings import schema
from vlprompt.settings.build import build_dataset, build_method
from vlprompt.settings.resolution import training_settings
from vlprompt.storage.folder import RunFolder
from vlprompt.storage.log import Log
from vlprompt.storage.prompt_file import PromptFile
from vlprompt.storage.tensor_file import Damaged
from vlprompt.train.loop import Loop
from vlprompt.train.trainer import Trainer
from vlprompt.world import get_world

Record = dict[str, Any]


class Run:
    """
    about: how a grid chose the settings, for the results.
    loaded: prompts from elsewhere, to be scored as they are.
    dataset: in place of the one that the settings name.
    """

    def __init__(
        self,
        cfg: CfgNode,
        about: Mapping[str, Any] | None = None,
        loaded: PromptFile | None = None,
        dataset: DatasetBase | None = None,
    ) -> None:
        self.cfg, self.about, self.loaded = cfg, about or {}, loaded
        self.protocol, self.folder = protocol_named(cfg.PROTOCOL), RunFolder(cfg.OUTPUT_DIR)
        self.protocol.check(cfg)
        self.trainer: Trainer = TRAINER_REGISTRY.get(cfg.TRAINER.NAME)(cfg)
        self.dataset, self.world = dataset or build_dataset(cfg), get_world(cfg.DEVICE)
        self.trained: PromptFile | None = None  # this run's own prompts, once it has them

    @cached_property
    def start(self) -> PromptFile | None:
        """The prompts that it scores or starts from, if they come from a file."""
        init = self.cfg.MODEL.INIT_WEIGHTS
        return self.loaded or (read_prompts(init) if init else None)

    @cached_property
    def model(self) -> Method:
        """Built on first use, since a run that is finished needs none."""
        model = build_method(self.cfg, (self.loaded and self.loaded.classes) or self.dataset.classes)
        if prompts := self.trained or self.start:
            prompts.load_into(model)
        return model

    def image_sets(self) -> dict[str, ImageSet]:
        """What it scores, by the name of each set's metric."""
        options = self.cfg.TEST
        datasets = {} if options.NO_TEST else self.protocol.scored(self.cfg, self.dataset)
        return {name: ImageSet(dataset, options.SPLIT, options.MAX_PER_CLASS) for name, dataset in datasets.items()}

    def train_and_score(self, *, force: bool = False) -> Record:
        """With `force`, a run that is out of date is done again."""
        sets, identity = self.image_sets(), identity_of(self.cfg, self.dataset)
        log = Log(self.folder.log, silent=not self.world.is_writer)
        self._validation_images()
        with self._working():
            finished = self.world.on_writer(lambda: self._admit(identity, force))
            record, self.trained = finished or self._train(sets, log)
            return self._score(sets, self.trained, record, log)

    def score(self) -> Record:
        """Scores with no training. In a folder that holds a training run, it only adds to `eval/`."""
        prompts, folder = self.trained or self.start, self.folder
        if prompts is None and self.trainer.learns:
            raise UserError(f"{self.cfg.TRAINER.NAME} has no trained prompts to score. Pass --model-dir.")
        if not (sets := self.image_sets()):
            raise UserError("TEST.NO_TEST leaves nothing to do.")
        with self._working():
            guest = self.world.on_writer(lambda: folder.holds_training or holds_checkpoints(folder.path))
            log = Log(None if guest else folder.log, silent=not self.world.is_writer)
            record = results.model_record(self.cfg, self.model, self.start)
            return self._score(sets, prompts or PromptFile({}), record, log, guest=guest)

    def fit(self, folder: RunFolder | None, log: Log) -> tuple[Record, PromptFile]:
        """Trains the model, with checkpoints in `folder`. Returns the training's record, and the prompts."""
        if not self.trainer.learns:
            return results.model_record(self.cfg, self.model, self.start), self._prompts(0)
        validation = self._validation_images()

        def validate() -> float:
            assert validation is not None
            classifier = MethodClassifier(self.cfg, self.model, self.dataset.classes, photos=self.dataset.photos)
            return accuracy(validation.labels, predict(classifier, validation, self.world))

        loop = Loop(self.trainer.setup(self.model, self.dataset), folder, log, validate, self._prompts)
        loop.fit()
        record = results.model_record(self.cfg, self.model, self.start)
        return record | results.training_record(self.cfg, loop, self.dataset), self._prompts(loop.final_epoch)

    def _validation_images(self) -> ImageSet | None:
        options = self.cfg.TEST
        if options.FINAL_MODEL != "best_val" and not self.cfg.TRAIN.VAL_FREQ:
            return None
        return ImageSet(self.dataset, "val", options.MAX_PER_CLASS if options.SPLIT == "val" else 0)

    def _prompts(self, epoch: int) -> PromptFile:
        options, stages = self.cfg.DATASET, list(self.start.trained_on) if self.start else []
        if epoch:
            this = {"dataset": self.dataset.name, "classes": options.SUBSAMPLE_CLASSES, "shots": options.NUM_SHOTS}
            stages.append({**this, "trainer": self.cfg.TRAINER.NAME})
        return PromptFile.of(self.cfg, self.model, self.dataset.given_names, epoch, stages)

    @contextmanager
    def _working(self) -> Iterator[None]:
        with ExitStack() as stack, terminable():
            self.world.on_writer(lambda: stack.enter_context(self.folder.locked()))
            yield

    def _admit(self, identity: Record, force: bool) -> tuple[Record, PromptFile] | None:
        """Takes the folder for this run, and returns its training if that has ended."""
        folder, resume = self.folder, self.cfg.RESUME
        for used in filter(None, (folder.path, resume)):
            if holds_checkpoints(used):
                raise UserError(
                    f"{used} holds a run of the original code, which cannot be resumed. "
                    "Use another folder; MODEL.INIT_WEIGHTS starts from its prompts."
                )
        if resume and (differences := RunFolder(resume).differences(identity)):
            raise UserError(f"Cannot resume from {resume}: {'; '.join(differences)}.")
        folder.admit(identity, force=force)
        record = files.read_record(folder.training)
        try:
            return (record, read_prompts(folder.prompts)) if record and folder.prompts.exists() else None
        except Damaged as error:
            raise UserError(f"{error} Restore it, or delete it to train again.") from None

    def _train(self, sets: dict[str, ImageSet], log: Log) -> tuple[Record, PromptFile]:
        teacher = look_up(name).label if (name := self.trainer.teacher_name()) else "none"
        model, dataset, folder = self.model, self.dataset, self.folder
        for images in sets.values():  # a class that cannot be scored stops the run before its training, not after
            model.tokenize(images.dataset.classes)
        self._write_config()
        log(f"{self.cfg.TRAINER.NAME} on {dataset.name}, {model.clip.name}, {self.world.device}, in {folder.path}")
        if self.trainer.learns:
            start = f"the file {self.start.path}" if self.start else model.start
            phrase = f" {model.cfg.get('CTX_INIT', '')!r}" if start == "phrase" else ""
            log(f"{len(dataset.train_x):,} training images of {dataset.num_classes:,} classes; teacher: {teacher}")
            log(f"Prompts start from: {start}{phrase}")
            log(f"Tokens: {model.clip.tokenizer.describe(model.tokenize(model.classes))}")
        record, prompts = self.fit(folder, log)
        if self.world.is_writer:
            files.write_json(folder.training, record)
            prompts.save(folder.prompts)
        return record, prompts

    def _write_config(self) -> None:
        kept = training_settings(self.cfg).keys() | schema.RUNNING
        settings = {key: value for key, value in schema.flatten(self.cfg) if key in kept}
        if self.world.is_writer:
            files.write(self.folder.config, schema.to_node(settings).dump(allow_unicode=True))

    def _score(
        self, sets: dict[str, ImageSet], prompts: PromptFile, record: Record, log: Log, *, guest: bool = False
    ) -> Record:
        """A `guest` is in another run's folder, and leaves that run's files alone."""
        cfg, folder, writes = self.cfg, self.folder, self.world.is_writer and not guest
        model = model_digest(cfg, prompts)
        evaluations = Evaluations(cfg, folder, lambda: self.model, model, f"_{model[:8]}" if guest else "")
        scores = {metric: evaluations.of(images) for metric, images in sets.items()}
        latest = results.scoring_record(cfg, scores, trained_here=self.trainer.learns and not self.loaded)

        before = (writes and files.read_record(folder.results)) or {}
        scorings = before["scorings"] if before.get("model") == model else None
        if scorings is not None and (not scores or latest.items() <= before.items()):
            summary = before
            print(f"Already finished: {folder.path}\n{results.describe(summary)}")
        else:
            scorings = (scorings or {}) | ({results.scoring_name(latest): latest} if scores else {})
            summary = results.heading(cfg, self.dataset) | {"model": model, **self.about, **record, **latest}
            summary["scorings"] = scorings
            first = next(iter(scores.values()), {})
            log.result(first, results.title(latest), trained=bool(self.trained), per_class=cfg.TEST.PER_CLASS_RESULT)
            log(results.describe(summary))
            if writes:
                self._write_config()
                files.write_json(folder.results, summary)
        if writes:
            folder.checkpoint.unlink(missing_ok=True)
            folder.error.unlink(missing_ok=True)
        return summary
