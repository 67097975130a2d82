"""A run's identity: all that decides what it learns, and nothing about where or when."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple

from vlprompt import files


class Difference(NamedTuple):
    text: str
    acceptable: bool = False  # only the user can know whether a change of code is harmless


@dataclass
class Identity:
    """
    Fields that start with `earlier` are what format 1 called the same thing.

    settings: the training settings, with files by their content.
    engine: a hash for each part of the shared code that does not behave as released.
    weights: by each tower's role; one that is not on disk is left out.
    dataset: the images that any seed could draw, with the classes. data: those that this run learns from.
    sources: the hash of each of the user's own files of code, by its path. Only `status` reads it.
    roles: for each setting that names a tower, its role. Weights decide there, not names.
    defaults: what a setting was before it existed.
    """

    settings: dict[str, Any]
    code: str
    earlier_code: str
    edited: bool
    engine: dict[str, str]
    weights: dict[str, str]
    dataset: str = ""
    data: str = ""
    earlier_data: str = ""
    sources: dict[str, str] = field(default_factory=dict)
    roles: dict[str, str] = field(default_factory=dict)
    defaults: dict[str, Any] = field(default_factory=dict)

    def record(self) -> dict[str, Any]:
        """As it is stored."""
        return {
            name: value for name, value in asdict(self).items() if name not in ("earlier_data", "roles", "defaults")
        }

    def essential_settings(self) -> dict[str, Any]:
        """Those off their defaults, but for towers' names. A new setting or a moved file leaves these the same."""
        kept = ((key, value) for key, value in self.settings.items() if key not in self.roles)
        return {key: value for key, value in kept if files.digest(value) != files.digest(self.defaults.get(key))}

    def differences(self, stored: Mapping[str, Any]) -> list[Difference]:
        """From a stored record. Format 1's has no weights, and was made by the engine as released."""
        earlier, weights = stored["format_version"] == 1, stored.get("weights", {})
        compared = self.weights.keys() & weights.keys()
        then = {**self.defaults, **stored["settings"]}
        found = [
            Difference(f"{key} was {then[key]!r} and is now {now!r}")
            for key, now in self.settings.items()
            if self.roles.get(key) not in compared and files.digest(then[key]) != files.digest(now)
        ]
        if not found and self.data and stored["data"] != (self.earlier_data if earlier else self.data):
            found.append(Difference("the training images or class names have changed"))
        changed = sorted(role for role in compared if weights[role] != self.weights[role])
        found += [Difference(f"the weights of the {role} have changed") for role in changed]
        code = self.earlier_code if earlier else self.code
        return found + code_differences(stored["code"], code, stored.get("engine", {}), self.engine)


def code_differences(
    method_then: str, method_now: str, engine_then: Mapping[str, str], engine_now: Mapping[str, str]
) -> list[Difference]:
    texts = ["the method's code has changed"] if method_then != method_now else []
    if parts := sorted(part for part in {*engine_then, *engine_now} if engine_then.get(part) != engine_now.get(part)):
        texts.append(f"vlprompt's shared code gives other results in: {', '.join(parts)}")
    return [Difference(text, acceptable=True) for text in texts]


def listed(differences: list[Difference]) -> str:
    return "; ".join(difference.text for difference in differences)
