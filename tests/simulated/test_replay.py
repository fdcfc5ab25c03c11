"""The trainer's replayed steps give the bits of eager ones, or are not replayed."""

from pathlib import Path

import pytest
import torch

from sparsetrain.base import determinism, graphs
from sparsetrain.errors import SparsetrainWarning, UsageError
from sparsetrain.sparsity.backends import binding
from sparsetrain.training.trainer import DivergedError, Trainer
from tests.support import TOY, TOY_CONVNET, refusal, run, varying_code
from tests.support.comparisons import assert_same_tensors
from tests.support.own_problem import LANGUAGE, REGRESSION
from tests.support.run_files import assert_same_run
from tests.support.simulated_device import SimulatedTensor, counted
from tests.support.trainers import MLP, finished, interrupt, trainer

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*(cannot take the pattern|[Nn]o weights? (is )?left)"
)
SIMULATED = ("device=sim", "train.batch_size=10", "train.steps=16")
OWN = "tests.support.varying_code"
OWN_NET = (*TOY, f"model._target_={OWN}.stock_layers")
TEXT = ("data=tiny_shakespeare", "data.length=8", "model=gpt", "model.features=16", "model.heads=2")


@pytest.fixture(autouse=True)
def fresh_secrets(monkeypatch):
    monkeypatch.setenv(varying_code.SECRET, "1")


def outcome(made):
    state = {key: value.cpu() for key, value in made.result().state_dict().items()}
    ever_active = {f"ever {name}": mask.cpu() for name, mask in made.ever_active.masks.items()}
    return state | ever_active, (made.window.take(), made.flops.total(), made.callbacks.take())


def assert_as_eager(*overrides, more=()):
    """Return the trainer that was free to replay."""
    free = finished(*overrides, *SIMULATED, *more)
    eager = finished(*overrides, *SIMULATED, *more, "train.replay=false")
    (tensors, numbers), (eager_tensors, eager_numbers) = outcome(free), outcome(eager)
    assert_same_tensors(tensors, eager_tensors)
    assert numbers == eager_numbers
    assert eager.replayed_steps == 0
    return free


RAMP = ("method.interval=1", "method.start=1", "method.end=15")
OPTIONS = {
    "mixup and cutmix": ("train.mixup=0.4", "train.cutmix=1", "train.label_smoothing=0.1"),
    "running average": ("method=static", "train.weight_average=0.9", "train.average_start=7"),
    "uniform average": ("method=srste", "train.weight_average=uniform"),
    "clipping and accumulation": (
        "method=snfs",
        "method.interval=9",
        "train.accumulate=3",
        "train.clip_norm=0.1",
    ),
    "rates by layer": ("optim=adamw", "optim.layer_lr={last:0.1}", "schedule.warmup=5"),
    "seeded moments": ("optim=adam", "method=set", "method.interval=8", "method.seed_moments=true"),
    "decoupled exploration": ("optim=adamw", "method=topkast"),
    "supar": ("optim=adam", "method=static", "method.supar=true"),
    "rising quotas": ("method=movement", *RAMP),
    "rising global quota": ("method=dpf", "method.budget=global", *RAMP),
    "rising to 2:4": ("method=dpf", "method.pattern='2:4'", *RAMP),
    "rising blocks": ("method=dpf", "method.pattern=block2x2", *RAMP),
    "rising fan-in": (
        "method=dpf",
        "method.pattern=fan_in",
        "method.budget=uniform",
        "method.sparsity=0.5",
        *RAMP,
    ),
    "rising KL term": ("method=variational_dropout", "method.start=1", "method.end=15"),
    "l1": ("method=static", "task.penalty={_target_:sparsetrain.tasks.l1,strength:0.01}"),
    "our callbacks": (
        "method=srste",
        "callbacks=[{_target_:sparsetrain.callbacks.GradientNorms,every:9},sparsetrain.callbacks.MaskFlips]",
    ),
    "capturable optimizer": (
        "optim=torch",
        "optim.name=RMSprop",
        "optim.lr=0.001",
        "+optim.capturable=true",
    ),
}


