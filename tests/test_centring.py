"""The choice of a centre, and RPP's corrected scores of unseen classes."""

from dataclasses import replace
from itertools import permutations
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from helpers import NAMES, assert_identical, assert_near
from safetensors.torch import load_file

import vlprompt
from vlprompt.classes import Classes
from vlprompt.model import centring
from vlprompt.model.centring import choose_centre, left_out_bias
from vlprompt.model.method import Head

ONE_TEMPLATE = ["TRAINER.RPP.TEMPLATES", "dataset", "OPTIM.MAX_EPOCH", 1]


def accuracy(logits, labels):
    return 100 * (logits.argmax(-1) == labels).float().mean().item()


def test_the_bias_between_two_classes_is_that_of_the_mean_without_both():
    means, texts = torch.randn(2, 5, 8)
    bias = left_out_bias(means @ texts.T)
    for a, b in permutations(range(5), 2):
        others = means[[c for c in range(5) if c not in (a, b)]].mean(0)
        assert bias[a, b].item() == pytest.approx((others @ (texts[b] - texts[a])).item(), abs=1e-5)
    assert not bias.diagonal().any()


def test_centring_takes_out_a_bias_that_the_classes_share():
    texts, labels = torch.eye(64)[:60], torch.arange(60).repeat(20)
    biased = 0.08 * texts[labels] + 0.015 * torch.randn(1200, 64) + 0.2 * texts[0]
    centre, share = choose_centre(biased, labels, texts, 100)
    assert share > 0.9
    assert accuracy(biased @ texts.T, labels) < 5
    assert accuracy((biased - centre) @ texts.T, labels) > 90


def test_the_share_is_low_where_the_mean_would_mislead():
    """Zero-shot is right and even here. Half of the classes have one look, which one name alone happens to match."""
    texts, labels = torch.eye(64)[:60], torch.arange(60).repeat(20)
    images = 0.04 * texts[labels] + 0.01 * torch.randn(1200, 64)
    images[labels >= 30] -= 0.5 * texts[0]
    assert choose_centre(images, labels, texts, 100)[1] < 0.2


@pytest.mark.parametrize("present", [[3], [0, 2]])
def test_too_few_classes_to_leave_two_out_get_the_usual_share(present):
    images, labels = torch.randn(6, 8), torch.tensor(present).repeat(6 // len(present))
    centre, share = choose_centre(images, labels, torch.randn(4, 8), 100)
    assert share == 0.5
    assert_near(centre, images.mean(0) / 2)


def test_neither_chunks_nor_copies_of_one_class_change_the_centre(monkeypatch):
    texts, labels = F.normalize(torch.randn(12, 16), dim=-1), torch.arange(12).repeat(5)
    images = F.normalize(texts[labels] + torch.randn(60, 16) / 3 + torch.randn(16) / 3, dim=-1)
    expected, _ = choose_centre(images, labels, texts, 20)
    monkeypatch.setattr(centring, "ROWS_AT_ONCE", 7)
    rows = torch.cat([torch.arange(60), torch.arange(0, 60, 12).repeat(30)])
    assert_near(choose_centre(images[rows], labels[rows], texts, 20)[0], expected)


def test_only_the_scores_of_unseen_classes_are_corrected_and_by_the_formula(command, clip):
    def scored(variant):
        options = ["--variant", variant, "--output", variant, "TEST.SAVE_OUTPUTS", True, *ONE_TEMPLATE]
        command.run("RPP", *options, protocol="base2new")
        folder = command.folder(Path(variant))
        return [load_file(folder / f"eval/eurosat_{half}_test.safetensors") for half in ("base", "new")]

    (plain_base, plain), (base, new) = scored("uncorrected"), scored("default")
    prompts = command.prompts(Path("default"))
    centre, trained = prompts.pop("centring")
    assert_identical(prompts, command.prompts(Path("uncorrected")))
    assert_identical(base, plain_base)

    sentences = Classes(tuple(NAMES), "a centered satellite photo of {}.").sentences()
    frozen = clip.model.encode_text(clip.tokenizer.stock(sentences), normalize=True)
    classes = F.normalize(plain["class_features"] + frozen[3:], dim=-1)
    assert_near(trained, frozen[:3].mean(0))
    assert centre.norm() > 0.1
    assert_near(new["logits"], clip.scale * ((plain["image_features"] - centre) @ classes.T + centre @ trained))

    model = vlprompt.load(command.folder(Path("default"))).model
    mixed = Head(model, replace(model.classes, names=(NAMES[4], NAMES[0]), ids=()))
    assert_near(mixed(new["image_features"])[:, 0], new["logits"][:, 1])
    assert_near(mixed(base["image_features"])[:, 1], base["logits"][:, 0])
    foreign = Head(model, Classes(tuple(NAMES[3:]), dataset="another"))
    assert_near(foreign(plain["image_features"]), plain["logits"])


def test_the_centre_is_of_the_training_images_of_this_dataset(command):
    command.run("RPP", *ONE_TEMPLATE, "TEST.NO_TEST", True)
    start, centre = command.folder() / "prompts.safetensors", command.prompts()["centring"][0]

    def started(output, dataset, epochs):
        options = ["--init", start, "--output", output, *ONE_TEMPLATE, "OPTIM.MAX_EPOCH", epochs, "TEST.NO_TEST", True]
        command.run("RPP", *options, "TRAINER.RPP.CORRECT_UNSEEN", True, dataset=dataset)
        return command.prompts(Path(output))

    assert_near(started("same", "eurosat", 0)["centring"][0], centre)
    assert "centring" not in started("untrained", "shapes", 0)
    assert not torch.allclose(started("trained", "shapes", 1)["centring"][0], centre, atol=1e-3)
