"""Folders, tables and lists of classes, as people and their tools write them."""

import argparse
import csv
import io
import json
import unicodedata
from pathlib import Path

import numpy as np
import pytest
from helpers import write_image
from yacs.config import CfgNode

from vlprompt import UserError
from vlprompt.cli.arguments import SOURCE_FLAGS, class_names, source_settings
from vlprompt.data.decoding import as_seen, check_readable, opened
from vlprompt.data.image_files import expand
from vlprompt.data.manifests import SourceOptions
from vlprompt.data.own import read_source
from vlprompt.data.tables import note, read_class_list, read_renames
from vlprompt.datasets.own_images import OwnImages

ROWS = [("café/a b.jpg", "café"), ("café/1.jpg", "café"), ("dog/1.jpg", "dog, big")]
HEIC = Path(__file__).parent / "fixtures/turned.heic"  # white with a dark top left corner, stored on its side
PETS = "file_name,label\na.jpg,cat\nb.jpg,dog\n"


@pytest.fixture(autouse=True)
def nothing_said_yet():
    note.cache_clear()


def make(names, texts=None):
    """Empty files, since the readers open no image, and text files."""
    for name, text in (dict.fromkeys(names.split(), "") | (texts or {})).items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)


def read(source, training=True, **options):
    """Each image's split, class and path, in order."""
    splits = read_source(Path(source), SourceOptions(**options), training=training)
    return [f"{split} {item.classname} {item.impath}" for split, items in splits._asdict().items() for item in items]


def read_table(text, **options):
    make("a.jpg b.jpg c.jpg", {"t.csv": text})
    return read("t.csv", **options)


def cats_and_dogs(form, **folders):
    return [
        f"{split} {label} {form.format(folder=folder, label=label, name=name)}"
        for split, folder in folders.items()
        for label, name in (("cat", "a"), ("dog", "b"))
    ]


@pytest.mark.parametrize(
    "folders",
    [
        {"train": "."},
        {"train": "d"},
        {"train": "Training"},
        {"train": "train", "val": "valid", "test": "test"},
        {"train": "data/train", "test": "data/eval"},
        {"train": "seg_train", "test": "seg_test"},
        {"train": "seg_train/seg_train", "test": "seg_test/seg_test"},
        {"train": "my-train", "val": "val2017", "test": "final_test"},
    ],
)
def test_split_folders(folders, capsys):
    expected = [row.replace("/./", "/") for row in cats_and_dogs("d/{folder}/{label}/{name}.jpg", **folders)]
    make(" ".join(row.split()[2] for row in expected))
    assert read("d") == expected
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize("classes", ["car train", "invalid valid", "dev prod test", "test_tube train_station"])
def test_a_class_may_be_named_like_a_split(classes):
    make(" ".join(f"d/{name}/a.jpg" for name in classes.split()))
    assert read("d") == [f"train {name} d/{name}/a.jpg" for name in classes.split()]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("metadata.csv", PETS),
        ("metadata.jsonl", '{"file_name": "a.jpg", "label": "cat"}\n\n{"label": ["dog"], "file_name": "b.jpg"}\n'),
        ("_classes.csv", "filename, cat, dog, name\na.jpg, 1, 0, 0\nb.jpg, 0, 1, 0\n"),
    ],
)
def test_hugging_faces_and_roboflows_folders(name, text, capsys):
    folders = {"train": "train", "val": "valid", "test": "test"}
    for folder in folders.values():
        make(f"d/{folder}/a.jpg d/{folder}/b.jpg", {f"d/{folder}/{name}": text})
    make("d/test/unlisted.jpg")
    assert read("d") == cats_and_dogs("d/{folder}/{name}.jpg", **folders)
    assert "d/test/unlisted.jpg: in no table" in capsys.readouterr().err
    assert read("d/test") == cats_and_dogs("d/{folder}/{name}.jpg", train="test")


def test_a_stray_cell_among_roboflows_marks():
    make("d/a.jpg d/b.jpg", {"d/_classes.csv": "filename,cat,dog\na.jpg,1,0\nb.jpg,0,?"})
    with pytest.raises(UserError, match="line 3, column dog"):
        read("d")


def test_a_flag_that_is_the_only_other_column_is_the_label():
    assert read_table("path,is_valid\na.jpg,0\nb.jpg,1") == ["train 0 a.jpg", "train 1 b.jpg"]


