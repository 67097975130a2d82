"""Hand-written sentences for classes: sets of templates, users' files of them, and descriptions."""

import random
from collections.abc import Sequence
from pathlib import Path

from yacs.config import CfgNode

from vlprompt import files
from vlprompt.classes import Classes
from vlprompt.data import wordnet
from vlprompt.data.tables import clean, loosely, read_lines
from vlprompt.errors import UserError, some

CONNECTING_VERBS = ("is", "are", "has", "have", "may", "can", "often", "typically", "usually")


def named_templates(name: str, classes: Classes) -> list[str]:
    """A set by its name, or `name` itself if it is a template."""
    from open_clip import OPENAI_IMAGENET_TEMPLATES, SIMPLE_IMAGENET_TEMPLATES

    if "{}" in name:
        return [name]
    seven, eighty = ([t("{}") for t in known] for known in (SIMPLE_IMAGENET_TEMPLATES, OPENAI_IMAGENET_TEMPLATES))
    sets = {
        "dataset": [classes.template],
        "bare": ["{}"],
        "clip7": seven,
        "clip60": random.Random(0).sample(eighty, 60),
        "clip80": eighty,
        "ensemble": seven if classes.dataset == "imagenet" else [*seven, classes.template],
    }
    if name.lower() not in sets:
        raise UserError(
            f"TEMPLATES must hold {{}} or be one of {', '.join(sets)}, not {name!r}. A file is TEMPLATES_FILE."
        )
    return sets[name.lower()]


def read_templates(path: Path) -> list[str]:
    """One a line. Lines above the first template are a title."""
    lines = read_lines(path)
    first = next((i for i, line in enumerate(lines) if "{}" in line), None)
    faulty = [line for line in lines[first:] if "{}" not in line]
    if first is None or faulty:
        raise UserError(
            f"Each template in {path} needs {{}} where the class name goes: {some(faulty, 2) or 'it is empty'}"
        )
    return lines[first:]


def read_descriptions(path: Path, names: Sequence[str]) -> list[list[str]]:
    """Each class's entries in a JSON object of lists, whose keys may differ in letter case and underscores."""
    content = files.read_json(path)
    if not isinstance(content, dict):
        raise UserError(f"{path} must be a JSON object with a list of texts for each class name.")
    loose = {loosely(name): entries for name, entries in content.items()}
    found = [content.get(name) or loose.get(loosely(name)) or [] for name in names]
    found = [[entries] if isinstance(entries, str) else entries for entries in found]
    if not all(isinstance(entries, list) and all(isinstance(e, str) for e in entries) for entries in found):
        raise UserError(f"{path} must give each class a list of texts.")
    found = [[clean(entry) for entry in entries if entry.strip()] for entries in found]
    if missing := [name for name, entries in zip(names, found, strict=True) if not entries]:
        raise UserError(f"{path} has no descriptions for {len(missing)} classes: {some(missing, 20)}.")
    return found


def are_attributes(descriptions: Sequence[Sequence[str]]) -> bool:
    """A file holds sentences, used as they are, if most of its entries end like one; else attributes."""
    entries = [entry for own in descriptions for entry in own]
    return 2 * sum(entry.endswith((".", "!", "?")) for entry in entries) <= len(entries)


def with_attribute(name: str, attribute: str) -> str:
    first = attribute.split()[0].lower()
    link = "" if first in CONNECTING_VERBS else "is " if first in ("a", "an", "used") else "has "
    return f"{name.replace('_', ' ')}, which {link}{attribute}."


def class_sentences(classes: Classes, cfg: CfgNode) -> list[list[str]]:
    """Each class's sentences, by the first that is set of DESCRIPTIONS_FILE, WORDNET, TEMPLATES_FILE, TEMPLATES."""
    names = classes.names
    if cfg.DESCRIPTIONS_FILE:
        descriptions = read_descriptions(Path(cfg.DESCRIPTIONS_FILE), names)
        if not are_attributes(descriptions):
            return descriptions
        return [[with_attribute(name, entry) for entry in own] for name, own in zip(names, descriptions, strict=True)]
    if cfg.WORDNET:
        wnids = classes.wnids or wordnet.wnids_named(names)
        return [[f"a photo of a {name}, {wordnet.definition(wnid)}."] for name, wnid in zip(names, wnids, strict=True)]
    return classes.fill(chosen_templates(classes, cfg))


def chosen_templates(classes: Classes, cfg: CfgNode) -> list[str]:
    return read_templates(Path(cfg.TEMPLATES_FILE)) if cfg.TEMPLATES_FILE else named_templates(cfg.TEMPLATES, classes)


def template_settings(given: str | None) -> dict[str, str]:
    """From a command's argument, which is a template, a set's name or a file."""
    if not given:
        return {}
    return {"TEMPLATES_FILE" if "{}" not in given and ("." in given or Path(given).is_file()) else "TEMPLATES": given}
