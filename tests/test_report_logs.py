"""Reports of the output trees of CoOp's train.py and its descendants."""

import shutil
from pathlib import Path

import pytest
from report_helpers import cells, column, left_out, write_log, write_run

from vlprompt import files
from vlprompt.interop.logs import foreign_state

CASES = Path(__file__).parent / "fixtures/logs"
BASE, NEW = ({"DATASET.SUBSAMPLE_CLASSES": half} for half in ("base", "new"))
COOP = {
    "DATALOADER.TRAIN_X.BATCH_SIZE": 32, "OPTIM.LR": 0.002, "OPTIM.MAX_EPOCH": 200, "TRAINER.COOP.N_CTX": 16,
    "TRAINER.COOP.CTX_INIT": "", "TRAINER.COOP.CSC": False, "TRAINER.COOP.CLASS_TOKEN_POSITION": "end",
    "TRAINER.COOP.PREC": "fp16",
}  # fmt: skip
KGCOOP = COOP | {
    "DATALOADER.TRAIN_X.BATCH_SIZE": 128, "OPTIM.MAX_EPOCH": 100, "TRAINER.COOP.N_CTX": 4, "LOSS.T": 1.0,
    "TRAINER.COOP.CTX_INIT": True, "TRAINER.COOP.W": 1.0, "TRAINER.COOP.ALPHA": 1.0,
}  # fmt: skip
MMRL = {
    "DATALOADER.TRAIN_X.BATCH_SIZE": 32, "OPTIM.NAME": "adamw", "OPTIM.LR": 0.001, "OPTIM.MAX_EPOCH": 1,
    "OPTIM.WARMUP_EPOCH": 0, "INPUT.RRCROP_SCALE": (0.5, 1), "TASK": "CD", "TRAINER.MMRL.ALPHA": 0.7,
    "TRAINER.MMRL.REG_WEIGHT": 0.2, "TRAINER.MMRL.N_REP_TOKENS": 5, "TRAINER.MMRL.REP_DIM": 512,
    "TRAINER.MMRL.REP_LAYERS": [6, 7, 8, 9, 10, 11, 12],
}  # fmt: skip
RUN = "eurosat/CoOp/vit_b16_16shots/seed"


def summary(command, folder="theirs"):
    found = cells(command, folder=folder).items()
    return {(key[0], *key[3:]): (c["mean"], c["seeds"], c["published"]) for key, c in found if c["mean"] is not None}


@pytest.mark.parametrize(
    ("case", "expected"),
    [
        ("two-trees-overwrite", {("fewshot", "CoOp (lr_low/r)", "16 shots"): (90, 2),
                                 ("fewshot", "CoOp (lr_top/r)", "16 shots"): (20, 1)}),
        ("half-as-all-classes", {("base2new", "CoOp", "Base"): (95, 1), ("fewshot", "CoOp", "16 shots"): (75, 1)}),
        ("published-beside-variant", {("fewshot", "CoOp", "16 shots"): (40, 1)}),
        ("zeroshot-tree", {("fewshot", "ZeroshotCLIP", "0 shots"): (48, 1)}),
        ("other-layouts-dropped", {("base2new", "KgCoOp", "Base"): (85, 1), ("fewshot", "MMRL", "4 shots"): (60, 1),
                                   ("fewshot", "CoOp (r)", "16 shots"): (80, 1),
                                   ("fewshot", "CoOp (r/try_b)", "16 shots"): (70, 1)}),
    ],
)  # fmt: skip
def test_logs_that_record_little(command, case, expected):
    assert summary(command, CASES / case) == {key: (*value, None) for key, value in expected.items()}
    assert {foreign_state(log.parent) for log in (CASES / case).rglob("log.txt")} == {"done"}


