"""The command that learns from users' own images."""

import argparse
from pathlib import Path

from vlprompt.cli.arguments import FORCE, NAMES, PAIRS, PLUGIN, SOURCE_FLAGS, arg, command, source_settings


@command(
    "fit",
    arg("source", help="a folder with a folder a class, or a table of paths and labels"),
    arg("-o", "--output", required=True, metavar="FILE"),
    arg("--report", metavar="PAGE", help="also write an HTML page: the confusion matrix, mistakes and suspect labels"),
    arg("--trainer", help="default: KernelProbe"),
    arg("--backbone", default="", help="used alone; default: SigLIP 2 with DINOv2, or ViT-B/16 for other trainers"),
    NAMES,
    *SOURCE_FLAGS,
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
    from vlprompt.tools.outputs import check_output

    for path in (Path(name).expanduser() for name in (args.output, args.report) if name):
        check_output(path, [Path(args.source).expanduser(), *args.plugin])
        files.refuse_to_replace(path, args.force)
    settings = {"DATASET.RENAME_FILE": args.names or "", **source_settings(args), **schema.pairs(args.pairs)}
    options = {"trainer": args.trainer, "backbone": args.backbone, "seed": args.seed, "report": args.report}
    result = fit(args.source, args.output, **options, settings=settings, say=print)
    print(f"\n{result}\n\nSaved {result.trainer}, trained on all but any test images, to {args.output}")
    if args.report:
        print(f"Wrote {args.report}")
