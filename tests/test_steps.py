"""The training step, and the device that takes it."""

import pytest
import torch
from helpers import assert_identical, assert_near, make_trainer
from test_methods import ready

from vlprompt.storage import tensor_file
from vlprompt.world import World


@pytest.mark.parametrize("scale", [None, 64.0])
def test_clipping_is_torchs_and_the_norm_before_it_is_logged(tiny, teacher, scale):
    plain, inputs = ready("IVLP", tiny, teacher)
    general = {"OPTIM": {"CLIP_GRAD_NORM": 0.01, "LR": 1, "WEIGHT_DECAY": 0}}
    clipped = make_trainer("IVLP", tiny, general=general)
    clipped.model.load_state_dict(plain.model.state_dict())
    clipped.scaler = torch.amp.GradScaler("cpu", scale or 1.0, enabled=bool(scale))
    plain.forward(inputs)["loss"].backward()
    norm = torch.nn.utils.clip_grad_norm_(plain.model.parameters(), 0.01)
    assert clipped.step(inputs)["gradient_norm"].item() == pytest.approx(norm.item(), rel=1e-5)
    assert norm > 0.01
    for before, after in zip(plain.model.parameters(), clipped.model.parameters(), strict=True):
        assert_near(before - after, before.grad, 1e-2)


def test_loss_scaling_skips_an_overflow_and_resumes_exactly(command, tmp_path, monkeypatch, stop_at):
    """CUDA's way of training, on the CPU."""
    for module in ("settings.build", "train.trainer"):
        monkeypatch.setattr(f"vlprompt.{module}.is_half", lambda cfg: True)
    command.run("MaPLe", "--output", tmp_path / "whole")
    stop_at(5)
    command.run("MaPLe", status=130)
    assert tensor_file.read_nested(command.folder() / "checkpoint.safetensors")["scaler"]["scale"] < 2**16
    command.run("MaPLe")
    assert_identical(command.prompts(), command.prompts(tmp_path / "whole"))
    assert {tensor.dtype for tensor in command.prompts().values()} == {torch.float32}


def test_a_compiled_run_resumes_and_equals_the_eager_one(command, tmp_path, monkeypatch, stop_at):
    """The graph is captured and differentiated as on a GPU, and run without generating kernels."""
    options = ["--backbone", command.teacher, "TRAINER.MAPLE.PROMPT_DEPTH", 2, "TEST.NO_TEST", True]
    command.run("MaPLe", *options, "--output", tmp_path / "eager")
    compile_, compiled = torch.compile, []
    monkeypatch.setattr(
        torch, "compile", lambda f, **_: compiled.append(f) or compile_(f, backend="aot_eager", fullgraph=True)
    )
    stop_at(4)
    for status in (130, 0):
        command.run("MaPLe", *options, "TRAIN.COMPILE", True, status=status)
    assert (len(compiled), command.results()["compiled"]) == (2, True)
    for key, expected in command.prompts(tmp_path / "eager").items():
        assert_near(command.prompts()[key], expected, 1e-5, key)


@pytest.mark.parametrize(("asked", "taken"), [("", "cuda:0"), ("cuda:2", "cuda:2")])
def test_of_several_gpus_one_is_taken(monkeypatch, asked, taken):
    """Also inside a scheduler's job, which has its own idea of ranks."""
    touched = []
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: torch.device("cuda"))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setattr(torch.cuda, "set_device", touched.append)
    monkeypatch.setattr(torch, "empty", lambda *_, device: touched.append(device))
    for name, value in {"WORLD_SIZE": "4", "RANK": "3", "LOCAL_RANK": "3"}.items():
        monkeypatch.setenv(name, value)
    world = World(asked)
    assert (world.size, world.is_writer, {str(device) for device in (world.device, *touched)}) == (1, True, {taken})
