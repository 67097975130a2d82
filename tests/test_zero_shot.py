"""Templates, descriptions, selection, marks and inspect."""

import json
from pathlib import Path

import open_clip
import pytest
import torch
import torch.nn.functional as F
from helpers import NAMES, assert_near, make_trainer, write_image
from PIL import Image

from vlprompt import UserError
from vlprompt.classes import Classes
from vlprompt.data.sentences import class_sentences
from vlprompt.model.method import Head
from vlprompt.tools import marks
from vlprompt.tools.selection import forward_selection


def sentences(tiny, classes, **own):
    return class_sentences(classes, make_trainer("ZeroshotCLIP", tiny, **own).settings)


@pytest.mark.parametrize("average", ["embeddings", "probabilities"])
def test_an_ensemble_is_the_formula(tiny, clip, average):
    model, images = (
        make_trainer("ZeroshotCLIP", tiny, TEMPLATES="clip7", AVERAGE=average).model,
        F.normalize(torch.randn(4, 32)),
    )
    filled = [[template(name) for name in model.classes.words] for template in open_clip.SIMPLE_IMAGENET_TEMPLATES]
    each = torch.stack([clip.model.encode_text(clip.tokenizer.stock(own), normalize=True) for own in filled])
    expected = {
        "embeddings": (clip.scale * images @ F.normalize(each.mean(0)).T).softmax(-1),
        "probabilities": (clip.scale * images @ each.mT).softmax(-1).mean(0),
    }
    assert_near(Head(model, model.classes)(images).softmax(-1), expected[average])


def test_named_sets_and_files_of_templates(tiny):
    crane, counts = (
        Classes(("crane_bird",), "{} texture."),
        {"bare": 1, "clip7": 7, "CLIP80": 80, "clip60": 60, "ensemble": 8},
    )
    assert {name: len(sentences(tiny, crane, TEMPLATES=name)[0]) for name in counts} == counts
    assert len(sentences(tiny, Classes(("a",), dataset="imagenet"), TEMPLATES="ensemble")[0]) == 7
    Path("t.txt").write_text('My templates\r\n\r\n"a {}, {0} 100%"\r\n{} {}\r\n', "utf-8-sig")
    assert sentences(tiny, crane, TEMPLATES_FILE="t.txt") == [["a crane bird, {0} 100%", "crane bird crane bird"]]
    Path("t.txt").write_text("a {}\na cat")
    with pytest.raises(UserError, match="a cat"):
        sentences(tiny, crane, TEMPLATES_FILE="t.txt")


def test_descriptions(tiny):
    classes = Classes(("sea_horse", "cat"))
    Path("d.json").write_text(json.dumps({"Sea horse": ["a fish", "curled tail"], "cat": ["has fur"], "other": ["x"]}))
    assert sentences(tiny, classes, DESCRIPTIONS_FILE="d.json") == [
        ["sea horse, which is a fish.", "sea horse, which has curled tail."],
        ["cat, which has fur."],
    ]
    Path("d.json").write_text(json.dumps({"sea_horse": ["\nIt swims upright."], "cat": ["A cat purrs.", ""]}))
    assert sentences(tiny, classes, DESCRIPTIONS_FILE="d.json") == [["It swims upright."], ["A cat purrs."]]
    with pytest.raises(UserError, match="no descriptions for 2 classes: dog, owl"):
        sentences(tiny, Classes(("dog", "cat", "owl")), DESCRIPTIONS_FILE="d.json")


def test_wordnet_tells_repeated_names_apart_and_fits_the_context(tiny, clip):
    names = open_clip.IMAGENET_CLASSNAMES
    defined = sentences(tiny, Classes(tuple(names)), WORDNET=True)
    assert len({own[0] for own, name in zip(defined, names, strict=True) if name == "missile"}) == 2
    assert max(len(clip.tokenizer.encode(own[0])) for own in defined) <= 75
    with pytest.raises(UserError, match="not for forest"):
        sentences(tiny, Classes(("tench", "forest")), WORDNET=True)


def test_files_count_by_their_content_and_reach_rpps_teacher(command):
    losses = []
    for word in ("green", "wide"):
        Path("d.json").write_text(json.dumps({name: [word] for name in NAMES}))
        command.run("RPP", "TRAINER.RPP.DESCRIPTIONS_FILE", "d.json", "TEST.NO_TEST", True)
        losses = [
            json.loads(path.read_text())["history"]["distillation"][0]
            for path in command.output.glob("**/results.json")
        ]
    assert len(set(losses)) == 2


