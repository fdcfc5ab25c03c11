"""Replay with real graphs. These are skipped without a CUDA device."""

import gc
import warnings

import pytest
import torch

import sparsetrain as st
from sparsetrain.base import graphs
from sparsetrain.base.streams import Stream
from tests.support import METHODS, TOY, TOY_CONVNET, deep_enough, run
from tests.support.graphed_loops import Loop, OwnLoops, replayed_as_eager
from tests.support.own_problem import LANGUAGE, REGRESSION
from tests.support.run_files import assert_same_run
from tests.support.trainers import RIGL, composed, start_for, trainer

pytestmark = [
    pytest.mark.cuda,
    pytest.mark.filterwarnings("ignore:.*(rows to fit them on|cannot take the pattern|left)"),
]
DEVICE = torch.device("cuda", 0)
SHORT = ("device=cuda", "train.steps=40", "train.batch_size=16")


class TestOnCuda(OwnLoops):
    device = "cuda"

    @pytest.fixture(autouse=True)
    def repeatable_convolutions(self, monkeypatch):
        monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)


def assert_replayed_as_eager(monkeypatch, *overrides):
    replays, replay = [], graphs.Graph.replay
    monkeypatch.setattr(graphs.Graph, "replay", lambda graph: replays.append(replay(graph)))
    replayed = run(*overrides, *SHORT, "train.replay=true")
    assert len(replays) > 10
    assert_same_run(replayed, run(*overrides, *SHORT, "train.replay=false", out="eager"))


@pytest.mark.parametrize("name", METHODS)
def test_a_method_is_replayed_exactly(name, monkeypatch):
    is_periodic = composed(f"method={name}")["method"].get("interval", 1) != 1
    options = ["method.interval=8"] if is_periodic else []
    options += deep_enough(name)
    options += start_for(name, *TOY_CONVNET, *deep_enough(name), *SHORT)
    assert_replayed_as_eager(monkeypatch, *TOY_CONVNET, f"method={name}", *options)


@pytest.mark.parametrize(
    "overrides",
    [
        (*TOY_CONVNET, *RIGL, "optim=adamw", "train.precision=bf16", "train.clip_norm=1"),
        (*TOY_CONVNET, "train.mixup=0.2", "train.cutmix=1", "train.weight_average=uniform"),
        ("model=lenet5", "train.rand_augment=9", "train.random_erasing=0.5", "train.accumulate=2"),
        (*TOY_CONVNET, *RIGL, "train.compile=reduce-overhead"),
        (*TOY, "model._target_=tests.support.varying_code.DeclaredNet", "method=srste"),
        (*LANGUAGE, "train.drop_last=true"),
        REGRESSION,
    ],
)
def test_an_option_is_replayed_exactly(overrides, monkeypatch):
    assert_replayed_as_eager(monkeypatch, *overrides)


def test_graphs_on_two_streams_draw_from_their_own_seeds():
    streams, made = [Stream(DEVICE), Stream(DEVICE)], []
    busy = torch.ones(4096, 4096, device=DEVICE)
    busy @ busy
    torch.cuda.synchronize()
    for stream in streams:
        with stream.current():
            busy @ busy
            with (graph := graphs.Graph(DEVICE)).capturing():
                busy @ busy  # The other graph is started while this one has yet to draw.
                made.append((graph, torch.rand(1000, device=DEVICE)))
    for seed, (stream, (graph, _)) in enumerate(zip(streams, made, strict=True)):
        with stream.current():
            torch.cuda.manual_seed(seed)
            graph.replay()
    torch.cuda.synchronize()
    after_replay = torch.rand(1000, device=DEVICE)
    for seed, (_, drawn) in enumerate(made):
        torch.cuda.manual_seed(seed)
        assert torch.equal(drawn, torch.rand(1000, device=DEVICE))
    assert torch.equal(after_replay, torch.rand(1000, device=DEVICE))


def test_waits_are_noted_and_not_shown():
    values = torch.ones(3, device=DEVICE)
    with warnings.catch_warnings(record=True) as shown, graphs.noting_waits(DEVICE) as places:
        total = values.sum()
        assert places == []
        total.item()
    assert len(places) == 1
    assert shown == []


def test_the_free_memory_is_read():
    assert graphs.has_room_for_graph(DEVICE, 0)
    assert not graphs.has_room_for_graph(DEVICE, 1 << 50)


@pytest.mark.parametrize("method", ["static", "srste", "snfs"])
def test_a_replayed_step_does_not_synchronise(method):
    made = trainer(
        *TOY_CONVNET, "device=cuda", "train.batch_size=8", "train.steps=1000", f"method={method}"
    )
    steps = made.steps()
    while next(steps) < 6:
        pass
    with graphs.noting_waits(DEVICE) as places:
        assert [next(steps), next(steps)] == [7, 8]
    assert (places, made.replayed_steps) == ([], 3)


def test_a_capture_works_after_one_that_failed():
    values = torch.ones(3, device=DEVICE)
    with graphs.CaptureStream(DEVICE).current():
        with pytest.raises(RuntimeError), graphs.Graph(DEVICE).capturing():
            values.sum().item()
        with (graph := graphs.Graph(DEVICE)).capturing():
            values.add_(1)
        graph.replay()
    assert values.tolist() == [2, 2, 2]


def test_a_step_inside_autocast_is_replayed_exactly():
    def between(loop, number):
        torch.clear_autocast_cache()

    with torch.autocast("cuda", torch.float16):
        assert replayed_as_eager(lambda: Loop("cuda", st.methods.static(0.5)), between) >= 10


def test_one_replayed_step_outlives_another():
    eager, kept, dropped = (Loop("cuda", st.methods.static(0.5)) for _ in range(3))
    others = [st.replayed(dropped.step, dropped.model, dropped.optimizer)]
    dropped.run(others[0])

    def between(loop, number):
        if number == 12:
            others.clear()
            gc.collect()
            torch.cuda.empty_cache()

    step = st.replayed(kept.step, kept.model, kept.optimizer)
    assert kept.run(step, between) == eager.run(eager.step)
