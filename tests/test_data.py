"""Adapters, sampling, listings and transforms."""

import json
import multiprocessing
import os
import random
import shutil
import sys

import numpy as np
import open_clip
import pytest
import torch
from helpers import NAMES, write_class_folders, write_image, write_split_dataset
from PIL import Image
from torchvision.transforms import InterpolationMode, PILToTensor, RandomResizedCrop

from vlprompt import DATASET_REGISTRY, SplitFileDataset, UserError
from vlprompt.data import listing
from vlprompt.data.base import BENCHMARKS
from vlprompt.data.loader import load_batches
from vlprompt.data.transforms import OPERATIONS, Transform, View
from vlprompt.data.wordnet import wnids
from vlprompt.settings import recipes, schema

CPU = torch.device("cpu")


def dataset(name, root, **options):
    settings = {**schema.TRAINING, **schema.RUNNING}
    schema.merge(settings, {"SEED": options.pop("SEED", 1), "DATASET": {"ROOT": str(root), **options}})
    return DATASET_REGISTRY.get(name)(schema.to_node(settings))


@pytest.fixture(scope="module")
def imagenet(tmp_path_factory):
    root = tmp_path_factory.mktemp("imagenet")
    write_class_folders(root / "imagenet/images/train", wnids(), 3)
    write_class_folders(root / "imagenet/images/val", wnids())
    return root


@pytest.mark.parametrize("cls", [c for c in DATASET_REGISTRY if issubclass(c, SplitFileDataset)], ids=lambda c: c.key)
def test_a_coop_folder_is_read_as_it_is_and_never_written_to(cls, tmp_path):
    write_split_dataset(tmp_path, NAMES[:3], cls.folder, cls.images, cls.split)
    before = sorted(tmp_path.rglob("*"))
    base, new = (dataset(cls.key, tmp_path, NUM_SHOTS=2, SUBSAMPLE_CLASSES=half) for half in ("base", "new"))
    assert (base.classnames, new.classnames) == (NAMES[:2], NAMES[2:3])
    assert [item.label for item in base.train_x + new.train_x] == [0, 0, 1, 1, 0, 0]
    assert (len(base.val), len(base.test)) == (4, 10)
    assert all(os.path.isfile(item.impath) for item in base.train_x)  # noqa: PTH113
    assert sorted(tmp_path.rglob("*")) == before


@pytest.mark.parametrize("cls", [c for c in DATASET_REGISTRY if c.key != "own_images"], ids=lambda c: c.key)
def test_each_dataset_has_its_config_file(cls):
    assert recipes.read_yaml(recipes.shipped("datasets", f"{cls.key}.yaml"))["DATASET"]["NAME"] == cls.__name__


@pytest.mark.parametrize("name", BENCHMARKS)
def test_a_missing_dataset_fails_before_any_model_loads(name, command, tmp_path, monkeypatch):
    monkeypatch.setattr("vlprompt.settings.build.load_backbone", lambda *a, **k: pytest.fail("a model was loaded"))
    message = command.refused(*command.words("CoOp", "--root", tmp_path / "empty", dataset=name))
    assert f"vlprompt data download {name}" in message
    assert str(tmp_path / "empty" / DATASET_REGISTRY.get(name).folder) in message


def test_a_missing_split_file_is_refused_and_not_made_up(tmp_path, command):
    (write_split_dataset(tmp_path / "d") / "eurosat/split_zhou_EuroSAT.json").unlink()
    assert "vlprompt data download eurosat" in command.refused(*command.words("CoOp", "--root", tmp_path / "d"))
    assert not list((tmp_path / "d").rglob("*.json"))


def test_a_small_class_is_kept_whole_and_draws_nothing(tmp_path):
    path = write_split_dataset(tmp_path) / "eurosat/split_zhou_EuroSAT.json"
    rows, expected = json.loads(path.read_text()), dataset("eurosat", tmp_path, NUM_SHOTS=3).train_x
    path.write_text(json.dumps({**rows, "train": [["c0/train0.jpg", 9, "rare"], *rows["train"]]}))
    first, *rest = dataset("eurosat", tmp_path, NUM_SHOTS=3).train_x
    assert (first.classname, rest) == ("rare", expected)


