"""What one step against the official code does not show: searches, schedules, random draws and refusals."""

import json
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import NAMES, assert_near, gradients, make_trainer
from PIL import Image
from test_methods import ready

from vlprompt import TRAINER_REGISTRY, UserError
from vlprompt.classes import Classes
from vlprompt.data.transforms import Transform
from vlprompt.model.method import Head
from vlprompt.runs.grid import Grid


@pytest.mark.parametrize("conflict", [False, True])
def test_prograd_projects_only_a_conflicting_gradient(tiny, teacher, conflict):
    trainer, inputs = ready("ProGrad", tiny, teacher, LAMBDA=0.8)
    model = trainer.model
    logits = Head(model, model.classes)(model.image_features(inputs.images))
    shift = logits.softmax(-1) - (model.clip.scale * model.image_features(inputs.images) @ model.written.T).softmax(-1)
    inputs.labels = shift.argmax(-1) if conflict else shift.argmin(-1)  # away from zero-shot, or back towards it
    task, general = (gradients(model, trainer.forward(inputs)[term])["ctx"] for term in ("cross_entropy", "divergence"))
    overlap = (task * general).sum()
    assert (overlap < 0) == conflict
    trainer.update = lambda: torch.zeros(())
    trainer.step(inputs)
    assert_near(model.ctx.grad, task - 0.8 * overlap / general.square().sum() * general if conflict else task)


@pytest.mark.parametrize(("dataset", "shots", "value"), [("dtd", 8, 0.8), ("dtd", 4, 1), ("ucf101", 16, 1)])
def test_prograds_lambda_depends_on_dataset_and_shots(dataset, shots, value):
    (run,) = Grid("fewshot", ["ProGrad"], [dataset], [shots]).runs()
    assert value == run.cfg.TRAINER.PROGRAD.LAMBDA


def test_tip_adapters_keys_average_the_raw_features_of_different_views(command, clip, monkeypatch):
    tower, features = type(clip.image), []
    encode = tower.__call__

    def watched(self, images, prompts=None):
        features.append(clip.model.encode_image(images))
        return encode(self, images, prompts)

    monkeypatch.setattr(tower, "__call__", watched)
    monkeypatch.setenv("VLPROMPT_CACHE", "cold")
    command.run("TipAdapter", "TRAINER.TIPADAPTER.SEARCH", False, "TEST.NO_TEST", True)
    stored = command.prompts()
    assert len({tuple(view[0].tolist()) for view in features}) == 10
    distances, rows = (stored["keys"][:, None] - F.normalize(sum(features), dim=-1)).norm(dim=-1).min(1)
    assert (distances.max() < 1e-5, sorted(rows.tolist())) == (True, list(range(12)))
    assert stored["labels"].tolist() == [label for label in range(6) for _ in range(2)]
    assert (stored["alpha"].item(), stored["beta"].item()) == (2, 1)


def test_tip_adapters_search_finds_the_best_pair_of_the_official_grid(tiny, monkeypatch):
    monkeypatch.setattr("vlprompt.trainers.tip_adapter.SEARCHED_AT_ONCE", 7)
    model = make_trainer("TipAdapter", tiny, MAX_ALPHA=10, MAX_BETA=12).model
    centres, labels = torch.randn(6, 32), torch.arange(18) % 6
    model.keys, features = F.normalize(centres[labels] + 1.5 * torch.randn(2, 18, 32), dim=-1)
    model.labels, head, merits = labels, Head(model, model.classes), {}
    model.search(features, labels)
    chosen = (model.alpha.item(), model.beta.item())
    for beta in (0.1 + i * 11.9 / 200 for i in range(200)):
        for alpha in (0.1 + i * 9.9 / 20 for i in range(20)):
            model.alpha.fill_(alpha), model.beta.fill_(beta)
            logits = head(features)
            merits[alpha, beta] = ((logits.argmax(-1) != labels).sum().item(), F.cross_entropy(logits, labels).item())
    assert len({errors for errors, _ in merits.values()}) > 1
    assert chosen == pytest.approx(min(merits, key=merits.get))


def test_tip_adapter_f_trains_the_same_keys_on_a_cosine_of_steps(command, tmp_path):
    command.run("TipAdapter", "TEST.NO_TEST", True, "--output", tmp_path / "fixed")
    command.run("TipAdapterF", "TEST.NO_TEST", True)
    assert 0 < (command.prompts()["keys"] - command.prompts(tmp_path / "fixed")["keys"]).abs().max() < 0.01
    theirs = torch.optim.lr_scheduler.CosineAnnealingLR(torch.optim.SGD([torch.zeros(1)], 0.001), 9)
    rates = [(theirs.get_last_lr()[0], theirs.optimizer.step(), theirs.step())[0] for _ in range(9)]
    assert command.results()["history"]["lr"] == pytest.approx(rates[2::3])


