"""fit's default method: its measurements, its page, and what predict and export do with its file."""

import io
import json
import math
import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from bs4 import BeautifulSoup
from helpers import assert_identical, assert_near, write_image, write_photos
from PIL import Image, ImageOps
from safetensors.torch import load_file, save_file

import vlprompt
from vlprompt import UserError
from vlprompt.data.base import Datum
from vlprompt.model import backbone
from vlprompt.model.image import ImageTower
from vlprompt.tools import fitting
from vlprompt.tools.copies import copy_groups
from vlprompt.tools.fitting_results import Score


@pytest.fixture(autouse=True)
def stand_ins(teacher, companion, monkeypatch):
    monkeypatch.setattr(fitting, "BACKBONE", teacher)
    monkeypatch.setattr(fitting, "COMPANION", companion)


@pytest.fixture
def fitted():
    return vlprompt.fit(write_photos("photos"), "p.safetensors", names={"cat": "a tabby"})


def scene(seed, size=(400, 300)):
    """Smooth, as photos are."""
    return Image.fromarray(np.random.default_rng(seed).integers(0, 255, (6, 8, 3), np.uint8)).resize(size)


def test_the_default_has_two_towers_and_a_named_backbone_is_alone(fitted, teacher, companion):
    assert (fitted.trainer, fitted.measured_on, fitted.score.counts) == ("KernelProbe", "left-out", [(6, 6)] * 3)
    key = "TRAINER.KERNELPROBE.COMPANION"
    assert (fitted.prompts.backbone, fitted.prompts.settings[key]) == (teacher, companion)
    for named in ({"backbone": teacher}, {"settings": {"MODEL.BACKBONE.NAME": teacher}}):
        assert vlprompt.fit("photos", **named).prompts.settings[key] == ""


def test_the_score_is_balanced_and_its_interval_covers_what_was_not_measured():
    assert Score([(8, 10)]).interval == pytest.approx((49.02, 94.33), abs=0.01)
    assert Score([(50, 50), (1, 2)]).accuracy == 75
    low, high = Score([(50, 50), (10, 10), *[(0, 0)] * 8]).interval
    assert (15 < low < 20, high) == (True, 100)
    generator, rates, sizes = np.random.default_rng(0), np.array([0.95, 0.8, 0.5]), [50, 10, 2]
    intervals = [Score([*zip(generator.binomial(sizes, rates), sizes, strict=True)]).interval for _ in range(100)]
    assert sum(low <= 75 <= high for low, high in intervals) >= 92


def test_one_image_a_class_is_enough_to_fit_and_too_few_to_measure(command):
    write_photos("photos", count=1)
    result = vlprompt.fit("photos", "p.safetensors", report="page.html")
    assert math.isnan(result.score.accuracy)
    assert (result.score.interval, result.unmeasured, result.mistakes) == ((0, 100), ["cat", "dog", "sea_horse"], [])
    assert "not measured" in str(result)
    assert result.predictor().predict(write_image(Path("new.jpg"), 1, 9))[0].answer == "dog"
    assert "two different images" in command.refused("predict", "p.safetensors", "new.jpg", "--reject", 0.1)


def test_copies_are_found_however_they_were_saved():
    scene(0).save("a.png")
    scene(0).save("b.jpg", quality=70)
    scene(0).resize((133, 100)).save("c.jpg")
    ImageOps.mirror(scene(0)).save("d.webp")
    shutil.copy("a.png", "other label.png")
    scratched = np.array(scene(0))
    scratched[100:104, 50:350] = 255
    Image.fromarray(scratched).save("scratched.png")
    scene(1).save("another.png")
    for seed in (1, 2):
        write_image(Path(f"plain{seed}.png"), 0, seed, (400, 300))
    same = ["a.png", "b.jpg", "c.jpg", "d.webp", "other label.png"]
    names = [*same, "scratched.png", "another.png", "plain1.png", "plain2.png"]
    groups = copy_groups([Datum(name, int(name == "other label.png")) for name in names])
    assert len(set(groups[:5])) == 1
    assert len(set(groups)) == 5


