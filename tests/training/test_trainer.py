import copy
import math
from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.nn import functional

import sparsetrain as st
from sparsetrain import training
from sparsetrain.data.images.in_memory import Augmentation
from sparsetrain.durations import Timeline
from sparsetrain.training import batching
from sparsetrain.training.checkpoints import Checkpoints
from sparsetrain.training.settings import TrainSettings
from tests.support import TOY_CONVNET, refusal, run, toy_data
from tests.support.comparisons import assert_same_tensors
from tests.support.run_files import rows, stages
from tests.support.trainers import MLP, RIGL, data_of_steps, finished, trainer


def its_batches(made):
    source = data_of_steps(made)
    return [step.pieces[0] for step in source]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "make"),
    [
        ("sgd", lambda groups: torch.optim.SGD(groups, 0.01, momentum=0.9, weight_decay=0.1)),
        ("adam", lambda groups: torch.optim.Adam(groups, 0.01, weight_decay=0.1)),
        ("adamw", lambda groups: torch.optim.AdamW(groups, 0.01, weight_decay=0.1)),
    ],
)
def test_it_equals_a_plain_pytorch_loop(name, make):
    optim = (f"optim={name}", "optim.lr=0.01", "optim.weight_decay=0.1", "optim.decay_all=true")
    options = ("optim.layer_lr={last:0.002}", "train.label_smoothing=0.1", "train.clip_norm=0.5")
    ours = trainer(*MLP, *optim, *options)
    plain = copy.deepcopy(ours.model)
    optimizer = make(
        [{"params": plain[:-1].parameters()}, {"params": plain.fc3.parameters(), "lr": 0.002}]
    )
    rates, losses = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 21), []
    for inputs, labels in its_batches(ours):
        optimizer.zero_grad()
        loss = functional.cross_entropy(plain(inputs), labels, label_smoothing=0.1)
        loss.backward()
        nn.utils.clip_grad_norm_(plain.parameters(), 0.5)
        optimizer.step()
        rates.step()
        losses.append(loss.item() * len(labels))
    assert list(ours.steps()) == list(range(1, 22))
    torch.testing.assert_close(ours.model.state_dict(), plain.state_dict())
    assert ours.window.take()["train_loss"] == pytest.approx(sum(losses) / 600)
    inputs, labels = next(ours.data.test.batches([torch.arange(101)]))
    assert (
        ours.evaluate()["test_accuracy"] == (plain(inputs).argmax(1) == labels).sum().item() / 101
    )


def test_rates_by_hand():
    timeline = Timeline(8, 2)
    stepped = training.step(["2ep", "75%"], gamma=0.5, warmup=2)(timeline)
    assert [stepped(step) for step in range(8)] == [0.5, 1, 1, 1, 0.5, 0.5, 0.25, 0.25]
    cosine = training.cosine(final=0.2, warmup="50%")(timeline)
    assert [cosine(step) for step in (0, 3, 4, 6, 8)] == pytest.approx([0.25, 1, 1, 0.6, 0.2])
    linear = training.linear(final=0.2, warmup="50%")(timeline)
    assert [linear(step) for step in (0, 4, 5, 8)] == pytest.approx([0.25, 1, 0.8, 0.2])


def test_an_epoch_shows_each_example_once_in_a_fresh_order():
    split = replace(toy_data().train, labels=torch.arange(200))
    steps = batching.training_data(split, TrainSettings(batch_size=64, accumulate=3), 0, 0, 8)
    seen = torch.cat([labels for step in steps for _, labels in step.pieces]).view(2, 200)
    assert torch.equal(seen.sort().values, torch.arange(200).expand(2, -1))
    assert not torch.equal(seen[0], seen[1])


def test_accumulation_makes_the_same_updates_and_masks():
    whole, pieces = finished(*MLP, *RIGL), finished(*MLP, *RIGL, "train.accumulate=3")
    torch.testing.assert_close(pieces.model.state_dict(), whole.model.state_dict())


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("fused", ["false", "true"])
def test_mixed_precision_learns_with_a_dynamic_method(precision, fused):
    made = trainer(
        *MLP, *RIGL, f"train.precision={precision}", f"train.fused={fused}", "train.epochs=6"
    )
    dtypes = []
    made.model.fc1.register_forward_hook(lambda _, __, output: dtypes.append(output.dtype))
    if precision == "fp16":
        made.scaler.load_state_dict({**made.scaler.state_dict(), "scale": 2.0**26})
    assert list(made.steps()) == list(range(1, 43))
    assert set(dtypes) == {torch.bfloat16 if precision == "bf16" else torch.float16}
    assert (len(dtypes) > 42) == (precision == "fp16")  # Overflowing batches were tried again.
    assert [update["step"] for update in made.window.take()["mask_updates"]] == list(
        range(4, 32, 4)
    )
    in_fp32 = finished(*MLP, *RIGL, "train.epochs=6").evaluate()["test_loss"]
    assert made.evaluate()["test_loss"] == pytest.approx(in_fp32, rel=0.2)
    assert in_fp32 < 0.7 * math.log(4)


def test_mixup_blends_inputs_and_labels_alike():
    made = trainer(*MLP, "train.mixup=1.0", "train.steps=1")
    plain, seen = copy.deepcopy(made.model), []
    made.model.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    list(made.steps())
    ((inputs, labels),) = its_batches(made)
    own = ((seen[0] - inputs.roll(1, 0)).norm() / (inputs - inputs.roll(1, 0)).norm()).item()
    assert 0.01 < own < 0.99
    targets = functional.one_hot(labels, 4).float()
    expected = functional.cross_entropy(
        plain(seen[0]), own * targets + (1 - own) * targets.roll(1, 0)
    )
    assert made.window.take()["train_loss"] == pytest.approx(expected.item(), rel=1e-5)