def test_metadata_above_the_split_folders():
    rows = "file_name,label\ntrain/a.jpg,cat\ntrain/b.jpg,dog\ntest/a.jpg,cat\ntest/b.jpg,dog"
    make("d/train/a.jpg d/train/b.jpg d/test/a.jpg d/test/b.jpg", {"d/metadata.csv": rows})
    assert read("d") == cats_and_dogs("d/{folder}/{name}.jpg", train="train", test="test")


def test_captions_are_not_taken_for_labels():
    make("d/a.jpg d/b.jpg", {"d/metadata.csv": PETS.replace("label", "text")})
    with pytest.raises(UserError, match="--label-column with one of: text"):
        read("d")
    assert read("d", label_column="text") == ["train cat d/a.jpg", "train dog d/b.jpg"]


def test_a_table_beside_class_folders(capsys):
    make("d/cat/a.jpg d/cat/c.jpg d/dog/b.jpg")
    by_folder = read("d")
    for heading, last in (("text", "x"), ("label", "0")):
        make("", {"d/metadata.csv": f"file_name,{heading}\ncat/a.jpg,0\ndog/b.jpg,1\ncat/c.jpg,{last}"})
        assert read("d") == by_folder
    assert "not from d/metadata.csv" in capsys.readouterr().err
    make("", {"d/metadata.csv": "file_name,label\ncat/a.jpg,in\ndog/b.jpg,in\ncat/c.jpg,out"})
    with pytest.raises(UserError, match="different classes"):
        read("d")
    assert read("d", label_column="label") == ["train in d/cat/a.jpg", "train in d/dog/b.jpg", "train out d/cat/c.jpg"]


def test_a_kaggle_competition(capsys):
    tables = {"d/train.csv": "image_id,label\na,cat\nb,dog", "d/test.csv": "image_id\na", "d/sample_submission.csv": ""}
    make("d/train_images/a.jpg d/train_images/b.png d/test_images/a.jpg", tables)
    expected = ["train cat d/train_images/a.jpg", "train dog d/train_images/b.png"]
    assert read("d") == read("d/train.csv") == expected
    said = capsys.readouterr().err
    assert all(name in said for name in ("test.csv", "test_images/a.jpg", "sample_submission.csv"))
    make("", {"d/labels.csv": "id,breed\na,cat\nb,dog"})
    with pytest.raises(UserError, match=r"any of d/labels.csv, d/train.csv"):
        read("d")
    with pytest.raises(UserError, match=r"any of d/test_images, d/train_images. Name one with --images"):
        read("d/labels.csv")
    assert read("d/labels.csv", image_folder="d/train_images")[1] == f"train dog {Path.cwd()}/d/train_images/b.png"
    make("d/train_images/b.jpg")
    with pytest.raises(UserError, match="b could be any of"):
        read("d/train.csv")


def test_coops_split_file():
    rows = {split: [[f"{split}/b.jpg", 0, "dog"], [f"{split}/a.jpg", 1, "cat"]] for split in ("train", "val", "test")}
    make(" ".join(f"d/2750/{row[0]}" for listed in rows.values() for row in listed))
    make("", {"d/split_zhou_Pets.json": json.dumps(rows)})
    expected = cats_and_dogs("d/2750/{folder}/{name}.jpg", train="train", val="val", test="test")
    assert read("d") == read("d/split_zhou_Pets.json") == expected
    for content, cause in (([1], "rows of"), ({"train": [["a.jpg", 0, "crane"], ["b.jpg", 1, "crane"]]}, "several")):
        make("", {"s.json": json.dumps(content)})
        with pytest.raises(UserError, match=cause):
            read("s.json")


@pytest.mark.parametrize(
    ("names", "cause"),
    [
        ("d/train/a.jpg d/test/b.jpg", "no labelled images"),
        ("d/train/a.jpg d/test/b.jpg d/extra/c.jpg", "no labelled images"),
        ("d/a.jpg", "no labelled images"),
        ("d/pets/cat/a.jpg d/pets/dog/b.jpg", "only the class pets"),
        ("d/train/cat/a.jpg d/train/dog/b.jpg d/bird/c.jpg", "images in bird beside"),
        ("d/train/cat/a.jpg d/test/dog/b.jpg", "no training images of dog"),
    ],
)
def test_folders_that_are_refused(names, cause):
    make(names)
    with pytest.raises(UserError, match=cause):
        read("d")


def test_scoring_needs_no_training_images_and_no_second_class():
    make("d/test/cat/a.jpg", {"t.csv": "path,label,split\nd/test/cat/a.jpg,cat,test"})
    assert read("d", training=False) == read("t.csv", training=False) == ["test cat d/test/cat/a.jpg"]


