"""Finds the runs under a folder, and accounts for each: as a score, as unfinished, or as left out."""

import re
from collections import defaultdict
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from vlprompt import files
from vlprompt.interop.logs import Log, read_logs
from vlprompt.reports import steps
from vlprompt.reports.scores import BACKBONE, INIT, PLACING, Facts, LeftOut, Score, only_trains
from vlprompt.settings import schema
from vlprompt.storage.folder import RunFolder, find_runs

OUR_LAYOUT = re.compile(
    r"(?P<protocol>base2new|fewshot|xd|pretrain|transfer)/(?P<dataset>[^/]+)/shots_(?P<shots>-?\d+)/"
    r"(?P<trainer>[^/]+)/(?P<recipe>[^/]+)/seed(?P<seed>-?\d+)$"
)
LOCAL_BACKBONE = re.compile(r"local-dir:|[\w/@.-]+:[/~.]")


@dataclass
class Collection:
    scores: list[Score] = field(default_factory=list)
    unfinished: list[Score] = field(default_factory=list)
    left_out: list[LeftOut] = field(default_factory=list)


def collect(directory: Path) -> Collection:
    found, logs = Collection(), list[Log]()
    for folder in find_runs(directory):
        if results := files.read_record(folder.results):
            _add_results(found, folder.path, results)
        elif foreign := read_logs(folder.path):
            logs += foreign
        else:
            _add_unfinished(found, folder)
    found.scores = steps.join_ours(found.scores)
    _name_by_content(found.scores)
    scores, unfinished, left_out = steps.from_logs(logs)
    found.scores += scores
    found.unfinished += unfinished
    found.left_out += left_out
    for score in found.scores:
        if score.seedless:
            score.settings = {key: value for key, value in score.settings.items() if not only_trains(key)}
            score.overridden &= score.settings.keys()
            score.training_images = None
            score.shots = max(score.shots, 0) if score.protocol == "fewshot" else 0
    return found


def _add_results(found: Collection, folder: Path, results: dict[str, Any]) -> None:
    try:
        run = _run(folder, results)
        scores = [_scored(run, name, scoring) for name, scoring in results["scorings"].items()]
    except (KeyError, TypeError, AttributeError, ValueError):
        found.left_out.append(LeftOut(folder, "its results.json is damaged"))
        return
    found.scores += scores or [run]


def _add_unfinished(found: Collection, folder: RunFolder) -> None:
    """Such a run is known only by its folders' names."""
    named = OUR_LAYOUT.search(folder.path.as_posix())
    if named:
        parts: dict[str, Any] = {**named.groupdict(), "shots": int(named["shots"]), "seed": int(named["seed"])}
        found.unfinished.append(Score(folder.path, **parts))
    if folder.error.exists():
        reason = "it failed"
    elif folder.results.exists():
        reason = "its results.json is damaged, or another program's"
    elif named or folder.identity.exists():
        reason = "it has not finished"
    else:
        reason = "its log.txt is not a log of vlprompt or of Dassl"
    found.left_out.append(LeftOut(folder.path, reason))


