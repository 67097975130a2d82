"""On CUDA: half precision against the CPU, and the compiled step against the eager one."""

import pytest
import torch
from helpers import assert_near

from vlprompt.train.trainer import Trainer

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


@pytest.mark.parametrize("name", ["CoOp", "CoCoOp", "MaPLe", "RPP", "MMRL"])
def test_cuda_follows_the_cpu(command, tmp_path, name):
    command.run(name)
    command.run(name, "DEVICE", "cuda", f"TRAINER.{name.upper()}.PREC", "fp32", "--output", tmp_path / "full")
    command.run(name, "DEVICE", "cuda", "--output", tmp_path / "half")
    expected = command.results()["train_loss"]
    assert command.results(tmp_path / "full")["train_loss"] == pytest.approx(expected, rel=5e-3)
    assert command.results(tmp_path / "half")["train_loss"][0] == pytest.approx(expected[0], rel=2e-2)


def test_a_compiled_and_resumed_run_follows_the_eager_one(command, tmp_path, monkeypatch):
    options = ["DEVICE", "cuda", "TRAINER.MAPLE.PREC", "fp32"]
    command.run("MaPLe", *options, "--output", tmp_path / "eager")
    inputs = Trainer.inputs

    def stopping(self, steps):
        yield from inputs(self, range(4))
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "inputs", stopping)
        command.run("MaPLe", *options, "TRAIN.COMPILE", True, status=130)
    command.run("MaPLe", *options, "TRAIN.COMPILE", True)
    for key, expected in command.prompts(tmp_path / "eager").items():
        assert_near(command.prompts()[key], expected, 1e-3, key)