def test_aircraft(tmp_path):
    folder = tmp_path / "fgvc_aircraft"
    (folder / "images").mkdir(parents=True)
    (folder / "variants.txt").write_bytes(b"707-320\r\nCessna 172\r\nF/A-18\r\n")
    for split in ("train", "val", "test"):
        (folder / f"images_variant_{split}.txt").write_text("0034309 Cessna 172\n11 F/A-18\n\n12 707-320\n")
    read = dataset("fgvc_aircraft", tmp_path)
    assert read.classnames == ["707-320", "Cessna 172", "F/A-18"]
    assert [(read.relative(item), item.label) for item in read.test] == [
        ("0034309.jpg", 1),
        ("11.jpg", 2),
        ("12.jpg", 0),
    ]


def test_imagenet_has_clips_names_and_validates_on_unused_training_images(imagenet):
    read = dataset("imagenet", imagenet, NUM_SHOTS=2)
    assert read.classnames == list(open_clip.IMAGENET_CLASSNAMES)
    assert (len(read.train_x), len(read.val), len(read.test)) == (2000, 1000, 1000)
    assert all("/train/" in item.impath for item in read.val)
    assert not {item.impath for item in read.val} & {item.impath for item in read.train_x}
    assert dataset("imagenet", imagenet, SUBSAMPLE_CLASSES="new").classes.wnids == tuple(wnids()[500:])


def test_faults_in_imagenets_layout_are_named(imagenet, tmp_path):
    images = tmp_path / "imagenet/images"
    write_image(images / "val/ILSVRC2012_val_00000001.JPEG")
    (images / "train").symlink_to(imagenet / "imagenet/images/train")
    with pytest.raises(UserError, match=r"holds its images directly.*--from"):
        dataset("imagenet", tmp_path)
    write_class_folders(images / "val", wnids()[1:])
    with pytest.raises(UserError, match=f"lacks the class folders {wnids()[0]}"):
        dataset("imagenet", tmp_path)


def test_imagenets_variants(tmp_path):
    write_class_folders(tmp_path / "imagenetv2/imagenetv2-matched-frequency-format-val", map(str, range(1000)))
    second = dataset("imagenetv2", tmp_path)
    assert (second.relative(second.test[10]), second.test[10].classname) == ("10/0.JPEG", "brambling")
    write_class_folders(tmp_path / "imagenet-adversarial/imagenet-a", wnids("imagenet_a"))
    write_class_folders(tmp_path / "imagenet-rendition/imagenet-r", wnids("imagenet_r"))
    for name, first in (("imagenet_a", "stingray"), ("imagenet_r", "goldfish")):
        read = dataset(name, tmp_path)
        assert (read.num_classes, read.classnames[0], read.train_x) == (200, first, [])


def test_both_releases_of_imagenet_21k(tmp_path, command):
    classes = ["n00004475", "n01440764", "n02084071"]
    write_class_folders(tmp_path / "imagenet21k_resized/imagenet21k_train", classes, 4)
    full = dataset("imagenet_21k", tmp_path)
    assert (full.classnames, len(full.train_x), full.test) == (["organism", "tench", "dog"], 12, [])
    command.run("POMP", "--root", tmp_path, protocol="pretrain", dataset="imagenet_21k")
    assert (command.results()["metrics"], command.results()["train_views"]) == ({}, 3 * 4 * 4)
    write_class_folders(tmp_path / "imagenet21k_resized/imagenet21k_val", classes)
    assert len(dataset("imagenet_21k", tmp_path).test) == 3


def test_a_listing_is_neither_repeated_nor_stale(tmp_path, monkeypatch):
    write_class_folders(tmp_path / "train", "abc", 2)
    monkeypatch.setattr(listing, "SETTLING_NS", -1)
    listing.Listing(tmp_path / "train")
    listed, listdir = [], os.listdir
    monkeypatch.setattr(os, "listdir", lambda folder: listed.append(folder.name) or listdir(folder))
    assert (listing.Listing(tmp_path / "train")["b"], listed) == (["0.JPEG", "1.JPEG"], [])
    (tmp_path / "train/b/0.JPEG").rename(tmp_path / "train/b/2.JPEG")
    os.utime(tmp_path / "train/b", (1, 1))
    shutil.rmtree(tmp_path / "train/c")
    again = listing.Listing(tmp_path / "train")
    assert (again["b"], again.folders, listed) == (["1.JPEG", "2.JPEG"], ["a", "b"], ["b"])


