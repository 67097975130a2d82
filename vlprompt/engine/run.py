"""One run from start to results.json. Each stage is skipped if its folder already holds its outcome."""

import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import yaml

from vlprompt import config, files
from vlprompt.engine import results, scoring, tensor_file
from vlprompt.engine.interrupts import terminable
from vlprompt.engine.log import Log
from vlprompt.engine.loop import Training
from vlprompt.engine.prompt_file import PromptFile, read_prompts
from vlprompt.engine.scoring import ImageSet
from vlprompt.engine.settings import by_content, changed, dataset_settings, training_settings
from vlprompt.errors import UserError
from vlprompt.model.catalog import look_up
from vlprompt.registry import DATASET_REGISTRY
from vlprompt.runs import RunFolder

if TYPE_CHECKING:
    from vlprompt.engine.trainer import Trainer

MOST_HASHED_IMAGES = 20_000  # a larger training set is known by its files' names alone


def image_sets(trainer: "Trainer") -> dict[str, ImageSet]:
    """What the run scores, by the name of its metric. Reading them finds faults in the data before any model loads."""
    cfg = trainer.cfg

    def other(changes: dict[str, Any]) -> Any:
        own = changed(cfg, changes)
        return DATASET_REGISTRY.get(own.DATASET.NAME)(own)

    datasets = {"accuracy": trainer.dataset}
    if cfg.PROTOCOL == "base2new":
        datasets = {"base": trainer.dataset, "new": other({"DATASET.SUBSAMPLE_CLASSES": "new"})}
    for target in cfg.TEST.TARGETS:
        unset = {"DATASET.SUBSAMPLE_CLASSES": "all", "DATASET.TEMPLATE": "", "DATASET.RENAME_FILE": ""}
        dataset = other({**dataset_settings(target), **unset})
        datasets[dataset.name] = dataset
    if cfg.TEST.NO_TEST or (cfg.PROTOCOL == "pretrain" and not getattr(trainer.dataset, cfg.TEST.SPLIT)):
        return {}
    sets = {name: ImageSet(dataset, cfg.TEST.SPLIT, cfg.TEST.MAX_PER_CLASS) for name, dataset in datasets.items()}
    for images in sets.values():
        _ = images.digest
    return sets


def identity(trainer: "Trainer") -> dict[str, Any]:
    """All that the run's prompts are a function of."""
    dataset, cfg = trainer.dataset, trainer.cfg
    items = dataset.train_x if trainer.learns and cfg.OPTIM.MAX_EPOCH else []
    if trainer.learns and not dataset.train_x:
        raise UserError(f"{dataset.name} has no training images. `vlprompt score` scores prompts on it.")
    if cfg.TEST.FINAL_MODEL == "best_val" or cfg.TRAIN.VAL_FREQ:
        _ = ImageSet(dataset, "val").digest
    with dataset.reading():
        contents = [files.file_digest(Path(item.impath)) for item in items if len(items) <= MOST_HASHED_IMAGES]
    data = files.digest([(dataset.relative(item), item.label) for item in items], contents, dataset.classes)
    return {"settings": by_content(training_settings(cfg)), "code": trainer.code(), "data": data}


def train_and_score(
    trainer: "Trainer", labels: Mapping[str, Any] | None = None, *, force: bool = False
) -> dict[str, Any]:
    """`labels` go into the results. With `force`, a run that is out of date is done again."""
    world, folder = trainer.world, RunFolder(trainer.cfg.OUTPUT_DIR)
    sets, wanted = image_sets(trainer), identity(trainer)
    log = Log(folder.log, silent=not world.is_writer)

    def admit() -> tuple[dict[str, Any], PromptFile] | None:
        if trainer.cfg.RESUME:
            _check_resume(RunFolder(trainer.cfg.RESUME), wanted)
        if folder.log.exists() and not folder.identity.exists() and any(folder.path.glob("*/model*.pth.tar*")):
            raise UserError(f"{folder.path} holds a run of the original code. Choose another output folder.")
        folder.admit(wanted, force=force)
        record = files.read_record(folder.training)
        return (record, read_prompts(folder.prompts)) if record and folder.prompts.exists() else None

    with _working_in(trainer, folder):
        trained = world.on_writer(admit)
        record, prompts = trained or _train(trainer, folder, sets, log)
        trainer.trained = prompts
        summary = {**_heading(trainer), **(labels or {}), **record}
        return _score(trainer, folder, sets, prompts, summary, log, stale=trained is None)


