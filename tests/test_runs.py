"""A run's folder, its log, scoring again, and transfer."""

import hashlib
import json
import re
import shutil
from pathlib import Path
from types import SimpleNamespace

import open_clip
import pytest
import torch
from helpers import NAMES, assert_identical, write_split_dataset
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from vlprompt.evaluate.classifier import MethodClassifier
from vlprompt.model.image import ImageTower
from vlprompt.runs import evaluations, run
from vlprompt.settings import build
from vlprompt.storage import tensor_file
from vlprompt.storage.folder import RunFolder
from vlprompt.train import batches, loop
from vlprompt.train.trainer import Trainer


@pytest.fixture
def forbid(monkeypatch):
    return lambda owner, name: monkeypatch.setattr(owner, name, lambda *a, **k: pytest.fail(f"{name} was called"))


def train(command, *extra, trainer="CoOp", output="run"):
    flags = ["--root", command.root, "--trainer", trainer, "--backbone", command.tiny, "--output-dir", output]
    pairs = ["DATASET.NAME", "EuroSAT", "DATASET.NUM_SHOTS", 2, "OPTIM.MAX_EPOCH", 2, "DEVICE", "cpu"]
    return ["train", *flags, *pairs, *extra]


def test_a_base_to_new_run(command):
    printed = command.run("RPP", protocol="base2new").out
    folder, results = command.folder(), command.results()
    assert re.fullmatch(r"base2new/eurosat/shots_2/RPP/default-\w{8}/seed1", str(folder.relative_to(command.output)))
    assert {path.name for path in folder.glob("[!.]*")} == {
        *("config.yaml", "eval", "log.txt", "prompts.safetensors", "results.json"),
        *("identity.json", "training.json", "tensorboard"),
    }
    base, new, h = (results["metrics"][name] for name in ("base", "new", "h"))
    assert h == pytest.approx(2 * base * new / (base + new))
    assert re.search(rf"base +new +H\n.*\nzero-shot .*\nRPP +{base:.2f} +{new:.2f} +{h:.2f}", printed)
    assert (results["format_version"], results["counts"], results["init"]) == (2, {"base": 15, "new": 15}, "phrase")
    assert [path.split("/")[0] for path in results["train_images"]] == ["c0", "c0", "c1", "c1", "c2", "c2"]
    preprocessing = json.loads(tensor_file.read(folder / "prompts.safetensors")[1]["preprocessing"])
    assert (preprocessing["interpolation"], preprocessing["mean"]) == ("bicubic", list(open_clip.OPENAI_DATASET_MEAN))
    assert "libjpeg" in results["versions"]["jpeg_decoder"]
    events = EventAccumulator(str(folder / "tensorboard")).Reload()
    assert [event.value for event in events.Scalars("train/loss")] == pytest.approx(results["train_loss"])
    assert len(results["train_accuracy"]) == len(events.Scalars("train/distillation")) == 3
    assert "Tokens: <start_of_text> [1] [2] [3] [4] annual crop . <end_of_text>" in (folder / "log.txt").read_text()
    command("train", "--config-file", folder / "config.yaml", "--output-dir", "again")
    assert_identical(load_file("again/prompts.safetensors"), command.prompts())


def test_training_learns(command):
    command.run("VPT", "OPTIM.NAME", "adam", "OPTIM.LR", 0.05, "OPTIM.MAX_EPOCH", 12, "INPUT.TRANSFORMS", "normalize")
    assert command.results()["train_loss"][-1] < 0.8 * command.results()["train_loss"][0]


def test_scoring_again_never_trains_and_the_log_keeps_one_accuracy(command, forbid):
    command.run("MaPLe", "TEST.MAX_PER_CLASS", 2, protocol="base2new")
    assert (command.results()["subset"], command.results()["counts"]["new"]) == (True, 6)
    forbid(loop.Loop, "run")
    command.run("MaPLe", "TEST.SPLIT", "val", protocol="base2new")
    command.run("MaPLe", "TEST.PER_CLASS_RESULT", True, protocol="base2new")
    results, log = command.results(), (command.folder() / "log.txt").read_text()
    assert (results["subset"], list(results["scorings"])) == (False, ["test_first2", "val", "test"])
    assert re.findall(r"\* accuracy: (.*)%", log) == [f"{results['metrics']['base']:.1f}"]
    assert re.search(r"^Finish training\nFinished training\n.*\n=> result\n\* total: 15\n", log, re.MULTILINE)
    forbid(evaluations, "classify")
    forbid(build, "load_backbone")
    assert "Already finished" in command.run("MaPLe", protocol="base2new").out


