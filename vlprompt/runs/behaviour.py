"""
The probes of training and scoring: see model/behaviour.py.

`python -m vlprompt.runs.behaviour` prints `behaviour.json` for the code as it is.
"""

import json
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import cast

import torch
from torch import Tensor
from yacs.config import CfgNode

from vlprompt import files
from vlprompt.classes import Classes
from vlprompt.data import sentences
from vlprompt.data.base import DatasetBase, Datum, Splits
from vlprompt.data.transforms import RANDOM_STEPS, View
from vlprompt.evaluate import metrics
from vlprompt.model.backbone import CPU, Backbone
from vlprompt.model.behaviour import CLASSES, IMAGE, WIDTH, Probe, for_features, measure, noise, tiny_backbone
from vlprompt.model.behaviour_of_methods import for_predicting
from vlprompt.model.context import start_of_phrase, whole_phrase
from vlprompt.model.contrast import LocalContrast
from vlprompt.model.features import Features
from vlprompt.model.method import Batch, Method
from vlprompt.model.prompts import DeepPrompts, Prompts, random_prompts
from vlprompt.model.tokens import Piece
from vlprompt.runs.protocols import BaseToNew
from vlprompt.settings import schema
from vlprompt.storage.prompt_file import PromptFile
from vlprompt.train.batches import Batches
from vlprompt.train.loop import Loop
from vlprompt.train.optimization import scheduled_rate
from vlprompt.train.trainer import Trainer
from vlprompt.world import World


def for_scoring() -> dict[str, Probe]:
    return {**for_predicting(), "sentences": _sentences, "metrics": _metrics}


def for_training(trainer: Trainer) -> dict[str, Probe]:
    """Only the parts that the run goes through, so that a change elsewhere leaves it valid."""
    probes = for_scoring()
    if trainer.learns:
        names = ["batches", "losses", "schedule", f"training with {trainer.cfg.OPTIM.NAME}"]
        if type(trainer).local_contrast is not Trainer.local_contrast:
            names.append("sampled classes")
        probes |= for_features(trainer.cfg.INPUT.TRANSFORMS) | {name: TRAINING[name] for name in names}
    return probes


class _Module(Method):
    def __init__(self, cfg: CfgNode, clip: Backbone, classes: Classes) -> None:
        super().__init__(cfg, clip, classes)
        start, self.before_name, _ = start_of_phrase(clip, "a photo of a", 2)
        self.text, self.vision = DeepPrompts(start, 2), DeepPrompts(random_prompts(2, WIDTH), 2)

    def sentences(self, classes: Classes) -> list[list[Piece]]:
        return [[*self.before_name, name] for name in classes.words]

    def text_prompts(self) -> Prompts:
        return self.text()

    def image_prompts(self) -> Prompts:
        return self.vision()

    def loss(self, batch: Batch) -> dict[str, Tensor]:
        teacher_logits = batch.class_ids.float().expand_as(batch.logits)
        return {"cross_entropy": batch.cross_entropy(), "divergence": batch.divergence(teacher_logits, 2.0)}


class _Probe(Trainer):
    def prepare(self) -> None:
        pass

    def local_contrast(self) -> LocalContrast | None:
        return LocalContrast(3, 10) if self.settings.SAMPLED else None


class _Images(DatasetBase):
    def read(self) -> Splits:
        rows = [Datum(IMAGE, label, classname=CLASSES.names[label]) for label in (0, 0, 2, 0, 1, 3)]
        return Splits(rows[:5], [], rows)


def _settings(changes: dict[str, object]) -> CfgNode:
    """Large enough rates and decays for three epochs to show them."""
    fixed = {"TRAINER.NAME": "Probe", "TRAINER.PROBE.PREC": "fp32", "DEVICE": "cpu", "DATALOADER.NUM_WORKERS": 0}
    fixed |= {"SEED": 1, "INPUT.TRANSFORMS": (), "INPUT.VIEWS": 0, "TEST.FINAL_MODEL": "last_step"}
    batches = {"TRAIN_X.BATCH_SIZE": 4, "TRAIN_X.DROP_LAST": True, "K_TRANSFORMS": 2}
    optimiser: dict[str, object] = {
        "LR": 0.02,
        "MOMENTUM": 0.9,
        "WEIGHT_DECAY": 0.5,
        "CLIP_GRAD_NORM": 2.0,
        "MAX_EPOCH": 3,
    }
    optimiser |= {"LR_SCHEDULER": "cosine", "WARMUP_EPOCH": 1, "WARMUP_TYPE": "constant", "WARMUP_CONS_LR": 0.01}
    given = dict(schema.flatten({"DATALOADER": batches, "OPTIM": optimiser}))
    return schema.to_node({**schema.TRAINING, **schema.RUNNING, **fixed, **given, **changes})


