"""The training step on a pretend GPU: waits, loss scaling and CUDA graphs."""

import itertools
import random
from pathlib import Path

import pytest
import torch
from helpers import TRAINERS, assert_identical, assert_near, make_trainer
from pretend_gpu import pretend_gpu
from test_methods import ready

from vlprompt import TRAINER_REGISTRY
from vlprompt.storage import tensor_file
from vlprompt.train import graph, loop, scaling
from vlprompt.train.trainer import Trainer

GRAPHED = ["TRAIN.COMPILE", True]


@pytest.fixture
def card():
    with pretend_gpu() as card:
        yield card


@pytest.fixture
def run(command, card):
    """Three epochs of three steps on the pretend GPU, with two layers unless the method names layers."""

    def run(name, *extra, output="output", status=0, scored=False):
        trainer, options = TRAINER_REGISTRY.get(name), ["DEVICE", "cuda", "TEST.NO_TEST", not scored]
        if not any("LAYER" in key for key in trainer.defaults):
            options += ["--backbone", command.teacher]
            options += [
                word for key in trainer.defaults if "DEPTH" in key for word in (f"{trainer.section()}.{key}", 2)
            ]
        options += [f"{trainer.section()}.N_ITERS", 5] if "N_ITERS" in trainer.defaults else []
        return command.run(name, *options, *extra, "--output", output, status=status)

    return run


@pytest.fixture
def costs(card, monkeypatch):
    """The calls and waits of each step that neither begins nor ends an epoch, fetching its inputs included."""
    found, inputs = {}, Trainer.inputs

    def counting(self, steps):
        calls, waits, per_epoch = card.calls, len(card.waits), self.plan.steps_per_epoch
        for step, given in zip(steps, inputs(self, steps), strict=True):
            yield given
            if step != steps.start and 0 < step % per_epoch < per_epoch - 1 and step + 1 < steps.stop:
                found[step] = (card.calls - calls, card.waits[waits:])
            calls, waits = card.calls, len(card.waits)

    monkeypatch.setattr(Trainer, "inputs", counting)
    return found


def assert_same_runs(command, one, other, tolerance=1e-5):
    assert command.results(Path(one))["train_loss"] == pytest.approx(command.results(Path(other))["train_loss"], 1e-3)
    for key, expected in command.prompts(Path(other)).items():
        assert_near(command.prompts(Path(one))[key].float(), expected.float(), tolerance, key)


@pytest.mark.parametrize("name", TRAINERS)
def test_no_step_waits_and_a_graphed_run_that_resumes_equals_an_eager_one(name, run, command, costs, stop_at):
    run(name, scored=True)
    results = command.results(Path("output"))
    assert (results["hardware"]["device"], results["hardware"]["precision"]) == ("pretend", "fp16")
    assert results["counts"] == {"accuracy": 30}
    if not results.get("train_steps"):  # it learns nothing, or in closed form
        return
    assert costs
    assert [waits for _, waits in costs.values() if waits] == []
    stop_at(4)
    said = run(name, *GRAPHED, output="graphed", status=130).out + run(name, *GRAPHED, output="graphed").out
    assert "Resuming after step 4" in said
    assert "differed" not in said
    assert "cannot be captured" not in said
    assert ("replays of a CUDA graph" in said) != ("without a CUDA graph" in said)
    assert_same_runs(command, "graphed", "output", 1e-3)


@pytest.mark.parametrize("name", ["CoOp", "CoCoOp", "MaPLe", "PromptSRC", "CLIPLoRA"])
def test_a_graphed_step_makes_few_calls(name, run, costs):
    run(name, *GRAPHED)
    calls, waits = costs[7]
    assert calls < 20
    assert waits == []


def test_a_wait_in_a_step_is_seen_and_keeps_the_step_eager(run, command, costs, monkeypatch):
    module = TRAINER_REGISTRY.get("CoOp").module
    monkeypatch.setattr(module, "loss", lambda _, batch: {"term": batch.cross_entropy() / batch.logits.max().item()})
    run("CoOp")
    assert [len(waits) for _, waits in costs.values()] == [1, 1, 1]
    assert "cannot be captured (called a synchronizing" in run("CoOp", *GRAPHED, output="graphed").out
    assert_identical(command.prompts(Path("graphed")), command.prompts(Path("output")))


