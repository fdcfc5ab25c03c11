import copy
import itertools
from pathlib import Path

import pytest
import pytorch_optimizer
import schedulefree
import torch
from torch.nn import functional

from sparsetrain.base import files
from sparsetrain.config.composing import compose_config
from sparsetrain.errors import repeating_saved_run
from sparsetrain.job.binding import bind_job
from sparsetrain.training.checkpoints import Checkpoints
from tests.support import TOY, TOY_CONVNET, refusal, run
from tests.support.comparisons import assert_same_tensors
from tests.support.own_problem import LANGUAGE
from tests.support.run_files import stages
from tests.support.torch_probes import needs_muon
from tests.support.trainers import MLP, RIGL, data_of_steps, finished, interrupt, trainer

OWN = "optim._target_=tests.training.test_any_optimizer"
SAM = (
    "optim._target_=pytorch_optimizer.SAM",
    "optim.base_optimizer=torch.optim.SGD",
    "optim.lr=0.05",
)


class Sharpness(torch.optim.Optimizer):
    """SAM as one writes it for a paper. Nothing but its behaviour shows that it needs a closure."""

    def __init__(self, params, lr=0.05):
        super().__init__(params, {"lr": lr})

    @torch.no_grad()
    def step(self, closure=None):
        weights = [p for group in self.param_groups for p in group["params"]]
        norm = torch.stack([p.grad.norm() for p in weights]).norm() + 1e-12
        shifts = [0.05 * p.grad / norm for p in weights]
        if closure is not None:
            for weight, shift in zip(weights, shifts, strict=True):
                weight.data += shift
            closure()
            for weight, shift in zip(weights, shifts, strict=True):
                weight.data -= shift
        for weight in weights:
            weight.data -= self.param_groups[0]["lr"] * weight.grad


class Forgetful(torch.optim.SGD):
    calls = 0

    def step(self, closure=None):
        self.calls += 1
        self.param_groups[0]["lr"] /= self.calls
        super().step()


class Secretive(torch.optim.SGD):
    def __init__(self, params, lr=0.01):
        super().__init__(params, lr)
        self.calls = itertools.count(1)

    def step(self, closure=None):
        self.param_groups[0]["lr"] /= next(self.calls)
        super().step()


class Lenient(torch.optim.SGD):
    """It takes any keyword, and keeps them all in its groups. One of them acts only late."""

    def __init__(self, params, lr=0.01, **options):
        super().__init__(params, lr)
        self.param_groups[0].update(options, steps=0)

    def step(self, closure=None):
        group = self.param_groups[0]
        group["steps"] += 1
        if group["steps"] > 100:
            group["lr"] *= group.get("late_decay", 1)
        super().step()


def swallowing_factory(params, **options):
    return torch.optim.SGD(params, 0.01, momentum=options.get("momentum", 0))


def two_optimizers(model, lr):
    return [torch.optim.SGD(model.fc1.parameters(), lr), torch.optim.Adam(model.fc3.parameters())]


def only_matrices(params, lr=0.01):
    return torch.optim.Adam([p for p in params if p.dim() == 2], lr)


def plain_loop(made, create, uses_closure=False):
    model = copy.deepcopy(made.model)
    optimizer = create(model.parameters())
    getattr(optimizer, "train", lambda: None)()
    for step in data_of_steps(made):

        def closure(batch=step.pieces[0]):
            model.zero_grad()
            loss = functional.cross_entropy(model(batch[0]), batch[1])
            loss.backward()
            return loss

        closure()
        optimizer.step(closure if uses_closure else None)
    getattr(optimizer, "eval", lambda: None)()
    return model


def sam(parameters):
    return pytorch_optimizer.SAM(parameters, torch.optim.SGD, lr=0.05)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("overrides", "create", "uses_closure"),
    [
        (
            ("optim=torch", "optim.name=RMSprop", "optim.alpha=0.9"),
            lambda p: torch.optim.RMSprop(p, alpha=0.9),
            False,
        ),
        (("optim._target_=torch.optim.RMSprop",), torch.optim.RMSprop, False),
        (
            ("optim=torch", "optim.name=LBFGS", "optim.max_iter=2", "optim.lr=0.1"),
            lambda p: torch.optim.LBFGS(p, 0.1, 2),
            True,
        ),
        (("optim._target_=schedulefree.AdamWScheduleFree",), schedulefree.AdamWScheduleFree, False),
        ((f"{OWN}.only_matrices",), only_matrices, False),
        (SAM, sam, True),
        ((f"{OWN}.Sharpness",), sam, True),
    ],
)
def test_it_equals_a_plain_loop_with_the_optimizers_own_defaults(overrides, create, uses_closure):
    made = trainer(*MLP, *overrides, "schedule=constant", "train.steps=6")
    plain = plain_loop(made, create, uses_closure)
    for _ in made.steps():
        made.evaluate()  # It must leave a schedule-free optimizer where it was.
    torch.testing.assert_close(made.result().state_dict(), plain.state_dict())