def _training(optimiser: str, *, sampled: bool = False) -> Iterator[Tensor]:
    cfg = _settings({"OPTIM.NAME": optimiser, "TRAINER.PROBE.SAMPLED": sampled})
    trainer = _Probe(cfg)
    model = _Module(trainer.settings, tiny_backbone(), CLASSES)
    trainer.setup(model, _Images(cfg), World("cpu", alone=True))
    loop = Loop(trainer, None, lambda line: None, float, lambda epoch: PromptFile({}))
    loop.run()
    yield from (torch.tensor(loop.progress.history[name]) for name in ("cross_entropy", "divergence"))
    yield torch.cat([tensor.flatten() for tensor in model.learned().values()])


def _losses() -> Iterator[Tensor]:
    logits, teacher_logits, offsets = 3 * noise(3, 2, 4)
    batch = Batch(logits, logits, logits, logits.argmax(-1), logits, torch.arange(4), offsets / 3)
    yield from (batch.cross_entropy(), batch.divergence(teacher_logits), batch.divergence(teacher_logits, 3.0))


def _schedule() -> Iterator[Tensor]:
    for scheduler, warmup in (("cosine", "constant"), ("constant", "linear")):
        changes = {"LR_SCHEDULER": scheduler, "WARMUP_TYPE": warmup, "WARMUP_EPOCH": 2, "WARMUP_MIN_LR": 0.003}
        options = _settings({f"OPTIM.{key}": value for key, value in changes.items()}).OPTIM
        yield torch.tensor([scheduled_rate(options, epoch) for epoch in range(5)])


class _Seeds:
    """A tower whose feature of a view is made of its seed."""

    device = CPU

    def of(self, views: Sequence[View], by_image: bool = False) -> Tensor:
        return torch.tensor([view.seed % 1000 for view in views])

    def by_block(self, blocks: Iterable[Sequence[View]]) -> Iterator[Tensor]:
        return map(self.of, blocks)


def _batches() -> Iterator[Tensor]:
    for views, drop_last in ((0, True), (2, False)):
        changes = {"INPUT.VIEWS": views, "DATALOADER.TRAIN_X.DROP_LAST": drop_last}
        cfg = _settings({"INPUT.TRANSFORMS": ("random_flip",), "DATALOADER.TRAIN_X.BATCH_SIZE": 2, **changes})
        plan = Batches(_Images(cfg), cfg, World("cpu", alone=True))
        yield torch.cat([_Seeds().of(plan.views(step)) for step in range(8)])
        yield torch.cat(list(plan.features(cast(Features, _Seeds()), range(1, 8))))


def _sentences() -> Iterator[Tensor]:
    names = ("dataset", "bare", "clip7", "clip60", "clip80", "ensemble")
    texts = [sentences.named_templates(name, CLASSES) for name in names]
    texts.append([sentences.with_attribute("sea_lake", attribute) for attribute in ("waves", "is blue", "a shore")])
    yield torch.tensor(list(bytes.fromhex(files.digest(texts))))
    for start in (start_of_phrase, whole_phrase):
        yield torch.cat([start(tiny_backbone(), "a photo_of a", n).vectors for n in (2, 4, 5)])


def _metrics() -> Iterator[Tensor]:
    summary = metrics.summary([0, 0, 1, 1, 1, 3], [0, 1, 1, 1, 2, 0], 4)
    yield torch.tensor([summary["accuracy"], summary["macro_f1"], BaseToNew().metrics({"base": 80, "new": 30})["h"]])


TRAINING: dict[str, Probe] = {
    **{f"training with {name}": partial(_training, name) for name in schema.CHOICES["OPTIM.NAME"]},
    "sampled classes": partial(_training, "sgd", sampled=True),
    "schedule": _schedule,
    "losses": _losses,
    "batches": _batches,
}

if __name__ == "__main__":
    every = {**for_scoring(), **for_features(RANDOM_STEPS), **TRAINING}
    lines = [f" {json.dumps(name)}: {measure(every[name]).round(7).tolist()}" for name in sorted(every)]
    print("{\n" + ",\n".join(lines) + "\n}")