@pytest.mark.parametrize("trainer", [None, "linearprobe"])
def test_copies_are_never_on_both_sides(trainer, teacher, monkeypatch):
    for i in range(40):  # the labels are arbitrary, so only a copy could tell them
        for folder, name in [("train", "a.png"), ("train", "b.jpg"), ("test", "c.png")]:
            (path := Path(f"d/{folder}/{'xy'[i % 2]}/{i}{name}")).parent.mkdir(parents=True, exist_ok=True)
            scene(i, (200, 150)).save(path)
    result = vlprompt.fit("d", trainer=trainer, backbone=teacher)
    assert (result.measured_on, result.score.total) == (("held-out", 10) if trainer else ("left-out", 40))
    assert result.score.accuracy < 85
    assert (len(result.copies), len(result.uncounted)) == (40, 40)
    assert "copy training images" in str(result)
    scene(99).save("d/test/x/new.png")
    result = vlprompt.fit("d", trainer=trainer, backbone=teacher)
    assert (result.measured_on, result.score.total, result.unmeasured) == ("test", 1, ["y"])


def test_every_unreadable_file_is_named_at_once(command):
    write_photos("photos")
    Path("photos/cat/empty.jpg").touch()
    Path("photos/dog/page.png").write_text("<html>")
    Path("photos/dog/cut.jpg").write_bytes(Path("photos/dog/0.jpg").read_bytes()[:-200])
    line = command.refused("fit", "photos", "-o", "p.safetensors")
    assert all(name in line for name in ("empty.jpg", "page.png", "cut.jpg"))


def test_the_page_shows_mistakes_and_suspect_labels_and_keeps_labels_as_text(command):
    labels = ["<b>cat", 'dog" & co']
    write_photos("d/train", labels, 8)
    write_image(Path("d/train/<b>cat/wrong.jpg"), 1, 50)
    for label, colour in [(0, 0), (1, 1), (1, 0)]:
        write_image(Path(f"d/test/{labels[label]}/{colour}.jpg"), colour, 60 + label)
    done = command("fit", "d", "-o", "p.safetensors", "--report", "page.html")
    assert "KernelProbe: 75.0% (2/3" in done.out
    assert "wrong.jpg" in done.out.partition("suspect labels")[2].splitlines()[2]
    page = BeautifulSoup(Path("page.html").read_text(), "html.parser")
    assert [[cell.text for cell in row.find_all(["th", "td"])] for row in page.select(".matrix tr")] == [
        ["", *labels],
        [labels[0], "1", ""],
        [labels[1], "1", "1"],
    ]
    mistakes, suspects = ([image["alt"] for image in gallery.select("img")] for gallery in page.select(".gallery"))
    assert (mistakes, suspects[0]) == ([f"{labels[1]}/0.jpg"], "<b>cat/wrong.jpg")
    assert all(image["src"].startswith("data:") for image in page.select("img"))


def test_adding_images_or_a_class_computes_only_their_features(fitted, monkeypatch):
    seen, with_middle = [], ImageTower.with_middle
    monkeypatch.setattr(ImageTower, "with_middle", lambda self, x, *how: seen.extend(x) or with_middle(self, x, *how))
    write_image(Path("photos/cat/new.jpg"), 0, 771), write_image(Path("photos/ant/0.jpg"), 7, 771)
    assert vlprompt.fit(shutil.move("photos", "moved")).images == {"ant": 1, "cat": 7, "dog": 6, "sea_horse": 6}
    assert len(seen) == 2 + 1  # and the image of noise that keys the cache


def test_strangers_are_turned_away_at_the_chosen_rate(command):
    predictor = vlprompt.fit(write_photos("photos", count=20), "p.safetensors").predictor()
    belonging = [write_image(Path(f"new/{i}.jpg"), i % 3, 100 + i) for i in range(90)]
    for rate in (0, 0.1, 0.5):
        answers = [prediction.answer for prediction in predictor.predict(belonging, reject=rate)]
        assert answers.count("none of these") / 90 == pytest.approx(rate, abs=0.2 if rate else 0)
    scene(0).save("stranger.png")
    words = ["predict", "p.safetensors", "stranger.png", "--format", "json", "--reject"]
    assert json.loads(command(*words, 0.05).out)["answer"] == "none of these"
    assert "such as 0.05" in command.refused(*words, 5)
    assert "classes that it was fitted to" in command.refused(*words, 0.05, "--classes", "cat,owl")