def test_a_frozen_tower_sees_each_view_once_and_the_cache_changes_no_bit(command, tmp_path, monkeypatch, forbid):
    monkeypatch.setenv("VLPROMPT_CACHE", str(tmp_path / "cold"))
    command.run("CoOp")
    forbid(ImageTower, "__call__")
    command.run("CoOp", "--output", tmp_path / "warm")
    assert_identical(command.prompts(tmp_path / "warm"), command.prompts())
    assert (command.results()["cached_features"], command.results(tmp_path / "warm")["cached_features"]) == (0, 36)


@pytest.mark.parametrize("views", [0, 2])
def test_features_computed_ahead_are_those_of_each_steps_own_crops(command, tmp_path, monkeypatch, stop_at, views):
    monkeypatch.setattr(batches, "BLOCK", 7)
    options = ["INPUT.VIEWS", views, "DATALOADER.K_TRANSFORMS", 2, "DATALOADER.TRAIN_X.BATCH_SIZE", 5, "OPTIM.LR", 0.1]
    options += ["DATALOADER.TRAIN_X.DROP_LAST", False, "TEST.NO_TEST", True]
    stop_at(4)
    command.run("CoOp", *options, status=130)
    command.run("CoOp", *options)
    monkeypatch.setattr("vlprompt.model.method.Method.frozen_images", False)
    command.run("CoOp", *options, "--output", tmp_path / "direct")
    assert command.results()["train_loss"] == pytest.approx(
        command.results(tmp_path / "direct")["train_loss"], rel=1e-4
    )


def test_zero_is_a_seed(command):
    for seed in (0, 1):
        command(*train(command, "--seed", seed, output=f"seed{seed}"))
    first, second = (json.loads(Path(f"seed{seed}/results.json").read_text()) for seed in (0, 1))
    assert (first["seed"], first["train_images"] != second["train_images"]) == (0, True)


def test_other_settings_in_a_used_folder_are_refused_and_force_loses_nothing(command):
    command(*train(command))
    before = Path("run/prompts.safetensors").read_bytes()
    message = command.refused(*train(command, "OPTIM.LR", 0.5, "TRAINER.COOP.N_CTX", 2))
    assert "OPTIM.LR was 0.002 and is now 0.5; TRAINER.COOP.N_CTX was 16 and is now 2" in message
    command(*train(command, "OPTIM.LR", 0.5, "--force"))
    assert [path.read_bytes() for path in Path("run/.replaced").glob("*/prompts.safetensors")] == [before]
    assert Path("run/prompts.safetensors").read_bytes() != before


def test_resume_from_another_folder(command, stop_at):
    command(*train(command, output="whole"))
    stop_at(1)
    command(*train(command, output="cut"), status=130)
    assert "OPTIM.LR" in command.refused(*train(command, "--resume", "cut", "OPTIM.LR", 1))
    assert "Resuming after step 1" in command(*train(command, "--resume", "cut")).out
    assert_identical(load_file("run/prompts.safetensors"), load_file("whole/prompts.safetensors"))


def test_the_originals_flags_and_files(command):
    Path("data.yaml").write_text('DATASET:\n  NAME: "EuroSAT"')
    Path("method.yaml").write_text(
        "DATALOADER:\n  TEST:\n    BATCH_SIZE: 100\n  NUM_WORKERS: 8\nINPUT:\n  SIZE: (224, 224)\n"
        "OPTIM:\n  MAX_EPOCH: 2\n  WARMUP_CONS_LR: 1e-5\nTRAIN:\n  PRINT_FREQ: 5\n"
        'MODEL:\n  BACKBONE:\n    NAME: "RN50"\nTRAINER:\n  MAPLE:\n    PREC: "fp16"\n    PROMPT_DEPTH: 3\n'
    )
    flags = ["train", "--root", command.root, "--seed", 2, "--trainer", "MaPLe", "--backbone", command.tiny]
    flags += ["--dataset-config-file", "data.yaml", "--config-file", "method.yaml", "DATASET.NUM_SHOTS", 2]
    tail = "eurosat/shots_2/MaPLe/method/seed2"
    base, new = (f"out/base2new/{stage}/{tail}" for stage in ("train_base", "test_new"))
    command(*flags, "--output-dir", base, "DATASET.SUBSAMPLE_CLASSES", "base")
    scoring_flags = [*flags, "--output-dir", new, "--eval-only", "DATASET.SUBSAMPLE_CLASSES", "new"]
    assert "--model-dir" in command.refused(*scoring_flags)
    assert "epoch 2, not 5" in command.refused(*scoring_flags, "--model-dir", base, "--load-epoch", 5)
    assert "lacks couplings.3" in command.refused(*scoring_flags, "--model-dir", base, "TRAINER.MAPLE.PROMPT_DEPTH", 9)
    command(*scoring_flags, "--model-dir", base, "--load-epoch", 2)
    same = ["--dataset", "eurosat", "--shots", 2, "--recipe", "method.yaml", "--output", command.output]
    command("run", "base2new", *flags[1:9], *same)
    assert (
        f"=> result\n* total: 15\n* correct: {round(command.results()['metrics']['new'] * 0.15)}\n"
        in Path(new, "log.txt").read_text()
    )
    cells = json.loads(command("report", "out", "--format", "json").out)
    means = {cell["column"].lower(): cell["mean"] for cell in cells if cell["table"] == "base2new"}
    assert means == pytest.approx({name: command.results()["metrics"][name] for name in ("base", "new", "h")})


