"""Reads the logs and output trees of CoOp, Dassl and the codebases built on them. It imports no torch."""

import ast
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from itertools import takewhile
from pathlib import Path, PurePosixPath
from typing import Any

from vlprompt import files

# Our key for each of their registered datasets whose name is not that key in another letter case.
DATASET_KEYS = {
    "OxfordPets": "oxford_pets", "StanfordCars": "stanford_cars", "OxfordFlowers": "oxford_flowers",
    "FGVCAircraft": "fgvc_aircraft", "DescribableTextures": "dtd", "ImageNetSketch": "imagenet_sketch",
    "ImageNetA": "imagenet_a", "ImageNetR": "imagenet_r", "ImageNet21K": "imagenet_21k",
}  # fmt: skip

# Dassl's settings that we lack. At these defaults they change nothing, and are dropped.
DASSL_DEFAULTS = {
    "DATALOADER": {
        "RETURN_IMG0": False, "TRAIN_X.N_DOMAIN": 0, "TRAIN_X.N_INS": 16, "TRAIN_X.SAMPLER": "RandomSampler",
        "TRAIN_U.BATCH_SIZE": 32, "TRAIN_U.N_DOMAIN": 0, "TRAIN_U.N_INS": 16, "TRAIN_U.SAME_AS_X": True,
        "TRAIN_U.SAMPLER": "RandomSampler", "TEST.SAMPLER": "SequentialSampler",
    },
    "DATASET": {
        "ALL_AS_UNLABELED": False, "CIFAR_C_LEVEL": 1, "CIFAR_C_TYPE": "", "NUM_LABELED": -1, "SOURCE_DOMAINS": (),
        "STL10_FOLD": -1, "TARGET_DOMAINS": (), "VAL_PERCENT": 0.1,
    },
    "INPUT": {
        "COLORJITTER_B": 0.4, "COLORJITTER_C": 0.4, "COLORJITTER_H": 0.1, "COLORJITTER_S": 0.4, "CROP_PADDING": 4,
        "CUTOUT_LEN": 16, "CUTOUT_N": 1, "GB_K": 21, "GB_P": 0.5, "GN_MEAN": 0, "GN_STD": 0.15, "NO_TRANSFORM": False,
        "RANDAUGMENT_M": 10, "RANDAUGMENT_N": 2, "RGS_P": 0.2,
    },
    "MODEL": {
        "BACKBONE.PRETRAINED": True, "HEAD.ACTIVATION": "relu", "HEAD.BN": True, "HEAD.DROPOUT": 0,
        "HEAD.HIDDEN_LAYERS": (), "HEAD.NAME": "",
    },
    "OPTIM": {
        "ADAM_BETA1": 0.9, "ADAM_BETA2": 0.999, "BASE_LR_MULT": 0.1, "GAMMA": 0.1, "NEW_LAYERS": (),
        "RMSPROP_ALPHA": 0.99, "SGD_DAMPNING": 0, "SGD_NESTEROV": False, "STAGED_LR": False, "STEPSIZE": (-1,),
        "WARMUP_RECOUNT": True,
    },
    "TEST": {"EVALUATOR": "Classification"},
    "TRAIN": {"COUNT_ITER": "train_x"},
}  # fmt: skip
STANDARD_ARGUMENTS = {
    "backbone", "config_file", "dataset_config_file", "eval_only", "head", "load_epoch", "model_dir", "no_train",
    "opts", "output_dir", "source_domains", "target_domains", "trainer", "transforms", "train_epoch",
}  # fmt: skip
# Settings and arguments that say where and how a run is done, and not what it computes.
PLUMBING = re.compile(
    r"(^|[._-])(root|output_dir|resume|seed|use_cuda|verbose|num_workers|print_freq|checkpoint_freq|gpus?|device"
    r"|local_rank|port|wandb|no_test|per_class_result|compute_cmat|test\.split|test\.batch_size)($|[._])|^version$",
    re.IGNORECASE,
)
BORROWED_SECTIONS = {"KgCoOp": "TRAINER.COOP."}  # where a trainer's settings stand under another's name