def test_renaming_changes_what_clip_reads_and_not_the_labels(command):
    Path("names.csv").write_text("label,name\nannual crop,a field\n")
    assert "[16] a field ." in command.run("CoOp", "DATASET.RENAME_FILE", "names.csv").out
    assert json.loads(next(command.folder().glob("eval/*.json")).read_text())["classnames"] == NAMES


def test_explain_names_the_nearest_attribute(command, tiny, clip):
    attributes = {"cat": ["whiskers", "a pet", "soft paws", "green eyes"], "owl": ["wings"]}
    Path("d.json").write_text(json.dumps({"cat": attributes["cat"]}))
    path = write_image(Path("a.png"))
    line = json.loads(
        command("predict", path, "--descriptions", "d.json", "--explain", "--backbone", tiny, "--format", "json").out
    )
    image = clip.model.encode_image(open_clip.image_transform(224, False)(Image.open(path))[None])[0]
    written = [
        "cat, which has whiskers.",
        "cat, which is a pet.",
        "cat, which has soft paws.",
        "cat, which has green eyes.",
    ]
    order = (clip.model.encode_text(clip.tokenizer.stock(written), normalize=True) @ image).argsort(descending=True)
    assert line["evidence"] == [attributes["cat"][i] for i in order[:3]]


def test_forward_selection_takes_what_helps_and_stops():
    images, good = torch.eye(3), torch.eye(3)
    partial = [good.clone() for _ in range(2)]
    partial[0][0], partial[1][1] = torch.tensor([-0.1, 0, 0]), torch.tensor([0, -0.1, 0])
    classes = {"bad": -good, "lacks 0": partial[0], "lacks 1": partial[1]}
    alone, chosen = forward_selection(classes, images, torch.arange(3), most=3)
    assert alone == pytest.approx({"lacks 0": 200 / 3, "lacks 1": 200 / 3, "bad": 0})
    assert list(chosen.items()) == [("lacks 0", pytest.approx(200 / 3)), ("lacks 1", 100)]


def test_templates_are_chosen_without_the_test_images(command, tiny, tmp_path):
    from helpers import write_split_dataset

    for image in write_split_dataset(tmp_path / "d").rglob("test*.jpg"):
        image.unlink()
    done = command(
        "templates", "--dataset", "eurosat", "--root", "d", "--backbone", tiny, "--from", "clip7", "-o", "t.txt"
    )
    assert "standard deviation" in done.out
    assert set(Path("t.txt").read_text().splitlines()) <= {
        template("{}") for template in open_clip.SIMPLE_IMAGENET_TEMPLATES
    }
    command.run("ZeroshotCLIP", "TRAINER.ZEROSHOTCLIP.TEMPLATES_FILE", "t.txt")


def test_sinkhorn_gives_a_region_that_suits_two_texts_to_one():
    logits = torch.tensor([[30.0, 22, 10], [29, 28, 10]])
    assert marks.match(logits[1:]).argmax(-1).tolist() == [0]
    assert marks.match(logits).argmax(-1).tolist() == [0, 1]
    assert marks.match(logits).sum(-1).tolist() == pytest.approx([1, 1])


def test_locate_writes_scores_and_a_marked_picture(command, tiny):
    write_image(Path("scene.png"), size=(200, 100))
    command("locate", "scene.png", "a cat", "--box", "0,0,100,100", "--box", "100,0,200,100", "--backbone", tiny)
    scores = json.loads(Path("scene-located.json").read_text())
    (match,) = scores["matches"]
    assert match["box"] == scores["boxes"][torch.tensor(match["logits"]).argmax()]
    assert Image.open("scene-located.png").getpixel((int(match["box"][0]), 50)) == (255, 0, 0)
    assert "not a region" in command.refused("locate", "scene.png", "a cat", "--box", "0,0,300,50", "--backbone", tiny)
    assert "limit" in command.refused("locate", "scene.png", "a cat", "--grid", "9999x9999")


def test_inspect(command):
    command.run("MaPLe", "OPTIM.MAX_EPOCH", 1, "OPTIM.WARMUP_CONS_LR", 1e-8)
    printed = command("inspect", command.folder()).out
    assert "<start_of_text> [1] [2] of a class . <end_of_text>" in printed
    assert "dataset eurosat, classes all, shots 2" in printed
    assert [line.split()[1] for line in printed.splitlines()[-2:]] == ["'a'", "'photo'"]
