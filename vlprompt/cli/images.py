"""Commands about users' own images."""

import argparse
import csv
import glob
import json
import re
import sys
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import Path

from vlprompt.cli.arguments import (
    BACKBONE,
    CLASSES,
    DEVICE,
    NAMES,
    PAIRS,
    PLUGIN,
    arg,
    class_names,
    command,
    flag,
    positive,
)
from vlprompt.errors import UserError


@command(
    "fit",
    arg("source", help="a folder with a folder a class, or a CSV file of paths and labels"),
    arg("-o", "--output", required=True, metavar="FILE"),
    arg("--trainer", help="default: the best of zero-shot, CoOp and a linear probe"),
    BACKBONE,
    NAMES,
    arg("--seed", type=int, default=1),
    flag("--force", "replace FILE if it exists"),
    PLUGIN,
    PAIRS,
)
def fit(args: argparse.Namespace) -> None:
    """Learn from your own labelled images."""
    from vlprompt import config, files

    files.refuse_to_replace(Path(args.output), args.force)
    from vlprompt.experiments.fitting import fit

    settings = {"DATASET.RENAME_FILE": args.names or "", **config.pairs(args.pairs)}
    options = {"trainer": args.trainer, "backbone": args.backbone, "seed": args.seed}
    result = fit(args.source, args.output, **options, settings=settings, say=print)
    print(f"\n{result}\n\nSaved {result.trainer}, trained on all but any test images, to {args.output}")


@command(
    "predict",
    arg(
        "paths",
        nargs="+",
        metavar="[FILE] IMAGES",
        help="a prompt file, or none for zero-shot; then files, folders, globs",
    ),
    CLASSES,
    NAMES,
    arg("--format", choices=("table", "csv", "json"), default="table"),
    arg("--top-k", "-k", type=positive, default=5),
    arg("--threshold", type=float, default=0.0, help='answer "unsure" below this probability'),
    BACKBONE,
    arg("--templates", help="zero-shot: a template with {}, a named set such as clip7, or a file"),
    arg("--descriptions", metavar="FILE", help="zero-shot: a JSON file of sentences or attributes for each class"),
    flag("--explain", "show the descriptions that support each answer"),
    DEVICE,
    PLUGIN,
)
def predict(args: argparse.Namespace) -> int:
    """Label images."""
    first = Path(args.paths[0])
    file, images = (first, args.paths[1:]) if _holds_prompts(first) else (None, args.paths)
    if not images:
        raise UserError("Name the images to label after the prompt file.")
    if file and (args.templates or args.descriptions):
        raise UserError("--templates and --descriptions are for zero-shot, with no prompt file.")

    from vlprompt.data.sentences import template_settings
    from vlprompt.experiments.predictor import load
    from vlprompt.report.text import spreadsheet_safe

    own = {**template_settings(args.templates), "DESCRIPTIONS_FILE": args.descriptions or ""}
    settings = {} if file else {"TRAINER.ZEROSHOTCLIP": own}
    classes = class_names(args.classes, args.names)
    if classes is None and args.descriptions:
        from vlprompt.files import read_json

        classes = list(read_json(Path(args.descriptions)))
    predictor = load(file, classes, backbone=args.backbone, device=args.device, settings=settings)
    writer, top_k = csv.writer(sys.stdout, lineterminator="\n"), min(args.top_k, len(predictor.labels))
    if args.format == "csv":
        ranks = [f"{name}_{rank + 1}" for rank in range(top_k) for name in ("label", "probability")]
        writer.writerow(["path", "answer", *ranks, *["evidence"] * args.explain])
    faults: list[str] = []
    for outcome in predictor.stream(_expanded(images, faults), top_k, args.threshold, explain=3 * args.explain):
        if isinstance(outcome, UserError):
            _report(str(outcome), faults)
            continue
        ranked = list(zip(outcome.labels, outcome.probabilities, strict=True))
        evidence = ["; ".join(outcome.evidence)] * args.explain
        if args.format == "json":
            print(json.dumps({key: value for key, value in asdict(outcome).items() if value != []}))
        elif args.format == "csv":
            cells = [cell for label, probability in ranked for cell in (label, f"{probability:.6f}")]
            writer.writerow(map(spreadsheet_safe, [outcome.path or "", outcome.answer, *cells, *evidence]))
        else:
            others = ", ".join(f"{label} {probability:.1%}" for label, probability in ranked)
            print(
                outcome.path, outcome.answer.ljust(max(map(len, predictor.labels[:100]))), others, *evidence, sep="  "
            )
        sys.stdout.flush()
    return 2 if faults else 0


