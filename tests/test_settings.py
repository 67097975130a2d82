"""Each setting that a user gives is applied or refused."""

import json
from pathlib import Path

import pytest

import vlprompt
from vlprompt import TRAINER_REGISTRY, UserError
from vlprompt.runs.grid import Grid
from vlprompt.settings import recipes
from vlprompt.settings.resolution import resolve, training_settings
from vlprompt.trainers.promptsrc import PromptSRC


def planned(trainer, yaml="", protocol="base2new", dataset="eurosat", **options):
    Path("mine.yaml").write_text(yaml)
    (run,) = Grid(protocol, [trainer], [dataset], recipe="mine.yaml" if yaml else "", **options).runs()
    return run.cfg


@pytest.mark.parametrize("protocol", ["base2new", "fewshot", "xd"])
def test_a_subclass_starts_from_its_parents_recipes(plugins, protocol):
    TRAINER_REGISTRY.register()(type("Ours", (PromptSRC,), {}))
    ours, parents = (training_settings(planned(name, protocol=protocol)) for name in ("Ours", "PromptSRC"))
    assert ours["DATALOADER.TRAIN_X.BATCH_SIZE"] == 4
    assert {k.replace("OURS", "PROMPTSRC"): v for k, v in ours.items()} == parents | {"TRAINER.NAME": "Ours"}


def test_what_a_subclass_changes_wins_over_its_parents_recipe(plugins):
    members = {"defaults": {"N_CTX_TEXT": 2, "MINE": 1}, "recipe": {"OPTIM.MAX_EPOCH": 3}}
    ours = TRAINER_REGISTRY.register()(type("Ours", (PromptSRC,), members))
    TRAINER_REGISTRY.register()(type("Theirs", (ours,), {"recipe": {"TRAINER.OURS.MINE": 5}}))
    cfg = planned("Theirs", protocol="fewshot")
    section = cfg.TRAINER.THEIRS
    assert (cfg.OPTIM.MAX_EPOCH, cfg.OPTIM.LR, section.N_CTX_TEXT, section.GPA_MEAN, section.MINE) == (
        3,
        0.0025,
        2,
        45,
        5,
    )


def test_another_trainers_section():
    assert planned("KgCoOp", "TRAINER: {COOP: {W: 2, N_CTX: 3}}").TRAINER.KGCOOP.W == 2
    both = planned(
        "KgCoOp", "TRAINER: {KGCOOP: {W: 5}, COOP: {W: 2, CSC: true}, VPT: {N_CTX_VISION: 1}}"
    ).TRAINER.KGCOOP
    assert (both.W, both.CSC) == (5, True)
    with pytest.raises(UserError, match=r"TRAINER.COOP.N_CTX in mine.yaml would have no effect"):
        planned("MaPLe", "TRAINER: {COOP: {N_CTX: 3}}")
    with pytest.raises(UserError, match="no effect"):
        recipes.from_files(None, None, {"TRAINER.NAME": "MaPLe", "TRAINER.COOP.N_CTX": 3, "TRAINER.MAPLE.N_CTX": 3})
    assert recipes.from_files(None, None, {"TRAINER.NAME": "KgCoOp", "TRAINER.COOP.W": 3}).TRAINER.KGCOOP.W == 3


def test_in_a_grid_a_pair_goes_to_the_trainer_that_it_names():
    runs = Grid("base2new", ["IVLP", "PromptSRC"], ["dtd"], overrides={"TRAINER.IVLP.N_CTX_TEXT": 1}).runs()
    assert (runs[0].cfg.TRAINER.IVLP.N_CTX_TEXT, runs[1].cfg.TRAINER.PROMPTSRC.N_CTX_TEXT) == (1, 4)


def test_a_truth_value_is_no_phrase():
    for written in ("True", "false", '"True"'):
        with pytest.raises(UserError, match="CTX_INIT takes text"):
            planned("KgCoOp", f"TRAINER: {{COOP: {{CTX_INIT: {written}}}}}")
    mended = planned("KgCoOp", "TRAINER: {COOP: {CTX_INIT: True}}", overrides={"TRAINER.COOP.CTX_INIT": "a photo"})
    assert mended.TRAINER.KGCOOP.CTX_INIT == "a photo"
    assert planned("CoOp", "TRAINER: {COOP: {CTX_INIT: None}}").TRAINER.COOP.CTX_INIT == ""