def test_every_file_is_read_or_named(capsys):
    make("d/seg_train/cat/a.HIF d/seg_train/dog/b.heic d/seg_test/cat/c.jpg elsewhere/d.jpg d/seg_train/cat/._a.jpg")
    left_out = "d/seg_pred/e.jpg d/seg_train/loose.jpg d/seg_train/cat/raw.CR3 d/seg_train/bird/clip.mov"
    make(left_out + "".join(f" d/seg_train/cat/{i}.txt" for i in range(9)))
    Path("d/seg_train/dog/more").symlink_to(Path("elsewhere").absolute())
    Path("d/seg_train/dog/up").symlink_to("..")
    names = ["seg_train/cat/a.HIF", "seg_train/dog/b.heic", "seg_train/dog/more/d.jpg", "seg_test/cat/c.jpg"]
    assert [row.split()[2] for row in read("d")] == [f"d/{name}" for name in names]
    said = capsys.readouterr().err
    assert [name for name in (*left_out.split(), "dog/up", "bird in") if name not in said] == []


def test_paths_and_globs_to_label(capsys):
    make("p/a.HEIC p/b.jpg p/raw.CR3 p/sub/c.png elsewhere/d.jpg [x]/e.jpg scan")
    Path("p/link").symlink_to("../elsewhere")
    faults, everything = [], ["p/a.HEIC", "p/b.jpg", "p/link/d.jpg", "p/sub/c.png"]
    for pattern in ("p", "p/*", "p/**"):
        assert list(map(str, expand([pattern], faults.append))) == everything
        assert "p/raw.CR3" in capsys.readouterr().err
    found = expand(["p/*.HEIC", "[x]", "scan", "p/*.CR3", "gone.jpg"], faults.append)
    assert list(map(str, found)) == ["p/a.HEIC", "[x]/e.jpg", "scan"]
    assert faults == ["There are no images at p/*.CR3.", "There are no images at gone.jpg."]


def test_heic_is_read_upright():
    expected = np.full((40, 60, 3), 255)
    expected[:20, :20] = 90
    with opened(str(HEIC)) as image:
        assert np.abs(np.asarray(as_seen(image)) - expected).max() <= 2


def test_all_unreadable_images_are_named_at_once():
    good = [str(write_image(Path("good.jpg"), size=(200, 200))), str(HEIC)]
    check_readable(good)
    make("empty.jpg", {"page.jpg": "<html>"})
    Path("cut.jpg").write_bytes(Path("good.jpg").read_bytes()[:-2000])
    Path("cut.heic").write_bytes(HEIC.read_bytes()[:-50])
    write_image(Path("thin.png"), size=(1, 600))
    bad = ["empty.jpg", "page.jpg", "cut.jpg", "cut.heic", "thin.png", "gone.jpg"]
    with pytest.raises(UserError, match="Cannot read 6 of") as caught:
        check_readable([*bad[:3], *good, *bad[3:]])
    assert [name for name in [*good, *bad] if name in str(caught.value)] == bad


TABLES = {
    "clean": "path,label\n{}",
    "no heading": "{}",
    "title and empty rows": "My images, 2026\n\nFile Name,Class\n,\n{}\n\n,\n",
}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("separator", ",;\t")
@pytest.mark.parametrize("form", TABLES)
def test_tables_as_spreadsheets_save_them(form, separator, encoding):
    csv.writer(body := io.StringIO(), delimiter=separator).writerows((p.replace("/", "\\"), f" {c}") for p, c in ROWS)
    Path("t.csv").write_text(TABLES[form].replace(",", separator).format(body.getvalue()), encoding, newline="")
    for path, _ in ROWS:
        write_image(Path(path))
    assert [(item.impath, item.classname) for item in read_source(Path("t.csv")).train] == sorted(ROWS)


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("path,label\n./a.jpg,cat\n./b.jpg,dog", "c.jpg: not listed"),
        ("path,label\n./a.jpg,cat\nB.JPG,dog", ""),
        ("path,label\na,cat\nb.jpg,dog", ""),
        ("cat,a.jpg\ndog,b.jpg\ndog,b.jpg", "repeat another: 1"),
        ("Pets\nBild;Tier\na.jpg;cat\n# later\nb.jpg;dog", "lines 1, 2, 4 of"),
        ("Pets, 2026\nID,Breed\na,cat\nb,dog", "line 1 of"),
        (",id,photo,animal\n0,7,a.jpg,cat\n1,8,b.jpg,dog", "t.csv: number 1, id."),
        ("path,label,name\na.jpg,0,cat\nb.jpg,1,dog", "t.csv: label."),
        ("name,label,fold\na.jpg,cat,0\nb.jpg,dog,1", "t.csv: fold."),
        ("image,mask,label,dataset\na.jpg,x.png,cat,mine\nb.jpg,y.png,dog,web", "t.csv: mask, dataset."),
        ("Image,list\nBild,Tier\na.jpg,cat\nb.jpg,dog", "lines 1, 2 of"),
        ("image_id,cat,dog\na,1.0,0.0\nb,0.0,1.0", ""),
    ],
)
def test_every_row_is_read_and_what_is_not_used_is_named(text, said, capsys):
    assert read_table(text) == ["train cat a.jpg", "train dog b.jpg"]
    assert said in capsys.readouterr().err


