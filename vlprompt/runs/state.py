"""What `run` would find in a folder. `status`, `--dry-run` and Slurm all ask here, so they agree with it."""

from contextlib import suppress

from yacs.config import CfgNode

from vlprompt import files
from vlprompt.errors import UserError
from vlprompt.interop.logs import foreign_state
from vlprompt.registry import TRAINER_REGISTRY
from vlprompt.runs.grid import as_planned_now
from vlprompt.runs.identity import identity_of
from vlprompt.runs.run import Run
from vlprompt.settings import recipes
from vlprompt.settings.resolution import changed
from vlprompt.storage.code import edited_since
from vlprompt.storage.folder import RunFolder
from vlprompt.storage.identity import listed


def state_of(cfg: CfgNode) -> str:
    """One of: done, to score, to resume, waiting, running, failed, or out of date with the reasons."""
    folder = RunFolder(cfg.OUTPUT_DIR)
    if (state := folder.state()) == "running" or not folder.holds_work:
        return state
    try:
        run = Run(cfg)
        differences, scored = folder.differences(run.identity), state == "done" and run.is_scored()
    except UserError as error:
        differences, scored = folder.differences(identity_of(TRAINER_REGISTRY.get(cfg.TRAINER.NAME)(cfg))), True
        state += f" (its images were not checked: {error})"
    if differences:
        return f"out of date: {listed(differences)}"
    if state == "done" and not scored:
        return "to score"
    return "to resume" if state == "waiting" else state


def stored_state(folder: RunFolder) -> str:
    """The same for a folder alone, by the settings that it holds and by its recipe as that is now."""
    identity = files.read_record(folder.identity)
    if not identity or not folder.holds_training or not folder.config.exists():
        foreign = None if identity or folder.results.exists() else foreign_state(folder.path)
        return {"done": "done", "unfinished": "waiting (another codebase's)", None: folder.state()}[foreign]
    try:
        cfg = recipes.from_config(folder.config, {"OUTPUT_DIR": str(folder.path), "DEVICE": "cpu"})
        with suppress(UserError):  # its recipe's file is gone
            cfg = changed(cfg, as_planned_now(cfg, files.read_record(folder.results) or {}))
        return state_of(cfg)
    except UserError as error:
        if edited_since(identity.get("sources", {})):  # a plugin that is not loaded, whose files can still be read
            return "out of date: the method's code has changed"
        trainer = identity["settings"]["TRAINER.NAME"]
        reason = error if trainer in TRAINER_REGISTRY else f"pass the file that defines {trainer} as --plugin"
        return f"{folder.state()} (not checked: {reason})"
