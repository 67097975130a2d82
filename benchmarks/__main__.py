"""Prints the tables of docs/performance.md and docs/gpu.md. Run nothing else meanwhile."""

import argparse
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from tabulate import tabulate

from benchmarks import commands, decoding, growth, scale, speed, whole_runs

BENCHMARKS: dict[str, Callable[[], Iterable[dict[str, Any]]]] = {
    "speed": speed.compare,
    "libraries": speed.libraries,
    "memory": speed.memory,
    "classes": scale.exact_loss,
    "templates": scale.templates,
    "commands": commands.commands,
    "growth": growth.growth,
    "gpu": whole_runs.compare,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"of {', '.join(BENCHMARKS)}, and decoding; default: all but that")
    parser.add_argument("--beside", type=Path, metavar="CHECKOUT", help="for decoding: the checkout to compare with")
    parser.add_argument("--cpu-time", action="store_true", help="for decoding on a busy machine, with no workers")
    args = parser.parse_args()
    if "decoding" in args.names:
        if not args.beside:
            parser.error("decoding needs --beside CHECKOUT")
        clock = "process_time" if args.cpu_time else "perf_counter"
        BENCHMARKS["decoding"] = lambda: decoding.compare(args.beside, clock)
    if unknown := set(args.names) - set(BENCHMARKS):
        parser.error(f"there is no benchmark {', '.join(unknown)}")
    for name in args.names or BENCHMARKS:
        rows = []
        for row in BENCHMARKS[name]():
            rows.append(row)
            print(name, *row.values(), file=sys.stderr, flush=True)
        print(tabulate(rows, "keys", "pipe", floatfmt=".2f"), end="\n\n", flush=True)