@pytest.mark.parametrize(
    ("heading", "kept", "held", "split"),
    [("data set", "train", "test", "test"), ("is_valid", "False", "True", "val"), ("Split", "Training", "DEV", "val")],
)
def test_split_columns(heading, kept, held, split):
    rows = read_table(f"filepaths,labels,{heading}\na.jpg,cat,{kept}\nb.jpg,dog,{kept}\nc.jpg,cat,{held}")
    assert rows == ["train cat a.jpg", "train dog b.jpg", f"{split} cat c.jpg"]


@pytest.mark.parametrize(
    ("labels", "classes"),
    [
        (["1", "1.0", "2"], ["1", "1", "2"]),
        (["1.0", "2.0", "10.0"], ["1.0", "10.0", "2.0"]),
        (["1.1", "1.10", "01"], ["01", "1.1", "1.10"]),
        (["dog", '"dog, big"', "None"], ["dog", "dog, big", "None"]),
        (["Cat", "cat", "b"], ["b", "Cat", "Cat"]),
    ],
)
def test_which_labels_are_one_class(labels, classes):
    read_table("path,label\na.jpg,{}\nb.jpg,{}\nc.jpg,{}".format(*labels))
    assert [item.classname for item in read_source(Path("t.csv")).train] == classes


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("a.jpg,cat,3\nb.jpg,dog,4", "Head exactly one"),
        ("path,animal,colour\na.jpg,cat,red\nb.jpg,dog,red", "--label-column with one of: animal, colour"),
        ("path,label,class\na.jpg,cat,x\nb.jpg,dog,x", "--label-column with one of: label, class"),
        ("nr,animal\na,cat\nb,dog", "--path-column with one of: nr, animal"),
        ("path,label\na.jpg,cat\nb.jpg,", "line 3: a row needs both"),
        ("path,label\na.jpg,cat\nb.jpg,dog, big", "line 3 has more cells"),
        ("path,label\nx,cat\na.jpg,cat\nd.jpg,dog", "lines 2, 4: there is no image x, d.jpg"),
        ("path,label\na.jpg,cat\nb.jpg,dog\na.jpg,dog", "twice"),
        ("path,label\na.jpg,Cat\nb.jpg,cat", "at least 2"),
        ('path,labels\na.jpg,cat\nb.jpg,dog\nc.jpg,cat;bird\nc.jpg,"dog,cat"', "lines 4, 5: an image has several"),
        ("filename,cat,dog\na.jpg,1,1\nb.jpg,0,0", "line 2: an image has several.*line 3: a row needs both"),
        ("path,label\na.jpg,cat\nb.jpg,#N/A\nc.jpg,NA", "line 3: #N/A marks a missing.*line 4: NA marks"),
        ("path,label,split\na.jpg,cat,train\nb.jpg,dog,later", "line 3: the split must be"),
        ("path,label,split\na.jpg,cat,train\nb.jpg,dog,test", "no training images of dog"),
        ("path,split\na.jpg,train\nb.jpg,test", "no column of labels"),
        ("path,label,notes\na.jpg,,dark\nb.jpg,,blurred", "no column of labels"),
        ("", "names no image"),
    ],
)
def test_ambiguous_tables_are_refused(text, cause):
    with pytest.raises(UserError, match=cause):
        read_table(text)


def test_flags_name_the_columns_and_the_folder():
    make("x/a.jpg x/b.jpg x/c.jpg", {"t/t.csv": "nr,label,Tier Art,use\na,0,cat,train\nb,0,dog,train\nc,1,cat,test"})
    parser = argparse.ArgumentParser()
    for flags, options in SOURCE_FLAGS:
        parser.add_argument(*flags, **options)
    assert source_settings(parser.parse_args([])) == {}
    words = ["--path-column", "nr", "--label-column", "tier art", "--split-column", "use", "--images", "x"]
    settings = {key.removeprefix("DATASET."): text for key, text in source_settings(parser.parse_args(words)).items()}
    dataset = OwnImages(CfgNode({"SEED": 1, "DATASET": {"SOURCE": "t/t.csv", "ROOT": "", "NUM_SHOTS": -1, **settings}}))
    assert (dataset.classnames, [item.impath for item in dataset.test]) == (["cat", "dog"], [f"{Path.cwd()}/x/c.jpg"])
    with pytest.raises(UserError, match=r"no label column 'kind'.*label, Tier Art, use"):
        read("t/t.csv", path_column="nr", label_column="kind")
    with pytest.raises(UserError, match="go with a table"):
        read("x", label_column="kind")


