"""Reads files of class descriptions, whose authors each spell class names their own way."""

import re
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from pathlib import Path

from vlprompt import files
from vlprompt.data.tables import clean, loosely
from vlprompt.errors import UserError, some

# The benchmarks' classes that the files of CuPL, Menon and Vondrick, or WaffleCLIP call by other words.
SYNONYMS = {
    # Caltech101
    "face": "off-center face",
    "car side": "side of a car",
    "cougar body": "body of a cougar cat",
    "cougar face": "face of a cougar cat",
    "crocodile head": "head of a crocodile",
    "flamingo head": "head of a flamingo",
    "snoopy": "snoopy (cartoon beagle)",
    "yin yang": "yin and yang symbol",
    # Flowers
    "ball moss": "air plant",
    "lotus": "lotus lotus",
    "pink-yellow dahlia": "pink and yellow dahlia",
    # EuroSAT
    "herbaceous vegetation land": "brushland or shrubland",
    "industrial buildings": "industrial buildings or commercial buildings",
    "residential buildings": "residential buildings or homes or apartments",
    # ImageNet
    "newt": "eft",
    "tights": "maillot",
}


def read_descriptions(path: Path, names: Sequence[str]) -> list[list[str]]:
    """Each class's entries in a JSON object of lists. A class whose list is empty has its name as its one entry."""
    content = files.read_json(path)
    if not isinstance(content, dict):
        raise UserError(f"{path} must be a JSON object with a list of texts for each class name.")
    keys = match_keys(names, content)
    if missing := [name for name in names if name not in keys]:
        used = set(keys.values())
        unused = [key for key in content if key not in used]
        advice = f" Its unused keys are: {some(unused, 20)}. Rename those that mean these classes." if unused else ""
        raise UserError(f"{path} has no descriptions for {len(missing)} classes: {some(missing, 20)}.{advice}")
    found = [_entries(content[keys[name]], path) for name in names]
    if not any(found):
        raise UserError(f"{path} has only empty lists for these classes.")
    if empty := [name for name, entries in zip(names, found, strict=True) if not entries]:
        _say_once(f"{path} has an empty list for {some(empty)}. These classes are scored by their names alone.")
    return [entries or [name] for name, entries in zip(names, found, strict=True)]


def match_keys(names: Sequence[str], keys: Iterable[str]) -> dict[str, str]:
    """
    The key for each name that has one: the same text, or else in another case, another spelling, or a known synonym.

    Past the letter case, a match must be the only one for both the name and the key.
    """
    keys = list(keys)
    by_case = _grouped(keys, loosely)
    matches = {}
    for name in names:
        candidates = by_case.get(loosely(name), [])
        if name in candidates or len(candidates) == 1:
            matches[name] = name if name in candidates else candidates[0]
    for form in (_spelling, _synonym):
        used = set(matches.values())
        free = _grouped((key for key in keys if key not in used), _spelling)
        for spelling, rivals in _grouped((name for name in dict.fromkeys(names) if name not in matches), form).items():
            if len(rivals) == 1 and len(free.get(spelling, [])) == 1:
                matches[rivals[0]] = free[spelling][0]
    return matches


def _spelling(name: str) -> str:
    """One form for the spellings of a name. Words keep their order, since a house cat is not a cat house."""
    name = " ".join(loosely(name).split())
    name = re.sub(r"^(.+) ((?:19|20)\d\d)$", r"\2 \1", name)  # a car's year
    name = re.sub(r"^([^()]+) \(([^()]+)\)$", r"\2 \1", name)  # "apse (indoor)"
    if alternatives := re.fullmatch(r"(\w+) or (\w+)", name):
        name = " or ".join(sorted(alternatives.groups()))
    name = re.sub(r"(?<=\w)[-/'\u2019](?=\w)(?!(?<=\d.)\d)", " ", name)  # inside a word, and not between digits
    return re.sub(r"(?<!\d) | (?!\d)", "", name)


def _synonym(name: str) -> str:
    return _spelling(SYNONYMS.get(loosely(name), name))


def _grouped(texts: Iterable[str], form: Callable[[str], str]) -> dict[str, list[str]]:
    groups = defaultdict(list)
    for text in texts:
        groups[form(text)].append(text)
    return groups


def _entries(value: object, path: Path) -> list[str]:
    entries = [value] if isinstance(value, str) else value
    if not isinstance(entries, list) or not all(isinstance(entry, str) for entry in entries):
        raise UserError(f"{path} must give each class a list of texts.")
    return [clean(entry) for entry in entries if entry.strip()]


@cache
def _say_once(line: str) -> None:
    print(line, file=sys.stderr)
