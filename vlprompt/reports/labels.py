"""What to call each row: its trainer, and then how it differs from other rows and from the published recipe."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

from vlprompt import files
from vlprompt.errors import some
from vlprompt.reports import recipes
from vlprompt.reports.rows import Row, differing
from vlprompt.reports.scores import BACKBONE, INIT, PLACING, Facts, shown

USUAL_BACKBONE, USUAL_SHOTS = "ViT-B/16", 16
MOST_FURTHER_SETTINGS = 3  # named in a label beyond those that it needs to tell its row from others


def shared_overrides(rows: Sequence[Row]) -> Facts:
    """The departures from their recipes that all trained rows have in common, which a table states once."""
    overrides = [row.family.overrides for row in rows if any(s.sources and not s.seedless for s in row.scores)]
    return dict(sorted(frozenset.intersection(*overrides))) if overrides else {}


def shared_notes(rows: Sequence[Row]) -> list[str]:
    """What the labels leave out because all rows have it."""
    notes = []
    backbones = {row.facts.get(BACKBONE) for row in rows} - {None}
    if len(backbones) == 1 and USUAL_BACKBONE not in backbones:
        notes.append(f"Backbone: {backbones.pop()}.")
    shots = {row.family.shots for row in rows} - {0}
    if len(shots) == 1 and USUAL_SHOTS not in shots:
        notes.append(f"Trained on {shots_text(shots.pop())}.")
    if settings := ", ".join(f"{key}={shown(value)}" for key, value in shared_overrides(rows).items()):
        notes.append(f"All runs depart from their recipes by: {settings}.")
    return notes


def shots_text(shots: int) -> str:
    return "all images" if shots < 0 else "1 shot" if shots == 1 else f"{shots} shots"


def labels(rows: Sequence[Row], by: str = "") -> dict[Row, str]:
    """A different label for each row. One with no finished run changes no other's."""
    finished = [row for row in rows if row.scores]
    hidden = {*PLACING, BACKBONE, INIT, by, *shared_overrides(rows)}
    weights, by_trainer = defaultdict(set), defaultdict(list)
    for row in finished:
        weights[row.facts.get(BACKBONE)].add(row.facts.get("backbone weights"))
        by_trainer[row.family.trainer, row.family.foreign].append(row)
    several_shots = len({row.family.shots for row in finished} - {0}) > 1

    details: dict[Row, list[str]] = {row: [row.family.recipe, "no results"] for row in rows}
    for siblings in by_trainer.values():
        details |= _within_a_trainer(siblings, hidden)
    for row in finished:
        backbone, digest = row.facts.get(BACKBONE), row.facts.get("backbone weights")
        if row.family.foreign and (row.family.trainer, False) in by_trainer:
            details[row].append("other codebase")
        if several_shots and row.family.shots:
            details[row].append(shots_text(row.family.shots))
        if backbone and len(weights.keys() - {None}) > 1:
            details[row].append(backbone)
        if digest and len(weights[backbone] - {None}) > 1:
            details[row].append(f"weights {digest[:7]}")
        if row.family.pretrained_on:
            details[row].append(f"pretrained on {' + '.join(row.family.pretrained_on)}")

    with_results = {trainer for trainer, _ in by_trainer}
    named, seen = {}, Counter[str]()
    for row in rows:
        trainer, text = row.family.trainer, ", ".join(filter(None, details[row]))
        label = f"{trainer} ({text})" if text and (row.scores or trainer in with_results) else trainer
        seen[label] += 1
        named[row] = label if seen[label] == 1 else f"{label} #{seen[label]}"
    return named


def _within_a_trainer(siblings: Sequence[Row], hidden: set[str]) -> dict[Row, list[str]]:
    constants = {row: _constant_settings(row) for row in siblings}
    several_recipes = len({row.family.recipe for row in siblings}) > 1
    different_facts = differing([row.facts for row in siblings])
    different_settings = differing(list(constants.values()))
    overridden = {key for row in siblings for key, _ in row.family.overrides}
    several_formats = len({"engine" in row.facts for row in siblings if row.scores[0].sources}) > 1
    namesakes = defaultdict(list)
    for row in siblings:
        namesakes[row.family].append(row.facts)

    details = {}
    for row in siblings:
        family, first = row.family, row.scores[0]
        comparisons = [recipes.compare(score) for score in row.scores]
        departures = {key for comparison in comparisons if comparison for key in comparison.departures}
        as_published = all(comparison and comparison.same for comparison in comparisons)
        usual_names = ("default", first.protocol, first.dataset)
        custom_recipe = not (
            family.foreign or as_published or family.recipe in usual_names or first.protocol == "transfer"
        )
        needed = ((overridden | differing(namesakes[family]) | row.marks.keys()) & first.settings.keys()) - hidden
        named = family.variant or (family.foreign and several_recipes)  # which says what more settings would
        further = set() if named else (departures | different_settings) - needed - hidden
        parts = [family.recipe if several_recipes or custom_recipe else "", family.variant]
        parts += _settings_text(needed, constants[row])
        parts += [some(_settings_text(further, constants[row]), MOST_FURTHER_SETTINGS), family.tag]
        parts += _identity_text(row, siblings, different_facts) + _data_text(row.marks)
        if several_formats and "engine" not in row.facts and len(namesakes[family]) > 1:
            parts.append("format 1")
        details[row] = parts
    return details


def _constant_settings(row: Row) -> Facts:
    """The settings that have one value in all of the row's runs."""
    first = row.scores[0].settings
    return dict(set(first.items()).intersection(*(score.settings.items() for score in row.scores[1:])))


def _settings_text(keys: set[str], constants: Facts) -> list[str]:
    def text(key: str) -> str:
        name = re.sub(r"^(TRAINER\.[^.]+|DATALOADER\.TRAIN_X)\.", "", key)
        return f"{name}={shown(constants[key])}" if key in constants else f"{name} varies"

    return [text(key) for key in sorted(keys) if constants.get(key, "") is not None]


def _identity_text(row: Row, siblings: Sequence[Row], different: set[str]) -> list[str]:
    facts, parts = row.facts, []
    if facts.get("edited"):
        parts.append(f"edited code {facts['code'][:7]}")
    elif "code" in different and "code" in facts:
        parts.append(f"code {facts['code'][:7]}")
    parts += [f"edited {part} {digest[:7]}" for part, digest in facts.get("engine", ())]
    roles = sorted(key for key in different & facts.keys() if key.endswith(" weights") and key != "backbone weights")
    parts += [f"{role} {facts[role][:7]}" for role in roles]
    starts = {other.facts.get("init") for other in siblings if other.family.pretrained_on == row.family.pretrained_on}
    if facts.get("init") and (len(starts) > 1 or not row.family.pretrained_on):
        parts.append(f"INIT={facts['init']}")
    return parts


def _data_text(marks: dict[str, Any]) -> list[str]:
    counts = [count for key, count in sorted(marks.items()) if key.startswith("count ")]
    hashes = [digest for key, digest in sorted(marks.items()) if key == "dataset" or key.startswith("images ")]
    parts = [f"{' + '.join(f'{count:,}' for count in counts)} images"] if counts else []
    if hashes:
        parts.append(f"data {files.digest(hashes)[:7]}")
    return [*parts, "data not recorded"] if "unrecorded" in marks else parts
