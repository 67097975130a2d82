"""A hash of a method's code. Comments, formatting, annotations and the wording of errors do not change it."""

import ast
import importlib.util
import inspect
import json
import sys
import sysconfig
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cache
from importlib import resources
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

from vlprompt import files

LIBRARIES = tuple(sysconfig.get_path(name) for name in ("stdlib", "platstdlib", "purelib", "platlib"))
# The methods' files, and the modules that serve only one method. The rest of the package is known by its behaviour.
SHIPPED = tuple(
    f"vlprompt.{start}"
    for start in (
        *("trainers.", "model.centring", "model.examples", "model.kernel", "model.unseen", "model.upper"),
        *("data.answers", "data.augmix"),
    )
)
UNCOUNTED = ("annotation", "returns", "type_comment", "type_ignores", "kind", "ctx", "is_lazy")


class Code:
    """
    The files that define `classes` and their bases, and the user's own modules that those import at any depth.

    digest: the same for every release of a shipped method that `released.json` lists as equal.
    format_1: what results of format 1 called this code.
    files: the hash of each file that is not shipped, by its path.
    edited: whether a shipped file is not as released.
    """

    def __init__(self, *classes: type) -> None:
        self._packages = {cls.__module__.partition(".")[0] for cls in classes}
        defining = {base.__module__ for cls in classes for base in cls.__mro__}
        sources = self._reached(defining, _read, ast.walk)
        hashes = {name: source_digest(source) for name, source in sources.items()}
        self.files = {_file_of(name): digest for name, digest in hashes.items() if not name.startswith(SHIPPED)}
        shipped = {name: released()["methods"].get(name, {}) for name in hashes if name.startswith(SHIPPED)}
        unchanged = {name: entry for name, entry in shipped.items() if hashes[name] in entry.get("equal", ())}
        hashes |= {name: entry["equal"][0] for name, entry in unchanged.items()}
        fileless = [_bytecode(classes) for name in defining if name in self._packages and not _file_of(name)]
        notebook = sorted(set(_in_memory(classes, set()))) if fileless else []
        self.digest, self.edited = files.digest(sorted([*hashes.values(), *notebook]))[:12], unchanged != shipped

        def as_in_format_1(name: str) -> bytes:
            return unchanged.get(name, {}).get("format_1", "").encode() or _read(name)

        roots = {cls.__module__ for cls in classes} | (defining - set(shipped))
        earlier = self._reached(roots, as_in_format_1, lambda tree: tree.body).values()
        self.format_1 = files.digest(sorted([*(ast.unparse(_parsed(source)) for source in earlier), *fileless]))[:12]

    def _reached(self, roots: Iterable[str], read: Callable[[str], bytes], nodes: Any) -> dict[str, bytes]:
        sources: dict[str, bytes] = {}
        todo = list(roots)
        while todo:
            if (name := todo.pop()) not in sources and self._counts(name):
                sources[name] = read(name)
                package = name if _file_of(name).endswith("__init__.py") else name.rpartition(".")[0]
                todo += [found for node in nodes(_parsed(sources[name])) for found in _imported(node, package)]
        return sources

    def _counts(self, name: str) -> bool:
        package = name.partition(".")[0]
        if package == "vlprompt":
            return name.startswith(SHIPPED) and _file_of(name).endswith(".py")
        file = _file_of(name)
        installed = file.startswith(LIBRARIES) or {"site-packages", "dist-packages"} & set(Path(file).parts)
        return file.endswith(".py") and Path(file).is_file() and (package in self._packages or not installed)


def edited_since(hashes: Mapping[str, str]) -> bool:
    """Whether any file of a `Code.files` is still there, with other code."""
    return any(Path(file).is_file() and source_digest(Path(file).read_bytes()) != hashes[file] for file in hashes)


@cache
def released() -> dict[str, Any]:
    return json.loads(resources.files("vlprompt.storage").joinpath("released.json").read_bytes())


@cache
def source_digest(source: bytes) -> str:
    return files.digest(_meaning(_parsed(source)))[:12]


