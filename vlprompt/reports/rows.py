"""Which scores may be averaged together, and what to call each such group."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from vlprompt.reports.collect import Score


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
        return not (self.variant or self.overrides)


def row_of(score: Score, ignored: str = "") -> Row:
    """`ignored` is a setting that the table has as its columns."""
    results = score.results
    pretrained = tuple(results.get("pretrained_on", ()))
    skipped = (ignored, "MODEL.INIT_WEIGHTS", "MODEL.BACKBONE.NAME")
    overrides = tuple((k, shown(v)) for k, v in sorted(results.get("overrides", {}).items()) if k not in skipped)
    if init := results.get("overrides", {}).get("MODEL.INIT_WEIGHTS"):
        overrides += (("INIT", results.get("init_recipe") or init),) * (ignored != "MODEL.INIT_WEIGHTS")
    return Row(
        score.trainer,
        results.get("recipe", "" if score.protocol == "train" else score.recipe),
        results.get("variant", ""),
        overrides,
        results.get("tag", ""),
        results.get("code", ""),
        "" if ignored == "MODEL.BACKBONE.NAME" else results.get("backbone", ""),
        pretrained,
        0 if score.protocol == "fewshot" or ignored == "DATASET.NUM_SHOTS" else score.shots,
    )


def rows_of(scores: Sequence[Score], ignored: str = "") -> list[Row]:
    """
    Runs can differ with no override to show for it, as when a recipe's file was edited between two of them.
    Within a row only what the recipe varies may differ from one dataset or shot count to another.
    """
    rows, skipped = [row_of(score, ignored) for score in scores], (ignored, "SEED", "MODEL.INIT_WEIGHTS")
    varying: dict[Row, set[str]] = defaultdict(set)
    for row, score in zip(rows, scores, strict=True):
        if "varying" in score.results:
            varying[row].update(score.results["varying"])

    def settings(row: Row, score: Score) -> Iterator[tuple[str, str, set[str]]]:
        """Each key, its value, and its values so far in the runs that must agree on it."""
        everywhere, here = values[row], values[row, score.dataset, score.shots]
        free = varying.get(row)
        for key, value in score.results.get("settings", {}).items():
            if key not in skipped:
                local = free is None or key in free or key.startswith("DATASET.")
                yield key, shown(value), (here if local else everywhere)[key]

    values: dict[object, dict[str, set[str]]] = defaultdict(lambda: defaultdict(set))
    for row, score in zip(rows, scores, strict=True):
        for _, value, seen in settings(row, score):
            seen.add(value)
    return [
        row._replace(overrides=(*row.overrides, *sorted((k, v) for k, v, seen in settings(row, s) if len(seen) > 1)))
        for row, s in zip(rows, scores, strict=True)
    ]


def fill_in(groups: Mapping[Row, list[Score]]) -> None:
    """
    An override is none where a dataset's recipe has that value anyway, as with 50 epochs of CoOp on ImageNet.
    Such a run belongs to the row with the override too.
    """
    families = defaultdict(list)
    for row, own in groups.items():
        families[row._replace(overrides=())].append((row, set(row.overrides), list(own)))
    for family in families.values():
        for row, overrides, own in family:
            taken = {(score.dataset, score.shots, score.seed) for score in own}
            for score in (score for _, fewer, others in family if fewer < overrides for score in others):
                settings = {key: shown(value) for key, value in score.results.get("settings", {}).items()}
                if overrides <= settings.items() and (place := (score.dataset, score.shots, score.seed)) not in taken:
                    taken.add(place)
                    groups[row].append(score)


def shown(value: Any) -> str:
    return f"{value:g}" if isinstance(value, float) else str(value)


def shared(rows: Mapping[Row, Sequence[Score]]) -> dict[str, str]:
    """The departures from their recipes that all runs have in common, which a table states once."""
    overrides = [set(row.overrides) for row, own in rows.items() if own and own[0].results]
    return dict(sorted(set.intersection(*overrides))) if overrides else {}


def shared_note(rows: Mapping[Row, Sequence[Score]]) -> list[str]:
    settings = ", ".join(f"{key}={value}" for key, value in shared(rows).items())
    backbones = {row.backbone for row in rows if row.backbone}
    notes = [f"Backbone: {name}." for name in backbones if len(backbones) == 1 and name != "ViT-B/16"]
    return notes + ([f"All runs depart from their recipes by: {settings}."] if settings else [])


def labels(rows: Mapping[Row, Sequence[Score]]) -> dict[Row, str]:
    """The trainer's name, and then only what sets a row apart. Pretraining is always shown."""
    hidden = shared(rows).keys()
    by_trainer = defaultdict(list)
    for row in rows:
        by_trainer[row.trainer].append(row)
    backbones = {row.backbone for row in rows if row.backbone}
    named: dict[Row, str] = {}
    for siblings in by_trainer.values():
        values = {row: dict(row.overrides) for row in siblings}
        keys = sorted({key for own in values.values() for key in own} - hidden)
        for row in siblings:
            settings = rows[row][0].results.get("settings", {}) if rows[row] else {}
            differs = {name for name in ("recipe", "code", "shots") if len({getattr(s, name) for s in siblings}) > 1}
            parts = [row.recipe * ("recipe" in differs), row.variant]
            own = {key: shown(value) for key, value in settings.items() if key in keys} | values[row]
            parts += [
                f"{re.sub(r'^TRAINER[.][^.]+[.]', '', key)}={own[key]}"
                for key in keys
                if own.get(key) or key in values[row]
            ]
            parts += [row.tag, f"code {row.code[:7]}" * ("code" in differs and bool(row.code))]
            parts += [f"{row.shots} shots" * ("shots" in differs), row.backbone * (len(backbones) > 1)]
            parts += [f"pretrained on {' + '.join(row.pretrained_on)}" * bool(row.pretrained_on)]
            details = ", ".join(filter(None, parts))
            label = f"{row.trainer} ({details})" if details else row.trainer
            named[row] = f"{label} #{len(named) + 1}" if label in named.values() else label
    return named