@pytest.mark.parametrize("name", OPTIONS)
def test_an_option_is_replayed_exactly(name):
    assert assert_as_eager(*MLP, *OPTIONS[name]).replayed_steps >= 4


@pytest.mark.parametrize(
    "problem",
    [
        (*TEXT, "model.dropout=0.1", "method=srste"),
        (*LANGUAGE, "method=static"),
        (*REGRESSION, "train.accumulate=2"),
        ("model.width=0.05", "train.rand_augment=9", "train.random_erasing=0.5"),
        (*TOY, "model=vit", "model.features=16", "model.heads=2", "model.layers=1"),
    ],
    ids=["windows", "padded text", "streamed", "rand_augment", "vit"],
)
def test_any_data_is_replayed_exactly(problem):
    assert assert_as_eager(*problem, more=("train.drop_last=true",)).replayed_steps >= 4


@pytest.mark.slow
def test_a_compiled_model_is_replayed_exactly():
    assert assert_as_eager(*MLP, "method=static", "train.compile=eager").replayed_steps >= 4


def test_slimming_stops_its_penalty_on_time():
    made = assert_as_eager(*TOY_CONVNET, "method=slimming", "method.at=8")
    assert made.replayed_steps >= 5


def test_one_graph_serves_through_updates_short_batches_and_evaluations(monkeypatch):
    captures, capturing = [], graphs.Graph.capturing
    monkeypatch.setattr(graphs.Graph, "capturing", lambda g: captures.append(g) or capturing(g))
    short = ("device=sim", "train.batch_size=32", "train.epochs=5")
    run(*MLP, *short, "method=rigl", "method.interval=5", "train.eval_every=3it")
    assert len(captures) == 1


@pytest.mark.parametrize(
    "method", ["dense", "static", "rigl", "srste", "snfs", "variational_dropout"]
)
def test_a_replayed_resnet20_step_starts_five_operations_at_most(method):
    overrides = ("model.depth=20", "train.steps=1000", "train.batch_size=4", "train.mixup=0.2")
    made = trainer(*TOY_CONVNET, "device=sim", f"method={method}", *overrides)
    steps = made.steps()
    while next(steps) < 6:
        pass
    with counted() as counts:
        next(steps)
    assert counts.operations["graph"] == 1
    assert counts.operations.total() <= 5
    assert not counts.waits


UNDECLARED = {
    "Annealed in the task": (*MLP, f"task._target_={OWN}.Annealed"),
    "HeirOfDeclared in the task": (*MLP, f"task._target_={OWN}.HeirOfDeclared"),
    "squares in the task": (*MLP, f"task.penalty={OWN}.squares"),
    "Net in the model": (*TOY, f"model._target_={OWN}.Net"),
    "hooked_layers.* in the model": (*TOY, f"model._target_={OWN}.hooked_layers"),
    "hooked_gradient.* in the model": (*TOY, f"model._target_={OWN}.hooked_gradient"),
    "patched_layers.* in the model": (*TOY, f"model._target_={OWN}.patched_layers"),
    "GraphModule.* in the model": (*TOY, f"model._target_={OWN}.traced"),
    "Script.* in the model": (*TOY, f"model._target_={OWN}.scripted"),
    "every step has a mask update": (*MLP, f"method._target_={OWN}.by_squares"),
    "optimizer Descent": (*MLP, f"optim._target_={OWN}.Descent"),
    "LeakyRule in the method": (*MLP, f"method._target_={OWN}.leaky"),
    "Quiet in the callbacks": (*MLP, f"callbacks=[{OWN}.Quiet]"),
    "squares in the callbacks": (*MLP, f"callbacks=[{OWN}.squares]"),
    "EveryStep.on_step": (*OWN_NET, f"callbacks=[{OWN}.EveryStep]"),
    "train.fused=false": (*MLP, "train.fused=false"),
    "fp16": (*MLP, "train.precision=fp16"),
    "optim.capturable=true": (*MLP, "optim=torch", "optim.name=RMSprop"),
}


@pytest.mark.parametrize("reason", UNDECLARED)
def test_what_is_not_known_to_be_safe_is_named_before_training(reason):
    with pytest.raises(UsageError, match=f"train.replay=true.*{reason}"):
        trainer(*UNDECLARED[reason], *SIMULATED, "train.replay=true")


