"""The one exception for faults that a user can cause, and help in wording it."""

import shlex
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from difflib import get_close_matches


class UserError(Exception):
    """One line that names the cause and the fix. The command prints it with no traceback and exits with 2."""


class Unavailable(UserError):
    """Something could not be downloaded, which is no fault of the settings."""


class BadSettings(UserError):
    """The run cannot begin as it was asked for."""


@contextmanager
def checking_settings() -> Iterator[None]:
    try:
        yield
    except Unavailable:
        raise
    except UserError as error:
        raise BadSettings(*error.args) from None


def suggest(word: str, known: Iterable[str]) -> str:
    """A sentence that offers the known word nearest to `word`, or nothing if none is near."""
    by_lower = {name.lower(): name for name in known}
    near = get_close_matches(word.lower(), by_lower, n=1)
    return f" Did you mean {by_lower[near[0]]}?" if near else ""


def some(names: Sequence[object], most: int = 5) -> str:
    """The first few of `names`, and how many more there are."""
    shown = ", ".join(map(str, names[:most]))
    return shown if len(names) <= most else f"{shown} and {len(names) - most:,} more"


def command_line(*words: object) -> str:
    """A call of vlprompt that can be pasted into a shell, whatever the paths in it."""
    return f"`{shlex.join(['vlprompt', *map(str, words)])}`"


def one_line(error: BaseException) -> str:
    """A library's message as part of ours."""
    return " ".join(str(error).split())[:300] or type(error).__name__