def test_shapes_has_every_colour_and_shape_in_both_halves(tmp_path):
    for half, count in (("base", 13), ("new", 12)):
        names = dataset("shapes", tmp_path, SUBSAMPLE_CLASSES=half).classnames
        assert len(names) == count
        assert [len({name.split()[i] for name in names}) for i in (0, 1)] == [5, 5]
    image = tmp_path / "shapes/red_ring/test_0.png"
    drawn = image.read_bytes()
    image.unlink()
    dataset("shapes", tmp_path)
    assert image.read_bytes() == drawn


def test_the_scoring_transform_is_open_clips(clip, tmp_path):
    stock = open_clip.image_transform(224, is_train=False)
    for size in ((300, 200), (97, 341), (224, 224)):
        path = write_image(tmp_path / "image.png", size=size)
        (ours,) = load_batches([[View(str(path))]], clip.transform(photos=False), CPU, 0)
        assert torch.equal(ours[0], stock(Image.open(path)))


def test_training_crops_and_flips_are_torchvisions(clip, tmp_path):
    transform = clip.transform(photos=False).augmented(("random_flip", "random_resized_crop"), (0.3, 0.9))
    stock = RandomResizedCrop(224, (0.3, 0.9), interpolation=InterpolationMode.BICUBIC)
    image, flips = Image.open(write_image(tmp_path / "image.png", size=(90, 60))), 0
    for seed in range(100):
        torch.manual_seed(random.Random(seed).getrandbits(32))
        crop, ours = PILToTensor()(stock(image)), transform(image, seed)
        assert torch.equal(ours, crop) or torch.equal(ours, crop.flip(-1))
        flips += not torch.equal(ours, crop)
    assert 35 < flips < 65


def test_views_depend_on_their_seed_and_not_on_the_workers(clip, root, monkeypatch):
    transform = clip.transform(photos=False).augmented(
        ("randaugment2", "random_flip", "random_resized_crop"), (0.08, 1)
    )
    batches = [[View(str(root / "eurosat/2750/c0/train0.jpg"), seed)] for seed in (1, 2, 1)]
    state = torch.get_rng_state()
    alone = list(load_batches(batches, transform, CPU, 0))
    monkeypatch.setattr(torch, "get_num_threads", lambda: -8)  # leaves cores to spare
    assert all(map(torch.equal, alone, load_batches(iter(batches), transform, CPU, 2)))
    assert torch.equal(alone[0], alone[2])
    assert not torch.equal(alone[0], alone[1])
    assert torch.equal(state, torch.get_rng_state())
    with pytest.raises(UserError, match=r"^Cannot read the image nowhere.jpg[^\n]*$"):
        list(load_batches([[View("nowhere.jpg")]], transform, CPU, 2))


@pytest.mark.skipif(sys.platform != "linux", reason="only there is forking safe")
def test_decoding_workers_are_forked_also_in_a_spawned_process(clip, monkeypatch):
    """A worker that was started afresh would not have this process's patch, and would take seconds to import torch."""
    monkeypatch.setattr(
        multiprocessing.context._default_context, "_actual_context", multiprocessing.get_context("spawn")
    )
    monkeypatch.setattr(torch, "get_num_threads", lambda: -8)
    monkeypatch.setattr(Transform, "load", lambda self, view: torch.tensor(os.getpid()))
    monkeypatch.setattr(Transform, "normalize", lambda self, pixels, device: pixels)
    (pid,) = load_batches([[View("nowhere.jpg")]], clip.transform(photos=False), CPU, 1)
    assert pid.item() != os.getpid()


def test_each_randaugment_operation_is_its_own(tmp_path):
    image = Image.open(write_image(tmp_path / "image.png"))
    assert len({np.asarray(operation(image, -0.8)).tobytes() for operation in OPERATIONS}) == 15
