"""One run from start to results.json. Each stage is skipped if its folder already holds its outcome."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from vlprompt import config, files
from vlprompt.engine import results, scoring
from vlprompt.engine.evaluation import evaluate, image_sets
from vlprompt.engine.interrupts import terminable
from vlprompt.engine.log import Log
from vlprompt.engine.loop import Training
from vlprompt.engine.prompt_file import PromptFile, read_prompts
from vlprompt.engine.scoring import ImageSet
from vlprompt.engine.settings import by_content, training_settings
from vlprompt.engine.tensor_file import Damaged
from vlprompt.errors import UserError
from vlprompt.model.catalog import look_up
from vlprompt.runs import RunFolder

if TYPE_CHECKING:
    from vlprompt.engine.trainer import Trainer

Record = dict[str, Any]
MOST_HASHED_IMAGES = 20_000  # a larger training set is known by its files' names alone


def identity(trainer: "Trainer") -> Record:
    """All that the run's prompts are a function of."""
    dataset, cfg = trainer.dataset, trainer.cfg
    if trainer.learns and not dataset.train_x:
        raise UserError(f"{dataset.name} has no training images. Expected: {dataset.layout()}. {dataset.how_to_get()}")
    if cfg.TEST.FINAL_MODEL == "best_val" or cfg.TRAIN.VAL_FREQ:
        _ = ImageSet(dataset, "val").digest
    items = dataset.train_x if trainer.learns and cfg.OPTIM.MAX_EPOCH else []
    with dataset.reading():
        contents = [files.file_digest(Path(item.impath)) for item in items if len(items) <= MOST_HASHED_IMAGES]
    data = files.digest([(dataset.relative(item), item.label) for item in items], contents, dataset.classes)
    return {"settings": by_content(training_settings(cfg)), "code": trainer.code, "data": data}


def train_and_score(trainer: "Trainer", labels: Mapping[str, Any] | None = None, *, force: bool = False) -> Record:
    """`labels` go into the results. With `force`, a run that is out of date is done again."""
    world, folder = trainer.world, RunFolder(trainer.cfg.OUTPUT_DIR)
    sets, wanted = image_sets(trainer), identity(trainer)
    log = Log(folder.log, silent=not world.is_writer)
    with _working_in(trainer, folder):
        trained = world.on_writer(lambda: _admit(folder, wanted, trainer.cfg.RESUME, force))
        record, trainer.trained = trained or _train(trainer, folder, sets, log)
        return _score(trainer, folder, sets, trainer.trained, {**(labels or {}), **record}, log)


def score_only(trainer: "Trainer", labels: Mapping[str, Any] | None = None) -> Record:
    """Scores the loaded prompts. In a folder that holds a training run, it adds to `eval/` and changes nothing else."""
    world, folder = trainer.world, RunFolder(trainer.cfg.OUTPUT_DIR)
    prompts = trainer.loaded or trainer.trained or trainer.init
    if prompts is None and trainer.learns:
        raise UserError(f"{type(trainer).__name__} has no trained prompts to score. Pass --model-dir.")
    sets = image_sets(trainer)
    if not sets:
        raise UserError("TEST.NO_TEST leaves nothing to do.")
    with _working_in(trainer, folder):
        guest = world.on_writer(lambda: folder.holds_training or folder.holds_originals)
        log = Log(None if guest else folder.log, silent=not world.is_writer)
        record = {**(labels or {}), **results.training_record(trainer, None)}
        return _score(trainer, folder, sets, prompts or PromptFile({}), record, log, guest=guest)


@contextmanager
def _working_in(trainer: "Trainer", folder: RunFolder) -> Iterator[None]:
    with ExitStack() as stack, terminable():
        trainer.world.on_writer(lambda: stack.enter_context(folder.locked()))
        yield


def _admit(folder: RunFolder, wanted: Record, resume: str, force: bool) -> tuple[Record, PromptFile] | None:
    """Takes the folder for this run, and returns its training if that has ended."""
    for used in (folder, *([RunFolder(resume)] if resume else [])):
        if used.holds_originals:
            raise UserError(
                f"{used.path} holds a run of the original code, which cannot be resumed. "
                "Use another folder; MODEL.INIT_WEIGHTS starts from its prompts."
            )
    if resume and (differences := RunFolder(resume).differences(wanted)):
        raise UserError(f"Cannot resume from {resume}: {'; '.join(differences)}.")
    folder.admit(wanted, force=force)
    record = files.read_record(folder.training)
    try:
        return (record, read_prompts(folder.prompts)) if record and folder.prompts.exists() else None
    except Damaged as error:
        raise UserError(f"{error} Restore it, or delete it to train again.") from None


def _train(trainer: "Trainer", folder: RunFolder, sets: dict[str, ImageSet], log: Log) -> tuple[Record, PromptFile]:
    teacher = look_up(trainer.teacher_name()).label if trainer.teacher_name() else "none"
    model, dataset, training = trainer.model, trainer.dataset, None
    for images in sets.values():  # a class that cannot be scored stops the run before its training, not after
        model.tokenize(images.dataset.classes)
    _write_config(trainer, folder)
    log(f"{type(trainer).__name__} on {dataset.name}, {model.clip.name}, {trainer.device}, in {folder.path}")
    if trainer.learns:
        start = f"the file {trainer.init.path}" if trainer.init else model.start
        phrase = f" {trainer.settings.get('CTX_INIT', '')!r}" if start == "phrase" else ""
        log(f"{len(dataset.train_x):,} training images of {dataset.num_classes:,} classes; teacher: {teacher}")
        log(f"Prompts start from: {start}{phrase}")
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
        files.write(folder.config, config.to_node(settings).dump(allow_unicode=True))


def _score(
    trainer: "Trainer",
    folder: RunFolder,
    sets: dict[str, ImageSet],
    prompts: PromptFile,
    record: Record,
    log: Log,
    *,
    guest: bool = False,
) -> Record:
    """A `guest` is in another run's folder, and leaves that run's files alone."""
    model, writes = scoring.model_digest(trainer, prompts), trainer.world.is_writer and not guest
    suffix = f"_{model[:8]}" if guest else ""
    scores = {name: evaluate(trainer, images, folder, images.name + suffix, model) for name, images in sets.items()}
    latest = results.scoring_record(trainer, scores)
    before = (writes and files.read_record(folder.results)) or {}
    before = before if before.get("model") == model else {}
    scorings = before.get("scorings", {}) | ({results.scoring_name(latest): latest} if scores else {})
    summary = {**results.heading(trainer), "model": model, **record, **latest, "scorings": scorings}
    if before and (not scores or latest.items() <= before.items()):
        summary = before
        print(f"Already finished: {folder.path}\n{results.describe(summary)}")
    else:
        title = f"*{latest['split']}* set" + (f", first {latest['max_per_class']} a class" if latest["subset"] else "")
        own, per_class = next(iter(scores.values()), {}), trainer.cfg.TEST.PER_CLASS_RESULT
        log.result(own, title, trained=trainer.trained is not None, per_class=per_class)
        log(results.describe(summary))
        if writes:
            _write_config(trainer, folder)
            files.write_json(folder.results, summary)
    if writes:
        folder.checkpoint.unlink(missing_ok=True)
        folder.error.unlink(missing_ok=True)
    return summary