def _run(folder: Path, results: dict[str, Any]) -> Score:
    training_images = results.pop("train_images", None)  # the bulk of the file
    stored = {**schema.TRAINING, BACKBONE: results["backbone"], **results.get("settings", {})}
    settings = {key: tuple(value) if isinstance(value, list) else value for key, value in stored.items()}
    hash(tuple(settings.values()))
    identity = results.get("identity") or {}
    facts = {"code": identity.get("code") or results.get("code"), "edited": identity.get("edited")}
    facts |= {f"{role} weights": digest for role, digest in identity.get("weights", {}).items()}
    if identity:
        facts["engine"] = tuple(sorted(identity.get("engine", {}).items()))
    # Starting prompts count by their recipe, since each seed may have its own.
    facts["init"] = results.get("init_recipe") or settings[INIT]
    settings[INIT] = settings[INIT] and facts["init"]
    sources = tuple(results.get("pretrained_on", ()))
    if "{dataset}" in results.get("init_pattern", ""):  # one row across datasets, each with its own starting prompts
        settings["DATASET.INIT"], facts["init"] = facts["init"], files.digest(results["init_pattern"])[:8]
        sources = tuple("the same dataset" if name == results["dataset"] else name for name in sources)
    return Score(
        folder,
        protocol=str(results["protocol"]),
        dataset=str(results["dataset"]),
        shots=int(results["shots"]),
        trainer=str(results["trainer"]),
        recipe=results.get("recipe", "default"),
        seed=int(results["seed"]),
        variant=results.get("variant", ""),
        tag=results.get("tag", ""),
        pretrained_on=sources,
        given=tuple(results.get("given", ())),
        settings=settings,
        overridden=frozenset(results.get("overrides", ())) & settings.keys() - PLACING - {BACKBONE, INIT},
        varying=frozenset(results["varying"]) if "varying" in results else None,
        identity={key: value for key, value in facts.items() if value is not None},
        data={"dataset": identity["dataset"]} if identity.get("dataset") else {},
        model=files.digest(results.get("model") or str(folder), identity.get("data")),
        training_images=len(training_images) if training_images else None,
        results=results,
        sources=(folder,),
    )


def _scored(run: Score, name: str, scoring: dict[str, Any]) -> Score:
    not_counted, data = scoring.get("left_out", {}), dict(run.data)
    # Validation images follow from the seed, and so does which training images are found among the scored ones.
    if name.startswith("test"):
        data |= {f"count {metric}": n + not_counted.get(metric, 0) for metric, n in scoring.get("counts", {}).items()}
        images = scoring.get("images", {}).items()
        data |= {f"images {metric}": digest for metric, digest in images if not not_counted.get(metric)}
    return replace(
        run,
        scoring=name,
        data=data,
        metrics={metric: float(value) for metric, value in scoring["metrics"].items()},
        zero_shot=scoring.get("zero_shot", {}),
        not_counted=sum(not_counted.values()),
        collapsed=bool(scoring.get("collapsed")),
        evaluations=scoring.get("evaluations", {}),
    )


def _name_by_content(scores: list[Score]) -> None:
    """
    Gives equal weights one name, whatever their paths, and equal code one hash, whatever the format.

    A format 1 run has only a path and the earlier hash. It takes the name of the format 2 runs that have the same,
    if those agree on it.
    """
    names: dict[tuple[str, str], set[str]] = defaultdict(set)
    for score in scores:
        for key, weights in _weights_by_setting(score).items():
            names[key, weights].add(score.settings[key])
    chosen = {at: min(found, key=lambda n: (bool(LOCAL_BACKBONE.match(n)), n)) for at, found in names.items()}
    aliases: dict[tuple[str, Any], set[str]] = defaultdict(set)
    for (key, weights), found in names.items():
        for name in found:
            aliases[key, name].add(chosen[key, weights])
    for score in scores:
        if earlier := (score.results.get("identity") or {}).get("earlier_code"):
            aliases["code", earlier].add(score.identity["code"])

    def translated(facts: Facts) -> Facts:
        return facts | {key: min(to) for key, value in facts.items() if len(to := aliases.get((key, value), ())) == 1}

    for score in scores:
        if score.results.get("identity"):
            score.settings = score.settings | {k: chosen[k, w] for k, w in _weights_by_setting(score).items()}
        elif aliases:
            score.settings, score.identity = translated(score.settings), translated(score.identity)


def _weights_by_setting(score: Score) -> dict[str, str]:
    """The weights that each setting names: a role's setting has the role's name, as TRAINER.RPP.TEACHER has."""
    found = {}
    for fact, digest in score.identity.items():
        if fact.endswith(" weights"):
            role = fact.removesuffix(" weights").upper()
            key = BACKBONE if role == "BACKBONE" else f"TRAINER.{score.trainer.upper()}.{role}"
            if isinstance(score.settings.get(key), str):
                found[key] = digest
    return found
