"""KernelProbe's features, and the trainer in each protocol."""

import json
import shutil
from dataclasses import replace

import pytest
import timm
import torch
import torch.nn.functional as F
from helpers import NAMES, TEXT, VISION, assert_near
from safetensors.torch import load_file

import vlprompt
from benchmarks.generated import save_tiny_clip
from vlprompt import UserError
from vlprompt.classes import Classes
from vlprompt.model.backbone import load_backbone
from vlprompt.model.image import ImageTower
from vlprompt.model.kernel_features import TEXTURE, LayeredFeatures
from vlprompt.model.method import Head

TOWERS = {
    "fast": (VISION, [2, 5, 8, 10], 1),
    "average pooled": ({**VISION, "layers": 4, "pool_type": "avg"}, [0, 1, 2], 1),
    "timm": ({"image_size": 160, "timm_model_name": "test_vit", "timm_pool": "avg"}, [1, 2, 3], 1),
    "resnet": ({"image_size": 64, "layers": [1] * 4, "width": 8, "head_width": 32}, [], 0),
}


def hooked(model, blocks, layers, first_patch, images, pool=lambda patches: patches.mean(1)):
    """A stock tower's unit-norm output and its pooled patch tokens, side by side."""
    means = []
    hooks = [blocks[i].register_forward_hook(lambda _, __, x: means.append(pool(x[:, first_patch:]))) for i in layers]
    output = F.normalize(model(images), dim=-1)
    for hook in hooks:
        hook.remove()
    return torch.cat([output, *means], dim=-1)


@pytest.mark.parametrize("kind", TOWERS)
def test_middle_layers_equal_those_of_the_stock_tower(kind, tmp_path):
    vision, layers, first_patch = TOWERS[kind]
    clip = load_backbone(save_tiny_clip(tmp_path / "m", vision, {**TEXT, "layers": 1}))
    clip.image.budget = clip.image.budget._replace(chunk=2 * clip.image.rows)
    visual, images = clip.model.visual, torch.randn(5, 3, *[vision["image_size"]] * 2)
    blocks = visual.trunk.blocks if kind == "timm" else layers and visual.transformer.resblocks
    towers = LayeredFeatures(clip)
    assert_near(towers(images), hooked(visual, blocks, layers, first_patch, images))
    assert sum(block.width for block in towers.blocks) == towers(images).shape[1]


def test_texture_is_the_mean_and_deviation_of_normalised_patch_tokens(clip, companion):
    def pool(x):
        x = (x - x.mean(-1, keepdim=True)) / (x.var(-1, correction=0, keepdim=True) + 1e-5).sqrt()
        return torch.cat([x.mean(1), x.std(1, correction=0)], dim=-1)

    visual, images = clip.model.visual, torch.randn(3, 3, 224, 224)
    expected = hooked(visual, visual.transformer.resblocks, [4, 6, 8, 10], 1, images, pool)
    towers = LayeredFeatures(clip, companion, TEXTURE)
    assert_near(towers(images)[:, : expected.shape[1]], expected)
    assert sum(block.width for block in towers.blocks) == towers(images).shape[1]


def test_a_companion_sees_the_same_crop_in_its_own_normalisation(clip, companion):
    stock = timm.create_model(companion.replace("timm:", "local-dir:"), pretrained=True).eval()
    pixels, transform = torch.randint(256, (2, 3, 224, 224), dtype=torch.uint8), clip.transform(photos=True)
    theirs = replace(transform, mean=stock.pretrained_cfg["mean"], std=stock.pretrained_cfg["std"])
    assert theirs.mean != transform.mean
    expected = hooked(stock, stock.blocks, [0, 1, 2], 1, theirs.normalize(pixels, clip.device))
    features = LayeredFeatures(clip, companion)(transform.normalize(pixels, clip.device))
    assert_near(features[:, 32 + 4 * 48 :], expected)
    for name, cause in [(clip.name, "A companion is a ViT of timm"), ("timm:vit_smal", "timm has no model")]:
        with pytest.raises(UserError, match=cause):
            LayeredFeatures(clip, name)