def test_paths_give_what_logs_do_not(command):
    def log(path, correct, name="log.txt"):
        result = f"Finish training\n=> result\n* total: 3,000\n* correct: {correct:,}\n* accuracy: 1.0%\n"
        header = "MODEL:\n  BACKBONE:\n    NAME: ViT-B/16\nepoch [1/2]\n"
        files.write(Path("theirs", path, name), header + result if correct else header)

    run = "eurosat/shots_16/CoCoOp/vit_b16_c4/seed"
    log(f"base2new/train_base/{run}1", 0)
    log(f"base2new/train_base/{run}1", 2000, "log.txt-2024-01-01-10-00-00")
    log(f"base2new/test_new/{run}1", 1500)
    log(f"base2new/train_base/{run}2", 0)
    log("imagenet/CoOp/vit_b16_16shots/nctx16_cscFalse_ctpend/seed1", 2100)
    log("evaluation/CoOp/vit_b16_16shots/nctx16_cscFalse_ctpend/imagenet_a/seed1", 1200)
    log("nameless", 5)
    found = {key[0:1] + key[3:]: (c["mean"], c["missing"]) for key, c in cells(command, folder="theirs").items()}
    assert found["base2new", "CoCoOp", "Base"] == (pytest.approx(200 / 3), 1)
    assert found["base2new", "CoCoOp", "New"] == (50, 1)
    assert found["fewshot", "CoOp", "16 shots"] == found["dg", "CoOp", "imagenet (source)"] == (70, 0)
    assert found["dg", "CoOp", "imagenet_a"] == (40, 0)
    assert left_out(command, folder="theirs").keys() == {"nameless", f"base2new/train_base/{run}2"}


def test_the_log_decides_whatever_its_path_says(command):
    write_log("dtd/MaPLe/x_4shots/seed9", (4050, 8100), "CoOp", "EuroSAT", COOP)
    ((key, cell),) = cells(command, folder="theirs").items()
    assert (key, cell["published"]) == (("fewshot", "eurosat", "test", "CoOp", "16 shots"), 84.93)


@pytest.mark.parametrize(
    ("settings", "arguments", "label"),
    [
        ({"TRAINER.COOP.CSC": True}, {}, "CSC=True"),
        ({"OPTIM.SGD_NESTEROV": True}, {}, "OPTIM.SGD_NESTEROV=True"),
        ({"DATASET.NOISE": 4}, {}, "DATASET.NOISE=4"),
        ({}, {"loss_type": "gce"}, "--loss_type=gce"),
    ],
)
def test_a_forks_settings_split_rows_and_lose_the_published_figure(command, settings, arguments, label):
    write_log(f"{RUN}1", (810, 8100), "CoOp", "EuroSAT", COOP, gpu=0)
    unrelated = {"DATASET.ROOT": "/moved", "DATALOADER.NUM_WORKERS": 2, "TRAINER.OTHER.N_CTX": 2}
    write_log(f"{RUN}2", (2430, 8100), "CoOp", "EuroSAT", COOP | unrelated, seed=2, gpu=1)
    write_log(f"{RUN}3", (4050, 8100), "CoOp", "EuroSAT", COOP | settings, seed=3, **arguments)
    rows = {value: key[1] for key, value in summary(command).items()}
    assert rows.keys() == {(20, 2, 84.93), (50, 1, None)}
    assert label in rows[50, 1, None]


def test_a_published_recipe_in_several_files_is_one_row(command):
    for shots, epochs, name in [(1, 50, "vit_b16_ep50"), (16, 200, "vit_b16")]:
        settings = COOP | {"DATASET.NUM_SHOTS": shots, "OPTIM.MAX_EPOCH": epochs}
        folder = f"eurosat/CoOp/{name}_{shots}shots/seed1"
        write_log(folder, (4050, 8100), "CoOp", "EuroSAT", settings, config_file=f"configs/{name}.yaml")
    assert summary(command).keys() == {("fewshot", "CoOp", "1 shot"), ("fewshot", "CoOp", "16 shots")}