def test_a_file_name_is_found_however_its_accents_are_stored():
    make(unicodedata.normalize("NFD", "é/é.jpg é/ü.jpg"), {"t.csv": "id,label\né/é,cat\né/ü.jpg,dog"})
    assert read("t.csv") == [unicodedata.normalize("NFD", row) for row in ("train cat é/é.jpg", "train dog é/ü.jpg")]


@pytest.mark.parametrize(
    "text", ["café\ndog, big", 'Class\r\n café \r\n\r\n"dog, big"\r\n', "My list;\n;\nlabel;\ncafé;\ndog, big;\n"]
)
def test_class_lists(text):
    Path("classes.txt").write_text(text, "utf-16")
    assert read_class_list(Path("classes.txt")) == ["café", "dog, big"]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("c.json", '["cat", "dog"]'),
        ("c.txt", "cat, dog\n"),
        ("c.csv", "id,species\n0,cat\n1,dog\n"),
        ("c.csv", "0;cat\n1;dog\n"),
        ("c.csv", "Pets\nid,class name\n0,cat\n1,dog\n"),
    ],
)
def test_other_forms_of_a_class_list(name, text):
    make("", {name: text})
    assert class_names([name]) == ["cat", "dog"]


@pytest.mark.parametrize("names", [["bottle", "label"], ["tench, Tinca tinca", "goldfish, Carassius auratus"]])
def test_names_that_look_like_a_heading_or_like_columns(names):
    make("", {"c.txt": "\n".join(["class", *names]), "plain.txt": "\n".join([names[0], "a, b"])})
    assert class_names(["c.txt"]) == names
    assert class_names(["plain.txt"]) == [names[0], "a, b"]


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("c.txt", "bottle\nlabel\ncap\n", "is 'label' a class or a heading"),
        ("c.txt", "bottle\ncap\n\nlabel\nbox\n", "is 'label' a class or a heading"),
        ("c.csv", 'class\n"sea\nhorse"\n12" record\n', "line 2: a quote is not closed"),
        ("c.csv", "animal,legs\ncat,4\nhen,2", "several columns"),
        ("c.csv", "id,name\n0,dog, big\n1,cat", "line 2 has more cells"),
        ("c.csv", "id,name\n0,\n1,cat", "a row with no name"),
        ("c.csv", "id,name\n", "names no class"),
        ("c.txt", "cat\nCat", "at least 2"),
        ("c.json", '{"0": "cat"}', "list of names"),
        ("other.json", "", "no file c.json"),
    ],
)
def test_doubtful_class_lists_are_refused(name, text, cause):
    make("", {name: text})
    with pytest.raises(UserError, match=cause):
        class_names([name.replace("other", "c")])


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("n.csv", "Names\nLabel;Name\nng_03;a scratch\n\n"),
        ("n.csv", "note,name,label\nrare,a scratch,NG_03\n"),
        ("n.json", '{"NG_03": "a scratch"}'),
    ],
)
def test_renames(name, text):
    make("", {name: text})
    assert read_renames(Path(name), ["NG_03", "OK"]) == {"NG_03": "a scratch"}


def test_renames_may_cover_more_classes_than_there_are(capsys):
    make("", {"n.csv": "label,name\n1,rose\n2,tulip\n3,daisy"})
    assert read_renames(Path("n.csv"), ["1", "2"]) == {"1": "rose", "2": "tulip"}
    assert "Leaving out 3 in n.csv" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("NG_3,a scratch\nOK,fine\n", "line 1: there is no class 'NG_3'"),
        ("label,name\nNG_03,a scratched, dented part\n", "line 2 has more cells"),
        ("NG_03,a scratched, dented part\nOK,fine", "exactly one name"),
        ("label,name\n", "renames nothing"),
    ],
)
def test_doubtful_renames_are_refused(text, cause):
    make("", {"n.csv": text})
    with pytest.raises(UserError, match=cause):
        read_renames(Path("n.csv"), ["NG_03", "OK"])
