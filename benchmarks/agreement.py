"""
Zero-shot on all of Caltech101's test images, against the original code's predictions and in half precision.

    VLPROMPT_TEST_ASSETS=FOLDER python -m benchmarks.agreement [CLOSEST]

With CLOSEST, half precision is tried only on that many images, those nearest to changing their prediction.
"""

import json
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from vlprompt.evaluate.classifier import zero_shot
from vlprompt.evaluate.metrics import accuracy
from vlprompt.evaluate.scoring import ImageSet, classify
from vlprompt.model.backbone import load_backbone
from vlprompt.model.features import Features
from vlprompt.runs.run import Run
from vlprompt.settings.resolution import resolve

PRODUCTS = (torch.ops.aten.mm.default, torch.ops.aten.addmm.default)


class WideProducts(TorchDispatchMode):
    """Multiplies fp16 matrices as a GPU does, summing in fp32 and rounding once. A CPU's own way is far slower."""

    def __torch_dispatch__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in PRODUCTS and args[0].dtype == torch.float16 and args[0].is_cpu:
            return func(*tree_map_only(torch.Tensor, torch.Tensor.float, args), **(kwargs or {})).half()
        return func(*args, **(kwargs or {}))


def main() -> None:
    assets = Path(os.environ["VLPROMPT_TEST_ASSETS"])
    stored = json.loads((assets / "reference" / "zeroshot.json").read_text())["caltech101"]["among_all"]
    given = {"TRAINER.NAME": "ZeroshotCLIP", "TRAINER.ZEROSHOTCLIP.PREC": "fp32", "DATASET.NAME": "caltech101"}
    run = Run(resolve([({**given, "DATASET.ROOT": str(assets / "data")}, "")]))
    images = ImageSet(run.dataset)
    logits = classify(zero_shot(run.cfg, run.dataset.classes, photos=False), images, run.world, keep=["logits"])[
        "logits"
    ]
    said = logits.argmax(-1)
    print(f"fp32: accuracy {accuracy(images.labels, said.tolist()):.3f}")
    print(f"{(said != torch.tensor(stored)).sum()} of {len(stored):,} predictions differ from the original code's.")

    margins, order = logits.topk(2).values.diff().abs().flatten().sort()
    tried = order[: int(sys.argv[1]) if sys.argv[1:] else None]
    half = load_backbone("ViT-B/16", run.world.device, half=True)
    with WideProducts():
        classes = torch.nn.functional.normalize(half.encode_sentences(run.dataset.classes.sentences()), dim=-1)
        tower = Features(half, half.transform(photos=False))
        rough = half.scale * (tower.of([images.items[i] for i in tried]) @ classes.T).cpu()
    print(f"fp16: {(rough.argmax(-1) != said[tried]).sum()} of the {len(tried):,} closest predictions change.")
    print(f"Its largest logit error is {(rough - logits[tried]).abs().max():.3f}.")
    if len(tried) < len(order):
        print(f"Every image not tried has a margin of {margins[len(tried)]:.3f} or more.")


if __name__ == "__main__":
    main()
