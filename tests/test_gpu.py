"""On a real GPU: half precision against the CPU, the graphed step against the eager one, and `doctor`."""

import pytest
import torch
from helpers import assert_near

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


@pytest.mark.parametrize("name", ["CoOp", "CoCoOp", "MaPLe", "RPP", "MMRL"])
def test_cuda_follows_the_cpu(command, tmp_path, name):
    command.run(name)
    command.run(name, "DEVICE", "cuda", f"TRAINER.{name.upper()}.PREC", "fp32", "--output", tmp_path / "full")
    command.run(name, "DEVICE", "cuda", "--output", tmp_path / "half")
    expected = command.results()["train_loss"]
    assert command.results(tmp_path / "full")["train_loss"] == pytest.approx(expected, rel=5e-3)
    assert command.results(tmp_path / "half")["train_loss"][0] == pytest.approx(expected[0], rel=2e-2)


@pytest.mark.parametrize("name", ["CoOp", "CoCoOp", "MaPLe", "PromptSRC", "RPP", "MMRL"])
def test_a_graphed_and_resumed_run_follows_the_eager_one(command, tmp_path, stop_at, name):
    options = ["DEVICE", "cuda", f"TRAINER.{name.upper()}.PREC", "fp32"]
    command.run(name, *options, "--output", tmp_path / "eager")
    stop_at(4)
    command.run(name, *options, "TRAIN.COMPILE", True, status=130)
    assert "steps were replays of a CUDA graph" in command.run(name, *options, "TRAIN.COMPILE", True).out
    for key, expected in command.prompts(tmp_path / "eager").items():
        assert_near(command.prompts()[key], expected, 1e-2, key)


def test_every_fast_path_passes_on_this_gpu(command):
    assert "CUDA graph" in command("doctor").out
