"""Many classes and many templates."""

import os
import random
import tempfile
from collections.abc import Iterator
from typing import Any

import numpy as np
from open_clip import IMAGENET_CLASSNAMES

from benchmarks.measure import Timing, backbone, in_a_new_process, step_of, timed, trainer_on
from vlprompt.classes import Classes
from vlprompt.data.sentences import named_templates
from vlprompt.data.wordnet import first_lemma, wnids
from vlprompt.model.contrast import LocalContrast
from vlprompt.model.ensemble import ensemble
from vlprompt.model.tree import plant


def names_21k(count: int) -> list[str]:
    return [first_lemma(wnid) for wnid in random.Random(0).sample(wnids("imagenet22k"), count)]


def _exact_step(classes: int) -> Timing:
    clip = backbone()
    batch = 4 if clip.device.type == "cpu" else 128
    return timed(step_of(trainer_on(clip, "RPP", names_21k(classes)), batch))


def exact_loss() -> Iterator[dict[str, Any]]:
    """An RPP step over every class, at batch 4 on a CPU and 128 on a GPU; and what sampling 1,000 costs a step."""
    for classes in (100, 1000, 10450, 21841):
        seconds, peak = in_a_new_process(_exact_step, classes)
        yield {"Classes": classes, "Step s": seconds, "ms a class": 1000 * seconds / classes, "Peak GB": peak}
    clip = backbone()
    model = trainer_on(clip, "RPP", names_21k(21841)).model
    text = model.tokenize(model.classes)

    def choose() -> None:
        sample = LocalContrast(1000, 10).draw(np.arange(128), 21841, seed=0)
        assert sample is not None
        plant(text.select(sample.class_ids), 4, clip.text.budget.chunk, clip.device, clip.text.dtype)

    print(f"Drawing 1,000 of 21,841 classes and building their tree takes {1000 * timed(choose, 1).seconds:.1f} ms.")


def templates() -> Iterator[dict[str, Any]]:
    """
    80 templates with an empty cache, scaled to 1,000 classes. Ours are encoded 128 classes at a time, so every fourth
    class is timed; padded sentences all cost the same, so 200 are.
    """
    clip, classes = backbone(), Classes(tuple(IMAGENET_CLASSNAMES[::4]))
    sentences = classes.fill(named_templates("clip80", classes))
    clip.key = "random weights"
    with tempfile.TemporaryDirectory() as os.environ["VLPROMPT_CACHE"]:
        ours = timed(lambda: ensemble(clip, sentences), budget=0)
    tokens = clip.tokenizer.stock([own[0] for own in sentences[:200]]).to(clip.device)
    padded = timed(lambda: [clip.model.encode_text(part) for part in tokens.split(50)]).seconds * 80_000 / 200
    seconds = 4 * ours.seconds
    yield {"Ours s, scaled": seconds, "Padded s, scaled": padded, "x": padded / seconds, "Peak GB": ours.peak_gb}
