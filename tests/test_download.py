"""Downloads, from a server on this machine that has archives in the real layouts."""

import errno
import hashlib
import io
import json
import tarfile
import zipfile
from pathlib import Path

import numpy as np
import pytest
from helpers import NAMES, serving, write_split_dataset
from scipy.io import savemat

from vlprompt import DATASET_REGISTRY, UserError
from vlprompt.data import archives, download, ilsvrc
from vlprompt.data.sources import Source

LAYOUTS = {
    "oxford_pets": {"images/Abyssinian_1.jpg"},
    "oxford_flowers": {"jpg/image_00001.jpg"},
    "food101": {"food-101/images/apple_pie/1.jpg", "food-101/meta/classes.txt"},
    "dtd": {"dtd/images/banded/1.jpg", "dtd/labels/test1.txt"},
    "ucf101": {"UCF-101-midframes/Apply_Eye_Makeup/1.jpg"},
    "sun397": {"sun397/SUN397/a/abbey/1.jpg"},
    "stanford_cars": {"stanford_cars/cars_train/1.jpg", "stanford_cars/cars_test/1.jpg"},
    "fgvc_aircraft": {"fgvc-aircraft-2013b/data/variants.txt", "fgvc-aircraft-2013b/data/images/1.jpg"},
    "imagenetv2": {"imagenetv2-matched-frequency-format-val/999/1.jpeg"},
    "imagenet_sketch": {"sketch/n01440764/1.JPEG"},
    "imagenet_a": {"imagenet-a/n01498041/1.jpg", "imagenet-a/README.txt"},
    "imagenet_r": {"imagenet-r/n01443537/1.jpg"},
}


def tarred(members, mode="w:gz"):
    with tarfile.open(fileobj=(stream := io.BytesIO()), mode=mode) as tar:
        for name, content in members.items():
            info = tarfile.TarInfo(name)
            info.size = len(content)
            tar.addfile(info, io.BytesIO(content))
    return stream.getvalue()