def test_the_weight_average_has_the_live_mask():
    made = trainer(*MLP, *RIGL, "train.weight_average=uniform", "train.average_start=5")
    history = [made.model.fc1.weight.detach().clone() for _ in made.steps()][5:]
    expected = torch.stack(history).mean(0) * made.sparsifier.masks["fc1.weight"]
    torch.testing.assert_close(made.result().fc1.weight, expected)


def test_batch_norm_is_reestimated_on_a_copy():
    made = trainer(*TOY_CONVNET, "method=magnitude", "train.bn_batches=1", "train.batch_size=200")
    made.data = replace(made.data, train=replace(made.data.train, augmentation=Augmentation()))
    inputs = next(made.data.train.batches([torch.arange(200)]))[0]
    expected = made.model.conv1(inputs).mean((0, 2, 3))
    torch.testing.assert_close(made.result().bn1.running_mean, expected)
    assert expected.abs().max() > 0.1
    assert not made.model.bn1.running_mean.any()


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        ("train.precision=fp16", "train.fused=true", "optim=adam"),
        ("train.weight_average=0.9", "train.mixup=0.5", "train.accumulate=2", "train.bn_batches=2"),
    ],
)
def test_every_option_resumes_exactly(options, tmp_path):
    whole, resumed = (trainer(*TOY_CONVNET, *RIGL, *options) for _ in "ab")
    for step in whole.steps():
        if step == 10:
            Checkpoints(tmp_path).save(step, whole.state_dict())
    resumed.load_state_dict(Checkpoints(tmp_path).load())
    list(resumed.steps())
    assert_same_tensors(resumed.result().state_dict(), whole.result().state_dict())


SPARSE, DENSE = 2 * 256 * 30 // 4 + 2 * 300 // 4 + 2 * 40 // 4, 2 * (256 * 30 + 300 + 40)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "per_example"),
    [
        (("method=static",), 3 * SPARSE),
        (("method=rigl", "method.interval=5", "method.end=21"), 3 * SPARSE + (DENSE - SPARSE) / 5),
        (("method=dpf", "method.end=0"), 2 * SPARSE + DENSE),
        (("method=topkast",), 2 * SPARSE + DENSE / 2),
        (("method=snfs",), 2 * SPARSE + DENSE),
        (("method=magnitude", "method.at=5"), 3 * (DENSE / 4 + 3 * SPARSE / 4)),
    ],
)
def test_logged_flops(method, per_example):
    shape = (
        "method.sparsity=0.75",
        "method.budget=uniform",
        "train.steps=20",
        "train.batch_size=50",
    )
    result = stages(run("+exp=train", *MLP, *method, *shape))["train"]
    assert (result["inference_flops"], result["dense_inference_flops"]) == (SPARSE, DENSE)
    assert result["training_flops"] == rows("out")[-1]["training_flops"] == 1000 * per_example


def test_rows_hold_every_mask_update_and_both_splits():
    run("+exp=train", *MLP, *RIGL, "data.validation=40", "train.log_every=2")
    logged = rows("out")
    assert [row["step"] for row in logged if "test_accuracy" in row] == [5, 10, 15]
    assert [row["step"] for row in logged] == [2, 4, 5, 6, 8, 10, 12, 14, 15]
    updates = [update for row in logged for update in row["mask_updates"]]
    assert [update["step"] for update in updates] == [4, 8]
    assert all(update["pruned"] == update["grown"] > 0 for update in updates)
    assert (logged[-1]["test_examples"], logged[-1]["validation_examples"]) == (101, 40)
    assert logged[0]["lr"] == pytest.approx(0.025 * (1 + math.cos(math.pi / 15)))


def test_channels_last_is_used_only_where_it_is_safe(capsys):
    def is_channels_last(width):
        weight = trainer(*TOY_CONVNET, f"model.width={width}").model.layer1[0].conv1.weight
        return weight.is_contiguous(memory_format=torch.channels_last)

    assert is_channels_last(1)
    assert not is_channels_last(0.25)
    assert "unsafe on the CPU" in refusal(capsys, *TOY_CONVNET, "train.channels_last=true")


def test_top5_by_hand():
    made = trainer("train.steps=1")
    with st.editing(made.model):
        made.model.fc3.weight.zero_()
        made.model.fc3.bias.copy_(torch.arange(10))
    labels, scores = made.data.test.labels, made.evaluate()
    assert scores["test_accuracy"] == (labels == 9).sum().item() / 2000
    assert scores["test_top5_accuracy"] == (labels >= 5).sum().item() / 2000


@pytest.mark.filterwarnings("ignore:A mask update waits")
@pytest.mark.parametrize("more", [(), RIGL, ("method=dpf",), ("train.precision=fp16",)])
def test_a_non_finite_loss_stops_the_run(more, capsys):
    error = refusal(capsys, "+exp=train", *MLP, *more, "optim.lr=1e12", "out=out")
    assert "loss became non-finite" in error


def test_a_held_learning_rate_by_hand():
    factor = training.linear(warmup=2, hold=4)(Timeline(8))
    assert [factor(step) for step in range(8)] == [0.5, 1, 1, 1, 1, 0.75, 0.5, 0.25]