# Their scripts' folders. These give only what a log does not say itself.
LAYOUTS = [
    re.compile(pattern)
    for pattern in (
        r"/evaluation/(?P<trainer>[^/]+)/[^/]+_(?P<shots>\d+)shots(/.+)?/(?P<dataset>[^/]+)/seed-?\d+(/|$)",
        r".*/(?P<dataset>[^/]+)/shots_(?P<shots>\d+)[^/]*/(?P<trainer>[^/]+)/",
        r".*/(?P<trainer>Zeroshot[^/]+)/[^/]+/(?P<dataset>[^/]+)$",
        r".*?/(?P<dataset>[^/]+)/(?P<trainer>[^/]+)/[^/]+_(?P<shots>\d+)shots/",
    )
]
STAGES = {"base2new", "train_base", "test_base", "test_new", "evaluation", "few_shot"}
SEED = re.compile(r"seed_?(-?\d+)")
TIME_STAMP = re.compile(r"[_-]?20\d\d-?\d\d-?\d\d[_T-]\d\d[-:]?\d\d[-:]?\d\d")

HEADER_END = re.compile(r"^(Collecting env|Loading trainer|epoch \[|=> result)", re.MULTILINE)
HEADER_LINE = re.compile(r"^( *)(\w+):(?: +(.*?))? *$", re.MULTILINE)
RESULT = re.compile(
    r"=> result\s+(?:\* total: ([\d,]+)\s+\* correct: ([\d,]+)\s+)?\* accuracy: (\d+(?:\.\d+)?)%",
)


@dataclass
class Log:
    """
    One call of their train.py. An empty `trainer` or `dataset` is one that neither the log nor its path gives.

    settings: all that may decide its result. Arguments that a fork has added stand under `--name`.
    passed: the settings that its command line gave.
    recipe, tree: the names of the folders below and above those that their scripts make.
    model_dir: the folder whose prompts it scores, as it is named here; None if it trains, or needs no prompts.
    results: by split, the accuracy and the count of images. `ambiguous` if it scores several sets on one split.
    """

    path: Path
    digest: str
    trainer: str
    dataset: str
    shots: int
    seed: int
    classes: str
    settings: dict[str, Any]
    passed: set[str]
    recipe: tuple[str, ...]
    tree: tuple[str, ...]
    config_name: str
    model_dir: Path | None
    epoch: int | None
    training_images: int | None
    finished: bool
    results: dict[str, tuple[float, int | None]]
    ambiguous: bool


def read_logs(folder: Path) -> list[Log]:
    """Another codebase's logs in `folder`, oldest first: a rerun writes `log.txt-<time>` beside the first one."""
    if (folder / "identity.json").exists() or files.read_record(folder / "results.json"):
        return []
    return [log for path in sorted(folder.glob("log.txt*")) if path.is_file() and (log := _read(path))]


def foreign_state(folder: Path) -> str | None:
    """`done` or `unfinished` for a folder that holds another codebase's log, and else None."""
    if not (logs := read_logs(folder)):
        return None
    return "done" if any(log.finished for log in logs) else "unfinished"


def _read(path: Path) -> Log | None:
    text = path.read_text(encoding="utf-8", errors="replace")
    end = HEADER_END.search(text)
    header = _header(text[: end.start() if end else len(text)])
    if not ("MODEL.BACKBONE.NAME" in header or "trainer" in header or RESULT.search(text)):
        return None
    folder = path.parent
    layout = next((match.groupdict() for pattern in LAYOUTS if (match := pattern.search(folder.as_posix()))), {})
    trainer = str(header.get("TRAINER.NAME") or header.get("trainer") or layout.get("trainer", ""))
    dataset = str(header.get("DATASET.NAME") or layout.get("dataset", ""))
    halves = [part.partition("_")[2] for part in folder.parts if part in ("train_base", "test_base", "test_new")]
    scores_only = header.get("eval_only", bool({"test_base", "test_new", "evaluation"} & set(folder.parts)))
    seeds = [header.get("SEED"), header.get("seed"), *map(int, reversed(SEED.findall(folder.as_posix()))), -1]
    shots = header.get("DATASET.NUM_SHOTS", int(layout.get("shots", -1)))
    datasets = {dataset, dataset_key(dataset), PurePosixPath(str(header.get("dataset_config_file", ""))).stem}
    tree, recipe = _names(folder, {name.lower() for name in (trainer, *datasets, layout.get("dataset", ""))})

    finish = max(text.rfind("Finish training"), text.rfind("Finished training"))
    trained = finish >= 0 or "\nepoch [" not in text
    results, ambiguous = _results(text, max(finish, 0)) if trained else ({}, False)
    training_images = re.search(r"^# train_x +([\d,]+)", text, re.MULTILINE)
    options, epoch = header.get("opts"), header.get("load_epoch")
    return Log(
        path=path,
        digest=files.digest(text),
        trainer=trainer,
        dataset=dataset_key(dataset),
        shots=shots if isinstance(shots, int) else -1,
        seed=next(seed for seed in seeds if isinstance(seed, int)),
        classes=str(header.get("DATASET.SUBSAMPLE_CLASSES", halves[-1] if halves else "all")),
        settings={_our_key(key, trainer): value for key, value in header.items() if _matters(key, value)},
        passed={_our_key(str(key), trainer) for key in options[::2]} if isinstance(options, tuple) else set(),
        recipe=recipe,
        tree=tree,
        config_name=PurePosixPath(str(header.get("config_file", ""))).stem,
        model_dir=_model_dir(folder, header) if scores_only and not trainer.startswith("Zeroshot") else None,
        epoch=epoch if isinstance(epoch, int) else None,
        training_images=int(training_images[1].replace(",", "")) if training_images else None,
        finished=bool(results) or (finish >= 0 and header.get("TEST.NO_TEST") is True),
        results=results,
        ambiguous=ambiguous,
    )


