"""What release 0.2.1 stored, made here by its own code from git's history, is still finished, resumes and predicts."""

import json
import os
import re
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest
from helpers import CHECKOUT, Command, assert_near, write_photos
from safetensors.torch import load_file

import vlprompt
from vlprompt.runs import evaluations
from vlprompt.train.loop import Loop

RELEASE = "71bb3ac"
UNCHANGED = "ZeroshotCLIP ZeroshotCLIP2 CoOp CoCoOp VPT IVLP MaPLe PromptSRC POMP MMRL CLIPLoRA LinearProbe".split()  # noqa: SIM905
PLUGINS = ["--plugin", "anchored.py", "--plugin", "smooth.py", "--plugin", "birds.py"]
PROGRAM = """
import json, sys, vlprompt
from vlprompt.cli.main import main
from vlprompt.engine.trainer import Trainer

assert vlprompt.__version__ == "0.2.1"
finished, stopped, photo = json.loads(sys.argv[1])
assert not any(map(main, finished))
files = ["fitted.safetensors", "probe.safetensors"]
json.dump({file: vlprompt.load(file).predict(photo)[0].probabilities for file in files}, open("said.json", "w"))
inputs = Trainer.inputs

def stopping(self, steps):
    yield from inputs(self, range(4))
    raise KeyboardInterrupt

Trainer.inputs = stopping
assert [main(words) for words in stopped] == [130] * len(stopped)
"""


def words(command, trainer, output):
    extra = {"Anchored": PLUGINS, "Smooth": [*PLUGINS, "--root", ".", "--dataset", "birds"]}.get(trainer, [])
    extra += ["--recipe", "rpp/default.yaml"] if trainer == "RPP" else []
    return command.words(trainer, *extra, "--output", output)


def test_what_it_stored(command: Command, monkeypatch, plugins):
    archive = subprocess.run(["git", "-C", CHECKOUT, "archive", RELEASE], capture_output=True, check=False)
    if archive.returncode:
        pytest.skip("the release is not in this checkout's history")
    Path("release.tar").write_bytes(archive.stdout)
    with tarfile.open("release.tar") as tar:
        tar.extractall("release")
    Path("rpp").symlink_to("release/configs/trainers/RPP")
    for page in Path("release/docs").glob("*.md"):
        for name, source in re.findall(r"^```python\n# (\w+\.py)\n(.*?)^```", page.read_text(), re.M | re.S):
            Path(name).write_text(source)
    for folder in ("photos", "birds/train", "birds/test"):
        write_photos(folder)

    trainers, stopped = [*UNCHANGED, "RPP", "Anchored", "Smooth"], ["CoOp", "PromptSRC", "MMRL", "Anchored"]
    fit = ["fit", "photos", "--backbone", command.tiny]
    fits = [[*fit, "-o", "fitted.safetensors", "--trainer", "maple", "OPTIM.MAX_EPOCH", "1"]]
    fits += [[*fit, "-o", "probe.safetensors", "--trainer", "linearprobe"]]
    jobs = [[words(command, name, "finished") for name in trainers] + fits]
    jobs += [[words(command, name, "stopped") for name in stopped], "photos/cat/0.jpg"]
    environment = os.environ | {"PYTHONPATH": "release", "VLPROMPT_CACHE": "old-cache"}
    subprocess.run([sys.executable, "-c", PROGRAM, json.dumps(jobs)], env=environment, check=True)

    with monkeypatch.context() as patch:
        patch.setattr(Loop, "fit", lambda self: pytest.fail("it trains"))
        patch.setattr(evaluations, "classify", lambda *a, **k: pytest.fail("it scores"))
        states = command("status", "finished", *PLUGINS).out  # RPP's is compared with the recipe that now ships
        assert states.endswith(f"{len(trainers) - 1} done, 0 running, 0 failed, 0 waiting, 1 out of date\n"), states
        for name in trainers * 2:
            assert "Already finished" in command(*words(command, name, "finished")).out, name
        assert f"{len(trainers)} done, 0 running" in command("status", "finished").out

    def results_of(output, name):
        (folder,) = Path(output).glob(f"*/*/*/{name}/*/seed1")
        return json.loads((folder / "results.json").read_text()), load_file(folder / "prompts.safetensors")

    for output, names in (("stopped", stopped), ("again", trainers)):
        for name in names:
            printed = command(*words(command, name, output)).out
            assert ("Resuming after step 4" in printed) == (output == "stopped")
            (now, prompts), (then, expected) = results_of(output, name), results_of("finished", name)
            assert (now["metrics"], now["zero_shot"]) == (then["metrics"], then["zero_shot"]), name
            for key, tensor in expected.items() if name != "LinearProbe" else ():  # L-BFGS magnifies last bits
                assert_near(prompts[key], tensor, 1e-3, f"{name} {key}")

    for file, probabilities in json.loads(Path("said.json").read_text()).items():
        assert vlprompt.load(file).predict("photos/cat/0.jpg")[0].probabilities == pytest.approx(
            probabilities, abs=1e-5
        )
