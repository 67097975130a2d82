"""Every registered method is tested by being registered; then what is particular to each."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import (
    LEARNERS,
    NAMES,
    TEXT,
    TRAINERS,
    assert_identical,
    assert_near,
    gradients,
    inputs_for,
    make_trainer,
    perturb,
)
from safetensors.torch import load_file

import vlprompt
from benchmarks.generated import save_tiny_clip
from vlprompt import Batch, UserError
from vlprompt.classes import Classes
from vlprompt.model import backbone
from vlprompt.model.backbone import load_backbone
from vlprompt.model.contrast import LocalContrast
from vlprompt.model.method import Head
from vlprompt.model.plain import plain_backbone
from vlprompt.train.trainer import Trainer

LABELS = [0, 5, 2, 2]
SOLVED = ("LinearProbe", "KernelProbe", "TipAdapter")  # these take no steps


def ready(name, tiny, teacher, **own):
    """A trainer with perturbed parameters, and a step's inputs."""
    needed = {"RPP": {"TEACHER": teacher}, "CoPrompt": {"TEMPLATES": "dataset"}}
    needed["RPPPlus"] = needed["PromptKD"] = needed["RPP"]
    trainer = make_trainer(name, tiny, **needed.get(name, {}), **own)
    perturb(trainer.model.eval())
    frozen, images = load_backbone(trainer.teacher_name() or tiny), torch.randn(4, 3, 224, 224)
    trainer.model.prepare(frozen)
    return trainer, inputs_for(trainer, images, LABELS, F.normalize(torch.randn(4, frozen.width), dim=-1))


@pytest.mark.parametrize(
    "name", sorted({*LEARNERS} - {"CLIPLoRA", "SkipTuning", "KernelProbe", "TipAdapter", "TipAdapterF"})
)
def test_loss_and_gradients_equal_those_on_the_plain_towers(name, tiny, teacher):
    trainer, inputs = ready(name, tiny, teacher)
    fast = trainer.forward(inputs)["loss"]
    trainer.model.clip, inputs.text.memo = plain_backbone(trainer.model.clip), {}
    plain = trainer.forward(inputs)["loss"]
    assert fast.item() == pytest.approx(plain.item(), rel=1e-5)
    ours = gradients(trainer.model, fast)
    for key, expected in gradients(trainer.model, plain).items():
        assert_near(ours[key], expected, 2e-4, key)
    assert any(gradient.any() for gradient in ours.values())