@pytest.mark.parametrize("fault", ["rate", "labels"])
def test_a_replay_with_stale_values_is_caught(fault, run, command, monkeypatch):
    run("MaPLe")
    if fault == "labels":
        monkeypatch.setattr(graph, "_changing", lambda inputs: [inputs.images])
    else:  # right until the warm-up epoch ends
        replay = graph.GraphedStep._replay

        def stale(self, inputs):
            with monkeypatch.context() as patch:
                patch.setattr(graph.GraphedStep, "_rates", lambda self: self._capture.first_rates)
                return replay(self, inputs)

        monkeypatch.setattr(graph.GraphedStep, "_replay", stale)
    assert "a replay differed from the eager step" in run("MaPLe", *GRAPHED, output="graphed").out
    assert_identical(command.prompts(Path("graphed")), command.prompts(Path("output")))


CALLS = []


def counters():
    """Each returns how often it has been called, which is all that a step needs to change its course late."""
    count, stream = itertools.count(1), (number for number in range(1, 99))

    def in_state(trainer):
        trainer.state["calls"] = trainer.state.get("calls", 0) + 1
        return trainer.state["calls"]

    def in_module(trainer):
        trainer.model.calls = getattr(trainer.model, "calls", 0) + 1
        return trainer.model.calls

    def in_class(trainer):
        type(trainer).calls += 1
        return trainer.calls

    def in_global(trainer):
        CALLS.append(0)
        return len(CALLS)

    CALLS.clear()
    return [in_state, in_module, in_class, in_global, lambda _: next(count), lambda _: next(stream)]


def plugin(name, **members):
    coop = TRAINER_REGISTRY.get("CoOp")
    TRAINER_REGISTRY.register()(type(name, (coop,), {"__module__": __name__, "calls": 0, **members}))
    return name


@pytest.mark.parametrize("kind", range(len(counters())))
def test_a_step_that_keeps_python_state_is_never_replayed(kind, run, card, plugins):
    counter = counters()[kind]

    def step(self, inputs):
        return Trainer.step(self, inputs) | {"late": torch.full((), float(counter(self) > 6), device=self.device)}

    said = run(plugin("Counting", step=step), *GRAPHED).out
    assert "keeps state in Python" in said
    assert "late 1 " in said
    assert card.replays == 0


@pytest.mark.parametrize(
    ("members", "reason"),
    [
        ({"backward": lambda self, loss: Trainer.backward(self, loss * random.random())}, "random numbers on the host"),
        ({"build_optimizer": lambda self: torch.optim.RMSprop(self.parameter_groups(), 1e-3)}, "fused=True"),
    ],
)
def test_other_steps_that_cannot_be_replayed_stay_eager(members, reason, run, command, plugins):
    run(plugin("Unusual", **members))
    assert reason in run("Unusual", *GRAPHED, output="graphed").out
    assert_identical(command.prompts(Path("graphed")), command.prompts(Path("output")))


def test_a_value_that_changes_between_epochs_is_captured_again(run, command, plugins):
    members = {
        "backward": lambda self, loss: Trainer.backward(self, loss * self.state.get("weight", 1)),
        "end_epoch": lambda self, epoch: self.state.update(weight=1 + 10 * (epoch == 2)),
    }
    options = ["DATALOADER.TRAIN_X.BATCH_SIZE", 2, "OPTIM.WARMUP_EPOCH", 0]
    run(plugin("Ramped", **members), *options)
    assert "9 of 18 steps were replays" in run("Ramped", *options, *GRAPHED, output="graphed").out
    assert_same_runs(command, "graphed", "output", 1e-3)


def test_a_smaller_last_batch_is_taken_eagerly(run, command):
    options = ["DATALOADER.TRAIN_X.BATCH_SIZE", 5, "DATALOADER.TRAIN_X.DROP_LAST", False]
    run("MaPLe", *options)
    assert "3 of 9 steps were replays" in run("MaPLe", *options, *GRAPHED, output="graphed").out
    assert [command.results(Path("graphed"))[field] for field in ("compiled", "graphed_steps")] == [True, 3]
    assert_same_runs(command, "graphed", "output", 1e-3)


def test_a_cpu_goes_on_without_a_graph(command):
    assert "since it needs a CUDA device" in command.run("CoOp", *GRAPHED, "TEST.NO_TEST", True).out


