"""Grids, plugins, and noticing that a method's code has changed."""

import json
import re
from pathlib import Path

import pytest
from helpers import NAMES, assert_identical, write_split_dataset
from safetensors.torch import load_file

import vlprompt
from vlprompt import TRAINER_REGISTRY
from vlprompt.model import backbone
from vlprompt.storage.folder import RunFolder

PLUGIN = '''
"""A method that uses every hook."""
import torch
from helper_of_mine import WEIGHT
from vlprompt import TRAINER_REGISTRY, DATASET_REGISTRY, Trainer
from vlprompt.datasets.eurosat import EuroSAT
from vlprompt.trainers.coop import CoOp, CoOpModel


class MineModel(CoOpModel):
    def __init__(self, cfg, clip, classes):
        super().__init__(cfg, clip, classes)
        self.norm, self.dropout = torch.nn.BatchNorm1d(clip.width), torch.nn.Dropout(0.5)

    def logits(self, images, classes, seen):
        return super().logits(self.dropout(self.norm(images)) * WEIGHT, classes, seen)  # a comment


@TRAINER_REGISTRY.register()
class Mine(Trainer):
    module, defaults = MineModel, {**CoOp.defaults, "FAIL_AT": -1}
    recipe = {"OPTIM.LR": 0.01, "VARIANTS": {"short": {"TRAINER.MINE.N_CTX": 2}}}

    def parameter_groups(self):
        return [{"params": [self.model.ctx]}, {"params": list(self.model.norm.parameters()), "lr": 0.0}]

    def build_optimizer(self):
        return torch.optim.RMSprop(self.parameter_groups(), lr=self.cfg.OPTIM.LR)

    def step(self, inputs):
        assert self.cfg.SEED != self.settings.FAIL_AT, "a bug of mine"
        self.state["steps"] = self.state.get("steps", 0) + 1
        return {**super().step(inputs), "steps": torch.tensor(float(self.state["steps"]))}

    def end_epoch(self, epoch):
        self.model.ctx.data.mul_(1 - 0.1 / self.state["steps"])


@DATASET_REGISTRY.register()
class Lands(EuroSAT):
    template = "land: {}"
'''


@pytest.fixture
def edit(plugins):
    """Writes the plugin, and forgets it as a new process would."""

    def write(source=PLUGIN, weight="WEIGHT = 0.1"):
        Path("mine.py").write_text(source)
        Path("helper_of_mine.py").write_text(weight)
        plugins()

    return write


def states(command):
    return command("status", command.output).out.splitlines()[-1]


def test_a_grid_loads_its_backbone_once_and_skips_what_is_finished(command, monkeypatch):
    backbone._load_shared.cache_clear()
    loads, load = [], backbone.open_clip.load_checkpoint
    monkeypatch.setattr(backbone.open_clip, "load_checkpoint", lambda *a, **k: loads.append(1) or load(*a, **k))
    grid = ["--seed", "1,2", "--shots", "1,2", "OPTIM.MAX_EPOCH", 1]
    assert command.run("CoOp,zeroshotclip", *grid, "--dry-run").out.count(": waiting") == 8
    assert not command.output.exists()
    assert "8 runs: 8 done" in command.run("CoOp,zeroshotclip", *grid).out
    assert len(loads) == 2  # one for each tower
    assert command.run("CoOp,zeroshotclip", *grid).out.count("Already finished") == 8
    assert states(command) == "8 done, 0 running, 0 failed, 0 waiting"


def test_a_grid_carries_on_past_a_failure(command, edit):
    edit()
    done = command.run("Mine", "--plugin", "mine.py", "--seed", "1,2,3", "TRAINER.MINE.FAIL_AT", 2, status=1)
    assert done.err.splitlines()[-1].endswith("seed2: AssertionError: a bug of mine")
    assert states(command) == "2 done, 0 running, 1 failed, 0 waiting"
    assert "n=2, 1 missing" in command("report", command.output).out


def test_a_run_that_another_process_holds_is_left_to_it(command):
    held = Path(command.run("CoOp", "--dry-run").out.rpartition(": ")[0])
    with RunFolder(held).locked():
        assert "1 done, 1 running elsewhere" in command.run("CoOp", "--seed", "1,2").out
        assert states(command) == "1 done, 1 running, 0 failed, 0 waiting"
    assert states(command) == "1 done, 0 running, 0 failed, 1 waiting"


def test_a_method_with_every_hook_resumes_exactly_on_its_own_dataset(command, edit, monkeypatch, tmp_path):
    edit()
    words = command.words("mine", "--plugin", "mine.py", "--variant", "short", dataset="lands")
    command(*words, "--output", tmp_path / "whole")
    cls, step = TRAINER_REGISTRY.get("Mine"), TRAINER_REGISTRY.get("Mine").step

    def interrupted(self, inputs):
        import signal

        if self.state.get("steps") == 4:
            signal.raise_signal(signal.SIGTERM)  # in the middle of a step, which must be finished first
        return step(self, inputs)

    monkeypatch.setattr(cls, "step", interrupted)
    assert "Stopped after step 5" in command(*words, status=143).out
    command(*words)
    assert_identical(command.prompts(), command.prompts(tmp_path / "whole"))
    assert command.results()["history"]["steps"] == [2, 5, 8]
    assert (command.prompts()["norm.weight"] == 1).all()
    assert command.prompts()["norm.running_mean"].any()
    assert command.prompts()["ctx"].shape == (2, 32)


