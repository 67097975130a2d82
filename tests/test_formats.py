"""Files that a release stored must open in every later one. `fixtures/v*` is never regenerated."""

import json
import shutil
from pathlib import Path

import pytest
from helpers import CHECKOUT, NAMES, assert_near
from safetensors.torch import save_file

import vlprompt
from vlprompt import UserError, files
from vlprompt.interop.checkpoints import read_prompts
from vlprompt.runs.run import Run
from vlprompt.settings import recipes
from vlprompt.storage import tensor_file

STORED = CHECKOUT / "tests" / "fixtures" / "v1"


def test_prompts(tiny, root):
    prompts = read_prompts(STORED / "finished")
    assert (prompts.method, prompts.labels, prompts.epoch) == ("CoOp", NAMES, 3)
    assert prompts.trained_on == [{"dataset": "eurosat", "classes": "all", "shots": 2, "trainer": "CoOp"}]
    predictor = vlprompt.load(STORED / "finished", backbone=tiny, device="cpu")
    assert predictor.model.ctx.detach().equal(prompts.tensors["ctx"])
    assert len(predictor.predict(root / "eurosat/2750/c0/test0.jpg")[0].labels) == 5


def test_results_and_evaluations(command):
    shutil.copytree(STORED / "finished", "out/seed1")
    stored = json.loads(Path("out/seed1/results.json").read_text())
    printed = command("report", "out", "--figures", "figures").out
    assert f"{stored['metrics']['accuracy']:.2f}" in printed
    assert Path("figures/classes-fewshot-eurosat.pdf").exists()


def test_a_checkpoint_resumes(command, tiny):
    """Its identity is moved to this machine's backbone and images; all else is as it was stored."""
    options = ["TRAINER.COOP.N_CTX", 2]
    command.run("CoOp", *options)
    folder = command.folder()
    data = Run(recipes.from_config(folder / "config.yaml", {})).identity.earlier_data
    shutil.rmtree(folder)
    shutil.copytree(STORED / "stopped", folder)
    stored = files.read_record(folder / "identity.json")
    stored["settings"]["MODEL.BACKBONE.NAME"] = tiny
    files.write(folder / "identity.json", json.dumps({**stored, "data": data}))
    first_epoch = tensor_file.read_nested(folder / "checkpoint.safetensors")["progress"]["history"]["loss"]
    assert "Resuming after step 4 of 9" in command.run("CoOp", *options).out
    assert (command.results()["train_loss"][:1], len(command.results()["train_loss"])) == (first_epoch, 3)


def test_a_config():
    cfg = recipes.from_files(None, STORED / "config.yaml", {})
    assert (cfg.TRAINER.NAME, cfg.TRAINER.MAPLE.PROMPT_DEPTH, cfg.OPTIM.LR) == ("MaPLe", 9, 0.0035)


def test_a_list_of_planned_runs(command):
    assert "0 done, 0 running, 0 failed, 3 waiting" in command("status", STORED / "planned").out


def test_saved_outputs():
    tensors, metadata = tensor_file.read(STORED / "outputs/eurosat_all_test_first1.safetensors")
    cosines = tensors["image_features"] @ tensors["class_features"].T
    assert_near(tensors["logits"] / tensors["logits"].norm(), cosines / cosines.norm())
    assert (json.loads(metadata["labels"]), json.loads(metadata["images"])[1]) == ([*range(6)], "c1/test0.jpg")


def test_a_finished_run_in_format_2(command):
    folder = STORED.with_name("v2") / "finished"
    prompts, identity = read_prompts(folder), files.read_record(folder / "identity.json")
    assert (prompts.method, prompts.labels, len(prompts.image_hashes)) == ("CoOp", NAMES[:3], 6)
    assert (prompts.identity["weights"], prompts.identity["code"]) == (
        identity["weights"]["backbone"],
        identity["code"],
    )
    means = {cell["column"]: cell["mean"] for cell in vlprompt.report(folder) if cell["row"] == "CoOp"}
    metrics = json.loads((folder / "results.json").read_text())["metrics"]
    assert [means[name] for name in ("Base", "New", "eurosat")] == [metrics[name] for name in ("base", "new", "joint")]


def test_files_from_a_newer_version_are_refused(command):
    save_file({}, "new.safetensors", {"format_version": "3"})
    files.write(Path("out/seed1/results.json"), '{"format_version": 3}')
    assert "Upgrade vlprompt" in command.refused("report", "out")
    for read in (read_prompts, tensor_file.read_nested):
        with pytest.raises(UserError, match="has format version 3"):
            read(Path("new.safetensors"))
