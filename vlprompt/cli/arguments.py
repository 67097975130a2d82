"""How commands declare themselves, and the arguments that several share."""

import argparse
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from vlprompt.errors import UserError

Argument = tuple[tuple[str, ...], dict[str, Any]]
Action = Callable[[argparse.Namespace], int | None]

LIST_SUFFIXES = (".txt", ".csv", ".tsv", ".json")
COMMANDS: dict[str, tuple[Action, tuple[Argument, ...]]] = {}


def command(name: str, *arguments: Argument) -> Callable[[Action], Action]:
    """The function's docstring is the command's help."""

    def register(action: Action) -> Action:
        COMMANDS[name] = (action, arguments)
        return action

    return register


def arg(*flags: str, **options: Any) -> Argument:
    return flags, options


def flag(name: str, help: str) -> Argument:
    return arg(name, action="store_true", help=help)


def words(text: str) -> list[str]:
    """A comma-separated list. An existing path is one entry, whatever it holds."""
    found = [text] if os.path.exists(text) else [word.strip() for word in text.split(",") if word.strip()]  # noqa: PTH110
    if not text or not found:
        raise argparse.ArgumentTypeError("it needs at least one name")
    return found


def numbers(text: str) -> list[int]:
    return [int(word) for word in text.split(",")]


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("it must be at least 1")
    return int(text)


ROOT = arg("--root", default=os.environ.get("DATA") or "./data", help="folder of datasets (default: $DATA or ./data)")
OUTPUT = arg("--output", default=os.environ.get("OUTPUT") or "./output", help="default: $OUTPUT or ./output")
PLUGIN = arg("--plugin", action="append", default=[], metavar="FILE", help="a file or module that registers classes")
PAIRS = arg("pairs", nargs="*", default=[], metavar="KEY VALUE", help="settings: see docs/configuration.md")
ACCEPT = flag("--accept", "take a change of code for harmless, and keep what was trained before it")
BACKBONE = arg("--backbone", default="", help="ViT-B/16 by default; any open_clip NAME:TAG, NAME:FILE or hf-hub:ID")
DEVICE = arg("--device", default="", help="default: a GPU if there is one")
FILE = arg("-o", "--output", type=Path, required=True, metavar="FILE")
FORCE = flag("--force", "replace FILE if it exists")
CLASSES = arg("--classes", nargs="+", metavar="NAME", help="names, apart or with commas; or a file with one a line")
NAMES = arg("--names", metavar="FILE", help="a CSV or JSON file of: label, the name that CLIP should read")
SOURCE_FLAGS = (
    arg("--path-column", metavar="HEADING", help="your table's column of image files"),
    arg("--label-column", metavar="HEADING", help="your table's column of labels"),
    arg("--split-column", metavar="HEADING", help="your table's column of train, val and test"),
    arg("--images", dest="image_folder", metavar="FOLDER", help="the folder that your table's paths count from"),
)


def source_settings(args: argparse.Namespace) -> dict[str, str]:
    """The settings for those of SOURCE_FLAGS that were given."""
    settings = {
        "DATASET.PATH_COLUMN": args.path_column,
        "DATASET.LABEL_COLUMN": args.label_column,
        "DATASET.SPLIT_COLUMN": args.split_column,
        "DATASET.IMAGE_FOLDER": args.image_folder and str(Path(args.image_folder).expanduser().absolute()),
    }
    return {key: value for key, value in settings.items() if value}


def class_names(
    given: list[str] | None, rename_file: str | None = None, least: int = 1
) -> list[str] | dict[str, str] | None:
    """From --classes and --names: `least` labels or more, with their readable names if there are any."""
    from vlprompt.data.tables import loosely, read_class_list, read_renames

    if not given:
        if rename_file:
            raise UserError("--names goes with --classes. A prompt file already holds its own classes' names.")
        return None
    labels = given
    if len(given) == 1 and (os.path.isfile(given[0]) or given[0].lower().endswith(LIST_SUFFIXES)):  # noqa: PTH113
        labels, least = read_class_list(Path(given[0]).expanduser()), 2
    elif len(given) == 1:
        labels = [name.strip() for name in given[0].split(",") if name.strip()]
    if len(set(map(loosely, labels))) < least:
        raise UserError(f"--classes needs at least {least} classes, and {' '.join(given)!r} gives {labels}.")
    renames = read_renames(Path(rename_file), labels) if rename_file else {}
    return {label: renames.get(label, label) for label in labels} if renames else labels
