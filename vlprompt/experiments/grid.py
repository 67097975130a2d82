"""Does a list of runs, here or on several GPUs, and carries on past those that fail."""

import multiprocessing
import os
import traceback
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from vlprompt import files
from vlprompt.data.download import describe, download, fetch_if_automatic, missing_parts
from vlprompt.engine import run as engine
from vlprompt.engine.evaluation import image_sets
from vlprompt.engine.settings import by_content, changed, dataset_settings, training_settings
from vlprompt.engine.trainer import build_trainer
from vlprompt.engine.world import get_world
from vlprompt.errors import UserError, one_line
from vlprompt.experiments.planning import Run
from vlprompt.model.backbone import empty_backbone
from vlprompt.model.catalog import look_up
from vlprompt.registry import DATASET_REGISTRY, TRAINER_REGISTRY
from vlprompt.runs import Busy, OutOfDate, RunFolder, record_grid

FAILURES = ("refused", "crashed")


class Outcome(NamedTuple):
    folder: Path
    state: str  # done, elsewhere, refused (a fault that the user can mend) or crashed
    message: str = ""


def datasets_of(runs: Sequence[Run]) -> list[Any]:
    names = {name for run in runs for name in (run.cfg.DATASET.NAME, *run.cfg.TEST.TARGETS)}
    return sorted({DATASET_REGISTRY.get(dataset_settings(name)["DATASET.NAME"]) for name in names}, key=str)


def begin(runs: Sequence[Run], output: str) -> None:
    """Notes the plan, for `status` and `report`, and fetches small open datasets that are missing."""

    def on_writer() -> None:
        record_grid(Path(output), [run.folder for run in runs])
        for dataset in datasets_of(runs):
            fetch_if_automatic(dataset, Path(runs[0].cfg.DATASET.ROOT).expanduser())

    if "MASTER_ADDR" in os.environ:
        get_world(runs[0].cfg.DEVICE).on_writer(on_writer)
    else:  # a process that only hands out work must not take a GPU
        on_writer()


def state_of(run: Run) -> str:
    """What `perform` would find, without reading any data."""
    folder, trainer = RunFolder(run.folder), TRAINER_REGISTRY.get(run.cfg.TRAINER.NAME)
    wanted = {"settings": by_content(training_settings(run.cfg)), "code": trainer.code}
    if differences := folder.differences(wanted):
        return f"out of date: {'; '.join(differences)}"
    state = folder.state()
    return "to resume" if state == "waiting" and folder.holds_training else state


def is_settled(run: Run) -> bool:
    """Whether it is running, or finished and scored as asked, so that a job for it would do nothing."""
    state, options = state_of(run), run.cfg.TEST
    results = files.read_record(RunFolder(run.folder).results) or {}
    asked = (results.get("split"), results.get("max_per_class")) == (options.SPLIT, options.MAX_PER_CLASS)
    scored = asked and results["metrics"] and set(options.TARGETS) <= set(results["metrics"])
    return state == "running" or (state == "done" and bool(scored) and not options.SAVE_OUTPUTS)


def prepare(runs: Sequence[Run]) -> None:
    """Downloads every dataset and backbone, teachers included, and reads each dataset once."""
    trainers = [build_trainer(changed(run.cfg, {"DEVICE": "cpu"})) for run in runs]
    for trainer in {(t.cfg.DATASET.NAME, t.cfg.DATASET.SOURCE): t for t in trainers}.values():
        try:
            image_sets(trainer)
        except UserError:
            root = Path(trainer.cfg.DATASET.ROOT).expanduser()
            for dataset in datasets_of([Run(trainer.cfg, {})]):
                if missing_parts(dataset, root):
                    print(describe(dataset))
                    download(dataset, root)
            image_sets(trainer)
    for name in sorted({name for t in trainers for name in (t.cfg.MODEL.BACKBONE.NAME, t.teacher_name()) if name}):
        print(f"{name}: {look_up(name).weights()}")
        empty_backbone(name)  # fetches its tokenizer


def perform(run: Run, force: bool = False) -> Outcome:
    folder, trainer = RunFolder(run.folder), build_trainer(run.cfg)
    try:
        if run.prompts:
            trainer.load_model(run.prompts)
            engine.score_only(trainer, run.labels)
        else:
            engine.train_and_score(trainer, run.labels, force=force)
    except Busy as error:
        return Outcome(run.folder, "elsewhere", str(error))
    except OutOfDate as error:
        return Outcome(run.folder, "refused", str(error))
    except Exception as error:
        expected = isinstance(error, UserError | OSError)
        message = str(error) if expected else f"{type(error).__name__}: {one_line(error)}"
        if not expected and trainer.world.size == 1:
            traceback.print_exc()
        if trainer.world.is_writer and not folder.results.exists():
            with suppress(OSError):
                files.write(folder.error, f"{message}\n{'' if expected else traceback.format_exc()}")
        if trainer.world.size > 1:
            raise  # the other processes may be waiting for this one, so the whole job must end
        return Outcome(run.folder, "refused" if expected else "crashed", message)
    return Outcome(run.folder, "done")


def perform_all(runs: Sequence[Run], force: bool = False) -> list[Outcome]:
    return [perform(run, force) for run in runs]


def perform_on_gpus(runs: Sequence[Run], gpus: Sequence[str], force: bool = False) -> list[Outcome]:
    """A process for each entry of `gpus` takes runs from one queue, and keeps its backbones loaded."""
    context = multiprocessing.get_context("spawn")
    free = context.SimpleQueue()
    visible = [name for name in os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",") if name]
    for gpu in gpus:
        if not gpu.isdigit() or (visible and int(gpu) >= len(visible)):
            raise UserError(f"--gpus takes the numbers of visible GPUs, counted from 0, and not {gpu!r}.")
        free.put(visible[int(gpu)] if visible else gpu)
    with ProcessPoolExecutor(len(gpus), context, initializer=_take_gpu, initargs=(free,)) as pool:
        try:
            return list(pool.map(partial(perform, force=force), runs))
        except BrokenProcessPool:
            raise UserError("A worker was killed, perhaps for lack of memory. The same command goes on.") from None
        except KeyboardInterrupt:
            for worker in multiprocessing.active_children():
                worker.terminate()  # each saves its run first
            raise


def _take_gpu(free: Any) -> None:
    os.environ["CUDA_VISIBLE_DEVICES"] = free.get()
