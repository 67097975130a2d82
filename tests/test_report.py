"""Tables and figures, from results written by hand."""

import base64
import csv
import io
import json
import math
import re
from pathlib import Path

import pytest
from helpers import NAMES, assert_near, write_photos, write_split_dataset

import vlprompt
from vlprompt import files
from vlprompt.data.base import BENCHMARKS, IMAGENET_VARIANTS
from vlprompt.storage.folder import record_grid

HOSTILE = "=a<script>alert(1)<\\script>_50%{x}|&\"'$"


def write_run(
    metrics, dataset="eurosat", trainer="MaPLe", seed=1, protocol="base2new", shots=16, scoring="test", **more
):
    folder = Path("out", protocol, dataset, f"shots_{shots}", trainer, "default", f"seed{seed}")
    own = {"metrics": metrics, "zero_shot": {}, "collapsed": False, "evaluations": {}}
    about = {"protocol": protocol, "dataset": dataset, "trainer": trainer, "seed": seed, "shots": shots}
    files.write_json(folder / "results.json", {**about, "backbone": "ViT-B/16", "scorings": {scoring: own}, **more})
    return folder


def cells(command, *flags, folder="out"):
    records = json.loads(command("report", folder, "--format", "json", *flags).out)
    return {(r["table"], r["dataset"], r["scoring"], r["row"], r["column"]): r for r in records}


def test_means_intervals_h_of_means_and_published_figures(command):
    for seed, (base, new) in enumerate([(90.004, 40), (94.004, 70), (98.004, 85)]):
        write_run({"base": base, "new": new}, seed=seed)
    write_run({"base": 99, "new": 10}, trainer="CoOp")
    found = cells(command)
    base, h = (found["base2new", "eurosat", "test", "MaPLe", column] for column in ("Base", "H"))
    assert (base["mean"], base["seeds"], base["published"]) == (pytest.approx(94.004), 3, 94.07)
    assert base["interval"] == pytest.approx(4.302653 * 4 / math.sqrt(3))
    assert base["difference"] == pytest.approx(-0.066)
    assert (h["mean"], h["best"], base["best"]) == (pytest.approx(2 * 94.004 * 65 / 159.004), True, False)
    assert "**99.00** (n=1) \\[92.19, +6.81\\]" in command("report", "out", "--format", "markdown").out


def test_no_average_from_fewer_than_eleven(command):
    for i, dataset in enumerate(BENCHMARKS):
        assert i == 0 or not [key for key in cells(command) if key[1] == "average"]
        write_run({"base": 50 + i, "new": 90 - 2 * i}, dataset)
    average = cells(command)["base2new", "average", "test", "MaPLe", "H"]
    assert (average["mean"], average["published"]) == (pytest.approx(2 * 55 * 80 / 135), 78.55)


def test_subsets_validation_and_pretraining_are_never_mixed_in(command):
    for seed, scoring in enumerate(("test", "test_first100", "val")):
        write_run({"base": 10 + seed, "new": 10}, seed=seed, scoring=scoring)
    write_run({"base": 99, "new": 99}, seed=7, pretrained_on=["imagenet_21k"])
    bases = {key[2:4]: (cell["mean"], cell["published"]) for key, cell in cells(command).items() if key[4] == "Base"}
    assert bases == {
        ("test", "MaPLe"): (10, 94.07),
        ("test", "MaPLe (pretrained on imagenet_21k)"): (99, None),
        ("test_first100", "MaPLe"): (11, 94.07),
        ("val", "MaPLe"): (12, None),
    }
    assert "SUBSET: first 100 test images a class" in command("report", "out").out


def test_missing_and_damaged_runs_are_shown(command):
    folders = [write_run({"base": 90, "new": 60}, seed=seed).absolute() for seed in (1, 2)]
    (folders[1] / "results.json").write_text('{"format_ver')
    record_grid(
        Path("out"), [folders[0].with_name("seed3"), Path("out/base2new/dtd/shots_16/VPT/default/seed1").absolute()]
    )
    report = command("report", "out").out
    assert "90.00 (n=1, 2 missing)" in report
    assert re.search(r"VPT +missing +missing +missing", report)