def test_predict_takes_bytes_files_and_arrays_and_gives_names(fitted):
    predictor, path = fitted.predictor(), Path("photos/cat/0.jpg")
    (expected,), array = predictor.predict(path), np.array(Image.open(path))
    assert (expected.labels[0], expected.names[0]) == ("cat", "a tabby")
    with path.open("rb") as file:
        for form in (file, path.read_bytes(), io.BytesIO(path.read_bytes()), array, array / 255, array[None]):
            (prediction,) = predictor.predict(form)
            assert prediction.probabilities == pytest.approx(expected.probabilities)
            assert prediction.path == (str(path) if form is file else None)
    bad = [(b"junk", "of 4 bytes"), (array.transpose(2, 0, 1), "height, width, 3"), (1.0 * array, "from 0 to 1")]
    for form, cause in [*bad, (io.StringIO("a"), "binary mode"), ([None], "NoneType")]:
        with pytest.raises(UserError, match=cause):
            predictor.predict(form)


def test_the_order_of_classes_changes_no_answer_and_new_ones_may_join(fitted):
    def answer(classes):
        (prediction,) = vlprompt.load("p.safetensors", classes).predict("photos/dog/0.jpg")
        return dict(zip(prediction.labels, prediction.probabilities, strict=True))

    whole, mixed = answer(None), answer(["owl", "dog", "cat"])
    assert answer(["sea_horse", "cat", "dog"]) == pytest.approx(whole)
    assert mixed["cat"] / mixed["dog"] == pytest.approx(whole["cat"] / whole["dog"], rel=1e-3)


