"""Arranges a user's own ILSVRC2012 files as a folder a class. It resumes, and deletes nothing of theirs."""

import io
import shutil
import tarfile
from pathlib import Path

from tqdm import tqdm

from vlprompt.data.archives import extract
from vlprompt.data.listing import is_image
from vlprompt.data.sources import BadSource
from vlprompt.errors import UserError, one_line, some

TRAIN, VAL, DEVKIT = "ILSVRC2012_img_train.tar", "ILSVRC2012_img_val.tar", "ILSVRC2012_devkit_t12.tar.gz"


def arrange(source: Path, images: Path) -> None:
    """From the tars in `source`, or a flat `val` there or in `images`, makes `images/train` and `images/val`."""
    train, val = images / "train", images / "val"
    try:
        if not val.exists() or _loose(val):
            _arrange_val(source, val)
        if not train.exists():
            _unpack_train(_required(source / TRAIN), train)
    except (BadSource, tarfile.TarError, EOFError) as error:
        raise UserError(f"A tar in {source} is damaged or cut short: {one_line(error)}") from None


def _required(path: Path) -> Path:
    if not path.is_file():
        raise UserError(f"{path} is missing. Download it from image-net.org, which needs a login.")
    return path


def _loose(folder: Path) -> list[Path]:
    return sorted(path for path in folder.glob("*") if is_image(path.name))


def _arrange_val(source: Path, val: Path) -> None:
    wnids = _val_classes(_required(source / DEVKIT))
    work = val if val.exists() else val.with_name(".val.partial")
    if work != val:
        shutil.rmtree(work, ignore_errors=True)
        if flat := next((folder for folder in (source / "val", source) if _loose(folder)), None):
            work.mkdir(parents=True)
            for image in _loose(flat):
                shutil.copyfile(image, work / image.name)
        else:
            extract(_required(source / VAL), work)
    loose = _loose(work)
    if unknown := [image.name for image in loose if image.stem not in wnids]:
        raise UserError(f"{some(unknown)} in {work} are not ILSVRC2012 validation images.")
    if (count := len(loose) + sum(is_image(path.name) for path in work.glob("*/*"))) != len(wnids):
        raise UserError(f"There are {count:,} validation images, and the devkit lists {len(wnids):,}.")
    for image in loose:
        (work / wnids[image.stem]).mkdir(exist_ok=True)
        image.rename(work / wnids[image.stem] / image.name)
    work.rename(val)


def _val_classes(devkit: Path) -> dict[str, str]:
    """Each validation image's WordNet id, by its name without the suffix."""
    from scipy.io import loadmat

    with tarfile.open(devkit) as tar:
        content = {Path(m.name).name: file.read() for m in tar if m.isfile() and (file := tar.extractfile(m))}
    if not {"meta.mat", "ILSVRC2012_validation_ground_truth.txt"} <= set(content):
        raise UserError(f"{devkit} is not the devkit of ILSVRC2012's tasks 1 and 2.")
    synsets = loadmat(io.BytesIO(content["meta.mat"]), squeeze_me=True)["synsets"]
    wnid = {int(synset[0]): str(synset[1]) for synset in synsets}
    truth = content["ILSVRC2012_validation_ground_truth.txt"].split()
    return {f"ILSVRC2012_val_{i:08}": wnid[int(number)] for i, number in enumerate(truth, 1)}


def _unpack_train(archive: Path, train: Path) -> None:
    """The tar holds a tar a class."""
    work = train.with_name(".train.partial")
    inner, scratch = work / ".class.tar", work / ".class"
    work.mkdir(parents=True, exist_ok=True)
    with tarfile.open(archive) as tar:
        for member in tqdm(tar.getmembers(), "classes", disable=None):
            folder = work / Path(member.name).stem
            if member.isfile() and member.name.endswith(".tar") and not folder.exists():
                shutil.rmtree(scratch, ignore_errors=True)
                with inner.open("wb") as copy:
                    shutil.copyfileobj(tar.extractfile(member) or io.BytesIO(), copy)
                extract(inner, scratch)
                scratch.rename(folder)
    inner.unlink(missing_ok=True)
    work.rename(train)
