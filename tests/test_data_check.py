"""`data check`, and the name of a dataset that is not what its folder says."""

import json
from pathlib import Path

import pytest
from helpers import write_class_folders

from vlprompt import DATASET_REGISTRY
from vlprompt.data.base import BENCHMARKS, IMAGENET_VARIANTS
from vlprompt.data.checking import PUBLISHED_COUNTS
from vlprompt.data.wordnet import wnids
from vlprompt.datasets.imagenet_21k import is_release
from vlprompt.settings import schema

TRAIN_21K = Path("data/imagenet21k_resized/imagenet21k_train")


def test_every_benchmark_has_its_counts():
    assert set(PUBLISHED_COUNTS) == {*BENCHMARKS, *IMAGENET_VARIANTS}


@pytest.mark.parametrize(
    "name", ["caltech101", "oxford_pets", "stanford_cars", "oxford_flowers", "dtd", "eurosat", "ucf101"]
)
def test_the_counts_are_those_of_the_official_split_files(assets, name):
    cls = DATASET_REGISTRY.get(name)
    rows = json.loads((assets / "data" / cls.folder / cls.split).read_text())
    classes = {label for _, label, _ in rows["train"]}
    assert PUBLISHED_COUNTS[name] == (len(classes), len(rows["train"]), len(rows["val"]), len(rows["test"]))


def test_imagenet_with_one_image_a_class_fails(command):
    for split in ("train", "val"):
        write_class_folders(Path("data/imagenet/images", split), wnids())
    line = command.refused("data", "check", "imagenet")
    assert "1,000 train, 0 val, 1,000 test" in line
    assert "1,281,167 train, 0 val, 50,000 test" in line


def test_a_split_file_that_is_not_the_official_one_fails(command):
    line = command.refused("data", "check", "eurosat", "--root", command.root)
    assert "has 6 classes; 36 train" in line
    assert "8,100 test" in line


def test_one_missing_image_fails(command):
    folder, classes = Path("data/imagenet-adversarial/imagenet-a"), wnids("imagenet_a")
    write_class_folders(folder, classes[:100], 37)
    write_class_folders(folder.with_name("rest"), classes[100:], 38)
    for rest in folder.with_name("rest").iterdir():
        rest.rename(folder / rest.name)
    assert command("data", "check").out == "imagenet_a: 200 classes; 0 train, 0 val, 7,500 test\n"
    (folder / classes[0] / "0.JPEG").unlink()
    assert "7,499 test" in command.refused("data", "check")


def test_three_folders_are_not_imagenet_21k(command):
    write_class_folders(TRAIN_21K, ["n00004475", "n01440764", "n02084071"], 2)
    assert "no known release" in command.refused("data", "check", "imagenet_21k")
    command.run("POMP", "--root", "data", protocol="pretrain", dataset="imagenet_21k")
    assert command.results()["dataset"] == "unknown_21k_release_3_classes"
    inspected = command("inspect", command.folder()).out
    assert "dataset unknown_21k_release_3_classes" in inspected
    assert "dataset imagenet_21k" not in inspected


def test_the_releases_of_imagenet_21k_keep_the_name():
    full, winter = wnids("imagenet22k"), wnids("imagenet21k_miil_w21")
    releases = [winter, wnids("imagenet21k_miil"), full[:19_167], full]
    assert [len(classes) for classes in releases if is_release(classes)] == [10_450, 11_221, 19_167, 21_841]
    assert not any(map(is_release, [winter[1:], full[:10_450], wnids()]))
    write_class_folders(TRAIN_21K, winter)
    cfg = schema.to_node({**schema.TRAINING, **schema.RUNNING})
    assert DATASET_REGISTRY.get("imagenet_21k")(cfg).name == "imagenet_21k"
