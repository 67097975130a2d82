"""The base Trainer: it names a method's module and defaults, and holds the parts of a run, each built on first use."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any, ClassVar

import torch
from torch import Tensor
from yacs.config import CfgNode

from vlprompt.classes import Classes
from vlprompt.data.base import DatasetBase
from vlprompt.data.loader import load_batches
from vlprompt.data.transforms import Transform
from vlprompt.engine import loop, optimization, run
from vlprompt.engine.features import Features, augmented, scoring_transform
from vlprompt.engine.fingerprint import fingerprint
from vlprompt.engine.inputs import Inputs, assemble
from vlprompt.engine.plan import Plan
from vlprompt.engine.prompt_file import PromptFile, layout_of, read_prompts
from vlprompt.engine.settings import training_settings
from vlprompt.engine.world import get_world
from vlprompt.errors import UserError
from vlprompt.model.backbone import Backbone, empty_backbone, load_backbone
from vlprompt.model.catalog import look_up
from vlprompt.model.contrast import LocalContrast
from vlprompt.model.method import Batch, Method
from vlprompt.registry import DATASET_REGISTRY, TRAINER_REGISTRY
from vlprompt.seeds import seed_of


class Trainer:
    """
    A registered subclass sets `module` and `defaults`, and may replace any method under "Hooks".

    settings: its section of the config, TRAINER.<NAME>.
    state: extra tensors and plain values, which are checkpointed with the rest.
    """

    module: ClassVar[type[Method]] = Method
    defaults: ClassVar[dict[str, Any]] = {}  # of its own section
    recipe: ClassVar[dict[str, Any]] = {}  # general settings, for a method that has no yaml file
    learns: ClassVar[bool] = True
    code: ClassVar[str] = ""

    def __init_subclass__(cls) -> None:
        cls.code = fingerprint(cls, cls.module)  # now, since the file may be edited while a grid runs what it was

    def __init__(self, cfg: CfgNode) -> None:
        self.cfg, self.settings = cfg, cfg.TRAINER[type(self).__name__.upper()]
        self.world = get_world(cfg.DEVICE)
        self.device = self.world.device
        self.half = self.device.type == "cuda" and self.settings.PREC != "fp32"
        self.state: dict[str, Any] = {}
        self.loaded: PromptFile | None = None  # prompts from elsewhere, to be scored
        self.trained: PromptFile | None = None  # this run's own, once it has them
        self.towers: dict[tuple[str, Transform], Features] = {}

    # Hooks

    def teacher_name(self) -> str:
        """A frozen backbone whose features of each training crop the loss needs."""
        return ""

    def local_contrast(self) -> LocalContrast | None:
        """How to sample each step's classes."""
        return None

    def parameter_groups(self) -> list[dict[str, Any]]:
        """torch's groups. One with an `lr` of its own keeps its ratio to OPTIM.LR through the schedule."""
        return [{"params": [p for p in self.model.parameters() if p.requires_grad]}]

    def build_optimizer(self) -> torch.optim.Optimizer:
        return optimization.build_optimizer(self.parameter_groups(), self.cfg.OPTIM)

    def total_steps(self) -> int:
        return self.cfg.OPTIM.MAX_EPOCH * self.plan.steps_per_epoch

    def learning_rate(self, step: int) -> float:
        return optimization.scheduled_rate(self.cfg.OPTIM, step // self.plan.steps_per_epoch)

    def step(self, inputs: Inputs) -> dict[str, Tensor]:
        """One update. Returns the figures to log, `loss` among them."""
        figures = self.forward(inputs)
        self.backward(figures["loss"] * inputs.share)
        self.update()
        return figures

    def end_epoch(self, epoch: int) -> None:
        """Called after each epoch, counted from 1."""

    def fit(self, training: loop.Training) -> None:
        """All of training. A method with a solver of its own replaces this."""
        training.run()

    def tuned(self) -> dict[str, Any]:
        """Settings that `fit` chose on validation images, for training again without them."""
        return {}

    # The parts of a step

    def forward(self, inputs: Inputs) -> dict[str, Tensor]:
        """The loss, its terms and the accuracy."""
        model = self.model
        images = inputs.images if inputs.images.dim() == 2 else model.image_features(inputs.images)
        classes = model.class_features(inputs.text, images if model.conditional else None)
        logits = model.logits(images, classes, seen=True)
        batch = Batch(images, classes, logits, inputs.labels, inputs.teacher_features, inputs.class_ids, inputs.offsets)
        terms = model.loss(batch)
        right = (logits.detach() + inputs.offsets.clamp(max=0)).argmax(-1) == inputs.labels
        return {"loss": torch.stack(list(terms.values())).sum(), **terms, "accuracy": 100 * right.float().mean()}

    def backward(self, loss: Tensor) -> None:
        """Leaves in each `grad` the gradient of all processes' `loss`, scaled if the towers are fp16."""
        gradients = []
        for parameter in (p for group in self.optimizer.param_groups for p in group["params"] if p.requires_grad):
            parameter.grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad.zero_()
            gradients.append(parameter.grad)
        self.scaler.scale(loss).backward()
        self.world.add_up(gradients)

    def update(self) -> None:
        self.scaler.step(self.optimizer)
        self.scaler.update()

    def inputs(self, steps: range) -> Iterator[Inputs]:
        model, plan, teacher = self.model, self.plan, self.teacher_name()
        if model.frozen_images:
            images = plan.features(self.frozen_features(training=True), steps)
        else:
            transform = augmented(self.transform(self.dataset), self.cfg.INPUT)
            images = load_batches(map(plan.views, steps), transform, self.device, self.cfg.DATALOADER.NUM_WORKERS)
        taught = plan.features(self.frozen_features(teacher, training=True), steps) if teacher else None
        return assemble(plan, steps, images, taught, model.tokenize(self.classes), self.local_contrast(), self.device)

    # The parts of a run

    @classmethod
    def section(cls) -> str:
        return f"TRAINER.{cls.__name__.upper()}"

    @cached_property
    def dataset(self) -> DatasetBase:
        if not self.cfg.DATASET.NAME:
            raise UserError("No dataset is named. Pass --dataset-config-file, or set DATASET.NAME.")
        return DATASET_REGISTRY.get(self.cfg.DATASET.NAME)(self.cfg)

    @cached_property
    def classes(self) -> Classes:
        """Those it is, or was, trained on."""
        return (self.loaded and self.loaded.classes) or self.dataset.classes

    @cached_property
    def init(self) -> PromptFile | None:
        path = self.cfg.MODEL.INIT_WEIGHTS
        return read_prompts(path) if path and self.loaded is None else None

    @cached_property
    def model(self) -> Method:
        name, private = self.cfg.MODEL.BACKBONE.NAME, self.module.changes_backbone
        if not look_up(name).on_disk():  # what cannot work is refused before a download
            self.module(self.settings, empty_backbone(name, private=private), self.classes)
        clip = load_backbone(name, self.device, half=self.half, private=private)
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed_of(self.cfg.SEED, "parameters"))
            model = self.module(self.settings, clip, self.classes).to(self.device)
        if start := self.loaded or self.trained or self.init:
            start.load_into(model)
        return model

    @cached_property
    def plan(self) -> Plan:
        return Plan(self.dataset.train_x, self.cfg, self.world.rank, self.world.size)

    @cached_property
    def optimizer(self) -> torch.optim.Optimizer:
        return self.build_optimizer()

    @cached_property
    def scaler(self) -> torch.amp.GradScaler:
        return torch.amp.GradScaler(self.device.type, enabled=self.half)

    def frozen(self, name: str = "") -> Backbone:
        """A backbone that no method changes; by default this run's."""
        return load_backbone(name or self.cfg.MODEL.BACKBONE.NAME, self.device, half=self.half)

    def transform(self, dataset: DatasetBase) -> Transform:
        return scoring_transform(self.model.clip, self.cfg.INPUT, photos=dataset.photos)

    def frozen_features(self, name: str = "", *, training: bool = False, of: DatasetBase | None = None) -> Features:
        """A frozen image tower with this run's preprocessing or, for another backbone, its own."""
        clip, dataset = self.frozen(name), of or self.dataset
        own = clip.name == self.cfg.MODEL.BACKBONE.NAME
        transform = self.transform(dataset) if own else scoring_transform(clip, photos=dataset.photos)
        transform = augmented(transform, self.cfg.INPUT) if training else transform
        workers = self.cfg.DATALOADER.NUM_WORKERS
        return self.towers.setdefault((clip.name, transform), Features(clip, transform, workers))

    def bare_prompt_file(self, epoch: int) -> PromptFile:
        """The prompts as they are now, with nothing about a dataset."""
        model = self.model
        preprocessing = scoring_transform(model.clip, self.cfg.INPUT, photos=False).describe()
        about = (type(self).__name__, model.clip.name, training_settings(self.cfg), preprocessing)
        return PromptFile(model.learned(), *about, self.classes, layout=layout_of(model), epoch=epoch)

    def prompt_file(self, epoch: int) -> PromptFile:
        options = self.cfg.DATASET
        this = {"dataset": self.dataset.name, "classes": options.SUBSAMPLE_CLASSES, "shots": options.NUM_SHOTS}
        stages = [
            *(self.init.trained_on if self.init else []),
            *[{**this, "trainer": type(self).__name__}] * bool(epoch),
        ]
        return replace(self.bare_prompt_file(epoch), labels=self.dataset.labels, trained_on=stages)

    # Dassl's interface

    def train(self) -> dict[str, Any]:
        """Trains or resumes in OUTPUT_DIR, scores, and returns the results."""
        return run.train_and_score(self)

    def load_model(self, directory: str, epoch: int | None = None) -> None:
        if directory:
            self.loaded = read_prompts(directory, epoch)
            for part in ("classes", "init", "model"):
                vars(self).pop(part, None)

    def test(self) -> float:
        """The accuracy of the prompts that were trained or loaded."""
        return next(iter(run.score_only(self)["metrics"].values()))


def build_trainer(cfg: CfgNode) -> Trainer:
    return TRAINER_REGISTRY.get(cfg.TRAINER.NAME)(cfg)