def test_kgcoops_scoring_takes_the_settings_of_its_training_in_a_moved_tree(command):
    base, new = (f"base2new/{stage}/eurosat/shots_16_8.0/KgCoOp/c/seed1" for stage in ("train_base", "test_new"))
    weight = {"TRAINER.COOP.W": 8.0}
    write_log(base, (2100, 4200), "KgCoOp", "EuroSAT", KGCOOP | BASE | weight, opts=["TRAINER.COOP.W", "8.0"])
    write_log(new, (1950, 3900), "KgCoOp", "EuroSAT", KGCOOP | NEW, model_dir=f"output/{base}", load_epoch=100)
    assert summary(command)["base2new", "KgCoOp", "H"] == (50, 1, 73.48)
    assert summary(command, "theirs/base2new/test_new") == {("base2new", "KgCoOp", "New"): (50, 1, 64.34)}
    write_log(new, (1950, 3900), "KgCoOp", "EuroSAT", KGCOOP | NEW, model_dir=f"output/{base}", load_epoch=20)
    assert summary(command).keys() == {("base2new", "KgCoOp", "Base"), ("base2new", "KgCoOp (--load-epoch=20)", "New")}


def test_scores_of_prompts_whose_training_is_absent(command):
    for stage, half, result in [("test_base", BASE, (2100, 4200)), ("test_new", NEW, (1950, 3900))]:
        write_log(f"{stage}/seed1", result, "KgCoOp", "EuroSAT", KGCOOP | half, model_dir="/weights/eurosat/seed1")
    assert summary(command)["base2new", "KgCoOp (saved prompts)", "H"] == (50, 1, None)


def test_mmrls_transfer_is_not_base_to_new(command):
    source, target = (f"base2new/{at}/shots_16/MMRL/c/seed1" for at in ("train_base/imagenet", "test_new/dtd"))
    write_log(source, (35000, 50000), "MMRL", "ImageNet", MMRL)
    write_log(target, (846, 1692), "MMRL", "DescribableTextures", MMRL, model_dir=f"output/{source}")
    found = summary(command)
    assert "base2new" not in {key[0] for key in found}
    assert (found["xd", "MMRL", "imagenet (source)"], found["xd", "MMRL", "dtd"]) == ((70, 1, 72.03), (50, 1, 45.90))


def test_copies_and_reruns_count_once(command):
    for seed in (1, 2):
        write_log(f"{RUN}{seed}", (810, 8100), "CoOp", "EuroSAT", COOP, seed=seed, root="theirs/output")
    shutil.copytree(f"theirs/output/{RUN}1", f"theirs/backup/{RUN}1")
    write_log(f"{RUN}2", (2430, 8100), "CoOp", "EuroSAT", COOP, 2, "log.txt-2025-01-01-10-00-00", "theirs/output")
    write_log(f"{RUN}2", None, "CoOp", "EuroSAT", COOP, 2, "log.txt-2025-01-02-10-00-00", "theirs/output")
    assert column(command, "16 shots", folder="theirs") == {"CoOp": (20, 2)}
    assert sorted(left_out(command, folder="theirs").values()) == [
        "another run of seed 2 is counted, and this one has accuracy 10.00",
        "it has not finished",
        "it repeats a run that is counted",
    ]


def test_which_result_of_a_log_is_read(command):
    log = write_log(f"{RUN}1", (810, 8100), "CoOp", "EuroSAT", COOP) / "log.txt"
    block = "Evaluate on the *{}* set\n=> result\n* total: 40\n* correct: 30\n* accuracy: 75.0%\n"
    text = log.read_text().replace("Finish training", block.format("val") + "Finish training")
    log.write_text(text + block.format("val"), newline="\r\n")
    assert {key[2]: cell["mean"] for key, cell in cells(command, folder="theirs").items()} == {"test": 10, "val": 75}
    log.write_text(text.partition("Finish training")[0])
    assert foreign_state(log.parent) == "unfinished"
    log.write_text(text + block.format("test"))
    assert left_out(command, folder="theirs") == {f"{RUN}1": "its log has results for several sets of images"}


def test_our_own_folders_are_not_foreign():
    folder = write_run({"base": 1, "new": 1})
    (folder / "log.txt").write_text("=> result\n* accuracy: 1.0%\n")
    assert (foreign_state(folder), foreign_state(folder.parent)) == (None, None)


def test_their_runs_and_ours_share_no_row(command):
    write_run({"accuracy": 30}, trainer="CoOp", protocol="fewshot", root="theirs")
    write_log(f"{RUN}2", (810, 8100), "CoOp", "EuroSAT", COOP, seed=2)
    assert column(command, "16 shots", folder="theirs") == {"CoOp": (30, 1), "CoOp (other codebase)": (10, 1)}
