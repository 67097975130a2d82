"""The command that shows the state of each run in an output folder."""

import argparse
from collections import Counter
from pathlib import Path

from vlprompt.cli.arguments import OUTPUT, PLUGIN, arg, command

COUNTED = ("done", "running", "failed", "waiting")


@command("status", arg("directory", nargs="?", help="an output folder, or any folder in one"), OUTPUT, PLUGIN)
def status(args: argparse.Namespace) -> None:
    """Show which runs are done, running, failed, waiting and out of date."""
    from vlprompt.runs.state import stored_state
    from vlprompt.storage.folder import find_runs

    directory, counts = Path(args.directory or args.output).resolve(), Counter[str]()
    for folder in find_runs(directory):
        found = stored_state(folder)
        state = found.partition(":")[0].partition(" (")[0]
        reason = found.removeprefix(state)
        if state == "failed":
            reason = ": " + folder.error.read_text(encoding="utf-8").partition("\n")[0]
        print(f"{state:8} {folder.path.relative_to(directory)}{reason}")
        counts["waiting" if state.startswith("to ") else state] += 1
    print(", ".join(f"{counts[state]} {state}" for state in dict.fromkeys([*COUNTED, *counts])))