def test_few_shot_and_transfer_tables(command):
    for shots in (1, 16):
        write_run({"accuracy": 50 + shots}, trainer="CoOp", protocol="fewshot", shots=shots)
    targets = {**dict.fromkeys(BENCHMARKS[1:], 60), **dict.fromkeys(IMAGENET_VARIANTS, 50)}
    write_run({"accuracy": 70, **targets}, "imagenet", protocol="xd")
    found = cells(command)
    assert found["fewshot", "eurosat", "test", "CoOp", "16 shots"]["published"] == 84.93
    for table, column, mean, published in [
        ("xd", "imagenet (source)", 70, 70.72),
        ("xd", "Average", 60, 66.30),
        ("dg", "imagenet_r", 50, 76.98),
        ("dg", "Average", 50, 60.27),
    ]:
        cell = found[table, "imagenet", "test", "MaPLe", column]
        assert (cell["mean"], cell["published"]) == (mean, published)


def test_the_originals_trees(command):
    def log(path, correct, name="log.txt"):
        result = f"Finish training\n=> result\n* total: 3,000\n* correct: {correct:,}\n* accuracy: 1.0%\n" * bool(
            correct
        )
        files.write(Path("theirs", path, name), f"MODEL:\n  BACKBONE:\n    NAME: ViT-B/16\nepoch [1/2]\n{result}")

    run = "eurosat/shots_16/CoCoOp/vit_b16_c4/seed"
    log(f"base2new/train_base/{run}1", 0)
    log(f"base2new/train_base/{run}1", 2000, "log.txt-2024-01-01-10-00-00")
    log(f"base2new/test_new/{run}1", 1500)
    log(f"base2new/train_base/{run}2", 0)
    log("imagenet/CoOp/vit_b16_16shots/nctx16_cscFalse_ctpend/seed1", 2100)
    log("evaluation/CoOp/vit_b16_16shots/nctx16_cscFalse_ctpend/imagenet_a/seed1", 1200)
    found = {key[0:1] + key[3:]: (c["mean"], c["missing"]) for key, c in cells(command, folder="theirs").items()}
    assert found["base2new", "CoCoOp", "Base"] == (pytest.approx(200 / 3), 1)
    assert found["base2new", "CoCoOp", "New"] == (50, 1)
    assert found["fewshot", "CoOp", "16 shots"] == found["dg", "CoOp", "imagenet (source)"] == (70, 0)
    assert found["dg", "CoOp", "imagenet_a"] == (40, 0)


def test_names_stay_text_in_every_format(command):
    write_run({"base": 90, "new": 60}, dataset=HOSTILE, trainer=HOSTILE)
    rows = list(csv.DictReader(io.StringIO(command("report", "out", "--format", "csv").out)))
    assert (rows[0]["row"], rows[0]["dataset"]) == (f"'{HOSTILE}",) * 2
    latex = command("report", "out", "--format", "latex").out
    assert latex.count(r"\textbackslash{}script\textgreater{}\_50\%\{x\}\textbar{}\&") == 2
    assert "\\<script\\>" in command("report", "out", "--format", "markdown").out
    command("report", "out", "-o", "page.html")
    assert "<script" not in Path("page.html").read_text()
    assert "&lt;script&gt;" in Path("page.html").read_text()


def test_figures_and_costs_of_real_runs(command, tmp_path, monkeypatch):
    monkeypatch.setenv("VLPROMPT_CACHE", str(tmp_path / "cold"))
    command.run("CoOp,KgCoOp", protocol="base2new")
    command.run("CoOp", "--shots", "1,2")
    command("report", command.output, "--figures", "figures", "-o", "page.html")
    kinds = {path.name.partition("-")[0] for path in Path("figures").glob("*.pdf") if path.read_bytes()[:4] == b"%PDF"}
    assert kinds == {"base2new", "fewshot", "gains", "loss", "classes"}
    page = Path("page.html").read_text()
    assert (page.count("<img"), "http" in page) == (len(list(Path("figures").iterdir())), False)
    costs = {
        key[3]: cell["text"]
        for key, cell in cells(command, folder=command.output / "base2new").items()
        if key[4] == "Parameters"
    }
    assert costs == {"CoOp": "128", "KgCoOp [cached]": "128"}