@pytest.mark.parametrize("name", ["DePT", "DePTMaPLe"])
def test_depts_head_follows_each_seen_class_into_any_list(name, tiny, teacher):
    trainer, inputs = ready(name, tiny, teacher)
    model, images = trainer.model, trainer.model.image_features(inputs.images)
    mixed = Head(model, Classes(("ocean", NAMES[3], NAMES[1])))(images)
    assert_near(mixed[:, 1:], Head(model, model.classes)(images)[:, [3, 1]])
    model.head.weight.data += 1
    assert_near(mixed[:, :1], Head(model, Classes(("ocean",)))(images))
    prompts, added = trainer.optimizer.param_groups
    assert (len(added["params"]), added["lr"]) == (6, pytest.approx(6.5 * prompts["lr"]))


def test_dept_says_when_it_knows_the_half():
    runs = (Grid(protocol, ["DePT"], ["dtd"]).runs()[0] for protocol in ("base2new", "fewshot"))
    assert [len(TRAINER_REGISTRY.get("DePT")(run.cfg).given()) for run in runs] == [1, 0]


def test_coprompt_draws_each_class_one_of_its_descriptions(tiny, teacher, monkeypatch):
    descriptions = {name: [f"A {name}, number {i}." for i in range(1 + label % 3)] for label, name in enumerate(NAMES)}
    Path("d.json").write_text(json.dumps(descriptions))
    trainer, inputs = ready("CoPrompt", tiny, teacher, DESCRIPTIONS_FILE="d.json")
    model = trainer.model
    assert trainer.given() == ["descriptions"]
    features, expected = model.class_features(inputs.text), []
    for draw in range(6):
        targets = model.clip.encode_sentences([each[draw % len(each)] for each in descriptions.values()])
        expected.append(1 - F.cosine_similarity(features, targets).mean().item())
    monkeypatch.setattr(model, "class_features", lambda *_: features)
    monkeypatch.setattr(model, "image_features", lambda _: inputs.teacher_features)
    drawn = {trainer.forward(inputs)["text"].item() for _ in range(60)}
    assert sorted(drawn) == pytest.approx(sorted(expected), rel=1e-5)


def test_coprompt_refuses_to_train_with_no_descriptions(command):
    assert "DESCRIPTIONS_FILE" in command.refused(*command.words("CoPrompt", "TRAINER.COPROMPT.TEMPLATES", ""))


def test_randaugment_gives_dassls_pixels():
    """The checksum is of Dassl's RandAugment (c61a1b5), with all its random numbers drawn from the same seeds."""
    image = Image.fromarray(np.random.RandomState(0).randint(20, 240, (224, 224, 3), dtype=np.uint8))
    transform = Transform((224, 224), "bicubic", (0, 0, 0), (1, 1, 1), ("randaugment",))
    views = torch.stack([transform(image, seed) for seed in range(64)]).permute(0, 2, 3, 1)
    assert zlib.crc32(views.numpy().tobytes()) == 1668284789


def test_the_pixel_prompts_rate_rises_and_then_falls(tiny):
    trainer = make_trainer("PixelPrompt", tiny, general={"OPTIM.LR": 40}, WARMUP_STEPS=2)
    trainer.total_steps = lambda: 5
    assert [trainer.learning_rate(step) for step in range(5)] == pytest.approx([20, 40, 40, 30, 10])


@pytest.mark.parametrize("name", ["TaskRes", "TipAdapter", "TipAdapterF"])
def test_methods_tied_to_their_classes_refuse_base_to_new(command, name):
    assert "not trained on" in command.refused(*command.words(name, protocol="base2new"))


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("ProGrad", "N_CTX", 3),
        ("ProGrad", "TEMPLATE", "{} texture."),
        ("ProGrad", "T", 0),
        ("TCP", "LAYER", 13),
        ("TCP", "ENDING", "thing."),
        ("CLIPAdapter", "RATIO", 2),
        ("TipAdapter", "AUGMENT_EPOCHS", 0),
        ("DePT", "HEAD_WEIGHT", -1),
        ("PixelPrompt", "PROMPT_SIZE", 113),
        ("PixelPrompt", "TEMPLATE", "a {c}"),
    ],
)
def test_impossible_settings_are_named(tiny, name, key, value):
    with pytest.raises(UserError, match=key):
        make_trainer(name, tiny, **{key: value})