def score_only(trainer: "Trainer", labels: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """Scores the loaded prompts. In a folder that holds a training run, it adds to `eval/` and changes nothing else."""
    world, folder = trainer.world, RunFolder(trainer.cfg.OUTPUT_DIR)
    prompts = trainer.loaded or trainer.trained or trainer.init
    if prompts is None and trainer.learns:
        raise UserError(f"{type(trainer).__name__} has no trained prompts to score. Pass --model-dir.")
    sets = image_sets(trainer)
    if not sets:
        raise UserError("TEST.NO_TEST leaves nothing to do.")
    with _working_in(trainer, folder):
        guest = world.on_writer(lambda: folder.holds_training or any(folder.path.glob("*/model*.pth.tar*")))
        log = Log(None if guest else folder.log, silent=not world.is_writer)
        summary = {**_heading(trainer), **(labels or {}), **results.training_record(trainer, None)}
        return _score(trainer, folder, sets, prompts or PromptFile({}), summary, log, stale=True, guest=guest)


@contextmanager
def _working_in(trainer: "Trainer", folder: RunFolder) -> Iterator[None]:
    with ExitStack() as stack, terminable():
        trainer.world.on_writer(lambda: stack.enter_context(folder.locked()))
        yield


def _check_resume(source: RunFolder, wanted: dict[str, Any]) -> None:
    if differences := source.differences(wanted):
        raise UserError(f"Cannot resume from {source.path}: {'; '.join(differences)}.")
    if any(source.path.glob("*/model*.pth.tar*")):
        raise UserError(f"{source.path} is from the original code. Start from its prompts with MODEL.INIT_WEIGHTS.")


def _train(
    trainer: "Trainer", folder: RunFolder, sets: dict[str, ImageSet], log: Log
) -> tuple[dict[str, Any], PromptFile]:
    teacher = trainer.teacher_name() and look_up(trainer.teacher_name()).label
    model, dataset = trainer.model, trainer.dataset
    for images in sets.values():  # a class that cannot be scored stops the run before its training, not after
        model.tokenize(images.dataset.classes)
    _write_config(trainer, folder)
    log(f"{type(trainer).__name__} on {dataset.name}, {model.clip.name}, {trainer.device}, in {folder.path}")
    training = None
    if trainer.learns:
        start = f"the file {trainer.init.path}" if trainer.init else model.start
        log(
            f"{len(dataset.train_x):,} training images of {dataset.num_classes:,} classes; teacher: {teacher or 'none'}"
        )
        log(
            f"Prompts start from: {start}" + (f" {trainer.settings.get('CTX_INIT', '')!r}" if start == "phrase" else "")
        )
        log(f"Tokens: {model.clip.tokenizer.describe(model.tokenize(trainer.classes))}")
        training = Training(trainer, folder, log)
        trainer.fit(training)
        training.take_stock()
    record = results.training_record(trainer, training)
    prompts = trainer.prompt_file(training.final_epoch if training else 0)
    if trainer.world.is_writer:
        files.write_json(folder.training, record)
        prompts.save(folder.prompts)
    return record, prompts


def _write_config(trainer: "Trainer", folder: RunFolder) -> None:
    own = training_settings(trainer.cfg)
    settings = {key: value for key, value in config.flatten(trainer.cfg) if key in own or key in config.RUNNING}
    if trainer.world.is_writer:
        files.write(folder.config, yaml.safe_dump(yaml.safe_load(config.to_node(settings).dump()), allow_unicode=True))


def _heading(trainer: "Trainer") -> dict[str, Any]:
    cfg = trainer.cfg
    return {
        "trainer": type(trainer).__name__,
        "dataset": trainer.dataset.name,
        "protocol": cfg.PROTOCOL or "train",
        "seed": cfg.SEED,
        "shots": cfg.DATASET.NUM_SHOTS,
        "backbone": cfg.MODEL.BACKBONE.NAME,
        "code": trainer.code(),
        "settings": by_content(training_settings(cfg)),
    }


def _score(
    trainer: "Trainer",
    folder: RunFolder,
    sets: dict[str, ImageSet],
    prompts: PromptFile,
    summary: dict[str, Any],
    log: Log,
    *,
    stale: bool,
    guest: bool = False,
) -> dict[str, Any]:
    """`stale` says that any results in the folder are of other prompts."""
    scores = {name: _evaluate(trainer, folder, images, prompts, guest) for name, images in sets.items()}
    latest = results.scoring_record(trainer, scores)
    before = None if stale or not trainer.world.is_writer else files.read_record(folder.results)
    scorings = (before or {}).get("scorings", {}) | ({results.scoring_name(latest): latest} if scores else {})
    summary = {**summary, **latest, "scorings": scorings}
    if before is None or any(before.get(key) != value for key, value in latest.items()):
        title = f"*{latest['split']}* set" + (f", first {latest['max_per_class']} a class" if latest["subset"] else "")
        own, per_class = next(iter(scores.values()), {}), trainer.cfg.TEST.PER_CLASS_RESULT
        log.result(own, title, trained=trainer.trained is not None, per_class=per_class)
        if scores:
            log(results.describe(summary))
        if trainer.world.is_writer and not guest:
            _write_config(trainer, folder)
            files.write_json(folder.results, summary)
    elif scores:
        Log(None, silent=log.silent)(f"Already finished: {folder.path}\n{results.describe(summary)}")
    if trainer.world.is_writer and not guest:
        folder.checkpoint.unlink(missing_ok=True)
        folder.error.unlink(missing_ok=True)
    return summary


def _evaluate(
    trainer: "Trainer", folder: RunFolder, images: ImageSet, prompts: PromptFile, guest: bool
) -> dict[str, Any]:
    options, world = trainer.cfg.TEST, trainer.world
    model = scoring.model_digest(trainer, prompts)
    name = f"{images.name}_{model[:8]}" if guest else images.name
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
