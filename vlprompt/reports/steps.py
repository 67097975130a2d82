"""
Joins calls of train.py into runs. The originals' scripts train in one call, and score each further set in another.

A call's settings give its table, and those of the call that trained its prompts give its row.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from vlprompt import files
from vlprompt.interop.logs import SEED, Log, dataset_key, read_logs, shared_length
from vlprompt.reports import recipes
from vlprompt.reports.datasets import OFFICIAL
from vlprompt.reports.scores import INIT, PLACING, Facts, LeftOut, Score, only_trains

CLASSES = "DATASET.SUBSAMPLE_CLASSES"


def join_ours(scores: Sequence[Score]) -> list[Score]:
    """Places the results of `vlprompt train`. A call that only scores has the `model` hash of the one that trained."""
    calls = [score for score in scores if score.protocol == "train"]
    trainings = {(call.results.get("model"), call.seed): call for call in calls if not _only_scores(call)}
    joined = []
    for call in calls:
        if not _only_scores(call):
            joined.append(_trained(call))
        elif training := trainings.get((call.results.get("model"), call.seed)):
            joined.append(_scored(call, training, {}))
        else:
            joined.append(_scored_alone(call))
    for score in _completed(joined):
        score.varying = score.varying or recipes.varied_keys(score.trainer, score.protocol)
    return [score for score in scores if score.protocol != "train"] + joined


def _only_scores(call: Score) -> bool:
    return "train_steps" not in call.results and bool(call.identity["init"])


def from_logs(logs: Sequence[Log]) -> tuple[list[Score], list[Score], list[LeftOut]]:
    """The scores, the unfinished runs and what is left out, of other codebases' logs."""
    left_out = [LeftOut(_place(log), reason) for log in logs if (reason := _fault(log))]
    logs = [log for log in logs if not _fault(log)]
    by_folder = _trainings(logs)
    for folder in {log.model_dir for log in logs if log.model_dir} - by_folder.keys():  # outside of the report's folder
        by_folder |= _trainings(read_logs(folder))
    names = _recipe_names([*logs, *by_folder.values()])
    finished = {log.path.parent: log.path for log in logs if log.finished}

    scores, unfinished = list[Score](), list[Score]()
    for log in reversed(logs):  # of two runs that claim one seed the first is counted, and a rerun's log comes last
        if not log.finished and finished.get(log.path.parent, log.path) > log.path:
            continue  # a later log in its folder went on with it
        for call in _calls(log, names):
            if not log.model_dir:
                score = _trained(call)
            elif source := by_folder.get(log.model_dir):
                score = _scored(call, _calls(source, names)[0], _changes(log, source))
            else:
                score = _scored_alone(replace(call, **_unknown_training(log)))  # type: ignore[arg-type]
            (scores if log.finished else unfinished).append(score)
        if not log.finished:
            left_out.append(LeftOut(_place(log), "it has not finished"))
    _completed(scores)
    _tidy(scores, unfinished, {log.config_name for log in logs})
    return scores, unfinished, left_out


def _trainings(logs: Sequence[Log]) -> dict[Path, Log]:
    """Each folder's latest finished training, which is the one whose prompts it holds."""
    return {log.path.parent: log for log in logs if log.finished and not (log.model_dir or _fault(log))}


def _fault(log: Log) -> str:
    if not (log.trainer and log.dataset):
        return "neither its log nor its path names the trainer and the dataset"
    return "its log has results for several sets of images" if log.ambiguous else ""


def _place(log: Log) -> Path:
    return log.path.parent if log.path.name == "log.txt" else log.path


def _model(log: Log) -> str:
    return files.digest(log.digest, log.trainer, log.dataset, log.shots, log.seed)


def _recipe_names(logs: Sequence[Log]) -> dict[str, str]:
    """
    For each log's model, its folders' names. A log does not record its code, so runs in other folders stay apart.
    Copies of a log all take the name of the fullest tree that has one.
    """
    shared = shared_length([log.tree for log in logs])
    names = [(log, "/".join(log.tree[shared:] + log.recipe)) for log in logs]
    sizes = Counter(name for _, name in names)
    return {_model(log): name for log, name in sorted(names, key=lambda pair: (sizes[pair[1]], pair[1]))}


def _calls(log: Log, names: dict[str, str]) -> list[Score]:
    """One for each split that the log has scored, or else one with no metrics."""
    settings = {key: SEED.sub("seed*", v) if isinstance(v, str) else v for key, v in log.settings.items()}
    call = Score(
        log.path.parent, "train", log.dataset, log.shots, log.trainer, names[_model(log)], log.seed,
        foreign=True, settings=settings | {CLASSES: log.classes}, identity={"init": settings.get(INIT, "")},
        model=_model(log), training_images=log.training_images, sources=(_place(log),),
    )  # fmt: skip
    return [
        replace(
            call,
            scoring=split,
            metrics={"accuracy": accuracy},
            data={"count accuracy": total} if total and split == "test" else {},
        )
        for split, (accuracy, total) in log.results.items()
    ] or [call]


