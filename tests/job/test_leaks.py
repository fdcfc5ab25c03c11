"""Nothing is scored on examples that it, or a run that it comes from, has learnt from."""

import shutil
from pathlib import Path

import pytest
import torch
from hypothesis import given, strategies
from torch.utils.data import TensorDataset

from sparsetrain import export
from sparsetrain.data import Dataset, TensorSplit, from_torch
from sparsetrain.data.dataset import Normalisation
from sparsetrain.job import leaks
from sparsetrain.job.leaks import Examples
from tests.support import QUICK, QUICK_KEYS, refusal, run
from tests.support.run_files import stages

ROWS = ("data._target_=tests.job.test_leaks.rows", *QUICK_KEYS)
WEIGHTS = "source/stages/train/weights.safetensors"
MASKS = "source/stages/train/masks.safetensors"


def rows(train=(0, 200), test=(1000, 1100)):
    """Ranges of one endless table with random labels. A test of null is held out for the run."""

    def part(start, stop):
        inputs = torch.arange(start, stop)[:, None].mul(torch.arange(1, 5)).double().sin().float()
        return TensorDataset(inputs, (inputs[:, 0] * 1e4).long() % 2)

    ranges = {"train": train, "test": test}
    return {role: part(*span) for role, span in ranges.items() if span is not None}


def dataset(train, test, validation=None):
    """Each number stands for one image."""

    def split(numbers):
        pixels = torch.tensor(list(numbers), dtype=torch.int32).view(torch.uint8).view(-1, 1, 2, 2)
        return TensorSplit(pixels, torch.zeros(len(pixels)).long(), Normalisation([0], [1]))

    return Dataset("mine", 2, split(train), split(test), validation and split(validation))


def overlaps(*splits):
    return list(Examples(dataset(*splits)).overlaps(is_learnt_from=True))


def overlaps_of_rows(*splits):
    parts = (TensorDataset(inputs, torch.arange(len(inputs)) % 2) for inputs in splits)
    return list(Examples(from_torch(*parts)).overlaps(is_learnt_from=True))


def forget_record(folder):
    (Path(folder) / "learnt_examples.safetensors").unlink()


@pytest.mark.slow
@pytest.mark.parametrize("is_recorded", [True, False])
@pytest.mark.parametrize(
    "link",
    [
        "start.run=source",
        "start.run=source start.take=masks",
        "distill.teacher=source",
        f"distill.teacher={WEIGHTS}",
        f"model.weights={WEIGHTS} method=fixed",
        f"method=fixed method.masks={MASKS}",
    ],
)
def test_validation_examples_that_a_source_trained_on_are_refused(link, is_recorded, capsys):
    run(*QUICK, "method=static", "method.sparsity=0.5", out="source")
    if not is_recorded:
        forget_record("source")
    error = refusal(capsys, *QUICK, *link.split(), "data.validation=0.1", "out=next")
    assert "learnt from at least 20 of this run's 20 validation examples" in error
    assert not Path("next").exists()


@pytest.mark.slow
def test_a_source_that_held_out_the_same_examples_or_more_is_accepted(capsys):
    run(*QUICK, "data.validation=40", out="source")
    for count in (0, 20, 40):
        run(*QUICK, "start.run=source", f"data.validation={count}", out=f"next{count}")
    assert "10 of this run's 50" in refusal(
        capsys, *QUICK, "start.run=source", "data.validation=50"
    )


def test_what_a_grandparent_trained_on_counts_after_it_is_gone(capsys):
    run(*QUICK, out="first")
    run(*ROWS[1:], *QUICK[:1], "start.run=first", "train.steps=0", out="second")
    shutil.rmtree("first")
    assert "second" in refusal(capsys, *QUICK, "start.run=second", "data.validation=20")


def test_a_run_that_only_evaluates_has_learnt_nothing():
    run(*QUICK, "train.steps=0", out="source")
    assert (
        "validation_loss" in stages(run(*QUICK, "start.run=source", "data.validation=20"))["train"]
    )


def test_the_lineage_follows_an_export_and_a_link(capsys):
    run(*QUICK, out="source")
    assert export.main(["source", "--format", "state_dict"]) == 0
    (exported,) = Path("source/exports/train").glob("state_dict*")
    Path("mine").symlink_to(exported)
    assert "learnt from" in refusal(capsys, *QUICK, "model.weights=mine", "data.validation=20")