def test_seeds_from_before_and_after_an_edit_of_the_recipe_are_not_averaged(command):
    for seed, rate in ((1, 0.1), (2, 0.1), (3, 0.2)):
        write_run({"base": 10 * seed, "new": 50}, seed=seed, settings={"SEED": seed, "OPTIM.LR": rate})
    bases = {key[3]: cell["mean"] for key, cell in cells(command).items() if key[4] == "Base"}
    assert bases == {"MaPLe (OPTIM.LR=0.1)": 15, "MaPLe (OPTIM.LR=0.2)": 30}


def test_an_override_that_one_datasets_recipe_already_has_does_not_split_the_row(command):
    for dataset in BENCHMARKS:
        overrides = {} if dataset == "imagenet" else {"OPTIM.MAX_EPOCH": 50}
        write_run({"base": 80, "new": 60}, dataset, "CoOp", settings={"OPTIM.MAX_EPOCH": 50}, overrides=overrides)
    write_run({"base": 10, "new": 10}, "dtd", "CoOp", seed=2, settings={"OPTIM.MAX_EPOCH": 200})
    bases = {(key[1], key[3]): cell["mean"] for key, cell in cells(command).items() if key[4] == "Base"}
    assert bases["average", "CoOp (OPTIM.MAX_EPOCH=50)"] == bases["dtd", "CoOp (OPTIM.MAX_EPOCH=50)"] == 80
    assert {dataset for dataset, row in bases if row != "CoOp (OPTIM.MAX_EPOCH=50)"} == {"imagenet", "dtd"}


def test_awkward_classes_and_paths_stay_text_from_the_prompt_to_the_page(command, clip):
    labels = sorted(["=1+1", "<script>", "50% {} {x}", 'it\'s "a"', "$a_b$"])
    source, output = write_photos("=my 'a' \"b\" <script> 5%_{}", labels, 4).absolute(), Path(HOSTILE).absolute()
    command.run("CoOp,ZeroshotCLIP", "--output", output, dataset=source)
    (file,) = output.glob("**/ZeroshotCLIP/*/seed1/prompts.safetensors")
    predictor = vlprompt.load(file, device="cpu")
    tokens = clip.tokenizer.stock([f"a photo of a {label.replace('_', ' ')}." for label in labels])
    assert_near(predictor.classifier.head.features, clip.model.encode_text(tokens, normalize=True))
    _, *rows = csv.reader(io.StringIO(command("predict", file, source.name, "--format", "csv").out))
    assert set(rows[0][2::2]) == {"'=1+1", *labels} - {"=1+1"}
    assert all(row[0].startswith("'=my") for row in rows)
    command("report", output, "-o", "page.html")
    page = Path("page.html").read_text()
    pictures = "".join(base64.b64decode(data).decode() for data in re.findall(r'base64,([^"]+)', page))
    assert ("<script" in page + pictures, "&lt;script&gt;" in page, "$a_b$" in pictures) == (False, True, True)
    assert r"5\%\_\{\}" in command("report", output, "--format", "latex").out


def test_datasets_from_before_and_after_an_edit_of_the_recipe_share_no_row(command, tmp_path):
    write_split_dataset(write_split_dataset(tmp_path), NAMES, "dtd", "images", "split_zhou_DescribableTextures.json")

    def rows(dataset, rate):
        Path("mine.yaml").write_text(f"OPTIM.LR: {rate}\nPER_DATASET:\n  dtd: {{OPTIM: {{MOMENTUM: 0.5}}}}")
        command.run("CoOp", "--recipe", "mine.yaml", "--root", tmp_path, "--force", dataset=dataset)
        return {key[3] for key in cells(command, folder=command.output) if key[0] == "fewshot"} - {"ZeroshotCLIP"}

    assert rows("eurosat,dtd", 0.1) == {"CoOp"}
    assert rows("dtd", 0.2) == {"CoOp (OPTIM.LR=0.1)", "CoOp (OPTIM.LR=0.2)"}