def test_a_loss_that_changes_with_the_step_runs_eagerly_and_says_so(capsys):
    overrides = (*MLP, f"task._target_={OWN}.Annealed")
    assert assert_as_eager(*overrides).replayed_steps == 0
    run(*overrides, *SIMULATED)
    assert "Annealed in the task is not declared" in " ".join(capsys.readouterr().out.split())


def test_an_undeclared_teacher_is_not_replayed():
    run(*TOY, f"model._target_={OWN}.Net", "train.steps=2", "device=cpu", out="teacher")
    taught = (*MLP, *SIMULATED, "distill.teacher=teacher", "distill.allow_import=true")
    assert "Net in the task" in trainer(*taught).replay_note


def test_the_cpu_is_eager_without_a_word_unless_replay_is_required(capsys):
    assert trainer(*MLP, "device=cpu").replay_note is None
    assert "no CUDA graphs" in refusal(capsys, *MLP, "device=cpu", "train.replay=true")


@pytest.mark.parametrize(
    "overrides",
    [
        OWN_NET,
        (*TOY, f"model._target_={OWN}.DeclaredNet", "method=srste"),
        (*MLP, f"task._target_={OWN}.CountingOnTheDevice"),
        (*MLP, f"task._target_={OWN}.GivenTheStep"),
        (*MLP, f"task.penalty={OWN}.declared_squares", "method=rigl", "method.interval=8"),
        (*MLP, f"optim._target_={OWN}.DeclaredDescent", "method=static"),
        (*MLP, f"method._target_={OWN}.leaky", "+method.declared=true"),
        (*MLP, f"method._target_={OWN}.by_squares", "+method.declared=true"),
    ],
    ids=lambda overrides: next(word for word in overrides if OWN in word).split(".")[-1],
)
def test_declared_code_is_replayed_exactly(overrides):
    assert assert_as_eager(*overrides).replayed_steps >= 4


@pytest.mark.parametrize("callback", ["MoreDropout", "FreezingABias"])
def test_what_a_callback_changes_makes_a_new_graph(callback):
    overrides = (*OWN_NET, f"callbacks=[{OWN}.{callback}]", *SIMULATED, "train.eval_every=8it")
    with counted() as counts:
        replayed = run(*overrides)
    assert counts.operations["graph"] >= 6
    assert_same_run(replayed, run(*overrides, "train.replay=false", out="eager"))


def test_a_patched_stock_layer_is_foreign(monkeypatch):
    monkeypatch.setattr(torch.nn.ReLU, "forward", lambda layer, features: features.tanh())
    assert "ReLU in the model" in trainer(*MLP, *SIMULATED).replay_note


def test_a_signal_waits_for_a_check(monkeypatch, capsys):
    take_step = Trainer.take_step

    def changing(made, data):
        monkeypatch.setenv(varying_code.SECRET, "1" if made.step < 8 else "2")
        take_step(made, data)

    monkeypatch.setattr(Trainer, "take_step", changing)
    assert (
        interrupt(monkeypatch, (*MLP, *SIMULATED, f"task._target_={OWN}.ReadingASecret"), 10) == 1
    )
    assert "may be wrong" in " ".join(capsys.readouterr().err.split())
    assert list(Path("out").glob("**/checkpoint-*")) == []


@pytest.mark.parametrize(
    ("task", "reason"),
    [
        ("WronglyDeclared", "changes a Python value .*WronglyDeclared"),
        ("SwitchingLater", "changes a Python value .*options.calls"),
        ("ReplacingItsCount", "replaces a tensor"),
        ("Waiting", "wait for the device"),
        ("DrawingOnTheHost", "random numbers on the host"),
    ],
)
def test_a_wrong_declaration_is_noticed_before_it_does_harm(task, reason):
    overrides = (*MLP, f"task._target_={OWN}.{task}")
    with pytest.warns(SparsetrainWarning, match=reason):
        assert assert_as_eager(*overrides).replayed_steps == 0
    with pytest.raises(UsageError, match=f"train.replay=true.*{reason}"):
        finished(*overrides, *SIMULATED, "train.replay=true")


