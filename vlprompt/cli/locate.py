"""The command that finds regions in an image."""

import argparse
import re
from pathlib import Path

from vlprompt.cli.arguments import BACKBONE, DEVICE, arg, command, flag, positive
from vlprompt.errors import UserError


@command(
    "locate",
    arg("image", type=Path),
    arg("texts", nargs="+", metavar="TEXT"),
    arg("--box", action="append", metavar="LEFT,TOP,RIGHT,BOTTOM", help="a region, in pixels; repeatable"),
    arg("--grid", default="3x3", metavar="ROWSxCOLUMNS", help="the regions, if no box is given (default: 3x3)"),
    flag("--crop", "cut each region out, in place of circling it"),
    arg("-o", "--output", type=Path, metavar="PICTURE", help="default: IMAGE-located.png; scores go beside it"),
    BACKBONE,
    DEVICE,
)
def locate(args: argparse.Namespace) -> None:
    """Find which region of an image each text names. Do not use it on people: see docs/zero-shot.md."""
    from vlprompt import files
    from vlprompt.data.decoding import as_seen, opened
    from vlprompt.model.backbone import load_backbone
    from vlprompt.tools import marks
    from vlprompt.world import get_world

    output = args.output or Path(f"{args.image.stem}-located.png")
    if output.suffix.lower() not in (".png", ".jpg", ".jpeg") or output.resolve() == args.image.resolve():
        raise UserError(f"{output} must end in .png or .jpg, and must not be the image itself.")
    scores = output.with_suffix(".json")
    if scores.exists() and "matches" not in (files.read_record(scores) or {}):
        raise UserError(f"The scores would replace {scores}. Choose another name with -o.")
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
    files.write_json(scores, {"image": str(args.image), "boxes": boxes, "matches": found})
    for match in found:
        edges = ",".join(f"{edge:.0f}" for edge in match["box"])
        print(f"{match['text']}: {edges} ({max(match['probabilities']):.1%})")
    print(f"Wrote {output} and {scores}")
