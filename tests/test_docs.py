"""
Runs each page's examples in order, in one folder, with the tiny backbone and two training steps.

A `bash` block is run, and so is a `python` block. A block whose first line is a comment with a file's name is saved.
An `sh` block needs a network, a cluster or a long time, so only its arguments are checked.
"""

import inspect
import json
import os
import re
import shlex
import subprocess
from importlib.util import find_spec
from pathlib import Path

import pytest
from helpers import CHECKOUT, NAMES, write_image, write_photos, write_split_dataset

from vlprompt import DATASET_REGISTRY, TRAINER_REGISTRY, Method
from vlprompt.cli.arguments import COMMANDS
from vlprompt.evaluate.classifier import Classifier
from vlprompt.model import catalog
from vlprompt.settings import schema
from vlprompt.train.trainer import Trainer

PAGES = [CHECKOUT / "README.md", *sorted((CHECKOUT / "docs").glob("*.md"))]


@pytest.fixture
def small_world(tiny, companion, monkeypatch, plugins):
    entry, total_steps = catalog.look_up(tiny), Trainer.total_steps
    monkeypatch.setattr(catalog, "_built_in", lambda head, tag: entry)
    monkeypatch.setattr("vlprompt.tools.fitting.COMPANION", companion)
    for cls in TRAINER_REGISTRY:
        monkeypatch.setattr(cls, "total_steps", lambda self: min(2, total_steps(self)))
    for cls in map(DATASET_REGISTRY.get, ("eurosat", "caltech101", "dtd")):
        write_split_dataset(Path("data"), NAMES[:4], cls.folder, cls.images, cls.split)
    for folder in ("photos", "data/birds/train", "data/birds/test"):
        write_photos(folder, ["NG_03", "OK"])
    write_image(Path("new/a.jpg")), write_image(Path("scene.jpg"), size=(90, 90))
    Path("configs").symlink_to(CHECKOUT / "configs")
    Path("bin").mkdir()
    Path("bin/python").write_text('#!/bin/sh\n[ "$1" = -I ] || printf "%s\\0" "$@"\n')  # shows what a script would run
    Path("bin/python").chmod(0o755)
    catalog._look_up.cache_clear()
    yield
    catalog._look_up.cache_clear()


def arguments(line):
    """vlprompt's own arguments, if the line comes to a call of it."""
    words = shlex.split(line, comments=True)
    if re.search(r"bash scripts/\w+/", line):
        script = line.replace("bash scripts/", f"bash {shlex.quote(str(CHECKOUT))}/scripts/")
        words = subprocess.check_output(
            script, shell=True, text=True, env=os.environ | {"PATH": f"bin:{os.environ['PATH']}"}
        )
        words = words.split("\0")[:-1]
    if "train.py" in words:
        return ["train", *words[words.index("train.py") + 1 :]]
    return words[words.index("vlprompt") + 1 :] if "vlprompt" in words else None


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples(page, small_world, command, monkeypatch):
    for language, block in re.findall(r"^```(\w+)\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL):
        if named := re.match(r"# ([\w/]+\.\w+)\n", block):
            Path(named[1]).write_text(block if language in ("python", "yaml") else block[named.end() :])
        elif language == "python" and ("dassl" not in block or find_spec("dassl")):
            exec(block, {})
        elif language in ("bash", "sh"):
            for words in filter(None, map(arguments, block.replace("\\\n", " ").splitlines())):
                with monkeypatch.context() as patch:
                    if language == "sh":
                        action, declared = COMMANDS[words[0]]
                        parsed = lambda args: None  # noqa: E731
                        parsed.__module__ = action.__module__
                        patch.setitem(COMMANDS, words[0], (parsed, declared))
                    command(*words)
    for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text()):
        assert (page.parent / target).exists(), target


def test_every_setting_and_every_field_of_the_results_is_documented(command):
    page = (CHECKOUT / "docs/configuration.md").read_text()
    assert [key for key in {**schema.TRAINING, **schema.RUNNING} if f"`{key}`" not in page] == []
    page = (CHECKOUT / "docs/methods.md").read_text()
    assert [key for cls in TRAINER_REGISTRY for key in cls.defaults if f"`{key}`" not in page] == []
    command.run("CoOp")
    page = (CHECKOUT / "docs/formats.md").read_text()
    assert [key for key in json.loads((command.folder() / "results.json").read_text()) if f"`{key}`" not in page] == []


def test_every_hooks_signature_is_documented_as_it_is():
    page = (CHECKOUT / "docs/architecture.md").read_text()
    documented = set(re.findall(r"`(\w+\(self[^`]*)`", page))

    def written(function):
        parameters = inspect.signature(function).parameters.values()
        return f"{function.__name__}({', '.join(str(p.replace(annotation=p.empty)) for p in parameters)})"

    actual = {written(f) for cls in (Method, Trainer, Classifier) for f in vars(cls).values() if inspect.isfunction(f)}
    assert documented - actual == {"read(self)"}
    hooks = re.findall(r"def (\w+)", inspect.getsource(Trainer).split("# Hooks")[1].split("# What hooks")[0])
    assert [name for name in hooks if name != "tuned" and written(getattr(Trainer, name)) not in documented] == []