def test_loading_is_strict(command, teacher):
    command(*train(command))
    before = Path("run/results.json").read_bytes()
    scoring_words = train(command, "--eval-only", "--model-dir", "run")
    assert "ctx is [16, 32], not [4, 32]" in command.refused(*scoring_words, "TRAINER.COOP.N_CTX", 4)
    assert "laid out as" in command.refused(*scoring_words, "TRAINER.COOP.CLASS_TOKEN_POSITION", "front")
    assert "it was learned on" in command.refused(*scoring_words, "--backbone", teacher)
    assert "lacks meta_net" in command.refused(*scoring_words, "--trainer", "CoCoOp")
    command(*scoring_words, "DATASET.SUBSAMPLE_CLASSES", "new")
    assert Path("run/results.json").read_bytes() == before


def test_best_val_chooses_on_validation_images_or_not_at_all(command, monkeypatch, tmp_path):
    accuracies = iter([50.0, 80.0, 60.0])
    with monkeypatch.context() as patch:
        patch.setattr(run, "accuracy", lambda *_: next(accuracies))
        command.run("CoOp", "TEST.FINAL_MODEL", "best_val", "TRAIN.CHECKPOINT_FREQ", 1)
    assert_identical(command.prompts(), load_file(command.folder() / "prompts-epoch2.safetensors"))
    split = write_split_dataset(tmp_path / "d") / "eurosat/split_zhou_EuroSAT.json"
    split.write_text(json.dumps({**json.loads(split.read_text()), "val": []}))
    assert "no val images" in command.refused(
        *command.words("CoOp", "TEST.FINAL_MODEL", "best_val", "--root", tmp_path / "d")
    )


def test_held_out_accuracy_by_epoch_does_not_disturb_training(command, tmp_path):
    command.run("CLIPLoRA", "TRAIN.VAL_FREQ", 1, "TEST.SPLIT", "val")
    command.run("CLIPLoRA", "--output", tmp_path / "plain")
    assert_identical(command.prompts(), command.prompts(tmp_path / "plain"))
    assert command.results()["val_accuracy"]["2"] == command.results()["metrics"]["accuracy"]


def test_a_non_finite_loss_stops_the_run_and_keeps_the_last_good_state(command):
    assert "stopped being finite" in command.refused(*command.words("CoOp", "OPTIM.LR", 1e38))
    state = tensor_file.read_nested(command.folder() / "checkpoint.safetensors")
    assert (state["progress"]["step"], bool(torch.isfinite(state["model"]["ctx"]).all())) == (3, True)
    assert RunFolder(command.folder()).state() == "failed"


def test_a_run_below_zero_shot_is_flagged(command, monkeypatch):
    monkeypatch.setattr(evaluations, "predict", lambda classifier, images, world: images.labels)
    assert "COLLAPSED" in command.run("CoOp").out
    assert "1 collapsed" in command("report", command.output).out


def test_what_prompts_were_pretrained_on_follows_them(command, tmp_path):
    write_split_dataset(tmp_path / "d", NAMES[:4], "dtd", "images", "split_zhou_DescribableTextures.json")
    options = ["--root", tmp_path / "d", "--output", tmp_path / "pre", "TRAINER.RPP.UPDATE_CLASS_NUM", 3]
    command.run("RPP", *options, protocol="pretrain", dataset="dtd")
    file = command.folder(tmp_path / "pre") / "prompts.safetensors"
    printed = command.run("RPP", "--init", file, "OPTIM.LR", 0, "OPTIM.WARMUP_EPOCH", 0).out
    assert f"Prompts start from: the file {file}" in printed
    assert_identical(command.prompts(), load_file(file) | {"centring": command.prompts()["centring"]})
    assert (command.results()["init"], command.results()["pretrained_on"]) == (str(file), ["dtd"])
    started = command.results()["metrics"]
    shutil.copy(file, "moved.safetensors")
    assert (
        "Already finished"
        in command.run("RPP", "--init", "moved.safetensors", "OPTIM.LR", 0, "OPTIM.WARMUP_EPOCH", 0).out
    )
    assert "pretrained on dtd" in command("report", command.output).out
    places = ["--root", command.root, "--output", tmp_path / "t"]
    command("score", command.folder(), "--dataset", "eurosat", *places, "DEVICE", "cpu")
    transferred = command.results(tmp_path / "t")
    assert (transferred["metrics"], transferred["pretrained_on"]) == (started, ["dtd", "eurosat"])
    assert "pretrained on dtd + eurosat" in command("report", tmp_path / "t").out