def zipped(members):
    with zipfile.ZipFile(stream := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return stream.getvalue()


class Site:
    """Serves `files` with ranges. A name in `cut` is sent only up to that byte."""

    def __init__(self):
        self.files, self.cut, self.requests, self.url = {}, {}, [], ""

    def __call__(self, request):
        name, start = request.path[1:], int(request.headers.get("Range", "bytes=0-")[6:].partition("-")[0])
        self.requests.append((name, start))
        if name not in self.files:
            return request.send_error(404)
        content = self.files[name]
        request.send_response(206 if start else 200)
        request.send_header("Content-Length", str(len(content) - start))
        if start:
            request.send_header("Content-Range", f"bytes {start}-{len(content) - 1}/{len(content)}")
        request.end_headers()
        return request.wfile.write(content[start : self.cut.get(name)])


@pytest.fixture
def site(monkeypatch):
    """`site.offer(dataset, *parts)` makes it the dataset's only source; a part lists its sources' contents."""
    site = Site()
    monkeypatch.setenv("HF_HUB_OFFLINE", "0")
    monkeypatch.setattr("time.sleep", lambda seconds: None)
    declared = {cls.key: cls.parts for cls in DATASET_REGISTRY}
    for cls in DATASET_REGISTRY:
        monkeypatch.setattr(cls, "parts", ())

    def offer(name, *contents):
        parts = []
        for i, (part, own) in enumerate(zip(declared[name], contents, strict=False)):
            site.files |= {f"{i}-{j}": content for j, content in enumerate(own)}
            sources = (Source(f"{site.url}/{i}-{j}", f"md5:{hashlib.md5(c).hexdigest()}") for j, c in enumerate(own))
            parts.append(part._replace(sources=tuple(sources)))
        monkeypatch.setattr(DATASET_REGISTRY.get(name), "parts", tuple(parts))

    site.offer = offer
    with serving(site) as site.url:
        yield site


@pytest.fixture(scope="module")
def eurosat(tmp_path_factory):
    """An archive larger than gdown's chunk, and its split file."""
    folder = write_split_dataset(tmp_path_factory.mktemp("source")) / "eurosat"
    members = {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*.jpg")}
    members["2750/AnnualCrop/noise"] = np.random.default_rng(0).bytes(2**21)
    return zipped(members), (folder / "split_zhou_EuroSAT.json").read_bytes()


@pytest.mark.parametrize("name", LAYOUTS)
def test_each_archives_layout(site, name):
    cls = DATASET_REGISTRY.get(name)
    site.offer(name, [tarred(dict.fromkeys(LAYOUTS[name], b"x"))], [b"{}"])
    download.download(cls, Path("data"))
    assert not download.missing_parts(cls, Path("data"))
    assert list(Path("data", cls.folder, cls.images).rglob("*1.[jJ]*"))


def test_caltechs_archive_inside_an_archive(site):
    inner = tarred({"101_ObjectCategories/accordion/1.jpg": b"x"})
    members = {
        "caltech-101/101_ObjectCategories.tar.gz": inner,
        "__MACOSX/caltech-101/._101_ObjectCategories.tar.gz": b"?",
    }
    site.offer("caltech101", [zipped(members)], [b"{}"])
    download.download(DATASET_REGISTRY.get("caltech101"), Path("data"))
    assert Path("data/caltech-101/101_ObjectCategories/accordion/1.jpg").read_bytes() == b"x"


def test_a_run_fetches_a_small_open_dataset_and_says_so(site, eurosat, command):
    site.offer("eurosat", [eurosat[0]], [eurosat[1]])
    assert "is being downloaded. eurosat: about 0.09 GB. Terms: MIT" in command.run("ZeroshotCLIP", "--root", "d").err
    assert f"{len(NAMES)} classes; 36 train, 18 val, 30 test" in command("data", "check", "--root", "d").out
    Path("d/eurosat/2750/c0/test0.jpg").unlink()
    assert "lacks 1 of its images" in command.refused("data", "check", "eurosat", "--root", "d")


def test_a_cut_transfer_resumes(site, eurosat, command):
    site.offer("eurosat", [eurosat[0]], [eurosat[1]])
    site.cut["0-0"] = 1_500_000
    done = command("data", "download", "eurosat", status=2)
    assert done.out.startswith("eurosat: about 0.09 GB")
    assert not Path("data/eurosat").exists()
    site.cut.clear()
    site.requests.clear()
    command("data", "download", "eurosat")
    assert max(start for name, start in site.requests if name == "0-0") >= 2**20
    assert not list(Path("data/.downloads").glob("*/*"))


@pytest.mark.parametrize(
    ("served", "cause"), [(b"other", "checksum is wrong"), (b"\n<!DOCTYPE html><p>Quota", "web page"), (None, "404")]
)
def test_a_bad_source_is_named_and_a_second_one_is_tried(site, eurosat, command, served, cause):
    def spoil():
        site.files.pop("1-0")
        site.files |= {"1-0": served} if served else {}

    site.offer("eurosat", [eurosat[0]], [eurosat[1]])
    spoil()
    assert cause in command("data", "download", "eurosat", status=2).err
    assert not Path("data/eurosat").exists()
    site.offer("eurosat", [eurosat[0]], [eurosat[1]] * 2)
    spoil()
    site.requests.clear()
    command("data", "download", "eurosat")
    assert json.loads(Path("data/eurosat/split_zhou_EuroSAT.json").read_text()) == json.loads(eurosat[1])
    assert "0-0" not in dict(site.requests)


def test_a_full_disk_leaves_nothing_under_the_final_name(site, eurosat, command, monkeypatch):
    def full(*args):
        raise OSError(errno.ENOSPC, "No space left on device")

    site.offer("eurosat", [eurosat[0]], [eurosat[1]])
    with monkeypatch.context() as patch:
        patch.setattr(zipfile.shutil, "copyfileobj", full)
        assert "No space left" in command("data", "download", "eurosat", status=2).err.splitlines()[-1]
    assert not Path("data/eurosat").exists()
    command("data", "download", "eurosat")


@pytest.mark.parametrize("pack", [tarred, zipped])
@pytest.mark.parametrize(
    ("members", "cause"), [({"../../../out": b"x"}, "outside"), ({"a": bytes(2**24)}, "grows more")]
)
def test_unsafe_archives_are_refused(site, pack, members, cause):
    site.offer("eurosat", [pack(members)])
    with pytest.raises(UserError, match=cause):
        download.download(DATASET_REGISTRY.get("eurosat"), Path("data"))
    assert [path.suffix for path in Path().rglob("*") if path.is_file()] in ([], [".lock"])


def test_a_git_blob_id_is_a_checksum():
    Path("file").write_bytes(b"hello\n")
    download._check(Path("file"), "git:ce013625030ba8dba906f756967f9e9ca394464a")
    with pytest.raises(download.BadSource):
        download._check(Path("file"), "git:00")


@pytest.mark.parametrize("flat", [False, True])
def test_the_users_own_imagenet_files_are_arranged(flat):
    synsets = np.array([(1, "n02"), (2, "n01")], dtype=[("ILSVRC2012_ID", "O"), ("WNID", "O")])
    savemat(meta := io.BytesIO(), {"synsets": synsets})
    devkit = {"k/data/meta.mat": meta.getvalue(), "k/data/ILSVRC2012_validation_ground_truth.txt": b"1\n2\n1\n"}
    val = {f"ILSVRC2012_val_0000000{i}.JPEG": b"%d" % i for i in (1, 2, 3)}
    Path(ilsvrc.DEVKIT).write_bytes(tarred(devkit))
    Path(ilsvrc.TRAIN).write_bytes(
        tarred({f"{n}.tar": tarred({f"{n}_1.JPEG": b"x"}, "w") for n in ("n01", "n02")}, "w")
    )
    Path(ilsvrc.VAL).write_bytes(tarred(val, "w"))
    if flat:
        archives.extract(Path(ilsvrc.VAL), Path("images/val"))
        Path(ilsvrc.VAL).unlink()
    for _ in range(2):
        ilsvrc.arrange(Path(), Path("images"))
    assert sorted(str(path)[7:] for path in Path("images").rglob("*") if path.is_file()) == [
        "train/n01/n01_1.JPEG",
        "train/n02/n02_1.JPEG",
        "val/n01/ILSVRC2012_val_00000002.JPEG",
        "val/n02/ILSVRC2012_val_00000001.JPEG",
        "val/n02/ILSVRC2012_val_00000003.JPEG",
    ]
