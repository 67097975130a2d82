"""Reports of real runs: what a run records is enough to keep it apart, or to join it."""

import shutil
from pathlib import Path

from helpers import write_image, write_photos
from report_helpers import column, left_out


def rows(command, name="2 shots"):
    """The seeds of each trained row."""
    found = column(command, name, "seeds", folder=command.output)
    return {row: seeds for row, (seeds,) in found.items() if not row.startswith("Zeroshot")}


def test_seeds_on_two_folders_of_one_name_or_on_one_that_changed(command):
    first = write_photos("siteA/images").absolute()
    copy, other = (shutil.copytree(first, Path(site, "images").absolute()) for site in ("copy", "siteB"))
    for image in other.glob("cat/*.jpg"):
        write_image(image, 5, int(image.stem))
    for seed, folder in enumerate((first, copy, other)):
        command.run("CoOp", "--seed", seed, dataset=folder)
    assert sorted(rows(command).values()) == [1, 2]
    write_image(first / "cat/new.jpg", 0, 99)
    command.run("CoOp", "--seed", 3, dataset=first)
    found = rows(command)
    assert (sorted(found.values()), all("data " in row for row in found)) == ([1, 1, 2], True)


def test_moved_weights_are_the_same_and_replaced_ones_are_not(command):
    moved = shutil.copytree(command.tiny.removeprefix("local-dir:"), Path("moved").absolute())
    command.run("CoOp")
    command.run("CoOp", "--seed", 2, "--backbone", f"local-dir:{moved}")
    assert rows(command) == {"CoOp": 2}
    with (moved / "open_clip_model.safetensors").open("r+b") as file:
        file.seek(-4, 2), file.write(bytes(4))
    command.run("CoOp", "--seed", 3, "--backbone", f"local-dir:{moved}")
    assert sorted(rows(command).values()) == [1, 2]


def test_a_copied_tree_and_a_repeated_pretraining_count_once(command):
    for copy in ("first", "second"):
        command.run("CoOp", "--output", copy, "--seed", 5)
        command.run("CoOp", "--init", command.folder(Path(copy)), "--output", command.output / copy)
    shutil.copytree(command.output / "first", command.output / "third")
    assert rows(command) == {"CoOp (pretrained on eurosat)": 1}
    assert list(left_out(command, folder=command.output).values()) == ["it repeats a run that is counted"] * 2


def test_validation_images_follow_from_the_seed(command):
    command.run("CoOp", "--seed", "1,2", "TEST.SPLIT", "val")
    assert column(command, "2 shots", "seeds", folder=command.output) == {"ZeroshotCLIP": (2,), "CoOp": (2,)}
