"""The sets of images that a run scores, and the file in `eval/` that each leaves."""

import time
from typing import TYPE_CHECKING, Any

from vlprompt import files
from vlprompt.data.base import DatasetBase
from vlprompt.engine import scoring, tensor_file
from vlprompt.engine.scoring import ImageSet
from vlprompt.engine.settings import changed, dataset_settings
from vlprompt.registry import DATASET_REGISTRY
from vlprompt.runs import RunFolder

if TYPE_CHECKING:
    from vlprompt.engine.trainer import Trainer

AS_IT_COMES = {"DATASET.SUBSAMPLE_CLASSES": "all", "DATASET.TEMPLATE": "", "DATASET.RENAME_FILE": ""}


def image_sets(trainer: "Trainer") -> dict[str, ImageSet]:
    """By the name of each one's metric. Reading them finds faults in the data before any model loads."""
    cfg = trainer.cfg

    def other(changes: dict[str, Any]) -> DatasetBase:
        own = changed(cfg, changes)
        return DATASET_REGISTRY.get(own.DATASET.NAME)(own)

    datasets = {"accuracy": trainer.dataset}
    if cfg.TEST.NO_TEST or (cfg.PROTOCOL == "pretrain" and not getattr(trainer.dataset, cfg.TEST.SPLIT)):
        return {}
    if cfg.PROTOCOL == "base2new":
        datasets = {"base": trainer.dataset, "new": other({"DATASET.SUBSAMPLE_CLASSES": "new"})}
    for target in cfg.TEST.TARGETS:
        dataset = other({**dataset_settings(target), **AS_IT_COMES})
        datasets[dataset.name] = dataset
    sets = {name: ImageSet(dataset, cfg.TEST.SPLIT, cfg.TEST.MAX_PER_CLASS) for name, dataset in datasets.items()}
    for images in sets.values():
        _ = images.digest
    return sets


def evaluate(trainer: "Trainer", images: ImageSet, folder: RunFolder, name: str, model: str) -> dict[str, Any]:
    """Computes only what `eval/<name>.json` lacks for these images and this `model`, a digest."""
    options, world = trainer.cfg.TEST, trainer.world
    path, outputs_path = (folder.evaluations / f"{name}.{suffix}" for suffix in ("json", "safetensors"))
    inputs = files.digest(images.digest, model)
    stored, has_outputs = world.on_writer(lambda: (files.read_record(path), outputs_path.exists()))
    stored = stored if stored and stored["inputs"] == inputs else None
    score, began = dict(stored or {}), time.monotonic()
    if not stored or (options.SAVE_OUTPUTS and not has_outputs):
        outputs = scoring.model_outputs(trainer, images, keep=options.SAVE_OUTPUTS)
        subset = len(images.items) < len(getattr(images.dataset, images.split))
        score |= {"name": name, "inputs": inputs, "subset": subset, "seconds": time.monotonic() - began}
        score |= scoring.summary(images, outputs.predictions)
        if world.is_writer:
            outputs_path.unlink(missing_ok=True)
        if world.is_writer and options.SAVE_OUTPUTS:
            paths = [images.dataset.relative(item) for item in images.items]
            tensor_file.write(outputs_path, outputs.kept, {"images": paths, "labels": score["labels"]})
    if options.ZERO_SHOT and "zero_shot" not in score:
        score["zero_shot"] = scoring.accuracy(images.items, scoring.zero_shot_predictions(trainer, images))
    if world.is_writer and score != stored:
        files.write_json(path, score)
    return score