def _changes(log: Log, training: Log) -> Facts:
    """How a log scores prompts otherwise than their training did. Scripts pass some weights only to the training."""
    ignored = PLACING | (training.passed - log.passed) | {INIT}
    changes = {
        key: value
        for key, value in log.settings.items()
        if training.settings.get(key, value) != value and key not in ignored and not only_trains(key)
    }
    if log.epoch not in (None, training.settings.get("OPTIM.MAX_EPOCH")):
        changes["--load-epoch"] = log.epoch
    return changes


def _unknown_training(log: Log) -> dict[str, object]:
    """All that is known of prompts whose training log is absent is the name of their folder."""
    parts = log.model_dir.parts if log.model_dir else ()
    sources = [key for key in map(dataset_key, parts) if key in OFFICIAL or key == log.dataset]
    settings = {key: value for key, value in log.settings.items() if not only_trains(key)}
    return {
        "pretrained_on": tuple(sources[-1:] or ["an unknown dataset"]),
        "model": str(log.model_dir),
        "settings": settings | {CLASSES: log.classes, "--load-epoch": log.epoch},
    }


def _trained(call: Score) -> Score:
    classes = call.settings.get(CLASSES, "all")
    if classes == "base" or (classes == "new" and call.seedless):
        return _as(call, "base2new", classes)
    if classes == "all":
        return replace(call, protocol="xd" if len(call.evaluations) > 1 else "fewshot")
    return replace(call, variant=f"{classes} classes")


def _scored(call: Score, training: Score, changes: Facts) -> Score:
    """`call` as a metric of the run that trained its prompts."""
    trained, scored = (part.settings.get(CLASSES, "all") for part in (training, call))
    code = {key: value for key, value in call.identity.items() if key != "init"}
    run = replace(
        training,
        **{
            name: getattr(call, name)
            for name in ("folder", "scoring", "metrics", "zero_shot", "not_counted", "sources")
        },
        data={key: value for key, value in call.data.items() if key != "dataset"},
        settings=training.settings | changes,
        identity=training.identity | code,
        results={},
        evaluations={},
        collapsed=False,
    )
    if call.dataset == training.dataset and trained == "base" and scored != "all":
        return _as(run, "base2new", scored)
    if trained == scored == "all":
        return _as(run, "fewshot", "accuracy") if call.dataset == training.dataset else _as(run, "xd", call.dataset)
    return replace(
        run,
        protocol="transfer",
        dataset=call.dataset,
        pretrained_on=(*training.pretrained_on, training.dataset),
        variant=f"trained on {trained} classes, scored on {scored}",
        training_images=None,
    )


def _scored_alone(call: Score) -> Score:
    """Scores of prompts whose training is not at hand."""
    classes = call.settings.get(CLASSES, "all")
    call = replace(call, training_images=None)
    if classes == "all":
        return replace(call, protocol="transfer")
    if call.pretrained_on[-1:] in ((call.dataset,), ("an unknown dataset",)):
        return _as(replace(call, pretrained_on=call.pretrained_on[:-1], variant="saved prompts"), "base2new", classes)
    return replace(call, protocol="transfer", variant=f"scored on {classes} classes")


def _as(call: Score, protocol: str, metric: str) -> Score:
    """With its one accuracy under the name `metric`."""

    def renamed(values: Facts) -> Facts:
        return {key.replace("accuracy", metric): value for key, value in values.items()}

    fields = {name: renamed(getattr(call, name)) for name in ("metrics", "zero_shot", "data", "evaluations")}
    return replace(call, protocol=protocol, **fields)  # type: ignore[arg-type]


def _completed(scores: list[Score]) -> list[Score]:
    """Adds the source's accuracy to each run that was scored on other datasets, and gives a run's calls one `data`."""
    transferred = {score.model for score in scores if score.protocol == "xd"}
    scores += [replace(s, protocol="xd") for s in scores if s.protocol == "fewshot" and s.model in transferred]
    data: dict[tuple[str, ...], Facts] = defaultdict(dict)
    for score in scores:
        data[score.model, score.protocol, score.dataset, score.scoring].update(score.data)
    for score in scores:
        score.data = data[score.model, score.protocol, score.dataset, score.scoring] | score.data
    return scores


def _tidy(scores: Sequence[Score], unfinished: Sequence[Score], config_names: set[str]) -> None:
    """
    A published recipe spread over several yaml files, as for shots or ImageNet, is one recipe.
    And a setting that only some logs have tells them apart, unless it is another trainer's: their code differs.
    """
    keys: dict[str, Facts] = defaultdict(dict)
    for score in scores:
        keys[score.trainer] |= {key: None for key in score.settings if recipes.concerns(key, score.trainer)}
    for score in (*scores, *unfinished):
        if (comparison := recipes.compare(score)) and comparison.same:
            score.recipe = "/".join(part for part in score.recipe.split("/") if part not in config_names)
        score.settings = keys[score.trainer] | score.settings