def test_an_edit_is_noticed_and_comments_are_not_edits(command, edit):
    words = command.words("Mine", "--plugin", "mine.py")
    edit()
    command(*words)
    edit(PLUGIN.replace("# a comment", "# another").replace("every hook", "hooks").replace('"steps"', "'steps'"))
    assert "Already finished" in command(*words).out
    edit(weight="WEIGHT = 0.2")
    assert "the method's code has changed" in command.refused(*words)
    edit(PLUGIN.replace("0.5", "0.4"))
    assert "out of date: the method's code has changed" in command(*words, "--dry-run").out
    command(*words, "--seed", 2)
    rows = {
        cell["row"]: cell["seeds"]
        for cell in json.loads(command("report", command.output, "--format", "json").out)
        if cell["table"] == "fewshot"
    }
    assert [seeds for row, seeds in rows.items() if "code" in row] == [1, 1]
    command(*words, "--tag", "second")
    command(*words, "--force")
    first, tagged = sorted(command.output.glob("**/seed1/prompts.safetensors"))
    assert_identical(load_file(first), load_file(tagged))


def test_an_edit_made_while_a_grid_runs_is_not_credited_to_it(command, edit):
    edit()
    command("list", "--plugin", "mine.py")
    Path("mine.py").write_text(edited := PLUGIN.replace("0.5", "0.4"))
    command.run("Mine")
    edit(edited)
    assert "code has changed" in command.refused(*command.words("Mine"))


def test_sweeps_are_labelled_tabulated_and_compared(command):
    command.run(
        "CoOp", "--sweep", "TRAINER.COOP.N_CTX=16,2", "--sweep", "INPUT.TRANSFORMS=[normalize],[random_flip,normalize]"
    )
    report = command("report", command.output, "--baseline", "zeroshotclip").out
    assert "CoOp (INPUT.TRANSFORMS=['random_flip', 'normalize'], N_CTX=2)" in report
    assert "N_CTX=16" in report
    assert "All runs depart from their recipes by: DATALOADER.TRAIN_X.BATCH_SIZE=4" in report
    assert report.count("gain ") == 4
    cells = json.loads(command("report", command.output, "--by", "n_ctx", "--format", "json").out)
    assert [cell["column"] for cell in cells] == ["2", "16", "2", "16"]
    assert "Sweep a training setting" in command.refused(*command.words("CoOp", "--sweep", "TEST.SPLIT=val,test"))


def test_prepare_fetches_teachers_and_offline_fails_at_once(command, monkeypatch):
    words = ["prepare", *command.words("RPP")[1:]]
    assert command.teacher in command(*words).out
    assert "HF_HUB_OFFLINE" in command.refused(*words, "--dataset", "dtd")

    def offline(source):
        raise FileNotFoundError("no network")

    monkeypatch.setattr("vlprompt.model.catalog.download_pretrained", offline)
    assert "vlprompt prepare" in command.refused(*command.words("RPP", "TRAINER.RPP.TEACHER", "RN50x64"))
    assert states(command) == "0 done, 0 running, 1 failed, 0 waiting"


def test_python_runs_the_same_grid_as_the_command(command):
    command.run("CoOp")
    settings = {"OPTIM": {"MAX_EPOCH": 3}, "DATALOADER.TRAIN_X.BATCH_SIZE": 4, "DEVICE": "cpu"}
    given = {"dataset": "eurosat", "shots": 2, "root": command.root, "output": command.output, "backbone": command.tiny}
    expected, folder = command.results(), command.folder()
    first, second = vlprompt.run("fewshot", trainer="coop", seed=range(1, 3), settings=settings, **given)
    assert (first, second["seed"]) == ({**expected, "folder": str(folder)}, 2)
    with pytest.raises(vlprompt.UserError, match=r"LinearProbe/.*seed1: .*not trained on"):
        vlprompt.run("base2new", trainer=["linearprobe", "zeroshotclip"], **given)
    assert states(command) == "3 done, 0 running, 0 failed, 0 waiting"


def test_one_method_starts_from_anothers_runs_over_datasets_and_seeds(command):
    root = write_split_dataset(Path("d"))
    write_split_dataset(root, NAMES[:4], "dtd", "images", "split_zhou_DescribableTextures.json")
    grid = ["--root", root, "--seed", "1,2", "--dataset", "eurosat,dtd"]
    command.run("CoOp", *grid, "--output", "first")
    recipe = next(Path("first").glob("**/seed1")).parent.name
    pattern = f"first/fewshot/{{dataset}}/shots_{{shots}}/CoOp/{recipe}/seed{{seed}}"
    words = command.words("CoCoOp", *grid, "--init", pattern, "OPTIM.MAX_EPOCH", 0, "TRAINER.COCOOP.CTX_INIT", "")
    assert "started afresh: meta_net" in command(*words, "TRAINER.COCOOP.N_CTX", 16).out
    for file in command.output.glob("**/prompts.safetensors"):
        start = Path("first/fewshot", file.parents[4].name, "shots_2/CoOp", recipe, file.parent.name, file.name)
        assert load_file(file)["ctx"].equal(load_file(start)["ctx"])
    cells = [cell for cell in vlprompt.report(command.output) if cell["table"] == "fewshot" and "CoCoOp" in cell["row"]]
    assert [(cell["row"], cell["seeds"]) for cell in cells] == [("CoCoOp (pretrained on the same dataset)", 2)] * 2
    assert re.search("ctx is .16, 32., not .4, 32.", command(*words, status=2).err)