@pytest.mark.parametrize(("texture", "last_block", "left_out"), [(False, 8, 100), (True, 7, 91)])
def test_every_seed_and_count_of_shots_shares_one_pass_over_the_test_images(
    command, companion, monkeypatch, tmp_path, texture, last_block, left_out
):
    monkeypatch.setenv("VLPROMPT_CACHE", str(tmp_path / "cold"))
    seen, with_middle = [], ImageTower.with_middle
    monkeypatch.setattr(ImageTower, "with_middle", lambda self, x, *how: seen.extend(x) or with_middle(self, x, *how))
    options = ["TEST.ZERO_SHOT", False, "TRAINER.KERNELPROBE.COMPANION", companion]
    command.run("KernelProbe", "--shots", "2,6", "--seed", "1,2", *options, "TRAINER.KERNELPROBE.TEXTURE", texture)
    assert len(seen) <= 30 + 4 * (12 + 36) + 4  # each training image has a crop, and each run passes one of noise
    for path in command.output.glob("**/results.json"):
        results = json.loads(path.read_text())
        assert results["metrics"]["accuracy"] == 100
        assert results["history"]["left_out_accuracy"][0] >= left_out
        assert {"ridge", "trust", "sharpness", "centring", f"mix_{last_block}"} < results["history"].keys()
        assert {tensor.dtype for tensor in load_file(path.with_name("prompts.safetensors")).values()} == {torch.float32}


def test_new_classes_get_the_centred_zero_shot_score(command, clip):
    command.run("KernelProbe", "TEST.SAVE_OUTPUTS", True, protocol="base2new")
    assert command.results()["metrics"]["base"] == 100
    scored, centre = load_file(command.folder() / "eval/eurosat_new_test.safetensors"), torch.randn(32)
    sentences = Classes(tuple(NAMES[3:]), "a centered satellite photo of {}.").sentences()
    texts, images = clip.model.encode_text(clip.tokenizer.stock(sentences), normalize=True), scored["image_features"]
    assert_near(scored["logits"], clip.scale * (images[:, :32] - command.prompts()["centre"]) @ texts.T)

    model = vlprompt.load(command.folder()).model
    model.centre = centre
    mixed = Head(model, replace(model.classes, names=(NAMES[4], NAMES[2], NAMES[0]), ids=()))(images)
    assert_near(mixed[:, 0], clip.scale * (images[:, :32] - centre) @ texts[1])
    assert_near(mixed[:, 1:].softmax(-1), Head(model, model.classes)(images)[:, [2, 0]].softmax(-1))


def test_another_dataset_is_scored_by_the_head_only_if_all_its_classes_were_trained(command, root):
    for folder, names in [("same", {"c5": "river", "c1": "forest"}), ("other", {"c5": "river", "c1": "pine"})]:
        for source, name in names.items():
            shutil.copytree(root / "eurosat/2750" / source, f"{folder}/{name}")
    command.run("KernelProbe", "TEST.TARGETS", "['./same', './other']", protocol="xd")
    model, metrics = vlprompt.load(command.folder()).model, command.results()["metrics"]
    metrics = {name.partition("-")[0]: value for name, value in metrics.items()}
    assert metrics["target:same"] == 100
    assert "target:other" in metrics
    for names, labels in [(("river", "forest"), [5, 1]), (("river", "pine"), [-1, -1])]:
        assert Head(model, Classes(names, dataset="another")).features[:, -1].tolist() == labels


def test_another_dataset_is_not_centred(command, clip):
    command.run("KernelProbe", "TEST.NO_TEST", True)
    model, classes = vlprompt.load(command.folder()).model, Classes(("river", "pine"), dataset="another")
    images = model.image_features(torch.randn(2, 3, 224, 224))
    texts = clip.model.encode_text(clip.tokenizer.stock(classes.sentences()), normalize=True)
    assert model.centre.norm() > 0.1
    assert_near(Head(model, classes)(images), clip.scale * images[:, :32] @ texts.T)


def test_cached_features_do_not_outlive_the_code_that_made_them(clip, monkeypatch):
    def key():
        return LayeredFeatures(clip).cached(clip.transform(photos=True), 0).key

    before, with_middle = key(), ImageTower.with_middle
    assert key() == before
    monkeypatch.setattr(
        ImageTower, "with_middle", lambda self, x, at, pool: with_middle(self, x, [i - 1 for i in at], pool)
    )
    assert key() != before


@pytest.mark.parametrize(("crops", "limit", "rows"), [(True, 24, 24), (True, 23, 12), (False, 24, 12)])
def test_each_image_gets_a_crop_while_both_fit_among_the_landmarks(command, monkeypatch, crops, limit, rows):
    monkeypatch.setattr("vlprompt.trainers.kernel_probe.LANDMARKS", limit)
    command.run("KernelProbe", "TRAINER.KERNELPROBE.CROPS", crops, "TEST.NO_TEST", True)
    assert len(command.prompts()["landmarks"].unique(dim=0)) == rows
    assert command.results()["train_views"] == 12


def test_an_images_crop_does_not_count_as_a_second_image_of_its_class(command):
    command.run("KernelProbe", "--shots", 1, "TEST.NO_TEST", True)
    assert "left_out_accuracy" not in command.results()["history"]