@pytest.mark.parametrize("is_repeatable", [True, False])
def test_the_first_check_finds_a_frozen_number(is_repeatable, monkeypatch):
    monkeypatch.setattr(determinism, "is_repeatable", lambda device: is_repeatable)
    assert assert_as_eager(*MLP, "method=srste").replayed_steps == 11
    made = trainer(*MLP, *SIMULATED, f"task._target_={OWN}.CountingInSecret", "optim.momentum=0")
    with pytest.raises(UsageError, match="declared safe to replay is not"):
        list(made.steps())
    assert made.replayed_steps == 0


def test_a_number_that_changes_later_stops_the_run_and_spoils_no_checkpoint(capsys, tmp_path):
    secret = (f"task._target_={OWN}.ReadingASecret", f"callbacks=[{OWN}.ChangingTheSecret]")
    timing = ("train.eval_every=10it", "checkpoint.every=4it", "out=out")
    assert "may be wrong" in refusal(capsys, *MLP, *SIMULATED, *secret, *timing)
    assert [path.name[-14:-12] for path in tmp_path.glob("out/**/checkpoint-*")] == ["04"]


def test_a_graph_of_ours_that_differs_is_undone(monkeypatch):
    monkeypatch.setattr(graphs.Graph, "replay", lambda graph: None)
    with pytest.warns(SparsetrainWarning, match="differed from an eager step"):
        assert assert_as_eager(*MLP, "method=srste").replayed_steps == 0


def test_a_capture_that_fails_leaves_no_trace(monkeypatch):
    step = torch._fused_sgd_

    def failing(*args, **kwargs):
        if torch.sim.is_current_stream_capturing():
            raise torch.OutOfMemoryError("CUDA out of memory.")
        step(*args, **kwargs)

    monkeypatch.setattr(torch, "_fused_sgd_", failing)
    with pytest.warns(SparsetrainWarning, match="capture failed.*out of memory"):
        assert assert_as_eager(*MLP, "method=topkast").replayed_steps == 0


def test_a_graph_is_made_only_if_memory_is_free(monkeypatch):
    monkeypatch.setattr(torch.sim, "free_memory", 1000)
    # The weights are taken to have fitted, and to have left that little.
    monkeypatch.setattr("sparsetrain.training.placement._free_bytes", lambda device: None)
    with pytest.warns(SparsetrainWarning, match="memory"):
        assert assert_as_eager(*MLP).replayed_steps == 0


def test_loading_a_state_makes_a_new_graph():
    made = trainer(*MLP, *SIMULATED, "method=set", "method.interval=8", "optim.momentum=0")
    saved = None
    for step in made.steps():
        if step == 2:
            saved = torch.utils._pytree.tree_map_only(torch.Tensor, torch.clone, made.state_dict())  # noqa: SLF001
        if step == 10:
            break
    made.load_state_dict(saved)
    list(made.steps())
    whole = finished(*MLP, *SIMULATED, "method=set", "method.interval=8", "optim.momentum=0")
    assert_same_tensors(outcome(made)[0], outcome(whole)[0])


def test_a_replayed_run_that_diverges_says_so():
    made = trainer(*MLP, *SIMULATED, "method=srste")
    with pytest.raises(DivergedError):  # noqa: PT012
        for step in made.steps():
            if step == 8:
                next(made.model.parameters()).data.fill_(torch.nan)
        made.check_loss()


@pytest.mark.parametrize("kernel", ["OwnCopyOfMask", "DeclaredCopyOfMask"])
def test_a_backend_of_ones_own_is_replayed_if_declared_and_follows_new_masks(kernel, monkeypatch):
    # Kernels take only plain tensors, and those of this device are a subclass.
    monkeypatch.setattr(binding, "_STOCK_TYPES", (SimulatedTensor,))
    method = "method=set", "method.interval=8", "method.end=100%"
    made = assert_as_eager(*MLP, *method, f"train.backend={OWN}.{kernel}")
    assert (made.replayed_steps > 0) == (kernel == "DeclaredCopyOfMask")