def _meaning(node: Any) -> Any:
    """The tree as lists, with no field that one version of Python has and another lacks."""
    if isinstance(node, list):
        return [meaning for meaning in map(_meaning, node) if meaning]
    if isinstance(node, ast.ImportFrom) and f"{node.module}.".startswith("vlprompt."):
        node = ast.Import([alias for alias in node.names if alias.asname])  # the engine's layout is not the method's
        return _meaning(node) if node.names else None
    if isinstance(node, ast.Raise):
        return "raise"
    if isinstance(node, ast.JoinedStr):
        return ["format", _meaning([part for part in node.values if getattr(part, "value", None) != ""])]
    if not isinstance(node, ast.AST):
        return repr(node)
    fields = {name: value for name, value in ast.iter_fields(node) if name not in UNCOUNTED}
    return [type(node).__name__, {name: _meaning(v) for name, v in fields.items() if v is not None and v != []}]


@cache
def _parsed(source: bytes) -> ast.Module:
    """Without docstrings. A file that Python cannot parse stands as its bytes."""
    try:
        tree = ast.parse(source)
    except SyntaxError:
        return ast.parse(repr(source))
    for node in ast.walk(tree):
        if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef) and ast.get_docstring(node) is not None:
            node.body = node.body[1:]
    return tree


def _imported(node: ast.AST, package: str) -> Iterator[str]:
    """The names of the modules that a node may import."""
    if isinstance(node, ast.Import):
        yield from (alias.name for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        parent = ".".join(filter(None, [package.rsplit(".", node.level - 1)[0] if node.level else "", node.module]))
        yield from (parent, *(f"{parent}.{alias.name}" for alias in node.names))
    elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith(("import_module", "__import__")):
        yield from (str(name.value) for name in node.args[:1] if isinstance(name, ast.Constant))


def _read(name: str) -> bytes:
    return Path(_file_of(name)).read_bytes()


def _file_of(name: str) -> str:
    if name in sys.modules:
        return getattr(sys.modules[name], "__file__", None) or ""
    return getattr(_spec(name), "origin", None) or ""


def _spec(name: str) -> Any:
    """Finds a module without running it, or its packages."""
    parent = name.rpartition(".")[0]
    if name in sys.modules or not name:
        return getattr(sys.modules.get(name), "__spec__", None)
    if not parent:
        return importlib.util.find_spec(name)
    folders = getattr(_spec(parent), "submodule_search_locations", None)
    return folders and PathFinder.find_spec(name.rpartition(".")[2], list(folders))


def _in_memory(values: Iterable[Any], visited: set[int]) -> Iterator[str]:
    """A notebook has no file, so this describes its classes, and the functions and constants that they name."""
    for value in values:
        if id(value) in visited or (callable(value) and _file_of(getattr(value, "__module__", None) or "sys")):
            continue
        visited.add(id(value))
        if inspect.isclass(value) and value.__module__ != "builtins":
            members = [member for name, member in vars(value).items() if name == "__init__" or name[:2] != "__"]
            yield from _in_memory([*members, *value.__bases__], visited)
        elif inspect.isfunction(value):
            codes = [value.__code__]
            for code in codes:
                codes += filter(inspect.iscode, code.co_consts)
                constants = [x for x in code.co_consts if not inspect.iscode(x) and x != value.__doc__]
                yield repr((code.co_name, code.co_code, code.co_names, constants, value.__defaults__))
                named = {name: value.__globals__[name] for name in code.co_names if name in value.__globals__}
                yield from (f"{name} = {x!r}" for name, x in named.items() if isinstance(x, int | float | str))
                yield from _in_memory(named.values(), visited)
        elif isinstance(value, int | float):
            yield repr(value)


def _bytecode(classes: tuple[type, ...]) -> str:
    """What stood in for a notebook's file in format 1."""
    codes = [member.__code__ for cls in classes for member in vars(cls).values() if inspect.isfunction(member)]
    return files.digest([(c.co_code, c.co_names, [x for x in c.co_consts if not inspect.iscode(x)]) for c in codes])
