"""A hash of a method's code that comments, docstrings and formatting do not change."""

import ast
import inspect
import sys
import sysconfig
from functools import cache
from pathlib import Path
from types import ModuleType

from vlprompt import files

LIBRARIES = tuple(sysconfig.get_path(name) for name in ("stdlib", "platstdlib", "purelib", "platlib"))


def fingerprint(*classes: type) -> str:
    """Covers the files that define `classes` and their bases, and the user's own modules that those import."""
    packages = {cls.__module__.partition(".")[0] for cls in classes}

    def counts(module: ModuleType) -> bool:
        return not _is_engine(module) and (module.__name__.partition(".")[0] in packages or _is_method_code(module))

    todo = [sys.modules[base.__module__] for cls in classes for base in cls.__mro__ if base.__module__ in sys.modules]
    sources: dict[str, str] = {}
    while todo:
        module = todo.pop()
        if module.__name__ in sources or not counts(module):
            continue
        file = Path(getattr(module, "__file__", None) or "")
        if file.suffix == ".py" and file.is_file():
            tree, sources[module.__name__] = _parsed(file.read_bytes())
            todo += _imports(tree, module)
        else:  # a notebook has no file, so its functions' bytecode stands in
            sources[module.__name__] = _bytecode(classes)
    return files.digest(sorted(sources.values()))[:12]


def _is_engine(module: ModuleType) -> bool:
    parts = module.__name__.split(".")
    return parts[0] == "vlprompt" and parts[1:2] != ["trainers"]


def _is_method_code(module: ModuleType) -> bool:
    file = getattr(module, "__file__", None) or ""
    installed = file.startswith(LIBRARIES) or {"site-packages", "dist-packages"} & set(Path(file).parts)
    return module.__name__.startswith("vlprompt.trainers.") or (file.endswith(".py") and not installed)


def _imports(tree: ast.Module, module: ModuleType) -> list[ModuleType]:
    names = []
    for node in tree.body:
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            package = module.__package__.rsplit(".", node.level - 1)[0] if node.level and module.__package__ else ""
            parent = ".".join(filter(None, [package, node.module]))
            names += [parent, *(f"{parent}.{alias.name}" for alias in node.names)]
    return [sys.modules[name] for name in names if name in sys.modules]


@cache
def _parsed(source: bytes) -> tuple[ast.Module, str]:
    """The tree, and the code in one format without its docstrings."""
    tree = ast.parse(source)
    for node in ast.walk(tree):
        if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef) and ast.get_docstring(node) is not None:
            node.body = node.body[1:]
    return tree, ast.unparse(tree)


def _bytecode(classes: tuple[type, ...]) -> str:
    functions = [member for cls in classes for member in vars(cls).values() if inspect.isfunction(member)]
    return files.digest(
        [
            (f.__code__.co_code, f.__code__.co_names, [c for c in f.__code__.co_consts if not inspect.iscode(c)])
            for f in functions
        ]
    )
