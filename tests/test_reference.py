"""With OpenAI's weights, against stored outputs of the original implementations."""

import json

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_near, gradients, inputs_for, make_trainer
from safetensors import safe_open
from safetensors.torch import load_file

import vlprompt
from vlprompt.classes import Classes
from vlprompt.data.transforms import View
from vlprompt.interop import checkpoints
from vlprompt.model.backbone import empty_backbone, load_backbone
from vlprompt.model.method import Head
from vlprompt.runs.run import Run
from vlprompt.settings.build import build_features
from vlprompt.settings.resolution import resolve

CASES = [
    *("coop_phrase", "coop_end", "coop_middle", "coop_front", "coop_csc", "cocoop"),
    *("vpt_shallow", "vpt_deep", "maple", "ivlp", "promptsrc", "rpp_depth12", "rpp_depth9"),
]


@pytest.fixture(scope="module")
def images(assets, reference_inputs):
    transform = load_backbone("ViT-B/16").transform(photos=False)
    pixels = [transform.load(View(str(assets / "data" / path))) for path in reference_inputs["images"]]
    return transform.normalize(torch.stack(pixels), torch.device("cpu"))


def real_run(assets, name, dataset, **settings):
    given = {"TRAINER.NAME": name, "DATASET.NAME": dataset, "DATASET.ROOT": str(assets / "data"), "DEVICE": "cpu"}
    return Run(resolve([({**given, **settings}, "")]))


def under_our_names(trainer, stored, kind):
    """Gradients that the file leaves out become NaN, so that the same renaming serves both kinds."""
    keys = [key.removeprefix("param/") for key in stored if key.startswith("param/")]
    state = {
        key.removeprefix("prompt_learner."): stored.get(f"{kind}/{key}", stored[f"param/{key}"] * torch.nan).float()
        for key in keys
    }
    return state if trainer == "RPP" else checkpoints.rename(state)[1]


@pytest.mark.parametrize("case", CASES)
def test_logits_loss_and_gradients(case, assets, reference_inputs, images):
    path = assets / "reference" / f"{case}.safetensors"
    stored = load_file(path)
    with safe_open(path, "pt") as file:
        name, settings = file.metadata()["trainer"], json.loads(file.metadata()["settings"])
    settings |= {"KD_WEIGHT": 0} if name == "RPP" else {}
    trainer = make_trainer(name, "ViT-B/16", reference_inputs["classnames"], **settings)
    model = trainer.model
    unfilled = {name: model.get_buffer(name) for name in model.of_dataset}
    model.load_state_dict(unfilled | under_our_names(name, stored, "param"))
    model.prepare(model.clip)
    frozen = F.normalize(model.clip.image(images), dim=-1) if trainer.teacher_name() else None
    seen, loss = [], model.loss
    model.loss = lambda batch: seen.append(batch.logits) or loss(batch)

    figures = trainer.forward(inputs_for(trainer, images, reference_inputs["labels"], frozen))

    assert (seen[0] - stored["logits"]).abs().max() < 2e-3
    assert figures["loss"].item() == pytest.approx(stored["loss"].item(), rel=1e-4)
    ours, compared = gradients(model, figures["loss"]), 0
    for key, expected in under_our_names(name, stored, "grad").items():
        layers = zip(ours[key], expected, strict=True) if expected.dim() == 3 else [(ours[key], expected)]
        for own, theirs in layers if not expected.isnan().any() else []:
            assert_near(own, theirs, 1e-3, key)
            compared += 1
    assert compared >= sum(key.startswith("grad/") for key in stored) > 0


def test_coop_trajectory(assets):
    settings = {
        "DATASET": {"NUM_SHOTS": 2, "SUBSAMPLE_CLASSES": "base"},
        "OPTIM.MAX_EPOCH": 8,
        "INPUT.TRANSFORMS": "['normalize']",
        "TRAINER.COOP.CTX_INIT": "a photo of a",
        "TEST.NO_TEST": True,
    }
    run = real_run(assets, "CoOp", "eurosat", **settings)
    history = run.train_and_score()["history"]
    stored = load_file(assets / "reference" / "coop_trajectory.safetensors")
    assert history["loss"] == pytest.approx(stored["loss"].tolist(), rel=1e-3)
    assert history["lr"] == pytest.approx(stored["lr"].tolist(), rel=1e-6)
    assert_near(run.model.ctx.detach(), stored["ctx"], 1e-3)


@pytest.mark.parametrize(
    ("folder", "dataset"), [("eurosat", "eurosat"), ("caltech-101", "caltech101"), ("stanford_cars", "stanford_cars")]
)
def test_few_shot_lists(assets, folder, dataset):
    stored = json.loads((assets / "reference" / "fewshot_16shots_seed1.json").read_text())[folder]
    data = real_run(assets, "CoOp", dataset, **{"DATASET.NUM_SHOTS": 16}).dataset
    assert [data.relative(item) for item in data.train_x] == stored["train"]
    assert [data.relative(item) for item in data.val] == stored["val"]


def test_zero_shot_predictions_of_a_sample(assets):
    """One image a class. `python -m benchmarks.agreement` checks the whole test set."""
    stored = json.loads((assets / "reference" / "zeroshot.json").read_text())["caltech101"]["among_all"]
    run = real_run(assets, "ZeroshotCLIP", "caltech101")
    test = run.dataset.test
    chosen = list({item.label: i for i, item in enumerate(test)}.values())
    features = build_features(run.cfg, photos=False).of([test[i] for i in chosen])
    assert Head(run.model, run.dataset.classes)(features).argmax(-1).tolist() == [stored[i] for i in chosen]


def test_ensemble_features(assets):
    run = real_run(assets, "ZeroshotCLIP2", "eurosat")
    stored = load_file(assets / "reference" / "zeroshot2_eurosat.safetensors")["features"]
    assert (Head(run.model, run.dataset.classes).features - stored).abs().max() < 1e-5


def test_the_original_checkpoint_imports(assets, command, images, tmp_path):
    run = assets / "reference" / "coop_run"
    command("import", run, "-o", tmp_path / "coop.safetensors")
    predictor = vlprompt.load(tmp_path / "coop.safetensors", device="cpu")
    names = real_run(assets, "CoOp", "eurosat").dataset.classnames[:5]
    assert predictor.labels == [name.lower() for name in names]
    expected = make_trainer("CoOp", "ViT-B/16", names, N_CTX=4).model
    expected.load_state_dict({"ctx": load_file(assets / "reference" / "coop_trajectory.safetensors")["ctx"]})
    features = expected.image_features(images)
    assert (predictor.classifier.head(features) - Head(expected, Classes(tuple(names)))(features)).abs().max() < 2e-3
    assert "another backbone" in command.refused(
        "import", run, "-o", tmp_path / "x.safetensors", "--backbone", "ViT-B/32"
    )


def test_maple_has_the_published_parameter_count():
    trainer = make_trainer("MaPLe", "ViT-B/16")
    model = trainer.module(trainer.settings, empty_backbone("ViT-B/16"), trainer.classes)
    assert sum(p.numel() for p in model.parameters()) == 3_555_072