def test_a_recipes_seed_shots_classes_root_and_targets_apply_below_the_flags():
    yaml = "SEED: 7\nDATASET: {NUM_SHOTS: 4, SUBSAMPLE_CLASSES: new, ROOT: here}\nTEST: {TARGETS: [dtd]}\n"
    cfg = planned("CoOp", yaml + "PER_SHOTS: {4: {OPTIM.LR: 0.4}}", "xd")
    options = cfg.DATASET
    assert (cfg.SEED, options.NUM_SHOTS, options.SUBSAMPLE_CLASSES, options.ROOT) == (7, 4, "new", "here")
    assert (cfg.TEST.TARGETS, cfg.OPTIM.LR, cfg.OUTPUT_DIR.endswith("shots_4/CoOp/mine/seed7")) == (("dtd",), 0.4, True)
    cfg = planned("CoOp", yaml, "xd", seeds=[2], shots=[8], root="there")
    assert (cfg.SEED, cfg.DATASET.NUM_SHOTS, cfg.DATASET.ROOT) == (2, 8, "there")


@pytest.mark.parametrize(
    ("yaml", "cause"),
    [
        ("DATASET: {SUBSAMPLE_CLASSES: all}", "must be base"),
        ("DATASET: {NUM_SHOTS: 0}", "1 or more"),
        ("OUTPUT_DIR: elsewhere", "Pass --output"),
        ("OPTIM: {LR: 1}\nOPTIM: {MAX_EPOCH: 2}", "OPTIM twice"),
        ("PER_SHOTS:\n  1, 2: {OPTIM.LR: 1}", "one number of shots"),
        ("TRAINER: {CLIPLORA: {TEMPLATE: 'a {c}'}}", "a {}"),
    ],
)
def test_what_cannot_apply_is_refused(yaml, cause):
    with pytest.raises(UserError, match=cause):
        planned("CLIPLoRA", yaml)


def test_run_and_train_resolve_in_one_order(plugins):
    TRAINER_REGISTRY.register()(type("Ours", (vlprompt.Trainer,), {"recipe": {"MODEL.BACKBONE.NAME": "RN50"}}))
    by_train = recipes.from_files(recipes.shipped("datasets", "shapes.yaml"), None, {"TRAINER.NAME": "Ours"})
    assert by_train.MODEL.BACKBONE.NAME == planned("Ours", dataset="shapes").MODEL.BACKBONE.NAME == "RN50"


def test_dassls_interface_follows_the_protocol(tiny, root):
    given = {"TRAINER.NAME": "CoOp", "MODEL.BACKBONE.NAME": tiny, "PROTOCOL": "base2new", "OPTIM.MAX_EPOCH": 1}
    given |= {"DATASET": {"NAME": "eurosat", "ROOT": str(root), "NUM_SHOTS": 1}, "DEVICE": "cpu"}
    results = vlprompt.build_trainer(resolve([(given, "")])).train()
    assert [name.split("/")[0] for name in results["train_images"]] == ["c0", "c1", "c2"]
    assert set(results["metrics"]) == {"base", "new", "h", "joint"}


@pytest.mark.parametrize("words", [["--shots=-5"], ["--shots=0"], ["DATASET.NUM_SHOTS", 0]])
def test_impossible_shots_are_refused(command, words):
    assert "1 or more" in command.refused(*command.words("CoOp", *words))
    assert not command.output.exists()


@pytest.mark.parametrize(
    ("trainer", "sweep"),
    [
        ("CoOp", "TRAINER.COOP.CLASS_TOKEN_POSITION=end,midle"),
        ("POMP", "TRAINER.POMP.LOG_BASE=10,2"),
        ("PromptSRC", "TRAINER.PROMPTSRC.GPA_STD=30,0"),
        ("ZeroshotCLIP", "TRAINER.ZEROSHOTCLIP.TEMPLATES=dataset,clip8"),
    ],
)
def test_a_mistyped_value_leaves_no_trace(command, trainer, sweep):
    command.run(trainer, "--sweep", sweep, status=2)
    assert command("status", command.output).out.endswith("1 done, 0 running, 0 failed, 0 waiting\n")
    assert command.folder().exists()
    cells = json.loads(command("report", command.output, "--format", "json").out)
    assert not any(cell.get("missing") for cell in cells)
