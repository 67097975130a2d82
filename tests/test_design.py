"""Imports run one way."""

import ast

import pytest
from helpers import CHECKOUT

LEVELS = {"model": 1, "data": 1, "engine": 2, "report": 2, "experiments": 3, "interop": 3, "cli": 4}


def imported_packages(path):
    tree = ast.parse(path.read_text())
    modules = [node.module for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)]
    return {module.split(".")[1] for module in modules if module.startswith("vlprompt.")} & set(LEVELS)


@pytest.mark.parametrize("package", LEVELS)
def test_a_package_imports_only_those_below_it(package):
    used = {name for path in (CHECKOUT / "vlprompt" / package).glob("*.py") for name in imported_packages(path)}
    beside = {("interop", "experiments")}  # export writes a predictor
    assert [
        name for name in used - {package} if LEVELS[name] >= LEVELS[package] and (package, name) not in beside
    ] == []
