"""Ours beside the padded forward, and the same cut to the longest sentence, on ImageNet's class names."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from open_clip import IMAGENET_CLASSNAMES
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.measure import backbone, in_a_new_process, random_images, step_of, timed, trainer_on
from vlprompt.model import products
from vlprompt.model.backbone import Backbone
from vlprompt.model.method import Head
from vlprompt.model.plain import plain_backbone

Work = Callable[[], object]
PHRASE = {"CTX_INIT": "a photo of a"}


def text_tower(clip: Backbone, classes: int, prompts: int) -> Work:
    model = trainer_on(clip, "CoOp", IMAGENET_CLASSNAMES[:classes], N_CTX=prompts).model
    text = model.tokenize(model.classes)
    return lambda: model.class_features(text)[:, 0].sum().backward()


def step(clip: Backbone, name: str, classes: int, batch: int, cached: bool = False, **own: Any) -> Work:
    return step_of(trainer_on(clip, name, IMAGENET_CLASSNAMES[:classes], **own), batch, cached=cached)


def cocoop_evaluation(clip: Backbone) -> Work:
    model, images = trainer_on(clip, "CoCoOp", IMAGENET_CLASSNAMES[:100], **PHRASE).model, random_images(4)
    classifier = Head(model, model.classes)
    return lambda: classifier(model.image_features(images))


def image_tower(clip: Backbone) -> Work:
    return partial(clip.image, random_images(25 if clip.device.type == "cpu" else 250))


CASES: dict[str, Callable[[Backbone], Work]] = {
    **{
        f"Text tower, {classes} classes, {prompts} prompts": partial(text_tower, classes=classes, prompts=prompts)
        for classes in (100, 500)
        for prompts in (4, 16)
    },
    "CoCoOp step, 100 classes": lambda clip: step(clip, "CoCoOp", 100, 1, False, **PHRASE),
    "CoCoOp evaluation, 100 classes, 4 images": cocoop_evaluation,
    "MaPLe step, 500 classes, batch 4": lambda clip: step(clip, "MaPLe", 500, 4),
    "RPP step, 500 classes, batch 4": lambda clip: step(clip, "RPP", 500, 4),
    "CoOp step, 500 classes, batch 32": lambda clip: step(clip, "CoOp", 500, 32, False, **PHRASE),
    "The same, image features cached": lambda clip: step(clip, "CoOp", 500, 32, True, **PHRASE),
    "Image tower": image_tower,
}


def matmul_rate() -> float:
    """Floating-point operations a second on a product of the towers' own shape."""
    clip = backbone()
    rows = 1024 if clip.device.type == "cpu" else 65536
    x, weight = (torch.randn(n, 768, device=clip.device).to(clip.image.dtype) for n in (rows, 3072))
    return 2 * rows * 768 * 3072 / timed(lambda: products.linear(x, weight), budget=1).seconds


def operations(work: Work) -> int:
    """Those of its matrix products. torch cannot count oneDNN's."""
    with patch.object(products, "USE_ONEDNN", False), FlopCounterMode(display=False) as counter:
        work()
    return counter.get_total_flops()


def compare() -> Iterator[dict[str, Any]]:
    """The originals cache nothing, so the cached step is compared with their uncached one."""
    clip, rate = backbone(), matmul_rate()
    print(f"Matrix products run at {rate / 1e9:,.0f} GFLOP/s on {clip.device}, {torch.get_num_threads()} threads.")
    for name, build in CASES.items():
        work = build(clip)
        count = operations(work)  # also the warm-up
        ours = timed(work)
        if "cached" not in name:
            cut, padded = (timed(build(plain_backbone(clip, cut=cut))) for cut in (True, False))
        yield {
            "Work": name,
            "Ours s": ours.seconds,
            "Padded s": padded.seconds,
            "Cut s": cut.seconds,
            "x padded": padded.seconds / ours.seconds,
            "x cut": cut.seconds / ours.seconds,
            "% of matmul rate": round(100 * count / ours.seconds / rate),
            "Ours GB": ours.peak_gb,
            "Padded GB": padded.peak_gb,
        }
        release_memory()


def libraries() -> Iterator[dict[str, Any]]:
    """Our own work with torch's usual products, and with oneDNN's, whichever this CPU gets by default."""
    if not products.HAS_ONEDNN or backbone().device.type != "cpu":
        return
    for name, build in CASES.items():
        work, seconds = build(backbone()), []
        for chosen in (False, True):
            with patch.object(products, "USE_ONEDNN", chosen):
                work()
                seconds.append(timed(work).seconds)
        yield {"Work": name, "torch s": seconds[0], "oneDNN s": seconds[1], "Ratio": seconds[0] / seconds[1]}


def release_memory() -> None:
    """glibc keeps what a baseline freed, which would count against the next case."""
    import ctypes

    getattr(ctypes.CDLL(None), "malloc_trim", int)(0)


def _peak(name: str, batch: int) -> float:
    return timed(step(backbone(), name, 1000, batch), budget=0).peak_gb


def memory() -> Iterator[dict[str, Any]]:
    for name, batch in (("CoOp", 32), ("CoCoOp", 1), ("MaPLe", 4), ("RPP", 4)):
        yield {"Step at 1,000 classes": name, "Batch": batch, "Peak GB": in_a_new_process(_peak, name, batch)}
