"""A run's log.txt, which is also printed. Its result block is the one that the originals' parsers read."""

import os
import re
import sys
from pathlib import Path
from typing import Any

from tqdm import tqdm

from vlprompt import files

RESULT_LINE = re.compile(r"Finish(ed)? training$|Evaluate on the |=> (per-class )?result$|\* \w+: ")


def show(line: str) -> None:
    """Prints above any progress bar. If nobody reads any more, as after `| head`, the run goes on unseen."""
    try:
        tqdm.write(line)
        sys.stdout.flush()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


class Log:
    """With no `path` it only prints, and with `silent` it does nothing."""

    def __init__(self, path: Path | None, *, silent: bool = False) -> None:
        self.path, self.silent = None if silent else path, silent

    def __call__(self, line: str) -> None:
        if not self.silent:
            show(line)
        if self.path:
            files.append(self.path, line + "\n")

    def result(self, scores: dict[str, Any], title: str, *, trained: bool, per_class: bool) -> None:
        """Parsers take a log's last accuracy, so this block replaces any earlier one."""
        if self.path and self.path.exists():
            lines = self.path.read_text(encoding="utf-8", errors="replace").splitlines()
            files.write(self.path, "".join(f"{line}\n" for line in lines if not RESULT_LINE.match(line)))
        block = ["Finish training", "Finished training"] if trained else []
        if scores:
            block += [
                f"Evaluate on the {title}",
                "=> result",
                f"* total: {scores['total']:,}",
                f"* correct: {scores['correct']:,}",
                f"* accuracy: {scores['accuracy']:.1f}%",
                f"* error: {100 - scores['accuracy']:.1f}%",
                f"* macro_f1: {scores['macro_f1']:.1f}%",
            ]
        if scores and per_class:
            rows = enumerate(zip(scores["classnames"], scores["class_totals"], scores["class_correct"], strict=True))
            block += ["=> per-class result"] + [
                f"* class: {label} ({' '.join(name.split())})\ttotal: {total:,}\tcorrect: {right:,}\t"
                f"acc: {100 * right / total:.1f}%"
                for label, (name, total, right) in rows
                if total
            ]
        self("\n".join(block))
