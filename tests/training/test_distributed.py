import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

from sparsetrain.run import main
from tests.support import QUICK, TOY_CONVNET, run
from tests.support.comparisons import assert_same_tensors
from tests.support.forked_ranks import run_ranks, start_ranks
from tests.support.own_problem import LANGUAGE
from tests.support.processes import start, torchrun, wait_for
from tests.support.rank_worker import (
    first_updates,
    language_steps,
    save_agreement,
    save_language_steps,
)
from tests.support.run_files import assert_same_run, rows, stages
from tests.support.trainers import RIGL

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform != "linux", reason="finds the ranks through /proc"),
]


def test_two_ranks_agree_with_each_other_and_with_one_process():
    run_ranks(2, save_agreement)
    first, second = (torch.load(f"rank{rank}.pt") for rank in (0, 1))
    for method, state in first["methods"].items():
        assert_same_tensors(state, second["methods"][method])

    alone, shared = first_updates(), second["first"]
    torch.testing.assert_close(shared["rigl"], alone["rigl"])
    assert_same_tensors(shared["snip"], alone["snip"])
    assert shared["update"] == alone["update"]
    assert alone["update"]["grown"] > 0
    assert shared["scores"] == pytest.approx(alone["scores"])
    assert shared["scores"]["test_examples"] == 101

    for mine, theirs in zip(first["own"], second["own"], strict=True):
        assert_same_tensors(mine["masks"], theirs["masks"])
        assert torch.equal(mine["weight"], theirs["weight"])
        assert mine["sent"] == ["torch.float32", "torch.int64"]  # BatchNorm's buffers, no masks.
    assert "before you wrap" in first["late"]


def test_ranks_with_uneven_token_counts_give_the_gradient_of_one_process():
    run(*LANGUAGE, "train.steps=3", out="teacher")
    run_ranks(2, save_language_steps)
    alone, (first, second) = language_steps(), (torch.load(f"rank{rank}.pt") for rank in (0, 1))
    assert first.pop("own_tokens") != second.pop("own_tokens")
    del alone["own_tokens"]
    for shared in (first, second):
        torch.testing.assert_close(shared, alone)


def test_a_finished_run_leaves_no_gloo_thread_that_could_abort_the_exit():
    # The ranks are not forked, since it matters what PyTorch imports only after they have met.
    Path("threads.py").write_text(
        "import pathlib, sys\n"
        "from sparsetrain.run import main\n"
        "assert main(sys.argv[1:]) == 0\n"
        "names = [path.read_text() for path in pathlib.Path('/proc/self/task').glob('*/comm')]\n"
        "assert not any('gloo' in name for name in names), names\n"
    )
    subprocess.run(torchrun("threads.py", "+exp=train", *QUICK), check=True)


def kill_under_torchrun(ranks, overrides, is_due):
    launcher = start(torchrun("-m", "sparsetrain.run", *overrides, ranks=ranks))
    wait_for(is_due, launcher)
    workers = Path(f"/proc/{launcher.pid}/task/{launcher.pid}/children").read_text().split()
    os.kill(int(workers[-1]), signal.SIGKILL)
    launcher.communicate()


def kill_forked(ranks, overrides, is_due):
    """The other ranks then get the SIGTERM that torchrun would send them."""
    *others, last = start_ranks(ranks, main, overrides)
    while not is_due():
        assert last.is_alive()
        time.sleep(0.005)
    last.kill()
    last.join()
    for process in others:
        process.terminate()
    for process in others:
        process.join(90)
        assert process.exitcode not in (0, None)


@pytest.mark.parametrize(
    ("ranks", "experiment", "stage", "kill_last_rank"),
    [
        (2, ("+exp=lottery", "lottery.rounds=1"), "round_01", kill_under_torchrun),
        (3, ("+exp=train", *RIGL), "train", kill_forked),
    ],
)
def test_killing_a_rank_and_relaunching_resumes_exactly(ranks, experiment, stage, kill_last_rank):
    def overrides(out):
        short = (*TOY_CONVNET, "train.epochs=3", "checkpoint.every=5", "wandb.mode=disabled")
        return [*experiment, *short, f"out={out}"]

    run_ranks(ranks, main, overrides("whole"))
    kill_last_rank(
        ranks, overrides("killed"), lambda: list(Path("killed/stages", stage).glob("checkpoint-*"))
    )
    assert not Path("killed/stages", stage, "result.json").exists()
    run_ranks(ranks, main, overrides("killed"))
    assert Path("rank0.log").read_text().count(f"{stage}: resuming from step") == 1
    assert_same_run("killed", "whole")
    assert stages("killed")[stage]["test_examples"] == 101
    assert len({(row["stage"], row["step"]) for row in rows("killed")}) == len(rows("killed"))
