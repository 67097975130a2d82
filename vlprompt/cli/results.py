"""Commands that read an output folder. They import no torch."""

import argparse
import sys
from collections import Counter
from pathlib import Path

from vlprompt.cli.arguments import OUTPUT, arg, command
from vlprompt.errors import UserError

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
    arg("--baseline", default="", metavar="ROW", help="show each row's gain over this one"),
)
def report(args: argparse.Namespace) -> None:
    """Print leaderboards and costs, and draw figures."""
    from vlprompt import files
    from vlprompt.reports.collect import collect
    from vlprompt.reports.costs import costs
    from vlprompt.reports.leaderboards import leaderboards
    from vlprompt.reports.text import render

    directory = Path(args.directory or OUTPUT[1]["default"])
    scores = collect(directory)
    tables = leaderboards(scores, args.by, args.baseline) + ([] if args.by else costs(scores))
    if not tables:
        raise UserError(f"There are no runs under {directory}.")
    form = args.format or SUFFIXES.get(args.file.suffix.lower() if args.file else "", "terminal")
    if args.figures or form == "html":
        from vlprompt.reports import page
    if args.figures:
        page.save_figures(tables, scores, args.figures)
    content = page.page(tables, scores) if form == "html" else render(tables, form)
    if args.file:
        files.write(args.file, content)
    else:
        sys.stdout.write(content)


@command("status", DIRECTORY, OUTPUT)
def status(args: argparse.Namespace) -> None:
    """Show which runs are done, running, failed and waiting."""
    from vlprompt.storage.folder import find_runs

    directory = Path(args.directory or args.output).resolve()
    states = {folder: folder.state() for folder in find_runs(directory)}
    for folder, state in states.items():
        reason = ": " + folder.error.read_text(encoding="utf-8").partition("\n")[0] if state == "failed" else ""
        print(f"{state:8} {folder.path.relative_to(directory)}{reason}")
    counts = Counter(states.values())
    print(", ".join(f"{counts[state]} {state}" for state in ("done", "running", "failed", "waiting")))
