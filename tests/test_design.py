"""Imports run one way."""

import ast
from graphlib import TopologicalSorter

from helpers import CHECKOUT

LEVELS = {"model": 1, "data": 1, "engine": 2, "report": 2, "experiments": 3, "interop": 4, "cli": 5}
FILES = {
    ".".join(path.relative_to(CHECKOUT / "vlprompt").with_suffix("").parts): path
    for pattern in ("[!_]*.py", *(f"{package}/[!_]*.py" for package in LEVELS))
    for path in (CHECKOUT / "vlprompt").glob(pattern)
}


def imports(node):
    """Our modules that are imported at any depth in `node`, other than for annotations."""
    if isinstance(node, ast.ImportFrom):
        names = [node.module, *(f"{node.module}.{alias.name}" for alias in node.names)]
        return {name.removeprefix("vlprompt.") for name in names if name.startswith("vlprompt.")} & set(FILES)
    if isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING":
        return set()
    return {name for child in ast.iter_child_nodes(node) for name in imports(child)}


GRAPH = {name: imports(ast.parse(path.read_text())) for name, path in FILES.items()}


def test_a_module_imports_only_its_own_package_and_those_below_it():
    pairs = {(name.rpartition(".")[0], used.rpartition(".")[0]) for name, own in GRAPH.items() for used in own}
    assert ("engine", "model") in pairs
    assert [(a, b) for a, b in pairs if a != b and LEVELS.get(b, 0) >= LEVELS.get(a, 0)] == []


def test_no_imports_form_a_cycle():
    assert set(TopologicalSorter(GRAPH).static_order()) == set(FILES)