@pytest.mark.parametrize("extra", [[], GRAPHED, ["OPTIM.NAME", "adam", *GRAPHED]])
def test_steps_that_overflow_are_taken_again(extra, run, command, monkeypatch):
    options = ["OPTIM.WARMUP_EPOCH", 0, *extra]
    run("MaPLe", *options, "TRAINER.MAPLE.PREC", "fp32", output="full")
    monkeypatch.setattr(scaling, "START", 2.0**22)
    assert "Step 1 overflowed in half precision" in run("MaPLe", *options).out
    half, full = command.results(Path("output")), command.results(Path("full"))
    assert (half["train_steps"], half["train_views"]) == (full["train_steps"], full["train_views"]) == (9, 36)
    assert half["overflows"] >= 1
    assert half["history"]["gradient_norm"] == pytest.approx(full["history"]["gradient_norm"], rel=0.03)
    assert half["train_loss"] == pytest.approx(full["train_loss"], rel=0.01)


def overflowing(monkeypatch, at, above):
    """That step overflows at any scale above that one."""
    step = loop.Loop._step

    def planted(self, number, inputs):
        bad = number == at and scaling.scale_at(number, self.progress.loss_scales) > above
        hook = next(self.model.parameters()).register_hook(lambda gradient: gradient * (torch.inf if bad else 1))
        step(self, number, inputs)
        hook.remove()

    monkeypatch.setattr(loop.Loop, "_step", planted)


def test_a_stop_after_an_overflow_loses_no_step(run, command, monkeypatch, stop_at):
    overflowing(monkeypatch, at=4, above=100)
    run("PromptSRC", output="whole")
    stop_at(5)
    assert "Stopped after step 3" in run("PromptSRC", "TRAIN.CHECKPOINT_SECONDS", 0, status=130).out
    assert "Step 5 overflowed in half precision. It is taken again at a loss scale of 64." in run("PromptSRC").out
    assert_identical(command.prompts(Path("output")), command.prompts(Path("whole")))


def test_gradients_that_are_never_finite_stop_the_run(run, command, monkeypatch):
    overflowing(monkeypatch, at=4, above=0)
    done = run("CoOp", "TRAIN.CHECKPOINT_SECONDS", 0, status=2)
    assert "gradients of step 5 are not finite in half precision" in done.err
    assert tensor_file.read_nested(command.folder(Path("output")) / "checkpoint.safetensors")["progress"]["step"] == 4


def test_a_lowered_scale_climbs_back():
    cuts = scaling.with_cut(10, scaling.with_cut(10, {20: 256}))
    assert [scaling.scale_at(step, cuts) for step in (9, 10, 1009, 1010, 10**7)] == [1024, 64, 64, 128, 1024]


def test_a_checkpoint_with_a_grad_scalers_state_resumes(run, command, stop_at):
    run("CoOp", output="whole")
    stop_at(4)
    run("CoOp", status=130)
    path = command.folder(Path("output")) / "checkpoint.safetensors"
    state = tensor_file.read_nested(path) | {"scaler": torch.amp.GradScaler("cpu").state_dict()}
    del state["progress"]["loss_scales"], state["progress"]["graphed_steps"]
    tensor_file.write_nested(path, state)
    assert "Resuming after step 4" in run("CoOp").out
    assert_identical(command.prompts(Path("output")), command.prompts(Path("whole")))


@pytest.mark.parametrize("scaled", [False, True])
def test_clipping_is_torchs_and_the_norm_before_it_is_logged(tiny, teacher, scaled):
    plain, inputs = ready("IVLP", tiny, teacher)
    general = {"OPTIM": {"CLIP_GRAD_NORM": 0.01, "LR": 1, "WEIGHT_DECAY": 0}}
    clipped = make_trainer("IVLP", tiny, general=general)
    clipped.model.load_state_dict(plain.model.state_dict())
    clipped.loss_scale = scaling.LossScale(clipped.device) if scaled else None
    plain.forward(inputs)["loss"].backward()
    norm = torch.nn.utils.clip_grad_norm_(plain.model.parameters(), 0.01)
    assert clipped.step(inputs)["gradient_norm"].item() == pytest.approx(norm.item(), rel=1e-5)
    assert norm > 0.01
    for before, after in zip(plain.model.parameters(), clipped.model.parameters(), strict=True):
        assert_near(before - after, before.grad, 1e-2)
