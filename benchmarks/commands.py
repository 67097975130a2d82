"""Whole commands, each from a cold process. These need ViT-B/16's real weights."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from benchmarks.measure import random_images, timed, unit_vectors
from vlprompt import build_trainer
from vlprompt.data.base import BENCHMARKS
from vlprompt.engine import scoring
from vlprompt.engine.settings import resolve

CLASSES, TEST_IMAGES = 10, 8100  # EuroSAT's


def command(*words: object, budget: float = 0) -> float:
    line = [sys.executable, "-m", "vlprompt", *map(str, words)]
    return timed(lambda: subprocess.run(line, check=True, stdout=subprocess.DEVNULL), budget).seconds


def commands() -> Iterator[dict[str, Any]]:
    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder)
        os.environ["VLPROMPT_CACHE"] = str(root / "cache")
        image = _eurosat_sized(root / "eurosat")
        given = {"TRAINER.NAME": "CoOp", "DATASET.NAME": "eurosat", "DATASET.ROOT": folder}
        trainer = build_trainer(resolve([(given, "")]))
        tower, images = trainer.frozen_features(), scoring.ImageSet(trainer.dataset)
        tower.encode = lambda pixels: unit_vectors(len(pixels), trainer.model.clip.width)  # stand-ins fill the cache
        tower.of(images.items)
        pixels = random_images(25).to(trainer.model.clip.image.dtype)
        plain = timed(lambda: trainer.model.clip.model.encode_image(pixels)).seconds * TEST_IMAGES / 25
        ours = timed(lambda: scoring.model_outputs(trainer, images)).seconds
        yield {"Command": f"Scoring 8,100 cached images, in process: {plain / ours:,.0f}x (extrapolated)", "s": ours}

        run = ["run", "fewshot", "--trainer", "CoOp", "--dataset", "eurosat", "--root", root, "--output", root / "out"]
        command(*run, "OPTIM.MAX_EPOCH", 1, "TEST.NO_TEST", True, "--shots", 1)
        yield {"Command": "run: the same scoring, whole", "s": command(*run, "OPTIM.MAX_EPOCH", 1, "--shots", 1)}
        (done,) = root.glob("out/**/seed1")
        yield {"Command": "predict, one image", "s": command("predict", done / "prompts.safetensors", image)}
        _copy_run(done, root / "many", 1000)
        yield {"Command": "report, 1,000 runs", "s": command("report", root / "many", budget=2)}
        yield {"Command": "--help", "s": command("--help", budget=1)}


def _eurosat_sized(folder: Path) -> Path:
    (folder / "2750").mkdir(parents=True)
    image = folder / "image.jpg"
    Image.fromarray(np.random.default_rng(0).integers(0, 255, (64, 64, 3), np.uint8)).save(image)
    counts = {"train": 13500, "val": 5400, "test": TEST_IMAGES}
    rows = {
        split: [[f"{split}{i}.jpg", i % CLASSES, f"land {i % CLASSES}"] for i in range(n)]
        for split, n in counts.items()
    }
    for name, _, _ in (row for own in rows.values() for row in own):
        os.link(image, folder / "2750" / str(name))
    (folder / "split_zhou_EuroSAT.json").write_text(json.dumps(rows))
    return image


def _copy_run(done: Path, output: Path, count: int) -> None:
    """As many training images as the benchmarks have on average, since they are most of the file."""
    results = json.loads((done / "results.json").read_text())
    results["train_images"] = [f"some_class_folder/image_{i:06}.jpg" for i in range(3200)]
    for i in range(count):
        own = {
            "dataset": BENCHMARKS[i % 11],
            "shots": 2 ** (i // 11 % 5),
            "seed": i // 55 % 3,
            "trainer": f"T{i // 165}",
        }
        folder = output / "fewshot/{dataset}/shots_{shots}/{trainer}/default/seed{seed}".format(**own)
        shutil.copytree(done, folder, ignore=shutil.ignore_patterns("eval", "tensorboard"))
        (folder / "results.json").write_text(json.dumps(results | own))
