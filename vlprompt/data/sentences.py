"""Hand-written sentences for classes: sets of templates, users' files of them, and descriptions."""

import random
from collections.abc import Sequence
from pathlib import Path

from yacs.config import CfgNode

from vlprompt.classes import Classes
from vlprompt.data import wordnet
from vlprompt.data.descriptions import read_descriptions
from vlprompt.data.tables import read_lines
from vlprompt.data.templates import check_template, has_placeholder
from vlprompt.errors import UserError

CONNECTING_VERBS = ("is", "are", "has", "have", "may", "can", "often", "typically", "usually")


def named_templates(name: str, classes: Classes) -> list[str]:
    """A set by its name, or `name` itself if it is a template."""
    from open_clip import OPENAI_IMAGENET_TEMPLATES, SIMPLE_IMAGENET_TEMPLATES

    if has_placeholder(name):
        check_template(name)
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
    if not lines:
        raise UserError(f"{path} holds no templates. Write one a line, with {{}} where the class name goes.")
    first = next((i for i, line in enumerate(lines) if has_placeholder(line)), 0)
    for template in lines[first:]:
        check_template(template, path)
    return lines[first:]


def are_attributes(descriptions: Sequence[Sequence[str]]) -> bool:
    """A file holds sentences, used as they are, if most of its entries end like one; else attributes."""
    entries = [entry for class_entries in descriptions for entry in class_entries]
    return 2 * sum(entry.endswith((".", "!", "?")) for entry in entries) <= len(entries)


def with_attribute(name: str, attribute: str) -> str:
    if attribute == name:
        return f"{name.replace('_', ' ')}."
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
        return [
            [with_attribute(name, entry) for entry in entries]
            for name, entries in zip(names, descriptions, strict=True)
        ]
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
    is_file = not has_placeholder(given) and ("." in given or Path(given).is_file())
    return {"TEMPLATES_FILE" if is_file else "TEMPLATES": given}
