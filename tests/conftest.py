import json
import os
import sys
from pathlib import Path

import pytest
import timm
import torch
from helpers import TEXT, VISION, Command, write_split_dataset

from benchmarks.generated import save_tiny_clip
from vlprompt import DATASET_REGISTRY, TRAINER_REGISTRY, observers
from vlprompt.data.transforms import RANDOM_STEPS
from vlprompt.model.backbone import load_backbone
from vlprompt.model.behaviour import deviations, for_features
from vlprompt.registry import _import_plugins
from vlprompt.runs import behaviour
from vlprompt.train.trainer import Trainer


@pytest.fixture(scope="session", autouse=True)
def isolated(tmp_path_factory):
    """No test reads or writes the user's cache, data or output."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("VLPROMPT_CACHE", str(tmp_path_factory.mktemp("cache")))
        for name in ("DATA", "OUTPUT", "SHOTS", "CFG", "INIT", "NPROC", "VLPROMPT_PLUGINS"):
            patch.delenv(name, raising=False)
        patch.setenv("CUDA_VISIBLE_DEVICES", os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0])
        # These are measured once a process, and must not meet what a test has patched.
        deviations({**behaviour.for_scoring(), **for_features(RANDOM_STEPS), **behaviour.TRAINING})
        yield


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("VLPROMPT_PLUGINS", "")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")  # read late by vlprompt alone: no test fetches a dataset unasked


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The name of a random CLIP with twelve narrow layers, so that every recipe fits it."""
    return save_tiny_clip(tmp_path_factory.mktemp("tiny"), VISION, TEXT)


@pytest.fixture(scope="session")
def teacher(tmp_path_factory):
    vision = {**VISION, "layers": 2, "image_size": 64, "patch_size": 32}
    return save_tiny_clip(tmp_path_factory.mktemp("teacher"), vision, {**TEXT, "layers": 2}, embed_dim=24)


@pytest.fixture(scope="session")
def clip(tiny):
    return load_backbone(tiny)


@pytest.fixture(scope="session")
def root(tmp_path_factory):
    """A data folder whose EuroSAT has six classes of coloured noise."""
    return write_split_dataset(tmp_path_factory.mktemp("data"))


@pytest.fixture
def command(tiny, teacher, root, tmp_path, capsys):
    return Command(tiny, teacher, root, tmp_path / "output", capsys)


@pytest.fixture(scope="session")
def assets():
    """A folder with `data/`, real images, and `reference/`, the outputs of the original implementations."""
    folder = os.environ.get("VLPROMPT_TEST_ASSETS")
    if not folder:
        pytest.skip("VLPROMPT_TEST_ASSETS is not set")
    return Path(folder)


@pytest.fixture(scope="session")
def reference_inputs(assets):
    return json.loads((assets / "reference" / "inputs.json").read_text())


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def stop_at(monkeypatch):
    """Makes the next training stop before a step, as Ctrl-C would."""
    inputs = Trainer.inputs

    def arm(step):
        def stopping(self, steps):
            monkeypatch.setattr(Trainer, "inputs", inputs)
            yield from inputs(self, range(steps.start, step))
            raise KeyboardInterrupt

        monkeypatch.setattr(Trainer, "inputs", stopping)

    return arm


@pytest.fixture
def plugins(monkeypatch, tmp_path):
    """Undoes what plugins register. Calling it forgets their modules, as a new process would."""
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setattr(sys, "path", list(sys.path))
    for registry in (TRAINER_REGISTRY, DATASET_REGISTRY):
        list(registry)
        monkeypatch.setattr(registry, "_classes", dict(registry._classes))

    def forget():
        _import_plugins.cache_clear()
        for name, module in list(sys.modules.items()):
            if str(vars(module).get("__file__")).startswith(str(tmp_path)):
                del sys.modules[name]

    yield forget
    forget()
    for added in (observers.METRICS, observers.EPOCH_CALLBACKS, observers.RESULTS_CALLBACKS):
        added.clear()


@pytest.fixture(scope="session")
def companion(tmp_path_factory):
    """The name of a random ViT of timm, with four narrow layers."""
    folder, sizes = (
        tmp_path_factory.mktemp("companion"),
        {"patch_size": 56, "embed_dim": 24, "depth": 4, "num_heads": 2, "init_values": 0.5},
    )
    torch.manual_seed(0)
    model = timm.create_model("vit_small_patch14_dinov2", img_size=224, **sizes)
    timm.models._hub.save_for_hf(model, folder, model_args={"img_size": 224, **sizes}, safe_serialization=True)
    return f"timm:{folder}"