@pytest.mark.slow
@pytest.mark.parametrize(
    "overrides",
    [
        pytest.param(("optim=muon", *RIGL), marks=needs_muon),
        pytest.param(("optim=muon", "method=movement"), marks=needs_muon),
        ("optim=torch", "optim.name=LBFGS", "optim.max_iter=2", "optim.lr=0.1", "method=static"),
        ("optim=torch", "optim.name=Adafactor", *RIGL),
        (*SAM, "optim.momentum=0.9", *RIGL),
        (*SAM, "method=movement"),
        (f"{OWN}.Sharpness", "method=srste", "masks.include=fc1"),
        (f"{OWN}.two_optimizers", *RIGL),
        (f"{OWN}.Forgetful", *RIGL),
        ("optim._target_=pytorch_optimizer.Prodigy", *RIGL),
        ("optim._target_=schedulefree.AdamWScheduleFree", *RIGL),
        (
            "optim._target_=timm.optim.create_optimizer_v2",
            "optim.opt=lookahead_lamb",
            "optim.lr=0.01",
            *RIGL,
        ),
    ],
    ids=" ".join,
)
def test_masks_hold_and_a_resume_is_exact(overrides, tmp_path):
    whole, resumed = (trainer(*MLP, *overrides, "train.steps=14") for _ in "ab")
    for step in whole.steps():
        if step == 7:
            Checkpoints(tmp_path).save(step, whole.state_dict())
    resumed.load_state_dict(Checkpoints(tmp_path).load())
    assert list(resumed.steps()) == list(range(8, 15))
    weights = whole.result().state_dict()
    assert_same_tensors(resumed.result().state_dict(), weights)
    assert not any(weights[name][~mask].any() for name, mask in whole.sparsifier.masks.items())


@pytest.mark.parametrize("choice", ["optim=muon", "optim._target_=torch.optim.Muon"])
@needs_muon
def test_muon_gets_the_matrices_and_adamw_the_rest(choice):
    made = finished(*LANGUAGE, choice, "train.steps=1")
    muon, adamw = made.state_dict()["optimizer"]
    with_muon = {name for name, p in made.model.named_parameters() if p in made.optimizer.state}
    layers = [
        f"blocks.{i}.{n}" for i in "01" for n in ("attention.qkv", "attention.out", "up", "down")
    ]
    assert with_muon == {f"{name}.weight" for name in (*layers, "head")}
    assert len(muon["state"]) + len(adamw["state"]) == len(list(made.model.parameters()))
    assert all("exp_avg_sq" in state for state in adamw["state"].values())


def test_sam_costs_two_passes_and_updates_batch_norm_once():
    usual, sharp = (finished(*TOY_CONVNET, *more, "train.steps=1") for more in ((), SAM))
    assert sharp.flops.total() == 2 * usual.flops.total()
    assert torch.equal(sharp.model.bn1.running_mean, usual.model.bn1.running_mean)


def test_layer_rates_and_decay_reach_any_optimizer():
    options = ("optim.layer_lr={last:0.5}", "optim.decay_all=false", "optim.weight_decay=0.1")
    groups = trainer(*MLP, "optim._target_=torch.optim.NAdam", *options).optimizer.param_groups
    found = [(len(g["params"]), g["lr"], g["weight_decay"]) for g in groups]
    assert found == [(2, 0.002, 0.1), (2, 0.002, 0), (1, 0.5, 0.1), (1, 0.5, 0)]


@pytest.mark.filterwarnings("default:.*must start again")
def test_an_optimizer_whose_state_cannot_be_saved_trains_but_does_not_resume(monkeypatch, capsys):
    line = (*MLP, f"{OWN}.Secretive", "train.steps=6")
    run(*line, out="whole")
    assert "must start again" in capsys.readouterr().err
    interrupt(monkeypatch, line, 3)
    assert "the resumed run would differ" in refusal(capsys, *line, "out=out")


