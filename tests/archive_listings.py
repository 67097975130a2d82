"""
What the datasets' archives hold, as their documentation and public listings show: every kind of entry, and a few of
each. The mirror's zips are known only to unpack to the folders of CoOp's DATASETS.md, with the split files.
"""

import io
import tarfile
import zipfile


def tarred(members, mode="w:gz"):
    with tarfile.open(fileobj=(stream := io.BytesIO()), mode=mode) as tar:
        for name, content in members.items():
            info = tarfile.TarInfo(name)
            info.size, info.mode = len(content), 0o444
            tar.addfile(info, io.BytesIO(content))
    return stream.getvalue()


def plain_tar(members):
    return tarred(members, "w")


def zipped(members):
    with zipfile.ZipFile(stream := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return stream.getvalue()


def under(folder, names, content=b"other"):
    return {f"{folder}/{name}".lstrip("/"): content for name in names.split()}


AIRCRAFT_LISTS = "variants.txt families.txt manufacturers.txt images_box.txt " + " ".join(
    f"images_{kind}{split}.txt"
    for kind in ("", "variant_", "family_", "manufacturer_")
    for split in ("train", "val", "test")
)

# What a dataset's folder must hold afterwards, under its `images`.
IMAGES = {
    "caltech101": "accordion/image_0001.jpg Faces/image_0001.jpg Faces_easy/image_0001.jpg BACKGROUND_Google/tmp",
    "oxford_pets": "Abyssinian_1.jpg Abyssinian_100.mat yorkshire_terrier_99.jpg",
    "stanford_cars": "cars_train/00001.jpg cars_test/00001.jpg",
    "oxford_flowers": "image_00001.jpg image_08189.jpg",
    "food101": "apple_pie/1005649.jpg waffles/1005755.jpg",
    "fgvc_aircraft": "0034309.jpg",
    "sun397": "ClassName.txt a/abbey/sun_a.jpg a/apse/indoor/sun_b.jpg y/yard/sun_c.jpg",
    "dtd": "banded/banded_0002.jpg waffled/.directory zigzagged/zigzagged_0001.jpg",
    "eurosat": "AnnualCrop/AnnualCrop_1.jpg SeaLake/SeaLake_1.jpg",
    "ucf101": "Apply_Eye_Makeup/v_ApplyEyeMakeup_g01_c01.jpg Yo_Yo/v_YoYo_g01_c01.jpg",
    "imagenetv2": "0/a.jpeg 999/b.jpeg",
    "imagenet_sketch": "n01440764/sketch_0.JPEG n15075141/sketch_0.JPEG",
    "imagenet_a": "README.txt n01498041/0.000116_digital.jpg",
    "imagenet_r": "README.txt n01443537/art_0.jpg",
}


def images(name, folder):
    return under(folder, IMAGES[name], b"image")


CALTECH = {
    "caltech-101/Annotations.tar": plain_tar(
        under("Annotations", "accordion/annotation_0001.mat Faces_2/annotation_0001.mat Faces_3/annotation_0001.mat")
    ),
    "caltech-101/101_ObjectCategories.tar.gz": tarred(images("caltech101", "101_ObjectCategories")),
    "caltech-101/show_annotation.m": b"other",
    **under("__MACOSX/caltech-101", "._101_ObjectCategories.tar.gz ._Annotations.tar ._show_annotation.m"),
    "__MACOSX/._caltech-101": b"other",
}

# The authors' own archives: how each is packed, its image folder, and what else it holds.
ORIGINALS = {
    "oxford_pets": (tarred, "images", {}),
    "oxford_flowers": (tarred, "jpg", {}),
    "food101": (
        tarred,
        "food-101/images",
        under("food-101", "README.txt license_agreement.txt meta/classes.txt meta/train.json meta/test.txt"),
    ),
    "fgvc_aircraft": (
        tarred,
        "fgvc-aircraft-2013b/data/images",
        under("fgvc-aircraft-2013b/data", AIRCRAFT_LISTS)
        | under("fgvc-aircraft-2013b", "README.html README.md evaluation.m vl_argparse.m"),
    ),
    "dtd": (tarred, "dtd/images", under("dtd", "imdb/imdb.mat labels/test1.txt labels/labels_joint_anno.txt")),
    "eurosat": (zipped, "2750", {}),
    "ucf101": (zipped, "UCF-101-midframes", {}),
    "imagenetv2": (plain_tar, "imagenetv2-matched-frequency-format-val", {}),  # though its name ends in .tar.gz
    "imagenet_sketch": (zipped, "sketch", {}),
    "imagenet_a": (plain_tar, "imagenet-a", {}),
    "imagenet_r": (plain_tar, "imagenet-r", {}),
}

BESIDE_THE_IMAGES = {
    "oxford_pets": "annotations/trainval.txt annotations/trimaps/Abyssinian_1.png annotations/xmls/Abyssinian_1.xml",
    "stanford_cars": "cars_test_annos_withlabels.mat devkit/cars_meta.mat devkit/cars_train_annos.mat",
    "oxford_flowers": "cat_to_name.json imagelabels.mat",
    "food101": "README.txt license_agreement.txt meta/classes.txt",
    "fgvc_aircraft": AIRCRAFT_LISTS,
    "sun397": "ClassName.txt Training_01.txt Testing_01.txt",
    "dtd": "imdb/imdb.mat labels/test1.txt",
    **dict.fromkeys(("imagenetv2", "imagenet_sketch", "imagenet_a", "imagenet_r"), "classnames.txt"),
}


def original(name):
    if name == "caltech101":
        return zipped(CALTECH)
    pack, folder, others = ORIGINALS[name]
    return pack(others | images(name, folder))


def mirrored(cls, split):
    members = under(cls.folder, f"{BESIDE_THE_IMAGES.get(cls.key, '')} split_fewshot/shot_16-seed_1.pkl")
    members |= images(cls.key, f"{cls.folder}/{cls.images}".rstrip("/"))
    if hasattr(cls, "split"):
        members[f"{cls.folder}/{cls.split}"] = split
    return zipped(members)
