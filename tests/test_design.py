"""Imports run one way. Those made only for annotations count."""

import ast
from graphlib import TopologicalSorter

from helpers import CHECKOUT

LAYERS = ["", "data", "model", "settings", "storage", "evaluate train interop", "runs reports", "tools", "cli"]
LEVELS = {package: level for level, layer in enumerate(LAYERS) for package in layer.split(" ")}
ENTRY_POINTS = {"interop.dassl": "cli"}  # Dassl calls it as a shell calls the commands
FILES = {
    ".".join(path.relative_to(CHECKOUT / "vlprompt").with_suffix("").parts): path
    for pattern in ("[!_]*.py", "*/[!_]*.py")
    for path in (CHECKOUT / "vlprompt").glob(pattern)
    if path.parent.name not in ("trainers", "datasets", "configs")
}


def imports(path):
    names = set()
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            names |= {node.module, *(f"{node.module}.{alias.name}" for alias in node.names)}
        elif isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
    return {name.removeprefix("vlprompt.") for name in names if name.startswith("vlprompt.")} & set(FILES)


GRAPH = {name: imports(path) for name, path in FILES.items()}


def package(name):
    return ENTRY_POINTS.get(name, name.rpartition(".")[0])


def reached(name):
    return {name}.union(*map(reached, GRAPH[name]))


def test_a_module_imports_only_its_own_package_and_those_below_it():
    pairs = {(package(name), package(used)) for name, imported in GRAPH.items() for used in imported}
    assert ("train", "model") in pairs
    assert [(a, b) for a, b in pairs if a != b and LEVELS[b] >= LEVELS[a]] == []


def test_no_imports_form_a_cycle():
    assert set(TopologicalSorter(GRAPH).static_order()) == set(FILES)


def test_scoring_and_predict_never_see_a_trainer():
    assert "train.trainer" in reached("runs.run")
    for name in ("evaluate.scoring", "evaluate.classifier", "tools.predictor", "cli.predict"):
        assert [used for used in reached(name) if package(used) == "train"] == [], name


def test_a_method_is_one_short_file_that_imports_nothing_of_the_engine():
    for path in (CHECKOUT / "trainers").glob("*.py"):
        assert len(path.read_text().splitlines()) <= 150, path.name
        assert {package(name) for name in imports(path)} <= {"", "data", "model"}, path.name