def _holds_prompts(path: Path) -> bool:
    """Whether the first argument is meant for prompts, and not for images."""
    from vlprompt.data.listing import is_image

    if path.is_dir():
        return (path / "prompts.safetensors").is_file()
    return not is_image(path.name) and (path.is_file() or not glob.has_magic(str(path))) and not _opens(path)


def _opens(path: Path) -> bool:
    from PIL import Image

    try:
        with Image.open(path):
            return True
    except (OSError, Image.DecompressionBombError):
        return False


def _report(fault: str, faults: list[str]) -> None:
    print(f"vlprompt: {fault}", file=sys.stderr)
    faults[:] = [fault]


def _expanded(patterns: Sequence[str], faults: list[str]) -> Iterator[Path]:
    from vlprompt.data.listing import is_image
    from vlprompt.data.own import images_under

    for pattern in patterns:
        literal, found = Path(pattern).expanduser(), False
        matches = [literal] if literal.exists() else map(Path, sorted(glob.glob(str(literal), recursive=True)))  # noqa: PTH207
        for match in matches:
            below = images_under(match) if match.is_dir() and "**" not in pattern else []
            for path in [match] if match.is_file() and (match == literal or is_image(match.name)) else below:
                found = True
                yield path
        if not found:
            _report(f"There are no images at {pattern}.", faults)


@command(
    "locate",
    arg("image", type=Path),
    arg("texts", nargs="+", metavar="TEXT"),
    arg("--box", action="append", metavar="LEFT,TOP,RIGHT,BOTTOM", help="a region, in pixels; repeatable"),
    arg("--grid", default="3x3", metavar="ROWSxCOLUMNS", help="the regions, if no box is given (default: 3x3)"),
    flag("--crop", "cut each region out, in place of circling it"),
    arg(
        "-o",
        "--output",
        type=Path,
        metavar="PICTURE",
        help="default: IMAGE-located.png here; scores go beside it as .json",
    ),
    BACKBONE,
    DEVICE,
)
def locate(args: argparse.Namespace) -> None:
    """Find which region of an image each text names. Do not use it on people: see docs/zero-shot.md."""
    from vlprompt import files
    from vlprompt.data.transforms import as_seen, opened
    from vlprompt.engine.world import get_world
    from vlprompt.experiments import marks
    from vlprompt.model.backbone import load_backbone

    output = args.output or Path(f"{args.image.stem}-located.png")
    if output.suffix.lower() not in (".png", ".jpg", ".jpeg") or output.resolve() == args.image.resolve():
        raise UserError(f"{output} must end in .png or .jpg, and must not be the image itself.")
    with opened(str(args.image)) as stored:
        image = as_seen(stored)
    try:
        rows, columns = map(positive, re.split("[x,]", args.grid.lower()) * (1 + args.grid.isdigit()))
        boxes = [(a, b, c, d) for a, b, c, d in (map(float, box.split(",")) for box in args.box or [])]
    except (ValueError, argparse.ArgumentTypeError):
        raise UserError("--grid takes ROWSxCOLUMNS, and --box takes LEFT,TOP,RIGHT,BOTTOM.") from None
    if (len(boxes) or rows * columns) > marks.MAX_REGIONS:
        raise UserError(f"The limit is {marks.MAX_REGIONS:,} regions.")
    boxes = boxes or marks.grid_boxes(image.size, rows, columns)
    clip = load_backbone(args.backbone or "ViT-B/16", get_world(args.device).device)
    logits = marks.region_logits(clip, image, boxes, args.texts, crop=args.crop)
    found = [
        {"text": text, "box": boxes[own.argmax()], "logits": raw.tolist(), "probabilities": own.tolist()}
        for text, raw, own in zip(args.texts, logits, marks.match(logits), strict=True)
    ]
    with files.atomic(output) as temporary:
        picture = marks.annotated(image, [(match["text"], match["box"]) for match in found])
        picture.save(temporary, "png" if output.suffix.lower() == ".png" else "jpeg")
    files.write_json(output.with_suffix(".json"), {"image": str(args.image), "boxes": boxes, "matches": found})
    for match in found:
        print(
            f"{match['text']}: {','.join(f'{edge:.0f}' for edge in match['box'])} ({max(match['probabilities']):.1%})"
        )
    print(f"Wrote {output} and {output.with_suffix('.json')}")
