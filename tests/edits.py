"""Runs commands on an edited copy of the package, in forked processes."""

import ast
import os
import shutil
import sys
from pathlib import Path

import torch
from forks import FORKS, finish
from helpers import CHECKOUT


def copy_package(folder="edited"):
    shutil.copytree(CHECKOUT / "vlprompt", Path(folder, "vlprompt"), ignore=shutil.ignore_patterns("__pycache__"))
    return Path(folder, "vlprompt")


def replace(path, old, new):
    assert old in path.read_text(), old
    path.write_text(path.read_text().replace(old, new))


def mutations(path):
    """The file's text with one number or operator inside a function changed, in every such way."""
    swapped = {ast.Add: ast.Sub, ast.Sub: ast.Add, ast.Mult: ast.Add, ast.Div: ast.Mult, ast.Lt: ast.Gt}
    tree = ast.parse(path.read_text())
    functions = [node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef | ast.Lambda)]
    for node in dict.fromkeys(inner for function in functions for inner in ast.walk(function)):
        if isinstance(node, ast.Constant) and type(node.value) in (int, float):
            field, value = "value", node.value + 1 if isinstance(node.value, int) else node.value * 0.7
        elif isinstance(node, ast.BinOp) and type(node.op) in swapped:
            field, value = "op", swapped[type(node.op)]()
        elif isinstance(node, ast.Compare) and type(node.ops[0]) in swapped:
            field, value = "ops", [swapped[type(node.ops[0])](), *node.ops[1:]]
        else:
            continue
        before = getattr(node, field)
        setattr(node, field, value)
        yield f"{path.name}:{node.lineno}", ast.unparse(tree)
        setattr(node, field, before)


def run_edited(*commands, folder="edited", **environment):
    """The last command's status, and all that was printed. None goes on after one that fails."""
    commands = [[str(word) for word in words] for words in commands]
    process = FORKS.Process(target=_run, args=(commands, Path.cwd(), folder, os.environ | environment))
    process.start()
    return finish(process), Path("printed.txt").read_text()


def _run(commands, cwd, folder, environment):
    os.chdir(cwd)
    os.environ.update(environment)
    torch.set_num_threads(1)
    printed = os.open("printed.txt", os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
    os.dup2(printed, 1), os.dup2(printed, 2)
    for name in [name for name in sys.modules if name.partition(".")[0] == "vlprompt"]:
        del sys.modules[name]
    sys.path.insert(0, str(Path(folder).absolute()))
    sys.dont_write_bytecode = True
    from vlprompt.cli.main import main

    assert folder in sys.modules["vlprompt"].__file__
    sys.exit(next(filter(None, map(main, commands)), 0))
