"""Keeps a command from writing over what it reads."""

from collections.abc import Iterable
from pathlib import Path

from yacs.config import CfgNode

from vlprompt.errors import UserError
from vlprompt.interop.checkpoints import locate
from vlprompt.model.catalog import look_up
from vlprompt.settings.resolution import method_settings, names_a_file, training_settings


def check_output(output: Path, inputs: Iterable[str | Path]) -> None:
    """Refuses a folder, and any of `inputs` under any name."""
    if output.is_dir():
        raise UserError(f"{output} is a folder. Name a file.")
    if output.exists() and any(Path(path).is_file() and output.samefile(path) for path in inputs):
        raise UserError(f"{output} is one of this command's inputs, so it is never replaced. Choose another name.")


def files_named(cfg: CfgNode) -> list[Path]:
    """The files that these settings name, the towers' weights among them."""
    named = [Path(value) for key, value in training_settings(cfg).items() if value and names_a_file(key)]
    towers = [cfg.MODEL.BACKBONE.NAME, *(method_settings(cfg).get(key) for key in ("TEACHER", "COMPANION"))]
    weights = [look_up(name).on_disk() for name in towers if name]
    return [*(locate(path) if path.is_dir() else path for path in named), *filter(None, weights)]
