import copy
import math
import shutil
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn import functional

from sparsetrain import analysis, models
from sparsetrain.sparsity.layers.blocks import block_names
from sparsetrain.tasks.distillation import squarehead
from tests.support import TOY, TOY_CONVNET, refusal, run
from tests.support.language_models import language_model
from tests.support.own_problem import LANGUAGE, OWN_TASK, REGRESSION
from tests.support.run_files import assert_same_run, stages
from tests.support.trainers import MLP, RIGL, data_of_steps, finished, interrupt, trainer

FROM_RUN = "distill.teacher=teacher"


def first_step(made):
    """The batch, a copy of the student from before the step, and the loss that was logged."""
    step = next(data_of_steps(made))
    student = copy.deepcopy(made.model)
    next(made.steps())
    return step.pieces[0], student, made.window.take()["train_loss"]


def teacher_of(*overrides):
    return analysis.load_runs(run(*overrides, out="teacher"))[0].model(allow_import=True)


def divergence(student, teacher, heat):
    wanted = (teacher / heat).softmax(-1)
    return heat**2 * (wanted * (wanted.log() - (student / heat).log_softmax(-1))).sum(-1)


@pytest.mark.slow
def test_logits_with_a_temperature_from_a_wider_teacher():
    teacher = teacher_of(*TOY, "model.width=0.3")
    weights = ("distill.task_weight=0.3", "distill.output_weight=0.7", "distill.temperature=3")
    made = trainer(*MLP, FROM_RUN, *weights, "optim.momentum=0")
    (inputs, labels), student, logged = first_step(made)
    logits = student(inputs)
    expected = 0.3 * functional.cross_entropy(logits, labels)
    expected += 0.7 * divergence(logits, teacher(inputs).detach(), 3).mean()
    expected.backward()
    assert logged == pytest.approx(expected.item(), 1e-5)
    torch.testing.assert_close(made.model.fc1.weight.grad, student.fc1.weight.grad)


@pytest.mark.slow
def test_a_language_model_distils_on_real_tokens_alone():
    teacher = teacher_of(*LANGUAGE)
    weights = ("distill.task_weight=0", "distill.output_weight=1", "distill.squarehead_weight=2")
    batch, student, logged = first_step(trainer(*LANGUAGE, "model.dropout=0", FROM_RUN, *weights))
    tokens, real = batch.values()

    def hidden(model):
        first = model.blocks[0](model.tokens(tokens) + model.positions.weight)
        return first[real], model.blocks[1](first)[real]

    expected = divergence(student(tokens), teacher(tokens), 2)[:, :-1][real[:, 1:]].mean()
    for own, wanted in zip(hidden(student), hidden(teacher), strict=True):
        expected += 2 * (own - wanted).square().mean() / (wanted.square().mean() + 2**-7)
    assert logged == pytest.approx(expected.item(), 1e-5)


def test_squarehead_by_hand():
    student, teacher = torch.tensor([[[1.0, 1], [9, 9]]]), torch.tensor([[[2.0, 4], [0, 0]]])
    padded = squarehead([student] * 2, [teacher] * 2, torch.tensor([[1, 0]]))
    assert padded.item() == pytest.approx(2 * 5 / (10 + 2**-7))


@pytest.mark.slow
@pytest.mark.parametrize("problem", [REGRESSION, OWN_TASK], ids=["ours", "own"])
def test_values_are_distilled_by_their_squared_error(problem):
    teacher = teacher_of(*problem)
    alone = ("distill.task_weight=0", "distill.output_weight=1")
    (inputs, _), student, logged = first_step(trainer(*problem, FROM_RUN, *alone))
    assert logged == pytest.approx(
        functional.mse_loss(student(inputs), teacher(inputs)).item(), 1e-3
    )


@pytest.mark.slow
def test_the_teacher_sees_the_mixed_batch_and_never_changes():
    teacher_of(*TOY_CONVNET)
    made = trainer(*TOY_CONVNET, FROM_RUN, "train.mixup=1", "train.steps=2")
    (teacher,) = [each for each in vars(made.task).values() if isinstance(each, nn.Module)]
    before, seen = copy.deepcopy(teacher.state_dict()), []
    for model in (made.model, teacher):
        model.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    list(made.steps())
    assert torch.equal(seen[0], seen[1])
    torch.testing.assert_close(teacher.state_dict(), before, rtol=0, atol=0)


@pytest.mark.slow
def test_squarehead_is_the_same_on_the_sparse_kernels():
    teacher_of(*TOY_CONVNET)
    student = (
        *TOY_CONVNET,
        FROM_RUN,
        "method=static",
        "distill.squarehead_weight=1",
        "train.steps=2",
    )
    masked, sparse = (finished(*student, f"train.backend={b}") for b in ("masked", "sparse"))
    torch.testing.assert_close(
        sparse.result().state_dict(), masked.result().state_dict(), atol=1e-4, rtol=0
    )


