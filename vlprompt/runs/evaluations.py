"""The file in `eval/` that each scored set of images leaves."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from yacs.config import CfgNode

from vlprompt import files
from vlprompt.evaluate import metrics
from vlprompt.evaluate.classifier import MethodClassifier, zero_shot
from vlprompt.evaluate.scoring import ImageSet, classify, predict
from vlprompt.model.method import Method
from vlprompt.storage import tensor_file
from vlprompt.storage.folder import RunFolder
from vlprompt.world import get_world


@dataclass
class Evaluations:
    """
    model: called only if something must be computed.
    digest: covers all that the model's scores depend on; `earlier_digest` is the same in format 1.
    """

    cfg: CfgNode
    folder: RunFolder
    model: Callable[[], Method]
    digest: str
    earlier_digest: str = ""
    suffix: str = ""

    def stored(self, images: ImageSet) -> dict[str, Any] | None:
        """The set's file, if it is of these images and this model."""
        found = files.read_record(self.folder.evaluations / f"{images.name}{self.suffix}.json")
        if found and found["format_version"] == 1:
            return found if self.earlier_digest and found["inputs"] == self._format_1(images) else None
        return found if found and found["inputs"] == files.digest(images.digest, self.digest) else None

    def of(self, images: ImageSet) -> dict[str, Any]:
        """Computes only what the set's file lacks."""
        cfg, dataset, world = self.cfg, images.dataset, get_world(self.cfg.DEVICE)
        name, keep = images.name + self.suffix, cfg.TEST.SAVE_OUTPUTS
        path, outputs_path = (self.folder.evaluations / f"{name}.{suffix}" for suffix in ("json", "safetensors"))
        stored, has_outputs = world.on_writer(lambda: (self.stored(images), outputs_path.exists()))
        score = {**(stored or {}), "inputs": files.digest(images.digest, self.digest)}
        wants_zero_shot = cfg.TEST.ZERO_SHOT and "zero_shot" not in score
        plain = zero_shot(cfg, dataset.classes, photos=dataset.photos) if wants_zero_shot else None
        if not stored or (keep and not has_outputs):
            began = time.monotonic()
            classifier = MethodClassifier(cfg, self.model(), dataset.classes, photos=dataset.photos)
            if plain:
                classifier.features.share_images_with(plain.features)
            outputs = classify(classifier, images, world, keep=keep)
            predictions = outputs.pop("predictions").tolist()
            seconds = time.monotonic() - began - (plain.features.seconds_following if plain else 0)
            score |= {"name": name, "subset": images.is_subset, "seconds": seconds}
            score |= metrics.summary(images.labels, predictions, dataset.num_classes)
            score |= {"classnames": dataset.given_names, "labels": images.labels, "predictions": predictions}
            if world.is_writer:
                outputs_path.unlink(missing_ok=True)
            if world.is_writer and keep:
                if classifier.head.features is not None:
                    outputs["class_features"] = classifier.head.features
                paths = [dataset.relative(item) for item in images.items]
                tensor_file.write(outputs_path, outputs, {"images": paths, "labels": images.labels})
        if plain:
            score["zero_shot"] = metrics.accuracy(images.labels, predict(plain, images, world))
        if world.is_writer and score != stored:
            files.write_json(path, score)
        return score

    def _format_1(self, images: ImageSet) -> str:
        """Format 1 knew images by their paths and times."""
        stats = [(str(Path(item.impath).absolute()), Path(item.impath).stat()) for item in images.items]
        stamps = [(path, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for path, stat in stats]
        return files.digest(
            files.digest([*zip(stamps, images.labels, strict=True)], images.dataset.classes), self.earlier_digest
        )
