"""
Whether the shared code still computes what the release did, asked of a tiny built-in model and image.

Source text cannot tell an upgrade that keeps the mathematics from an edit that changes it. So each part of the code
has a probe, whose outputs are reduced to a few numbers and compared with those in `behaviour.json`.
"""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import cache, partial
from importlib import resources

import numpy as np
import open_clip
import torch
from torch import Tensor

from vlprompt import files
from vlprompt.classes import Classes
from vlprompt.data.transforms import RANDOM_STEPS, View
from vlprompt.devices import seeded
from vlprompt.model.backbone import CPU, Backbone
from vlprompt.model.catalog import Entry
from vlprompt.model.prompts import QKV, Prompts

Probe = Callable[[], Iterable[Tensor]]
IMAGE = str(resources.files("vlprompt.model").joinpath("probe.png"))  # turned by EXIF, and partly transparent
CLASSES = Classes(("sea_lake", "sea", "oak tree", "C++"), "a photo of the {}.")
WIDTH, SIDE = 16, 24
TOLERANCE = 5e-5  # of an output's norm. Rounding moves it by about 1e-6.


def deviations(probes: Mapping[str, Probe]) -> dict[str, str]:
    """A hash of each part that does not behave as released."""
    return {name: found for name, probe in probes.items() if (found := _deviation(name, probe))}


def for_features(steps: Iterable[str] = ()) -> dict[str, Probe]:
    """The probes of all that decides features, given the steps of the images' transform."""
    return {"images": _images, "towers": _towers} | {step: AUGMENTATIONS[step] for step in RANDOM_STEPS & set(steps)}


@cache
def _deviation(name: str, probe: Probe) -> str:
    found = measure(probe)
    released = np.array(json.loads(resources.files("vlprompt.model").joinpath("behaviour.json").read_bytes())[name])
    if found.shape == released.shape and (abs(found - released) <= TOLERANCE * released[:, :1]).all():
        return ""
    return files.digest([f"{value:.3e}" for value in found.flat])[:8]


def measure(probe: Probe) -> np.ndarray:
    """For each of the probe's outputs, its norm and two fixed projections."""
    with seeded(CPU, "probe"), torch.enable_grad():
        outputs = [output.detach().flatten().double().numpy() for output in probe()]
    return np.array([[np.linalg.norm(x), *(noise(2, len(x)).double().numpy() @ x)] for x in outputs])


def noise(*shape: int) -> Tensor:
    """NumPy promises that its older generator never changes."""
    return torch.from_numpy(np.random.RandomState(sum(shape)).uniform(-1, 1, shape)).float()


@cache
def tiny_backbone() -> Backbone:
    vision = {"image_size": SIDE, "patch_size": 8, "layers": 3, "width": WIDTH, "head_width": 8}
    model = open_clip.CLIP(512, vision, {"layers": 3, "width": WIDTH, "heads": 2}, quick_gelu=True)
    generator = np.random.RandomState(0)
    for name, parameter in sorted(model.state_dict().items()):
        middle = 4 if name == "logit_scale" else 1 if parameter.dim() == 1 and name.endswith("weight") else 0
        parameter.copy_(torch.as_tensor(middle + generator.uniform(-0.3, 0.3, parameter.shape)))
    preprocessing = {"mean": (0.4, 0.5, 0.6), "std": (0.3, 0.2, 0.4), "interpolation": "bicubic"}
    open_clip.set_model_preprocess_cfg(model, {"size": SIDE, "resize_mode": "shortest", **preprocessing})
    return Backbone(Entry("probe", "ViT-B-32"), model)


def _images() -> Iterator[Tensor]:
    plain = tiny_backbone().transform(photos=False)
    for transform in (plain, replace(plain, photos=True), plain.augmented(["normalize"], plain.scale)):
        yield transform.normalize(transform.load(View(IMAGE))[None], CPU)


def _augmented(step: str, count: int) -> Iterator[Tensor]:
    transform = tiny_backbone().transform(photos=False).augmented([step], (0.2, 0.9))
    yield torch.stack([transform.load(View(IMAGE, seed)) for seed in range(count)]) - 128.0


AUGMENTATIONS: dict[str, Probe] = {step: partial(_augmented, step, 64) for step in RANDOM_STEPS}


def _towers() -> Iterator[Tensor]:
    clip, images = tiny_backbone(), noise(2, 3, SIDE, SIDE)
    text = clip.tokenizer(CLASSES, [[range(2), name, "."] for name in CLASSES.words])
    prompts = Prompts(noise(2, WIDTH), [QKV(*noise(3, 2, WIDTH))])
    yield from (clip.encode_images(images), clip.image(images, prompts), clip.image.read(clip.image.plain(images)))
    yield from (clip.text(text, prompts), clip.text(text, Prompts(noise(2, 2, WIDTH))))
    yield clip.text.read(text, clip.text.plain(text, inputs=prompts.input))
    for normalize_each in (True, False):
        yield clip.encode_ensembles(CLASSES.fill(["{}", "art of a {}."]), normalize_each)
