"""The command that learns from users' own images."""

import argparse
from pathlib import Path

from vlprompt.cli.arguments import BACKBONE, FORCE, NAMES, PAIRS, PLUGIN, arg, command


@command(
    "fit",
    arg("source", help="a folder with a folder a class, or a CSV file of paths and labels"),
    arg("-o", "--output", required=True, metavar="FILE"),
    arg("--trainer", help="default: the best of zero-shot, CoOp and a linear probe"),
    BACKBONE,
    NAMES,
    arg("--seed", type=int, default=1),
    FORCE,
    PLUGIN,
    PAIRS,
)
def fit(args: argparse.Namespace) -> None:
    """Learn from your own labelled images."""
    from vlprompt import files
    from vlprompt.settings import schema
    from vlprompt.tools.fitting import fit

    files.refuse_to_replace(Path(args.output), args.force)
    settings = {"DATASET.RENAME_FILE": args.names or "", **schema.pairs(args.pairs)}
    options = {"trainer": args.trainer, "backbone": args.backbone, "seed": args.seed}
    result = fit(args.source, args.output, **options, settings=settings, say=print)
    print(f"\n{result}\n\nSaved {result.trainer}, trained on all but any test images, to {args.output}")