def dataset_key(name: str) -> str:
    return DATASET_KEYS.get(name, name.lower())


def shared_length(paths: Sequence[Sequence[str]]) -> int:
    """How many folders all of `paths` begin with."""
    return len(list(takewhile(lambda names: len(set(names)) == 1, zip(*paths, strict=False))))


def _header(text: str) -> dict[str, Any]:
    """The arguments and the printed yacs tree, with dotted keys. The tree looks like yaml, but is not."""
    values: dict[str, Any] = {}
    parents: list[str] = []
    for indent, name, value in HEADER_LINE.findall(text):
        parents = parents[: len(indent) // 2]
        values.pop(".".join(parents), None)
        parents.append(name)
        values[".".join(parents)] = _value(value)
    return values


@cache
def _value(text: str) -> Any:
    try:
        value = ast.literal_eval(text)
        value = tuple(value) if isinstance(value, list) else value
        hash(value)
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return text
    return value


@cache
def _matters(key: str, value: Any) -> bool:
    section, _, rest = key.partition(".")
    at_default = value == DASSL_DEFAULTS.get(section, {}).get(rest)  # type: ignore[attr-defined]
    return not (at_default or key in STANDARD_ARGUMENTS or PLUMBING.search(key))


def _our_key(key: str, trainer: str) -> str:
    if key[:1].islower():
        return f"--{key}"
    if trainer in BORROWED_SECTIONS:
        return key.replace(BORROWED_SECTIONS[trainer], f"TRAINER.{trainer.upper()}.")
    return key


def _results(text: str, start: int) -> tuple[dict[str, tuple[float, int | None]], bool]:
    results: dict[str, tuple[float, int | None]] = {}
    ambiguous = False
    for block in RESULT.finditer(text, start):
        named = re.findall(r"(?:Evaluate on the|Do evaluation on) \*?(\w+)\*? set", text[start : block.start()])
        split, start = "val" if named[-1:] == ["val"] else "test", block.end()
        total, correct = (int(count.replace(",", "")) if count else None for count in block.groups()[:2])
        ambiguous |= split in results and results[split][1] != total
        results[split] = (100 * (correct or 0) / total if total else float(block[3]), total)
    return results, ambiguous


def _names(folder: Path, known: set[str]) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The folders above and below the first that their scripts make, less all that says which run of a grid this is."""
    tree: list[str] = []
    recipe: list[str] = []
    names = tree
    for part in folder.parts:
        if part.lower() in known or part in STAGES:
            names = recipe
        elif name := re.sub(r"^shots_\d+|_\d+shots$", "", TIME_STAMP.sub("", SEED.sub("", part))).strip("_-"):
            names.append(name)
    return tuple(tree), tuple(recipe)


def _model_dir(folder: Path, header: dict[str, Any]) -> Path:
    """The log names it as it was where the run was done, and the tree may have been moved or renamed since."""
    logged = PurePosixPath(str(header.get("model_dir", "")))
    if not logged.parts:
        implied = re.sub(r"/test_(base|new)/", "/train_base/", folder.as_posix())
        return Path(re.sub(r"/evaluation/(.+)/[^/]+/(seed-?\d+)$", r"/imagenet/\1/\2", implied))
    output = PurePosixPath(str(header.get("output_dir", "")))
    shared = shared_length([logged.parts, output.parts])
    climb = len(output.parts) - shared
    if logged.is_absolute() and shared <= 1:
        return Path(logged)
    return Path(*folder.parts[: max(len(folder.parts) - climb, 1)], *logged.parts[shared:])
