"""The shipped recipes against the official yaml files, scripts and train.py defaults, and Dassl's for the rest."""

import re
from types import SimpleNamespace

import pytest
import torch
from helpers import CHECKOUT, NAMES, make_trainer

from vlprompt.classes import Classes
from vlprompt.runs.grid import Grid
from vlprompt.settings import schema

COMMON = {
    "MODEL.BACKBONE.NAME": "ViT-B/16",
    "INPUT.TRANSFORMS": ("random_resized_crop", "random_flip", "normalize"),
    "INPUT.RRCROP_SCALE": (0.08, 1.0),
    "DATALOADER.K_TRANSFORMS": 1,
    "DATALOADER.TRAIN_X.DROP_LAST": True,
    "OPTIM.NAME": "sgd",
    "OPTIM.MOMENTUM": 0.9,
    "OPTIM.WEIGHT_DECAY": 5e-4,
    "OPTIM.LR_SCHEDULER": "cosine",
    "OPTIM.WARMUP_EPOCH": 1,
    "OPTIM.WARMUP_TYPE": "constant",
    "OPTIM.WARMUP_CONS_LR": 1e-5,
    "TEST.FINAL_MODEL": "last_step",
}
# A key with no dot is in the trainer's section.
PHRASE = {"CTX_INIT": "a photo of a"}
COOP = {"CSC": False, "CLASS_TOKEN_POSITION": "end"}
RANDOM = {**COOP, "N_CTX": 16, "CTX_INIT": ""}
KGCOOP = {**COOP, **PHRASE, "N_CTX": 4, "W": 8, "TEMPLATE": ""}
VPT = {**PHRASE, "N_CTX_VISION": 8, "PROMPT_DEPTH_VISION": 12}
IVLP = {**PHRASE, "N_CTX_TEXT": 4, "N_CTX_VISION": 4, "PROMPT_DEPTH_TEXT": 9, "PROMPT_DEPTH_VISION": 9}
SRC = {**IVLP, "TEXT_LOSS_WEIGHT": 25, "IMAGE_LOSS_WEIGHT": 10}
SHALLOWER = {"PROMPT_DEPTH_TEXT": 3, "PROMPT_DEPTH_VISION": 3}
MMRL = {"OPTIM.NAME": "adamw", "INPUT.RRCROP_SCALE": (0.5, 1.0), "ALPHA": 0.7, "N_REP_TOKENS": 5, "REP_DIM": 512}
MMRL |= {"REP_LAYERS": (6, 7, 8, 9, 10, 11, 12)}
MMRL_WEIGHTS = {"caltech101": 0.5, "oxford_pets": 0.2, "stanford_cars": 7, "oxford_flowers": 4, "food101": 5}
MMRL_WEIGHTS |= {"fgvc_aircraft": 6, "sun397": 6, "dtd": 6, "ucf101": 3}
LORA = {"OPTIM.NAME": "adamw", "OPTIM.WEIGHT_DECAY": 0.01, "DATALOADER.TRAIN_X.DROP_LAST": False, "RANK": 2, "ALPHA": 1}
LORA |= {"DROPOUT": 0.25, "N_ITERS": 500, "MIN_LR": 1e-6, "TEMPLATE": "a photo of a {}."}
POMP = {**RANDOM, "EPT": True, "UPDATE_CLASS_NUM": 1000, "LOCAL_CORRECTION": True, "DATALOADER.K_TRANSFORMS": 4}
POMP |= {"INPUT.TRANSFORMS": ("random_resized_crop", "random_flip", "randaugment2", "normalize")}