@pytest.mark.slow
def test_a_test_split_that_the_source_trained_on_is_refused_even_without_training(capsys):
    run(*ROWS, out="source")
    words = (*ROWS, "start.run=source", "train.steps=0", "data.train=[500,600]")
    assert "50 of this run's 100 test" in refusal(capsys, *words, "data.test=[150,250]")
    run(*words, "data.test=[200,300]")


@pytest.mark.slow
def test_held_out_examples_stay_so_as_the_data_grows(capsys):
    run(*ROWS, "data.test=null", out="source")
    grown = (*ROWS, "data.test=null", "data.train=[0,201]", "start.run=source", "train.steps=0")
    run(*grown)
    assert "has data.hold_out_by=content" in refusal(capsys, *grown, "data.hold_out_by=position")


def test_a_source_without_a_record_whose_data_has_changed_is_refused(capsys):
    def write(count):
        lines = [f"word {number} of many,{'ab'[number % 2]}" for number in range(count)]
        Path("rows.txt").write_text("\n".join(lines))

    words = ("data=text", "data.train=rows.txt", "data.length=8", "model=gpt", "train.steps=1")
    write(100)
    forget_record(run(*words, out="source"))
    write(101)
    assert "has no record of the examples" in refusal(capsys, *words, "start.run=source")


@pytest.mark.slow
@pytest.mark.parametrize("learning", ["train.steps=1", "train.steps=0 method=snip"])
def test_one_table_as_both_splits_is_refused_when_something_learns(learning, capsys):
    same = (*ROWS, "data.test=[0,200]")
    assert "200 of the 200 test examples are training" in refusal(capsys, *same, *learning.split())
    run(*same, "train.steps=0")


@pytest.mark.parametrize(
    ("train", "test"),
    [
        (range(1000), range(999, -1, -1)),
        (range(1000), range(100, 120)),
        (range(50), range(5000)),
        (range(1000), range(950, 1150)),
        ([0, 1] * 50, [1, 0] * 50),
    ],
)
def test_copies_subsets_and_partial_overlaps_are_found(train, test):
    assert len(overlaps(train, test)) == 1


def test_a_validation_split_may_be_neither_of_the_others():
    assert "validation examples are training" in overlaps(range(99), range(200, 299), range(9))[0]
    assert "test examples are validation" in overlaps(range(99), *[range(200, 299)] * 2)[0]


@pytest.mark.slow
@given(strategies.integers(2, 5000), strategies.integers(20, 500), strategies.integers(0, 99))
def test_independent_draws_from_few_inputs_are_no_leak(inputs, tested, seed):
    drawn = torch.randint(inputs, (1000 + tested,), generator=torch.Generator().manual_seed(seed))
    categories = torch.stack([drawn // 5**place % 5 for place in range(6)], 1).float()
    assert overlaps_of_rows(categories[:1000], categories[1000:]) == []


def test_oversampling_before_the_split_is_a_leak():
    order = torch.randperm(600) % 200
    assert overlaps(order[:500].tolist(), order[500:].tolist())
    measured = torch.randn(200, 4)[order]
    assert overlaps_of_rows(measured[:500], measured[500:])


def test_a_small_overlap_is_counted_when_the_run_starts(capsys):
    run(*ROWS, "data.test=[195,295]")
    assert "5 of the 100 test inputs occur in training too" in capsys.readouterr().out


def test_a_twin_across_the_sources_own_splits_is_no_leak_for_a_later_run():
    learnt = Examples(dataset(range(1000), range(995, 1095))).learnt()
    assert len(learnt) == 995
    later = Examples(dataset(range(5000, 5100), range(995, 1095)))
    assert list(later.leaks_from(learnt, "It")) == []


def test_a_leak_shows_in_a_sample_of_a_large_split(monkeypatch):
    monkeypatch.setattr(leaks, "_LARGEST_READ_WHOLE", 100)
    assert len(Examples(dataset(range(5000), range(400))).train) == 500
    assert overlaps(range(5000), range(400))
    assert not overlaps(range(5000), range(5000, 5400))
