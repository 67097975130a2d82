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


@cache  # the code that runs is the code as it was imported, whatever is edited later
def fingerprint(classes: tuple[type, ...]) -> str:
    """Covers the files that define `classes` and their bases, and the user's own modules that those import."""
    todo = [sys.modules[base.__module__] for cls in classes for base in cls.__mro__]
    todo = [module for module in todo if _is_method_code(module) or module.__name__ in {c.__module__ for c in classes}]
    sources: dict[str, str] = {}
    while todo:
        module = todo.pop()
        if module.__name__ in sources or _is_engine(module):
            continue
        try:
            tree = ast.parse(inspect.getsource(module))
        except (OSError, TypeError):  # a notebook has no file, so its functions' bytecode stands in
            sources[module.__name__] = _bytecode(classes)
            continue
        sources[module.__name__] = _without_docstrings(tree)
        todo += filter(_is_method_code, _imports(tree, module))
    return files.digest(sorted(sources.values()))[:12]


def _is_engine(module: ModuleType) -> bool:
    parts = module.__name__.split(".")
    return parts[0] == "vlprompt" and parts[1:2] != ["trainers"]


def _is_method_code(module: ModuleType) -> bool:
    file = getattr(module, "__file__", None) or ""
    installed = file.startswith(LIBRARIES) or {"site-packages", "dist-packages"} & set(Path(file).parts)
    return module.__name__.startswith("vlprompt.trainers.") or (file.endswith(".py") and not installed)


def _imports(tree: ast.AST, module: ModuleType) -> list[ModuleType]:
    names = []
    for node in tree.body if isinstance(tree, ast.Module) else []:
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            package = module.__package__.rsplit(".", node.level - 1)[0] if node.level and module.__package__ else ""
            parent = ".".join(filter(None, [package, node.module]))
            names += [parent, *(f"{parent}.{alias.name}" for alias in node.names)]
    return [sys.modules[name] for name in names if name in sys.modules]


def _without_docstrings(tree: ast.AST) -> str:
    for node in ast.walk(tree):
        if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef) and ast.get_docstring(node) is not None:
            node.body = node.body[1:]
    return ast.unparse(tree)


def _bytecode(classes: tuple[type, ...]) -> str:
    functions = [member for cls in classes for member in vars(cls).values() if inspect.isfunction(member)]
    return files.digest(
        [
            (f.__code__.co_code, f.__code__.co_names, [c for c in f.__code__.co_consts if not inspect.iscode(c)])
            for f in functions
        ]
    )
