"""python -m benchmarks [NAME ...] prints the tables of docs/performance.md. Run nothing else meanwhile."""

import sys

from tabulate import tabulate

from benchmarks import commands, growth, scale, speed

BENCHMARKS = {
    "speed": speed.compare,
    "libraries": speed.libraries,
    "memory": speed.memory,
    "classes": scale.exact_loss,
    "templates": scale.templates,
    "commands": commands.commands,
    "growth": growth.growth,
}

if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - set(BENCHMARKS):
        sys.exit(f"There is no benchmark {', '.join(unknown)}. There are: {', '.join(BENCHMARKS)}.")
    for name in sys.argv[1:] or BENCHMARKS:
        rows = []
        for row in BENCHMARKS[name]():
            rows.append(row)
            print(name, *row.values(), file=sys.stderr, flush=True)
        print(tabulate(rows, "keys", "pipe", floatfmt=".2f"), end="\n\n", flush=True)