# Trainer, protocol, datasets, shots; the rate, epochs and batch; and what differs from COMMON.
OFFICIAL = [
    ("CoOp", "base2new", "dtd", 16, 0.002, 200, 32, COOP | PHRASE),
    ("CoOp", "base2new", "imagenet", 16, 0.002, 50, 32, COOP | PHRASE),
    ("CoOp", "xd", "imagenet", 16, 0.002, 50, 32, COOP | PHRASE),
    *(("CoOp", "fewshot", "dtd", k, 0.002, e, 32, RANDOM) for k, e in {1: 50, 2: 100, 4: 100, 8: 200, 16: 200}.items()),
    ("CoOp", "fewshot", "imagenet", 4, 0.002, 50, 32, RANDOM),
    ("CoCoOp", "base2new", "dtd imagenet", 16, 0.002, 10, 1, {**PHRASE, "N_CTX": 4}),
    ("CoCoOp", "xd", "imagenet", 16, 0.002, 10, 1, {**PHRASE, "N_CTX": 4}),
    ("KgCoOp", "base2new", "eurosat imagenet", 16, 0.002, 100, 128, KGCOOP),
    ("KgCoOp", "base2new", "dtd", 16, 0.002, 100, 128, KGCOOP | {"TEMPLATE": "a photo of a {}, a type of texture."}),
    ("KgCoOp", "fewshot", "eurosat imagenet", 4, 0.002, 100, 128, KGCOOP),
    ("VPT", "base2new", "dtd imagenet", 16, 0.0025, 5, 4, VPT),
    ("VPT", "xd", "imagenet", 16, 0.0025, 5, 4, VPT),
    ("IVLP", "base2new", "dtd imagenet", 16, 0.0025, 20, 4, IVLP),
    ("MaPLe", "base2new", "dtd imagenet", 16, 0.0035, 5, 4, {**PHRASE, "N_CTX": 2, "PROMPT_DEPTH": 9}),
    ("MaPLe", "xd", "imagenet", 16, 0.0026, 2, 4, {**PHRASE, "N_CTX": 2, "PROMPT_DEPTH": 3}),
    ("PromptSRC", "base2new", "dtd imagenet", 16, 0.0025, 20, 4, SRC | {"GPA_MEAN": 15, "GPA_STD": 1}),
    ("PromptSRC", "xd", "imagenet", 16, 0.0025, 20, 4, SRC | SHALLOWER | {"GPA_MEAN": 6, "GPA_STD": 10}),
    ("PromptSRC", "fewshot", "imagenet caltech101 oxford_pets food101 ucf101 sun397", 4, 0.0025, 50, 4,
     SRC | {"GPA_MEAN": 30, "GPA_STD": 30}),
    ("PromptSRC", "fewshot", "stanford_cars oxford_flowers fgvc_aircraft dtd eurosat", 4, 0.0025, 50, 4,
     SRC | {"GPA_MEAN": 45, "GPA_STD": 5}),
    *(
        row
        for protocol, epochs, batch, elsewhere in (("base2new", 10, 4, 1), ("fewshot", 50, 32, 0.5))
        for row in (
            ("MMRL", protocol, "imagenet", 16, 0.001, 5, 32, MMRL | {"REG_WEIGHT": 0.5}),
            ("MMRL", protocol, "eurosat", 16, 0.001, epochs, batch, MMRL | {"REG_WEIGHT": 0.01, "REP_DIM": 2048}),
            *(("MMRL", protocol, name, 16, 0.001, epochs, batch, MMRL | {"REG_WEIGHT": weight})
              for name, weight in {**MMRL_WEIGHTS, "imagenet_21k": elsewhere}.items()),
        )
    ),
    ("MMRL", "xd", "imagenet", 16, 0.001, 1, 32, MMRL | {"REG_WEIGHT": 0.2, "OPTIM.WARMUP_EPOCH": 0}),
    ("CLIPLoRA", "fewshot", "dtd imagenet", 4, 0.0002, 10, 32, LORA),  # it counts steps, so its epochs do not matter
    ("POMP", "pretrain", "imagenet_21k", 16, 0.002, 20, 8 * 32, POMP),
]  # fmt: skip


@pytest.mark.parametrize("row", OFFICIAL, ids=lambda row: "-".join(map(str, row[:4])))
def test_the_shipped_recipe_is_the_official_one(row):
    trainer, protocol, datasets, shots, rate, epochs, batch, rest = row
    expected = COMMON | {"OPTIM.LR": rate, "OPTIM.MAX_EPOCH": epochs, "DATALOADER.TRAIN_X.BATCH_SIZE": batch}
    expected |= {key if "." in key else f"TRAINER.{trainer.upper()}.{key}": value for key, value in rest.items()}
    for dataset in datasets.split():
        (run,) = Grid(protocol, [trainer], [dataset], shots=[shots]).runs()
        settings = dict(schema.flatten(run.cfg))
        assert {key: settings[key] for key in expected} == expected


@pytest.mark.parametrize(("template", "anchor"), [("", "a photo of a {}."), ("{} texture.", "{} texture.")])
def test_kgcoops_loss_is_the_guides_with_its_template_as_the_anchor(tiny, clip, template, anchor):
    guide, names = (CHECKOUT / "docs/extending.md").read_text(), {"__name__": __name__}
    plugin = re.search(r"# anchored\.py\n(.*?)@TRAINER_REGISTRY", guide, re.DOTALL)[1]
    exec(plugin, names)
    trainer = make_trainer("KgCoOp", tiny, TEMPLATE=template)
    models = trainer.model, names["AnchoredModel"](trainer.settings, clip, Classes(tuple(NAMES), anchor))
    classes = torch.randn(len(NAMES), clip.width)
    batch = SimpleNamespace(class_features=classes, class_ids=torch.arange(len(NAMES)), cross_entropy=lambda: 1.0)
    for model in models:
        model.prepare(clip)
    ours, theirs = (model.loss(batch) for model in models)
    assert ours["knowledge"] > 0
    assert ours == theirs
