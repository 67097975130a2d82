"""Which scores may be averaged together, and what to call each such group."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from vlprompt import files
from vlprompt.report.collect import Score


class Row(NamedTuple):
    """Scores are averaged only within a row. Starting prompts count by their recipe, as each seed has its own."""

    trainer: str
    recipe: str
    variant: str = ""
    overrides: tuple[tuple[str, str], ...] = ()
    tag: str = ""
    code: str = ""
    backbone: str = ""
    pretrained_on: tuple[str, ...] = ()
    shots: int = 0

    @property
    def as_published(self) -> bool:
        return not (self.variant or any(key != "MODEL.BACKBONE.NAME" for key, _ in self.overrides))


def row_of(score: Score, ignored: str = "") -> Row:
    """`ignored` is a setting that the table has as its columns."""
    results = score.results
    pretrained = tuple(results.get("pretrained_on", ()))
    skipped = (ignored, "MODEL.INIT_WEIGHTS")
    overrides = tuple((k, shown(v)) for k, v in sorted(results.get("overrides", {}).items()) if k not in skipped)
    if init := results.get("overrides", {}).get("MODEL.INIT_WEIGHTS"):
        overrides += (("INIT", results.get("init_recipe") or init),) * (ignored != "MODEL.INIT_WEIGHTS")
    recipe = results.get("recipe", score.recipe)
    if results.get("protocol") == "train" and score.protocol == "train":  # its folder's name says nothing
        own = {k: v for k, v in results["settings"].items() if k not in ("SEED", "DATASET.NAME", ignored)}
        recipe = files.digest(own)[:8]
    return Row(
        score.trainer,
        recipe,
        results.get("variant", ""),
        overrides,
        results.get("tag", ""),
        results.get("code", ""),
        "" if ignored == "MODEL.BACKBONE.NAME" else results.get("backbone", ""),
        pretrained,
        0 if score.protocol == "fewshot" or ignored == "DATASET.NUM_SHOTS" else score.shots,
    )


def shown(value: Any) -> str:
    return f"{value:g}" if isinstance(value, float) else str(value)


def shared(rows: Mapping[Row, Sequence[Score]]) -> dict[str, str]:
    """The departures from their recipes that all runs have in common, which a table states once."""
    overrides = [set(row.overrides) for row, own in rows.items() if own and own[0].results]
    return dict(sorted(set.intersection(*overrides))) if overrides else {}


def shared_note(rows: Mapping[Row, Sequence[Score]]) -> list[str]:
    settings = ", ".join(f"{key}={value}" for key, value in shared(rows).items())
    return [f"All runs depart from their recipes by: {settings}."] if settings else []


def labels(rows: Mapping[Row, Sequence[Score]]) -> dict[Row, str]:
    """The trainer's name, and then only what sets a row apart. Pretraining is always shown."""
    hidden = {"MODEL.BACKBONE.NAME", *shared(rows)}
    by_trainer = defaultdict(list)
    for row in rows:
        by_trainer[row.trainer].append(row)
    backbones = {row.backbone for row in rows if row.backbone}
    named = {}
    for siblings in by_trainer.values():
        values = {row: dict(row.overrides) for row in siblings}
        keys = sorted({key for own in values.values() for key in own} - hidden)
        for row in siblings:
            settings = rows[row][0].results.get("settings", {}) if rows[row] else {}
            differs = {name for name in ("recipe", "code", "shots") if len({getattr(s, name) for s in siblings}) > 1}
            parts = [row.recipe * ("recipe" in differs), row.variant]
            own = {key: shown(value) for key, value in settings.items() if key in keys} | values[row]
            parts += [f"{re.sub(r'^TRAINER[.][^.]+[.]', '', key)}={own[key]}" for key in keys if key in own]
            parts += [row.tag, f"code {row.code[:7]}" * ("code" in differs and bool(row.code))]
            parts += [f"{row.shots} shots" * ("shots" in differs), row.backbone * (len(backbones) > 1)]
            parts += [f"pretrained on {' + '.join(row.pretrained_on)}" * bool(row.pretrained_on)]
            details = ", ".join(filter(None, parts))
            named[row] = f"{row.trainer} ({details})" if details else row.trainer
    return named