@pytest.mark.parametrize("name", TRAINERS)
def test_a_run_can_be_reported_and_its_prompts_predict_what_it_scored(name, command, root):
    backbone._load_shared.cache_clear()  # as in a new process, where the text tower is read on first use
    command.run(name, "TEST.SAVE_OUTPUTS", True)
    results, scored = command.results(), load_file(command.folder() / "eval" / "eurosat_all_test.safetensors")
    paths = [root / "eurosat" / "2750" / f"c{label}" / f"test{i}.jpg" for label in range(6) for i in range(5)]
    predictions = vlprompt.load(command.folder(), device="cpu").predict(paths, top_k=1)
    best, labels = scored["logits"].softmax(-1).max(-1)
    assert [p.labels[0] for p in predictions] == [NAMES[label] for label in labels]
    assert [p.probabilities[0] for p in predictions] == pytest.approx(best.tolist(), abs=1e-4)
    assert results["metrics"]["accuracy"] == pytest.approx(
        100 * (labels == torch.arange(30) // 5).float().mean().item()
    )
    assert f"{results['metrics']['accuracy']:.2f}" in command("report", command.output).out
    assert results["learned_parameters"] == sum(tensor.numel() for tensor in command.prompts().values())


@pytest.mark.parametrize("name", [name for name in LEARNERS if name not in SOLVED])
def test_a_run_stopped_again_and_again_ends_as_an_undisturbed_one(name, command, tmp_path, monkeypatch):
    command.run(name, "TEST.NO_TEST", True, "--output", tmp_path / "whole")
    inputs = Trainer.inputs

    def stopping(self, steps):
        """Inside the first epoch, and then at the end of one."""
        for step, given in zip(steps, inputs(self, steps), strict=True):
            if step == {0: 1, 1: 3}.get(steps.start):
                raise KeyboardInterrupt
            yield given

    monkeypatch.setattr(Trainer, "inputs", stopping)
    monkeypatch.setenv("VLPROMPT_CACHE", str(tmp_path / "cold"))
    for status in (130, 130, 0):
        command.run(name, "TEST.NO_TEST", True, status=status)
    assert_identical(command.prompts(), command.prompts(tmp_path / "whole"))
    assert command.results()["history"] == command.results(tmp_path / "whole")["history"]


@pytest.mark.parametrize("depth", [9, 12])
def test_rpp_with_tied_prompts_is_ivlp(tiny, teacher, depth):
    sizes = {"N_CTX_TEXT": 4, "N_CTX_VISION": 4, "PROMPT_DEPTH_TEXT": depth, "PROMPT_DEPTH_VISION": depth}
    ivlp, inputs = ready("IVLP", tiny, teacher, **sizes)
    rpp, state = make_trainer("RPP", tiny, KD_WEIGHT=0, **sizes), ivlp.model.state_dict()
    assert torch.equal(rpp.model.text.query, rpp.model.text.value)
    tied = {key: state.get(key, state[f"{key.split('.')[0]}.deep"]) for key in rpp.model.learned()}
    rpp.model.load_state_dict(rpp.model.state_dict() | tied)
    loss = rpp.forward(inputs)["loss"]
    assert torch.equal(loss, ivlp.forward(inputs)["loss"])
    reached = gradients(rpp.model, loss)["vision.query"].flatten(1).any(1).tolist()
    assert reached == [False] * (depth - 2) + [depth < 12]


def test_rpps_distillation_is_the_formula(tiny, teacher):
    trainer, inputs = ready("RPP", tiny, teacher, KD_WEIGHT=0.5, TEMPERATURE=2.0, TEMPLATES="dataset")
    model, big = trainer.model, load_backbone(teacher)
    student = Head(model, model.classes)(model.image_features(inputs.images))
    written = big.model.encode_text(big.tokenizer.stock(model.classes.sentences()), normalize=True)
    p, q = (big.scale * inputs.teacher_features @ written.T / 2).softmax(-1), (student / 2).softmax(-1)
    expected = 0.5 * 4 * (p * (p / q).log()).sum(-1).mean()
    assert trainer.forward(inputs)["distillation"].item() == pytest.approx(expected.item(), rel=1e-4)


@pytest.mark.parametrize(("base", "log"), [(10, math.log10), (math.e, math.log), (None, lambda x: 0)])
@pytest.mark.parametrize("k", [2, 7])
def test_the_sampled_losses_are_the_formula(base, log, k):
    total, labels = 12, np.arange(12)
    student, teacher = 5 * torch.randn(2, 12, total, dtype=torch.float64)
    sample = LocalContrast(k, base).draw(labels, total, seed=3)
    negatives = sample.class_ids[: k - 1].tolist()
    assert len(set(negatives)) == k - 1
    entropies, divergences = [], []
    for i, own in enumerate(labels):
        others = [c for c in negatives if c != own]
        m = log((total - 1) / len(others)) if others else 0
        p, q = (torch.stack([x[i, own], *(x[i, c] + m for c in others)]).softmax(0) for x in (teacher, student))
        entropies.append(-q[0].log())
        divergences.append((p * (p / q).log()).sum())
    ids, columns, offsets = map(torch.from_numpy, sample)
    batch = Batch(None, None, student[:, ids], columns, None, ids, offsets)
    assert batch.cross_entropy().item() == pytest.approx(np.mean(entropies), rel=1e-6)
    assert batch.divergence(teacher[:, ids]).item() == pytest.approx(np.mean(divergences), rel=1e-5)


def test_negatives_are_uniform():
    draws = [LocalContrast(4, 10).draw(np.array([0]), 10, seed).class_ids[:3] for seed in range(2000)]
    assert np.bincount(np.concatenate(draws)) == pytest.approx([600] * 10, abs=75)


def test_pomp_with_every_class_is_coop(command, tmp_path):
    command.run("POMP", "TRAINER.POMP.UPDATE_CLASS_NUM", 6)
    command.run("CoOp", "--output", tmp_path / "coop")
    assert_identical(command.prompts(), command.prompts(tmp_path / "coop"))


def test_a_sampled_step_scores_the_drawn_classes_own_sentences(tiny, teacher):
    trainer, inputs = ready("RPP", tiny, teacher)
    whole = trainer.forward(inputs)
    ids = np.concatenate([np.random.default_rng(0).permutation(6), LABELS])
    offsets = np.hstack([np.where(np.array(LABELS)[:, None] == ids[:6], -1e4, 0), np.where(np.eye(4), 0, -1e4)])
    inputs.text, inputs.class_ids = inputs.text.select(ids), torch.from_numpy(ids)
    inputs.labels, inputs.offsets = 6 + torch.arange(4), torch.from_numpy(offsets).float()
    for name, value in trainer.forward(inputs).items():
        assert value.item() == pytest.approx(whole[name].item(), rel=1e-4)


def test_promptsrc_ends_with_the_gaussian_mean_of_its_epochs(command, tmp_path):
    options = ["TRAIN.CHECKPOINT_FREQ", 1, "TEST.NO_TEST", True, "OPTIM.LR", 0.1, "OPTIM.WARMUP_EPOCH", 0]
    command.run("PromptSRC", *options, "TRAINER.PROMPTSRC.GPA_MEAN", 2, "TRAINER.PROMPTSRC.GPA_STD", 1)
    last_only = ["TRAINER.PROMPTSRC.GPA_MEAN", 3, "TRAINER.PROMPTSRC.GPA_STD", 0.001, "--output", tmp_path / "last"]
    command.run("PromptSRC", *options, *last_only)
    epochs = [load_file(command.folder(tmp_path / "last") / f"prompts-epoch{e}.safetensors") for e in (1, 2, 3)]
    weights = np.exp(-0.5 * np.array([1, 0, 1]))
    for key, final in command.prompts().items():
        assert_near(final, sum(w * own[key] for w, own in zip(weights / weights.sum(), epochs, strict=True)), 1e-6)


def test_mmrl_scores_unseen_classes_by_the_class_token_alone(tiny, teacher):
    trainer, inputs = ready("MMRL", tiny, teacher)
    model = trainer.model
    images, classes = model.image_features(inputs.images), model.class_features(inputs.text)
    by_token, by_new = (model.clip.scale * images[:, i] @ classes.T for i in (0, 1))
    assert_near(model.logits(images, classes, seen=False), by_token)
    assert_near(model.logits(images, classes, seen=True), 0.7 * by_token + 0.3 * by_new)


def test_lora_equals_stock_clip_with_merged_weights(tiny, teacher):
    trainer, inputs = ready("CLIPLoRA", tiny, teacher)
    model, merged = trainer.model, load_backbone(tiny, private=True)
    for tower, adapters in ((merged.text, model.text), (merged.image, model.vision)):
        for block, adapter in zip(tower.blocks, adapters, strict=True):
            block.attn.in_proj_weight += (adapter.up @ adapter.down).flatten(0, 1).detach() / math.sqrt(2)
    assert_near(model.image_features(inputs.images), merged.model.encode_image(inputs.images, normalize=True))
    tokens = merged.tokenizer.stock(model.classes.sentences())
    assert_near(model.class_features(inputs.text), merged.model.encode_text(tokens, normalize=True))


def test_zero_shot_after_lora_is_zero_shot_alone(command, tmp_path, monkeypatch):
    options = ["TEST.SAVE_OUTPUTS", True, "TRAINER.CLIPLORA.N_ITERS", 3, "OPTIM.LR", 0.05]
    command.run("ZeroshotCLIP", *options[:2], "--output", tmp_path / "alone")
    monkeypatch.setenv("VLPROMPT_CACHE", str(tmp_path / "cold"))
    command.run("CLIPLoRA,ZeroshotCLIP", *options)
    after, alone = (next(o.glob("**/ZeroshotCLIP/**/eval/*.safetensors")) for o in (command.output, tmp_path / "alone"))
    assert_identical(load_file(after), load_file(alone))


def test_the_probe_reaches_its_optimum(tiny):
    model = make_trainer("LinearProbe", tiny).model
    features, labels = F.normalize(torch.randn(30, 32), dim=-1), torch.arange(30) % 6
    model.solve(features, labels, 0.1)
    residual = F.one_hot(labels) - (features @ model.weight.T + model.bias).softmax(-1)
    assert_near(0.1 * model.weight, residual.T @ features, 2e-3)


@pytest.mark.parametrize(
    ("name", "own", "layout"),
    [
        ("CoOp", {"CTX_INIT": "C++ photo_of", "N_CTX": 9}, "[1] [2] [3] [4] jaguar ( car )."),
        ("CoOp", {"N_CTX": 3, "CLASS_TOKEN_POSITION": "middle"}, "[1] jaguar ( car ) [2] [3] ."),
        ("MaPLe", {}, "[1] [2] of a jaguar ( car )."),
        ("IVLP", {"N_CTX_TEXT": 5}, "[1] [2] [3] [4] [5] jaguar ( car )."),
    ],
)
def test_token_layouts(tiny, name, own, layout):
    model = make_trainer(name, tiny, ["jaguar (car)"], **own).model
    assert model.clip.tokenizer.describe(model.tokenize(model.classes)) == f"<start_of_text> {layout} <end_of_text>"


def test_on_a_resnet_rpp_prompts_the_text_and_visual_methods_are_refused(tmp_path):
    resnet = save_tiny_clip(tmp_path / "m", {"image_size": 64, "layers": [1] * 4, "width": 8, "head_width": 32}, TEXT)
    assert make_trainer("RPP", resnet).model.frozen_images
    for name in ("VPT", "MaPLe", "IVLP", "PromptSRC", "MMRL", "CLIPLoRA", "SkipTuning"):
        with pytest.raises(UserError, match="needs a ViT"):
            _ = make_trainer(name, resnet).model


def test_an_impossible_pair_is_refused_before_a_download(monkeypatch):
    monkeypatch.setattr("vlprompt.model.catalog.Entry.on_disk", lambda self: None)
    monkeypatch.setattr("vlprompt.model.catalog.download_pretrained", lambda source: pytest.fail("it downloads"))
    with pytest.raises(UserError, match="needs a ViT"):
        _ = make_trainer("MaPLe", "RN50").model


@pytest.mark.parametrize("words", [["LinearProbe"], ["CoOp", "TRAINER.COOP.CSC", "True"]])
def test_methods_tied_to_their_classes_refuse_new_ones_before_training(command, words):
    assert "not trained on" in command.refused(*command.words(*words, protocol="base2new"))
    assert not list(command.output.glob("**/*.safetensors"))


def test_seen_is_known_for_each_class(tiny, teacher):
    trainer, inputs = ready("MMRL", tiny, teacher)
    model, images = trainer.model, trainer.model.image_features(inputs.images)
    mixed, unseen = Head(model, Classes(("ocean", NAMES[3], "desert"))), Head(model, Classes(("ocean", "desert")))
    assert mixed.seen.tolist() == [False, True, False]
    assert_near(mixed(images)[:, [0, 2]], unseen(images))
    assert_near(mixed(images)[:, 1], Head(model, model.classes)(images)[:, 3])
    assert not Head(model, Classes(tuple(NAMES), dataset="another")).seen.any()


def test_a_class_is_its_label_where_names_repeat():
    base, new = Classes(("crane", "owl"), ids=(0, 1)), Classes(("crane", "lift"), ids=(2, 3))
    assert new.among(base) == [-1, -1]
    assert Classes(("crane", "owl", "crane", "lift"), ids=(0, 1, 2, 3)).among(new) == [-1, -1, 0, 1]


@pytest.mark.parametrize(("name", "own"), [("MMRL", {}), ("LinearProbe", {}), ("CoOp", {"CSC": True})])
def test_the_order_of_classes_changes_no_answer(tiny, teacher, name, own):
    trainer, inputs = ready(name, tiny, teacher, **own)
    model, order = trainer.model, [2, 0, 5, 1, 4, 3]
    images = model.image_features(inputs.images)
    assert_near(
        Head(model, Classes(tuple(NAMES[i] for i in order)))(images), Head(model, model.classes)(images)[:, order]
    )


def test_other_towers_see_the_teachers_crops(command, monkeypatch):
    trainer, batches = vlprompt.TRAINER_REGISTRY.get("PromptSRC"), []
    loss = trainer.module.loss
    monkeypatch.setattr(trainer, "other_towers", lambda self: {"same": command.tiny, "small": command.teacher})
    monkeypatch.setattr(trainer.module, "loss", lambda self, batch: batches.append(batch) or loss(self, batch))
    command.run("PromptSRC", "TEST.NO_TEST", True)
    assert [torch.equal(batch.other_features["same"], batch.teacher_features) for batch in batches] == [True] * 9
    assert batches[0].other_features["small"].shape == (4, 24)
