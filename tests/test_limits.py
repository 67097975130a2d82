"""Input past a stated limit is refused in one line, in little memory; and real sizes are within the limits."""

import gzip
import json
import sys
import tarfile
from functools import partial
from pathlib import Path

import pytest
from forks import cap_memory, finish, start
from helpers import serving, write_image
from PIL import Image

from vlprompt.classes import MAX_CLASSES
from vlprompt.data.tables import read_class_list
from vlprompt.data.transforms import View

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the cap needs Linux")

DISTANT = """
from vlprompt import DATASET_REGISTRY, DatasetBase
from vlprompt.data.sources import Part, Source

@DATASET_REGISTRY.register()
class Distant(DatasetBase):
    folder, parts = "distant", (Part("images", (Source({address!r}),), "first"),)
"""


def capped(*words, status=2):
    """The lines of errors of a command that has 400 MB to work in."""
    assert finish(start(words, partial(cap_memory, 400), HF_HUB_OFFLINE="")) == status, Path("stderr.txt").read_text()
    return Path("stderr.txt").read_text().splitlines()


def refused(*words):
    (line,) = capped(*words)
    return line


def test_the_cap_admits_a_run_and_stops_a_large_allocation(command):
    assert capped(*command.words("CoOp"), status=0) == []
    Path("greedy.py").write_text("held = bytearray(500 * 2**20)")
    assert capped("list", "--plugin", "greedy.py", status=1)[-1] == "MemoryError"


@pytest.mark.parametrize(("size", "cause"), [((14000, 14000), "exceeds limit"), ((1, 60000), "500 times")])
def test_images(tiny, size, cause):
    Image.new("1", size).save("image.png")
    assert cause in refused("predict", "image.png", "--classes", "a,b", "--backbone", tiny)


def test_a_list_of_classes(tiny):
    write_image(Path("a.jpg"))
    for count in (MAX_CLASSES + 1, 2_000_000):
        Path("classes.txt").write_text("".join(f"c{i}\n" for i in range(count)))
        assert "limit of 100,000" in refused("predict", "a.jpg", "--classes", "classes.txt", "--backbone", tiny)


def test_the_classes_of_a_table_are_counted_before_its_images_are_looked_for(tiny):
    Path("images.csv").write_text("".join(f"{i}.jpg,c{i}\n" for i in range(MAX_CLASSES + 1)))
    assert "limit of 100,000" in refused("fit", "images.csv", "-o", "mine.safetensors", "--backbone", tiny)


def test_the_classes_of_a_dataset(command):
    rows = [[f"{i}.jpg", i, f"c{i}"] for i in range(MAX_CLASSES + 1)]
    Path("data/eurosat/2750").mkdir(parents=True)
    Path("data/eurosat/split_zhou_EuroSAT.json").write_text(json.dumps({"train": rows, "val": [], "test": []}))
    assert "limit of 100,000" in refused(*command.words("CoOp", "--root", "data"))


def doubling(line):
    return "a0: &a0 {}\n" + "".join(f"a{i + 1}: &a{i + 1} {line.replace('*', f'*a{i}')}\n" for i in range(60))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("A: " + "[" * 5000, "nested more than 8 deep"),
        ("A: " + "{B: " * 12 + "1" + "}" * 12, "nested more than 8 deep"),
        ("A: &a {B: *a}", "aliases"),
        (doubling("[*, *]"), "aliases"),
        (doubling("{b: *, c: *}"), "aliases"),
        (doubling("{<<: [*, *], b: 1}"), "aliases"),
        ("# padding\n" * 10_000, "larger than the limit"),
    ],
    ids=range(7),
)
def test_recipes(command, text, cause):
    Path("recipe.yaml").write_text(text)
    assert cause in refused(*command.words("CoOp", "--recipe", "recipe.yaml"))


def test_an_archive_is_refused_by_what_it_says_it_holds():
    member = tarfile.TarInfo("images/first")
    member.size = 100 * 2**30
    archive = gzip.compress(member.tobuf() + bytes(2**20))

    def answer(request):
        request.send_response(200)
        request.send_header("Content-Length", str(len(archive)))
        request.end_headers()
        request.wfile.write(archive)

    with serving(answer) as address:
        Path("distant.py").write_text(DISTANT.format(address=address))
        assert "grows more than 20 times" in capped("data", "download", "distant", "--plugin", "distant.py")[-1]
    assert not list(Path().rglob("first"))


def test_runs_and_regions(command):
    thousand = ",".join(map(str, range(1, 1001)))
    assert "limit is 100,000" in refused(*command.words("CoOp", "--seed", thousand, "--shots", thousand))
    assert "1,024 regions" in refused("locate", write_image(Path("a.jpg")), "a dog", "--grid", "100000x100000")


def test_a_108_megapixel_photo_and_imagenet_21ks_classes_are_within_the_limits(clip):
    Image.new("1", (12000, 9000), 1).save("photo.png")
    assert clip.transform(photos=True).load(View("photo.png")).min() == 255
    Path("classes.txt").write_text("".join(f"c{i}\n" for i in range(21_841)))
    assert len(read_class_list(Path("classes.txt"))) == 21_841
