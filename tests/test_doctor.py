"""`vlprompt doctor` and the benchmark of whole runs, on the CPU and on the pretend GPU."""

from contextlib import nullcontext

import pytest
import torch
from pretend_gpu import Graph, pretend_gpu

from benchmarks import whole_runs
from vlprompt.model import layers
from vlprompt.tools import doctor


@pytest.fixture(autouse=True)
def brief(monkeypatch):
    for name, value in {"SECONDS_A_TIMING": 0, "CLASSES_ON_GPU": 5, "CLASSES_ELSEWHERE": 5, "STEPS": 4}.items():
        monkeypatch.setattr(doctor, name, value)


def verdicts(printed):
    rows = [line.split("  ") for line in printed.splitlines() if line.endswith("x") and "  " in line]
    return {row[0]: next(cell.strip() for cell in row[1:] if cell) for row in rows}


def test_on_a_cpu_it_passes_and_finds_a_wrong_tower(command, monkeypatch):
    words = ["doctor", "--backbone", command.teacher, "--device", "cpu"]
    printed = command(*words).out
    assert f"torch {torch.__version__}" in printed
    assert set(verdicts(printed).values()) == {"ok"}
    monkeypatch.setattr(layers, "QUICK_GELU_SLOPE", 1.6)
    found = verdicts(command(*words, status=1).out)
    assert [name for name in found if found[name] == "FAILED"] == [
        "Prefix tree, CoOp's gradient",
        "Both towers, MaPLe's gradient",
    ]


def test_on_a_gpu_it_passes_and_finds_a_graph_that_does_nothing(command, monkeypatch):
    with pretend_gpu() as card:
        printed = command("doctor", "--backbone", command.teacher).out
        assert "Device: cuda:0 (pretend, sm_90, 24 GB)" in printed
        assert {"Half precision", "CUDA graph, 4 CLIP-LoRA steps"} < set(verdicts(printed))
        assert card.replays
        monkeypatch.setattr(Graph, "replay", lambda self: None)
        finding = doctor.Examination("", command.teacher).check("CUDA graph, 4 MaPLe steps")
    assert "a replay differed" in finding.fault


def test_a_device_that_is_refused_still_leaves_the_versions(command):
    done = command("doctor", "--device", "cuda:99", status=2)
    assert "GPU and driver" in done.out
    assert "Cannot use DEVICE 'cuda:99'" in done.err


@pytest.mark.parametrize(("device", "methods"), [(nullcontext, whole_runs.METHODS), (pretend_gpu, ["CoCoOp"])])
def test_the_benchmark_times_whole_runs(tiny, teacher, device, methods):
    with device() as card:
        rows = list(whole_runs.compare(teacher if card else tiny, [whole_runs.Size(2, 2, 4)], methods))
    assert [row["Method"] for row in rows] == list(methods)
    for row in rows:
        assert "Note" not in row
        assert row["eager x"] == row["padded s"] / row["eager s"]
    assert not card or (card.replays and rows[0]["graphed ms a step"] > 0)