@pytest.mark.parametrize("squash", [False, True])
def test_onnx_with_its_preprocessing_followed_to_the_letter_equals_predict(command, teacher, squash, monkeypatch):
    if squash:
        config = shutil.copytree(teacher.removeprefix("local-dir:"), Path("squashing")) / "open_clip_config.json"
        config.write_text(json.dumps(json.loads(config.read_text()) | {"preprocess_cfg": {"resize_mode": "squash"}}))
        monkeypatch.setattr(fitting, "BACKBONE", f"local-dir:{config.parent.resolve()}")
    predictor = vlprompt.fit(write_photos("photos"), "p.safetensors").predictor()
    assert "--trainer linearprobe" in command.refused("export", "p.safetensors", "-o", "w.safetensors")
    command("export", "p.safetensors", "-o", "m.onnx")
    session = onnxruntime.InferenceSession("m.onnx")
    how = json.loads(session.get_modelmeta().custom_metadata_map["preprocessing"])
    assert ("height_width" in how["resize"]) == squash

    def prepared(image):
        size = how["resize"].get("height_width", [0, 0])[::-1]
        if not squash:
            size = [side * how["resize"]["shorter_side"] // min(image.size) for side in image.size]
        pixels = np.array(image.resize(size, Image.Resampling[how["interpolation"].upper()]))
        if how["center_crop"]:
            (height, width), (top, left) = how["center_crop"], np.subtract(pixels.shape[:2], how["center_crop"]) / 2
            pixels = pixels[round(top) :, round(left) :][:height, :width]
        return ((pixels / how["divide_by"] - how["mean"]) / how["std"]).transpose(2, 0, 1).astype(np.float32)

    images = [scene(0), scene(1, (90, 211)), scene(2, (30, 20))]
    (logits,) = session.run(["logits"], {"images": np.stack([prepared(image) for image in images])})
    assert_near(torch.from_numpy(logits), predictor.classifier.score([*map(predictor.classifier.prepare, images)])[0])


def test_no_input_is_ever_replaced(command, teacher):
    write_photos("photos")
    Path("labels.csv").write_text("path,label\n" + "".join(f"photos/{c}/0.jpg,{c}\n" for c in ("cat", "dog")))
    Path("names.csv").write_text("cat,a tabby\n")
    Path("link.csv").symlink_to("labels.csv")
    Path("photos/notes.csv").write_text("a note\n")
    shutil.copytree(teacher.removeprefix("local-dir:"), "clip")
    command.run("CoOp", "--backbone", "local-dir:clip", "TEST.NO_TEST", True)
    run, weights = command.folder(), "clip/open_clip_model.safetensors"
    fit, prompts = ["fit", "labels.csv", "--names", "names.csv"], run / "prompts.safetensors"
    for words, target in [
        *(([*fit, "-o"], name) for name in ("labels.csv", "link.csv", "names.csv", "photos/cat/0.jpg")),
        ([*fit, "-o", "p.safetensors", "--report"], "names.csv"),
        ([*fit, "--backbone", "local-dir:clip", "-o"], weights),
        ([*fit, "--trainer", "coop", "MODEL.INIT_WEIGHTS", run, "-o"], prompts),
        (["fit", "photos", "-o"], "photos/notes.csv"),
        *((["export", run, "-o"], name) for name in (prompts, weights)),
    ]:
        before = Path(target).read_bytes()
        assert "never replaced" in command(*words, target, "--force", status=2).err
        assert Path(target).read_bytes() == before
    assert "different names" in command.refused(*fit, "-o", "same", "--report", "same")


def test_fit_starts_from_the_prompts_that_run_starts_from(command, tiny, teacher):
    command.run("RPP", "TEST.NO_TEST", True)
    start = {"MODEL.INIT_WEIGHTS": str(command.folder() / "prompts.safetensors"), "TRAINER.RPP.TEACHER": teacher}
    still = {"OPTIM.MAX_EPOCH": 1, "OPTIM.LR": 1e-9, "OPTIM.WARMUP_EPOCH": 0}
    result = vlprompt.fit(write_photos("photos", count=2), trainer="rpp", backbone=tiny, settings=start | still)
    for name, tensor in command.prompts().items():
        if name == "centring":  # that is of each one's own images
            assert not result.prompts.tensors[name].allclose(tensor)
        else:
            assert_near(result.prompts.tensors[name], tensor)


def test_predict_and_export_refuse_edited_code_unless_it_is_accepted(command, teacher, monkeypatch):
    shutil.copytree(teacher.removeprefix("local-dir:"), "clip")
    vlprompt.fit(write_photos("photos"), "p.safetensors", trainer="linearprobe", backbone="local-dir:clip")
    Path("clip").rename("moved")
    monkeypatch.setattr(vlprompt.TRAINER_REGISTRY.get("linearprobe").code, "digest", "edited")
    for words in (["predict", "p.safetensors", "photos/cat"], ["export", "p.safetensors", "-o", "w.safetensors"]):
        assert "--accept" in command.refused(*words, "--backbone", "local-dir:moved")
        command(*words, "--backbone", "local-dir:moved", "--accept")


def test_a_file_knows_its_images_and_its_companions_weights(command, companion, monkeypatch):
    weights = shutil.copytree(companion.removeprefix("timm:"), Path("dino")) / "model.safetensors"
    monkeypatch.setattr(fitting, "COMPANION", f"timm:{weights.parent.resolve()}")
    assert len(vlprompt.fit(write_photos("photos"), "p.safetensors").prompts.image_hashes) == 18
    assert "KernelProbe" in command("inspect", "p.safetensors").out
    save_file({name: 2 * tensor for name, tensor in load_file(weights).items()}, weights)
    assert "other weights" in command.refused("predict", "p.safetensors", "photos/cat")


def test_predict_loads_the_text_tower_only_for_new_classes(fitted, teacher):
    backbone._load_shared.cache_clear()
    predictor = vlprompt.load("p.safetensors", ["dog", "cat"])
    clip, stored = predictor.model.clip, load_file(f"{teacher.removeprefix('local-dir:')}/open_clip_model.safetensors")
    assert predictor.predict("photos/cat/0.jpg")[0].answer == "cat"
    assert not {"model", "text", "tokenizer"} & vars(clip).keys()
    clip._model.token_embedding.weight.zero_()
    vlprompt.load("p.safetensors", ["dog", "a class that no cache holds"])
    assert_identical(clip._model.state_dict(), stored)
