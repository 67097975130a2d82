"""The command that lists, downloads and checks datasets."""

import argparse
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from vlprompt.cli.arguments import PLUGIN, ROOT, arg, command
from vlprompt.errors import UserError, command_line

if TYPE_CHECKING:
    from vlprompt.data.base import DatasetBase


@command(
    "data",
    arg("action", choices=("list", "download", "check")),
    arg("names", nargs="*", default=[], metavar="NAME", help="datasets, or `all` for the 11 benchmarks"),
    arg("--from", dest="source", type=Path, metavar="FOLDER", help="where your ILSVRC2012 tars and devkit are"),
    ROOT,
    PLUGIN,
)
def data(args: argparse.Namespace) -> int:
    """List, download or check datasets."""
    from tabulate import tabulate

    from vlprompt.data.base import expand
    from vlprompt.data.checking import check
    from vlprompt.data.download import describe, peak_gigabytes
    from vlprompt.registry import DATASET_REGISTRY
    from vlprompt.settings import schema

    root = Path(args.root).expanduser()
    datasets = [DATASET_REGISTRY.get(name) for name in expand([n for given in args.names for n in given.split(",")])]
    if args.action == "list":
        rows = [
            (
                cls.key,
                "yes" if (root / cls.folder).exists() else "no",
                cls.gigabytes or None,
                peak_gigabytes(cls) or None,
                cls.terms,
            )
            for cls in datasets or DATASET_REGISTRY
            if cls.folder
        ]
        print(tabulate(rows, ["dataset", f"in {root}", "about GB", "while unpacking", "terms"]))
        return 0
    if args.action == "check":
        datasets = datasets or [cls for cls in DATASET_REGISTRY if cls.folder and (root / cls.folder).exists()]
    if not datasets:
        raise UserError(f"Name a dataset, or `all`. {command_line('data', 'list', '--root', args.root)} shows them.")
    if args.action == "download":
        print("\n".join(map(describe, datasets)), flush=True)
    cfg = schema.to_node({**schema.TRAINING, **schema.RUNNING, "DATASET.ROOT": str(root)})
    status = 0
    for dataset in datasets:
        try:
            if args.action == "download":
                _download(dataset, root, args.source)
            print(check(dataset(cfg)))
        except UserError as error:
            print(f"vlprompt: {error}", file=sys.stderr)
            status = 2
    return status


def _download(dataset: "type[DatasetBase]", root: Path, source: Path | None) -> None:
    from vlprompt.data import download, ilsvrc

    if dataset.key == "imagenet" and source:
        ilsvrc.arrange(source.expanduser(), root / dataset.folder / dataset.images)
    download.download(dataset, root)
