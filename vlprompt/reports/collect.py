"""Finds the scores under an output folder, ours or the originals'."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from vlprompt import files
from vlprompt.storage.folder import RunFolder, find_runs

SEED = r"seed(?P<seed>-?\d+)$"
OURS = re.compile(
    r"(?P<protocol>base2new|fewshot|xd|pretrain|transfer)/(?P<dataset>[^/]+)/shots_(?P<shots>-?\d+)/"
    rf"(?P<trainer>[^/]+)/(?P<recipe>[^/]+)/{SEED}"
)
THEIRS = {
    "base2new": re.compile(
        r"/(?:train|test)_(?P<metric>base|new)/(?P<dataset>[^/]+)/shots_(?P<shots>\d+)/"
        rf"(?P<trainer>[^/]+)/(?P<recipe>[^/]+)/{SEED}"
    ),
    "xd": re.compile(
        rf"/evaluation/(?P<trainer>[^/]+)/(?P<recipe>[^/]+)_(?P<shots>\d+)shots(?P<more>/.+)?/(?P<metric>[^/]+)/{SEED}"
    ),
    "fewshot": re.compile(
        rf"/(?P<dataset>[^/]+)/(?P<trainer>[^/]+)/(?P<recipe>[^/]+)_(?P<shots>\d+)shots(?P<more>/.+)?/{SEED}"
    ),
}


@dataclass
class Score:
    """One run on one choice of images. With no `metrics`, a run that has not finished."""

    folder: Path
    protocol: str
    dataset: str
    shots: int
    trainer: str
    recipe: str  # its folder's name
    seed: int
    scoring: str = "test"  # `test` or `val`, with `_first<n>` for a subset
    metrics: dict[str, float] = field(default_factory=dict)
    zero_shot: dict[str, float] = field(default_factory=dict)
    collapsed: bool = False
    evaluations: dict[str, str] = field(default_factory=dict)
    results: dict[str, Any] = field(default_factory=dict)  # the whole results.json, where there is one


def collect(directory: Path) -> list[Score]:
    ours, theirs = [], []
    for folder in find_runs(directory):
        results = files.read_record(folder.results) or {}
        results.pop("train_images", None)  # the bulk of the file
        if results.get("protocol", "train") != "train":
            ours += _from_results(folder, results)
        elif in_their_tree := list(_from_their_tree(folder, results)):
            theirs += in_their_tree
        elif results:
            ours += _from_results(folder, results)
        elif named := OURS.search(folder.path.as_posix()):
            parts: dict[str, Any] = {**named.groupdict(), "shots": int(named["shots"]), "seed": int(named["seed"])}
            ours.append(Score(folder.path, **parts))
    return ours + _joined(theirs)


def _from_results(folder: RunFolder, results: dict[str, Any]) -> list[Score]:
    about = {key: results[key] for key in ("protocol", "dataset", "shots", "trainer", "seed")}
    run = Score(folder.path, **about, recipe=folder.path.parent.name, results=results)
    kept = ("metrics", "zero_shot", "collapsed", "evaluations")
    return [replace(run, scoring=name, **{k: own[k] for k in kept}) for name, own in results["scorings"].items()] or [
        run
    ]


def _from_their_tree(folder: RunFolder, results: dict[str, Any]) -> Iterator[Score]:
    """Their scripts' folders, whether their code or our train.py filled them."""
    for protocol, pattern in THEIRS.items():
        if match := pattern.search(folder.path.as_posix()):
            part = {"dataset": "imagenet", "metric": "accuracy", "more": "", **match.groupdict("")}
            recipe, metric = part["recipe"] + part["more"], part["metric"]
            run = Score(
                folder.path, protocol, part["dataset"], int(part["shots"]), part["trainer"], recipe, int(part["seed"])
            )
            if results and "train_steps" not in results:  # scored from this run's own prompts, which is no pretraining
                results["pretrained_on"] = results["pretrained_on"][:-1]
            accuracy, backbone = (None, "") if results else _read_logs(folder.path)
            for name, own in results.get("scorings", {}).items():
                yield replace(run, scoring=name, metrics={metric: own["metrics"]["accuracy"]}, results=results)
            if not results:
                metrics = {} if accuracy is None else {metric: accuracy}
                yield replace(run, metrics=metrics, results={"backbone": backbone} if metrics else {})
            return


def _read_logs(folder: Path) -> tuple[float | None, str]:
    """The accuracy and backbone in the latest log that ends in a result. A rerun's log has a time stamp in its name."""
    for log in sorted(folder.glob("log.txt*"), reverse=True):
        text = log.read_text(encoding="utf-8", errors="replace")
        _, found, block = text.rpartition("=> result")
        counts = re.search(r"\* total: ([\d,]+)\s+\* correct: ([\d,]+)", block)
        rounded = re.search(r"\* accuracy: ([\d.]+)%", block)
        unfinished = re.search(r"^epoch \[", text, re.MULTILINE) and not re.search(r"Finish(ed)? training", text)
        if found and rounded and not unfinished:
            backbone = re.search(r"BACKBONE:\s+NAME: (\S+)", text)
            total, correct = (int(n.replace(",", "")) for n in counts.groups()) if counts else (100, float(rounded[1]))
            return 100 * correct / total, backbone[1] if backbone else ""
    return None, ""


def _joined(parts: list[Score]) -> list[Score]:
    """Theirs spread one run over a folder for each set that it is scored on."""
    runs: dict[tuple[Any, ...], Score] = {}
    for part in parts:
        key = (part.protocol, part.dataset, part.shots, part.trainer, part.recipe, part.seed, part.scoring)
        run = runs.setdefault(key, part)
        run.metrics = run.metrics | part.metrics
        run.results = part.results if "train_seconds" in part.results or not run.results else run.results
    for (protocol, *rest), run in runs.items():
        if protocol == "xd" and (source := runs.get(("fewshot", *rest))):
            run.metrics |= source.metrics
    return list(runs.values())