@pytest.mark.slow
def test_snip_scores_by_the_whole_loss():
    teacher_of(*MLP)
    plain, taught = (
        trainer(*MLP, "method=snip", *more).sparsifier.masks for more in ([], [FROM_RUN])
    )
    assert not torch.equal(plain["fc1.weight"], taught["fc1.weight"])


@pytest.mark.slow
def test_a_distilled_lottery_counts_its_teacher_and_resumes(monkeypatch, capsys):
    run("+exp=lottery", *TOY, "model.width=0.3", "lottery.rounds=1", out="teacher")
    lottery = ("+exp=lottery", *MLP, "lottery.rounds=1", "lottery.controls=[]")
    assert interrupt(monkeypatch, (*lottery, FROM_RUN), 10) > 0
    assert_same_run(run(*lottery, FROM_RUN), run(*lottery, FROM_RUN, out="whole"))
    teacher_flops = 2 * (256 * 90 + 90 * 30 + 30 * 4)  # Of round 0, which is dense.
    alone = stages(run(*lottery, out="alone"))["round_00"]["training_flops"]
    assert stages("out")["round_00"]["training_flops"] == alone + 600 * teacher_flops

    shutil.move("teacher", "moved")
    run(*lottery, "distill.teacher=moved")
    assert "2 of 2 stages are finished" in capsys.readouterr().out
    other = ("distill.teacher=moved", "distill.stage=round_01", "out=out")
    assert "inputs.teacher.checksum" in refusal(capsys, *lottery, *other)


@pytest.mark.slow
def test_each_seed_takes_its_own_teacher_and_they_are_averaged():
    short = (*MLP, "train.steps=8")
    for seed in (0, 1):
        run(*short, f"seed={seed}", out=f"teachers/{seed}")
        for name in ("null", "teachers"):
            run(*short, *RIGL, f"seed={seed}", f"distill.teacher={name}", out=f"runs/{name}{seed}")
    groups = analysis.group_runs(analysis.load_runs("runs"))
    assert [(g.settings, len(g.runs)) for g in groups] == [
        ({"method": "rigl", "teacher": name}, 2) for name in ("lenet_300_100", "none")
    ]


@pytest.mark.slow
def test_a_weights_file_teaches_as_its_run_does():
    torch.save(teacher_of(*MLP).state_dict(), "dense.pt")
    assert_same_run(
        run(*MLP, *RIGL, "distill.teacher=dense.pt"), run(*MLP, *RIGL, FROM_RUN, out="b")
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("student", "message"),
    [
        (("train.steps=1", FROM_RUN), "other data: it has inputs of shape [4, 8, 8]"),
        ((*MLP, "data.seed=1", FROM_RUN), "set distill.other_data=true"),
        (
            (*MLP, "data.seed=1", "distill.teacher=teacher/stages/train/weights.safetensors"),
            "other data",
        ),
        ((*TOY, FROM_RUN, "distill.squarehead_weight=1"), "outputs of the same shapes"),
        (
            (*MLP, FROM_RUN, "distill.squarehead_weight=1", "distill.blocks=fc9"),
            "matches no module",
        ),
        ((*TOY_CONVNET, FROM_RUN, "distill.squarehead_weight=1"), "teacher has no block"),
        ((*MLP, "distill.teacher=nowhere"), "distill.teacher=nowhere does not exist"),
        ((*TOY, "distill.teacher=dense.pt"), "In distill.teacher, 'fc1.weight' has shape"),
    ],
)
def test_a_teacher_that_does_not_fit_is_refused(student, message, capsys):
    torch.save(teacher_of(*MLP, "train.steps=1").state_dict(), "dense.pt")
    assert message in refusal(capsys, *student, "out=out")
    assert not Path("out").exists()


@pytest.mark.slow
def test_a_teacher_may_have_held_out_more_examples():
    teacher_of(*MLP, "train.steps=1", "data.validation=40")
    result = stages(run(*MLP, FROM_RUN, "data.validation=20", "train.steps=1"))["train"]
    assert math.isfinite(result["validation_loss"])


def test_blocks_are_found():
    assert block_names(models.resnet(depth=8)) == ["layer1.0", "layer2.0", "layer3.0"]
    assert block_names(models.lenet_300_100()) == ["fc1", "fc2"]
    assert block_names(language_model("gpt2")) == ["transformer.h.0", "transformer.h.1"]
    assert block_names(language_model("llama")) == ["model.layers.0", "model.layers.1"]
    assert block_names(models.vit(layers=2), "blocks.*") == ["blocks.0", "blocks.1"]
