"""FGVC-Aircraft (Maji et al., 2013): 100 variants, with its authors' own split."""

from vlprompt.data.base import DatasetBase, Datum, Splits
from vlprompt.data.sources import Part, Source, mirror
from vlprompt.data.tables import read_lines
from vlprompt.errors import UserError
from vlprompt.registry import DATASET_REGISTRY

URL = "https://www.robots.ox.ac.uk/~vgg/data/fgvc-aircraft/archives/fgvc-aircraft-2013b.tar.gz"
CHECKSUM = "sha256:e4e323d410e29f0370c81eabdcbb0e2b813acea1de22891b70b58ff41bfc9834"


@DATASET_REGISTRY.register()
class FGVCAircraft(DatasetBase):
    key = "fgvc_aircraft"
    folder = "fgvc_aircraft"
    images = "images"
    template = "a photo of a {}, a type of aircraft."
    photos = False

    gigabytes = 2.8
    parts = (Part("", (Source(URL, CHECKSUM), mirror("fgvc_aircraft")), marker="variants.txt"),)

    def layout(self) -> str:
        return f"{super().layout()}, with variants.txt and images_variant_{{train,val,test}}.txt beside that folder"

    def read(self) -> Splits:
        variants = self.directory / "variants.txt"
        lists = [self.directory / f"images_variant_{split}.txt" for split in Splits._fields]
        self.require(self.image_dir, variants, *lists)
        labels = {name: label for label, name in enumerate(read_lines(variants))}

        def datum(line: str) -> Datum:
            image, _, name = line.partition(" ")
            if name not in labels:
                raise UserError(f"{variants} lacks {name!r}, the variant of image {image}.")
            return Datum(f"{self.image_dir}/{image}.jpg", labels[name], classname=name)

        return Splits(*([datum(line) for line in read_lines(path)] for path in lists))