@pytest.mark.parametrize(
    "overrides",
    [
        (f"{OWN}.Lenient", "optim.late_decay=0.5"),
        (f"{OWN}.Lenient", "optim.foreach=false"),
        (f"{OWN}.swallowing_factory", "optim.momentum=0"),
        (*SAM, "optim.foreach=true", "optim.nesterov=false"),
    ],
    ids=" ".join,
)
def test_an_option_that_is_read_is_taken_even_if_a_few_steps_show_no_effect(overrides):
    assert finished(*MLP, *overrides, "train.steps=1").step == 1


def test_a_saved_run_with_an_ignored_option_is_repeated_as_it_was():
    line = (*MLP, "optim._target_=pytorch_optimizer.Lion", "train.steps=2")
    with repeating_saved_run(), pytest.warns(UserWarning, match="ignores optim.beats"):
        repeated = finished(*line, "optim.beats=[0.5,0.5]")
    assert_same_tensors(repeated.result().state_dict(), finished(*line).result().state_dict())


@needs_muon
def test_muon_is_refused_where_adamw_would_train_most_weights(capsys):
    advice = refusal(capsys, *TOY_CONVNET, "optim=muon", "out=out").split()[-1].rstrip(".")
    made = finished(*TOY_CONVNET, advice, "train.steps=1")
    assert made.optimizer.state[made.model.layer1[0].conv1.weight]["use_muon"]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (("optim=torch", "optim.name=rmsprop"), "Did you mean 'RMSprop'"),
        (
            ("optim=torch", "optim.name=Adam", "optim.momentum=0.9"),
            "no key 'optim.momentum' for Adam",
        ),
        (("optim=torch", "optim.name=SparseAdam"), "SparseAdam cannot take a step"),
        (("optim._target_=torch.optim.Adam", "optim.nesterov=false"), "no key 'optim.nesterov'"),
        (("optim._target_=torch.optim.Adam", "optim.lr=-1"), "Invalid learning rate"),
        (("optim._target_=pytorch_optimizer.SAM",), "optim.base_optimizer needs a value"),
        (
            ("optim._target_=pytorch_optimizer.Lion", "optim.beats=[0.9,0.9]"),
            "Lion ignores optim.beats. Did you mean 'betas'",
        ),
        (("optim._target_=pytorch_optimizer.Lion", "optim.momentum=0.9"), "ignores optim.momentum"),
        ((f"{OWN}.Lenient", "optim.decay_late=0.5"), "Lenient ignores optim.decay_late"),
        ((f"{OWN}.swallowing_factory", "optim.momentun=0.9"), "ignores optim.momentun"),
        (("optim._target_=copy.copy",), "must return an optimizer"),
        ((*SAM, "train.precision=fp16"), "Use bf16"),
        ((f"{OWN}.two_optimizers", "optim.decay_all=false"), "groups its parameters itself"),
    ],
)
def test_mistakes_are_named(overrides, message, capsys):
    assert message in refusal(capsys, *MLP, *overrides, "out=out")
    assert not Path("out").exists()


def passes_on(input_shape, classes, **options):
    from tests.support.own_problem import Net

    return Net(input_shape, classes, **options)


def constant_rate():
    return lambda timeline: lambda step: 1.0


@pytest.mark.parametrize(
    "model", ["support.own_problem.Net", "training.test_any_optimizer.passes_on"]
)
def test_a_target_is_not_blamed_for_keys_of_our_recipes(model):
    own = (
        f"model._target_=tests.{model}",
        "schedule._target_=tests.training.test_any_optimizer.constant_rate",
    )
    result = stages(run(*TOY, "model=conv2", *own, "model.hidden=5", "train.steps=1"))["train"]
    assert result["parameters"] == 257 * 5 + 6 * 4


@pytest.mark.slow
def test_a_key_in_the_users_own_file_counts_as_typed(capsys):
    files.write_text(Path("mine/optim/own.yaml"), "_target_: torch.optim.Rprop\nlr: 0.05\n")
    config = bind_job(compose_config(["data=imagenet", "optim=own"], ["mine"])).config
    assert config["optim"] == {"_target_": "torch.optim.Rprop", "lr": 0.05}
    files.write_text(
        Path("mine/optim/own.yaml"), "_target_: torch.optim.Rprop\nweight_decay: 0.0\n"
    )
    assert "no key 'optim.weight_decay'" in refusal(capsys, "--config-dir", "mine", "optim=own")
