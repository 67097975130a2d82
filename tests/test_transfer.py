"""Scoring prompts on other datasets keeps every result, and never counts a training image."""

import json
import shutil
from pathlib import Path

import pytest
from helpers import NAMES, write_image, write_photos, write_split_dataset

from vlprompt.storage import tensor_file


def others(folder, labels=("cat", "dog", "sea_horse"), count=4, first=100):
    for number, label in enumerate(labels):
        for i in range(count):
            write_image(Path(folder, label, f"{i}.jpg"), number, first + i)
    return Path(folder).absolute()


def scored(output="scored"):
    return [json.loads(path.read_text()) for path in sorted(Path(output).glob("**/results.json"))]


@pytest.fixture
def fitted(command):
    """Fits the folder `photos`, and gives the words that score the file."""

    def fit(file="mine.safetensors", trainer="linearprobe", *pairs):
        command("fit", write_photos("photos"), "-o", file, "--trainer", trainer, "--backbone", command.tiny, *pairs)
        return ["score", file, "--output", "scored", "--dataset"]

    return fit


def test_xd_keeps_each_target(command):
    root = write_split_dataset(Path("d"))
    write_split_dataset(root, NAMES[:4], "dtd", "images", "split_zhou_DescribableTextures.json")
    a, b, new = others("siteA/test"), others("siteB/test", count=2), others("new", count=1)
    for targets in ("dtd", f"['{a}', '{b}']", str(new)):
        command.run("CoOp", "--root", root, "TEST.TARGETS", targets, protocol="base2new")
        if targets == "dtd":
            before = command.results()["metrics"]
    results = command.results()
    assert sorted(results["counts"].values()) == [3, 6, 12, 15, 15, 20]
    assert before.items() <= results["metrics"].items() == results["scorings"]["test"]["metrics"].items()


def test_every_image_of_each_folder_and_each_file_is_kept(command, fitted):
    first = fitted()
    write_image(Path("photos/cat/more.jpg"), 0, 70)
    second = fitted("second.safetensors")
    for words in (first, second):
        command(*words, others("siteA/test"))
        command(*words, others("siteB/test", count=3))
    assert sorted(results["counts"]["accuracy"] for results in scored()) == [9, 9, 12, 12]


def test_two_files_of_one_recipe_do_not_share_a_result(command, fitted):
    words = fitted()
    tensors, metadata = tensor_file.read(Path("mine.safetensors"))
    tensor_file.write(Path("other.safetensors"), {name: -tensor for name, tensor in tensors.items()}, metadata)
    for file in ("mine.safetensors", "other.safetensors") * 2:
        command("score", file, *words[2:], others("site"))
    assert sorted(results["metrics"]["accuracy"] for results in scored()) == [0, 100]


def test_a_folder_with_some_classes_is_scored_among_all_under_their_names(command, fitted):
    Path("names.csv").write_text("label,name\ncat,a small cat\n")
    words = fitted("mine.safetensors", "linearprobe", "--names", "names.csv")
    write_image(Path("site/DOG/a.jpg"), 1, 80), write_image(Path("site/DOG/a cat.jpg"), 0, 81)
    command(*words, "./site")
    assert scored()[0]["metrics"] == {"accuracy": 50}


def test_training_images_are_left_out_and_said(command, fitted):
    words = fitted()
    assert "All 18 images of photos" in command.refused(*words, "./photos")
    shutil.copy("photos/dog/0.jpg", others("mixed") / "dog/renamed.jpg")
    assert "1 of the images for `accuracy` were also trained on" in command(*words, "./mixed").out
    assert (scored()[0]["counts"], scored()[0]["left_out"]) == ({"accuracy": 12}, {"accuracy": 1})


def test_a_file_that_does_not_record_its_images_is_not_scored_on_its_own_folder(command, fitted):
    words = fitted()
    tensors, metadata = tensor_file.read(Path("mine.safetensors"))
    del metadata["image_hashes"], metadata["identity"]
    tensor_file.write(Path("mine.safetensors"), tensors, metadata)
    assert "do not record on which images" in command.refused(*words, "./photos")


@pytest.mark.parametrize("count", [2, 3])
def test_base_to_new_needs_two_classes_a_half(command, count):
    words = command.words("CoOp", protocol="base2new", dataset=write_photos("photos", NAMES[:count]).absolute())
    assert "4 classes or more" in command.refused(*words)
    assert "0 failed, 0 waiting" in command("status", command.output).out
