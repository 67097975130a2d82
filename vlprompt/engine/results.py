"""What results.json says, and how it is printed."""

import os
import platform
from importlib.metadata import version
from statistics import harmonic_mean
from typing import TYPE_CHECKING, Any

import torch
from PIL import features
from tabulate import tabulate

from vlprompt import __version__
from vlprompt.engine.loop import Training
from vlprompt.engine.settings import by_content, training_settings

if TYPE_CHECKING:
    from vlprompt.engine.trainer import Trainer

MOST_LISTED_IMAGES = 1_000_000


def heading(trainer: "Trainer") -> dict[str, Any]:
    cfg = trainer.cfg
    return {
        "trainer": type(trainer).__name__,
        "dataset": trainer.dataset.name,
        "protocol": cfg.PROTOCOL or "train",
        "seed": cfg.SEED,
        "shots": cfg.DATASET.NUM_SHOTS,
        "backbone": cfg.MODEL.BACKBONE.NAME,
        "code": trainer.code,
        "settings": by_content(training_settings(cfg)),
    }


def training_record(trainer: "Trainer", training: Training | None) -> dict[str, Any]:
    """What only the process that trained can know. `training` is None if nothing was learned."""
    model, dataset = trainer.model, trainer.dataset
    start = trainer.loaded or trainer.init
    record = {
        "init": str(start.path) if start else model.start if trainer.learns else "",
        "pretrained_on": [stage["dataset"] for stage in start.trained_on] if start else [],
        "init_recipe": start.recipe() if start else "",
        "learned_parameters": sum(p.numel() for p in model.parameters() if p.requires_grad),
        "train_loss": [],
        "train_accuracy": [],
        "train_images": [],
    }
    if training:
        progress, items = training.progress, dataset.train_x
        record |= {
            "train_loss": progress.history["loss"],
            "train_accuracy": progress.history["accuracy"],
            "history": progress.history,
            "val_accuracy": progress.validation,
            "final_epoch": training.final_epoch,
            "train_images": [dataset.relative(item) for item in items] if len(items) <= MOST_LISTED_IMAGES else None,
            "train_steps": progress.step,
            "train_views": progress.images,
            "train_seconds": progress.seconds,
            "cached_features": progress.cached_features,
            "peak_memory": progress.peak_memory,
            "compiled": trainer.cfg.TRAIN.COMPILE,
        }
    return record | environment(trainer)


def environment(trainer: "Trainer") -> dict[str, Any]:
    device, turbo = trainer.device, features.version("libjpeg_turbo")
    return {
        "versions": {
            "vlprompt": __version__,
            "python": platform.python_version(),
            **{package: version(package) for package in ("torch", "torchvision", "open_clip_torch", "pillow")},
            "jpeg_decoder": f"libjpeg-turbo {turbo}" if turbo else f"libjpeg {features.version('jpg')}",
        },
        "hardware": {
            "device": torch.cuda.get_device_name(device) if device.type == "cuda" else device.type,
            "machine": platform.machine(),
            "cores": os.cpu_count(),
            "threads": torch.get_num_threads(),
            "processes": trainer.world.size,
            "precision": "fp16" if trainer.half else "fp32",
        },
    }


def scoring_record(trainer: "Trainer", scores: dict[str, dict[str, Any]]) -> dict[str, Any]:
    """From each metric's evaluation. The first is on the classes that the run trained on."""

    def metrics(field: str) -> dict[str, float]:
        values = {name: score[field] for name, score in scores.items() if field in score}
        return values | ({"h": float(harmonic_mean([values["base"], values["new"]]))} if "new" in values else {})

    own, options = next(iter(scores.values()), {}), trainer.cfg.TEST
    trained_here = trainer.learns and trainer.loaded is None
    return {
        "split": options.SPLIT,
        "max_per_class": options.MAX_PER_CLASS,
        "subset": any(score["subset"] for score in scores.values()),
        "metrics": metrics("accuracy"),
        "zero_shot": metrics("zero_shot"),
        "collapsed": trained_here and own.get("accuracy", 0) < own.get("zero_shot", 0),
        "counts": {name: score["total"] for name, score in scores.items()},
        "evaluations": {name: score["name"] for name, score in scores.items()},
        "eval_seconds": sum(score["seconds"] for score in scores.values()),
    }


def scoring_name(record: dict[str, Any]) -> str:
    return record["split"] + (f"_first{record['max_per_class']}" if record["subset"] else "")


def describe(results: dict[str, Any]) -> str:
    """The run's figures beside zero-shot."""
    if not results["metrics"]:
        return "Nothing was scored."
    rows = {"zero-shot": results["zero_shot"], results["trainer"]: results["metrics"]}
    table = [{"": name, **{"H" if k == "h" else k: v for k, v in row.items()}} for name, row in rows.items() if row]
    images = f"first {results['max_per_class']} a class: a subset of the " if results["subset"] else ""
    notes = [f"{results['dataset']}, seed {results['seed']}, {results['backbone']}, {images}{results['split']} images"]
    if results["pretrained_on"]:
        notes.append(f"The prompts were trained before on: {', '.join(results['pretrained_on'])}.")
    if results["collapsed"]:
        notes.append("COLLAPSED: this run ends below zero-shot on its own training classes.")
    return "\n".join([notes[0], tabulate(table, headers="keys", floatfmt=".2f"), *notes[1:]])