def test_xd_scores_each_target_among_its_own_classes(command, tmp_path):
    write_split_dataset(
        write_split_dataset(tmp_path / "d"), NAMES[:4], "dtd", "images", "split_zhou_DescribableTextures.json"
    )
    assert "caltech101 is missing" in command.refused(*command.words("MaPLe", "--root", tmp_path / "d", protocol="xd"))
    command.run("MaPLe", "--root", tmp_path / "d", "TEST.TARGETS", "dtd", protocol="xd")
    assert command.results()["counts"] == {"accuracy": 30, "dtd": 20}
    assert re.search(
        r"Cross-dataset from eurosat.*\n.*eurosat \(source\) +dtd\n", command("report", command.output).out
    )


def test_a_long_epoch_is_checkpointed_by_time(command, monkeypatch):
    steps, write = [], tensor_file.write_nested
    monkeypatch.setattr(
        tensor_file, "write_nested", lambda p, state: steps.append(state["progress"]["step"]) or write(p, state)
    )
    command.run("CoOp", "OPTIM.MAX_EPOCH", 1, "TRAIN.CHECKPOINT_SECONDS", 0)
    assert steps == [1, 2, 3]


def test_stored_tensors_are_the_learned_ones_and_nothing_of_clip(command, stop_at):
    stop_at(4)
    command.run("CoOp", status=130)
    stored = [list(t.shape) for t in load_file(command.folder() / "checkpoint.safetensors").values() if t.dim()]
    assert stored == [[16, 32], [16, 32]]  # the context and its momentum
    command.run("CoOp")
    assert list(command.prompts()) == ["ctx"]


def test_the_curves_of_a_resumed_run_have_each_epoch_once(command, monkeypatch):
    with monkeypatch.context() as patch:  # it dies after the second epoch's figures, with the first's checkpoint
        save = loop.Loop._save
        patch.setattr(loop.Loop, "_save", lambda self: save(self) if self.progress.step < 6 else 1 / 0)
        command.run("CoOp", status=1)
    assert "Resuming after step 3" in command.run("CoOp").out
    events = EventAccumulator(str(command.folder() / "tensorboard")).Reload().Scalars("train/loss")
    assert [(event.step, pytest.approx(event.value)) for event in events] == [
        *enumerate(command.results()["train_loss"], 1)
    ]


@pytest.mark.parametrize("name", ["CoOp", "VPT"])
def test_no_block_of_test_images_gives_their_labels_away(command, monkeypatch, name):
    monkeypatch.setattr("vlprompt.model.features.BLOCK", 5)  # the size of a class
    blocks, score_files = [], MethodClassifier.score_files
    monkeypatch.setattr(
        MethodClassifier, "score_files", lambda self, given: blocks.extend(given) or score_files(self, given)
    )
    command.run(name, "TEST.ZERO_SHOT", False)
    labels = [[Path(path).parent.name for path in block] for block in blocks]
    assert [len(set(block)) > 1 for block in labels] == [True] * 6
    hashes = [hashlib.sha256(Path(path).read_bytes()).hexdigest() for block in blocks for path in block]
    assert hashes == sorted(hashes)


def test_subsets_and_halves_share_their_frozen_features(command, tmp_path, monkeypatch):
    monkeypatch.setenv("VLPROMPT_CACHE", str(tmp_path / "cold"))
    counts, call = [], ImageTower.__call__
    monkeypatch.setattr(ImageTower, "__call__", lambda self, x, *a: counts.append(len(x)) or call(self, x, *a))
    command.run("ZeroshotCLIP", "TEST.MAX_PER_CLASS", 2, protocol="base2new")
    command.run("ZeroshotCLIP")
    assert counts == [6, 6, 18]


def test_the_time_left_forgets_what_only_the_first_epoch_cost(command, monkeypatch):
    now, inputs = [0], Trainer.inputs

    def slow_at_first(self, steps):
        now[0] += 600
        for batch in inputs(self, steps):
            now[0] += 10
            yield batch

    monkeypatch.setattr(Trainer, "inputs", slow_at_first)
    monkeypatch.setattr(loop, "time", SimpleNamespace(monotonic=lambda: now[0]))
    assert re.findall(r" eta (\S+)", command.run("CoOp").out) == ["21:00", "00:30", "00:00"]
