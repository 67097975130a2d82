"""Commands that read an output folder. They import no torch."""

import argparse
import sys
from pathlib import Path

from vlprompt.cli.arguments import OUTPUT, arg, command, flag, words

DIRECTORY = arg("directory", nargs="?", help="an output folder, or any folder in one (default: $OUTPUT or ./output)")
SUFFIXES = {".md": "markdown", ".tex": "latex", ".csv": "csv", ".json": "json", ".html": "html"}


@command(
    "report",
    DIRECTORY,
    arg(
        "--format",
        type=str.lower,
        choices=("terminal", *SUFFIXES.values()),
        help="default: by the suffix of -o, or else terminal",
    ),
    arg("-o", "--output", dest="file", type=Path, metavar="FILE", help="write here, and not to the terminal"),
    arg("--figures", type=Path, metavar="FOLDER", help="also save the figures there, as PDF"),
    arg("--by", default="", metavar="KEY", help="tabulate and plot against this setting"),
    arg("--baseline", default="", metavar="ROW", help="show each row's gain over this one, with a paired test"),
    arg("--row", action="append", default=[], metavar="ROW", help="show only the rows so named, in this order"),
    arg("--rename", action="append", default=[], nargs=2, metavar=("ROW", "NAME"), help="give a row another name"),
    arg("--published", action="extend", default=[], type=words, metavar="METHODS", help="add their published figures"),
    flag("--intervals", "show intervals in LaTeX too"),
)
def report(args: argparse.Namespace) -> None:
    """Print leaderboards and costs, and draw figures."""
    from vlprompt import files
    from vlprompt.reports import latex, text
    from vlprompt.reports.build import build

    directory = Path(args.directory or OUTPUT[1]["default"])
    built = build(directory, args.by, args.baseline, args.row, dict(args.rename), args.published)
    form = args.format or SUFFIXES.get(args.file.suffix.lower() if args.file else "", "terminal")
    if args.figures or form == "html":
        from vlprompt.reports import page
    if args.figures:
        page.save_figures(built, args.figures)
    if form == "html":
        content = page.page(built)
    elif form == "latex":
        content = latex.paper(built.tables, built.left_out, intervals=args.intervals)
    else:
        content = text.render(built.everything, form)
    if not args.file:
        sys.stdout.write(content)
        return
    files.write(args.file, content)
    if built.left_out.rows:
        print(f"Runs left out: {len(built.left_out.rows):,}. {args.file} says why.", file=sys.stderr)
