"""What a method says of itself is what it does, and what it needs is brought or asked for."""

import json
from pathlib import Path

import pytest
import torch

import sparsetrain as st
from sparsetrain import models
from sparsetrain.config.composing import compose_config
from sparsetrain.durations import Timeline
from tests.support import METHODS, QUICK, TOY, networks, refusal, run
from tests.support.run_files import edit, stages
from tests.support.small_models import adamw, batch, convnet, loss_of, mlp, train

ONE_SHOT = {"grasp", "lamp", "magnitude", "obd", "random", "snip", "static", "synflow"}
CALIBRATED = {"flap", "ria", "shortgpt", "sparsegpt", "wanda"}
LATENT = {"dpf", "edge_popup", "movement", "srste", "sste", "str", "topkast", "variational_dropout"}
LATENT |= {"maskllm"}
MOVING = {"acdc", "gmp", "granet", "mest", "rigl", "set", "slimming", "snfs", "srigl"}
HOLDS_FOR = {
    "is_dense": {"dense", "small_dense"},
    "is_one_shot": ONE_SHOT | CALIBRATED,
    "takes_any_sparsity": ONE_SHOT | CALIBRATED,
    "updates_masks": LATENT | MOVING,
    "keeps_pruned_values": LATENT,
    "needs_calibration": CALIBRATED,
    "needs_trained_weights": CALIBRATED | {"maskllm", "obd"},
    "refits_weights": {"flap", "sparsegpt"},
    "may_use_loss": {"grasp", "obd", "snip"},
    "edits_gradients": {"slimming", "variational_dropout"},
    "sets_initial_values": set(),
    "uses_initial_weights": set(),
    "works_on_shards": {
        *("dense", "small_dense", "magnitude", "lamp", "random", "gmp", "acdc"),
        *("static", "set", "rigl", "granet"),
    },
}


def named(name):
    has_sparsity = name not in ("dense", "maskllm", "str", "soft_threshold", "variational_dropout")
    return getattr(st.methods, name)(*([{}] if name == "fixed" else [0.5] * has_sparsity))


@pytest.mark.parametrize("fact", HOLDS_FOR)
def test_a_property_holds_for_just_these_methods(fact):
    assert {name for name in METHODS if getattr(named(name), fact)} == HOLDS_FOR[fact]


@pytest.mark.parametrize(
    ("method", "fact"),
    [
        (st.methods.magnitude(0.5, at="0%"), "is_one_shot"),
        (st.methods.magnitude(0.5, at="0ep"), "is_one_shot"),
        (st.methods.magnitude(0.5, at="0.5%"), "updates_masks"),
        (st.methods.magnitude(0.5, at=10), "updates_masks"),
        (st.methods.gmp(0.5, "owl"), "needs_trained_weights"),
        (st.methods.slimming(at=0), "needs_trained_weights"),
        (st.methods.rigl(0.5, score="same_sign"), "uses_initial_weights"),
        (st.methods.rigl(0.5, grow="snip"), "may_use_loss"),
        (st.methods.static(0.5, supar=True), "sets_initial_values"),
    ],
)
def test_a_property_follows_the_arguments(method, fact):
    assert getattr(method, fact)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:No weight is left")
@pytest.mark.parametrize("name", sorted(set(METHODS) - {"small_dense"}))
def test_the_masks_and_weights_behave_as_the_properties_say(name):
    model, calls = (
        models.resnet((4, 5, 5), 4, depth=14, width=0.25) if name == "shortgpt" else convnet(),
        [],
    )
    method = st.methods.str(logit=-3.0) if name == "str" else named(name)
    before = {key: weight.clone() for key, weight in model.state_dict().items()}

    def loss(scored):
        calls.append(scored)
        return loss_of(scored).reshape([1] * (name == "obd"))

    inputs = batch(model)[0]
    given = {"calibration": [inputs]} if method.needs_calibration else {}
    given |= {"loss": loss, "example": inputs, "training_examples": 16, "exclude": "last"}
    sparsifier = st.sparsify(model, optimizer := adamw(model), method, total_steps=40, **given)
    first, baked = sparsifier.masks, st.bake(model).state_dict()
    if method.is_one_shot:
        is_refitted = any((baked[key] != before[key])[mask].any() for key, mask in first.items())
        assert is_refitted == method.refits_weights
    has_moved = False
    for step in range(40):
        train(model, optimizer, 1, first=step)
        has_moved |= any(not torch.equal(first[key], m) for key, m in sparsifier.masks.items())
    assert has_moved == method.updates_masks
    assert bool(calls) == method.may_use_loss
    assert bool(first) != method.is_dense


def test_states_name_methods_and_parts_as_the_released_ones_do():
    """A state loads only under the same description, so a part's name must outlive its place."""
    stored = json.loads(Path(__file__).with_name("stored_names.json").read_text())
    methods = {name: named(name) for name in set(st.methods.__all__) - {"small_dense"}}
    methods |= {str(b): st.methods.magnitude(0.5, b) for b in ("er", "owl", "flops", {"last": 0.5})}
    for pattern in ("transposable", "block4x4", "rows", "channel"):
        methods[pattern] = st.methods.magnitude(0.5, pattern=pattern)
    assert {name: method.description() for name, method in methods.items()} == stored


@pytest.mark.slow
@pytest.mark.parametrize(
    "keys",
    [
        "method=wanda",
        "method=sparsegpt train.steps=0",
        "method=obd",
        "method=obd method.at=0%",
        "method=magnitude method.score=obd",
        "method=gmp method.budget=owl",
        "method=wanda start.run=drawn",
        "method=wanda start.run=drawn seed=1",
        "+exp=instability method=wanda",
        "+exp=lottery method=wanda train.steps=0",
    ],
)
def test_a_method_for_trained_weights_is_refused_random_ones(keys, capsys):
    if "drawn" in keys:
        run(*QUICK, "train.steps=0", out="drawn")
    assert "starts from random weights" in refusal(capsys, *QUICK, *keys.split(), "out=out")
    assert not Path("out").exists()


@pytest.mark.slow
def test_a_ticket_has_trained_weights_only_if_it_was_rewound_to_a_later_step(capsys):
    lottery = ("+exp=lottery", *QUICK, "lottery.rounds=1", "lottery.controls=[]")
    ticket = (*QUICK, "start.take=ticket", "method=wanda", "method.sparsity=0.8")
    early, late = run(*lottery, out="early"), run(*lottery, "lottery.rewind=4", out="late")
    assert "starts from random weights" in refusal(capsys, *ticket, f"start.run={early}")
    run(*ticket, f"start.run={late}")


@pytest.mark.slow
def test_weights_that_are_trained_first_or_loaded_by_the_model_itself_will_do():
    assert stages(run(*QUICK, "method=obd", "method.at=50%"))["train"]["sparsity"] > 0.89
    torch.save(networks.flat().state_dict(), "pretrained.pt")
    own = (*TOY, "model._target_=tests.support.networks.flat", "+model.file=pretrained.pt")
    assert stages(run(*own, "method=wanda", out="own"))["train"]["sparsity"] == 0.5
    assert stages(run("+exp=curve", *own, "train.steps=0", out="curve"))["dense"]["scan"]


@pytest.mark.slow
@pytest.mark.filterwarnings("default:.*starts from random weights")
def test_a_run_that_pruned_random_weights_still_resumes(capsys):
    folder = run(*QUICK, "method=magnitude", "method.sparsity=0.5")
    edit(folder / "config.yaml", lambda config: config["method"].update(score="obd"))
    again = run(str(folder / "config.yaml"), "--allow-import", out="again")
    assert "starts from random weights" in capsys.readouterr().err
    assert stages(again)["train"]["steps"] == 8


@pytest.mark.slow
@pytest.mark.parametrize(
    ("keys", "optimizer", "lr", "decay"),
    [
        ("method=variational_dropout", "adam", 1e-3, 0),
        ("method=variational_dropout data=cifar10 model=resnet20", "adam", 1e-3, 0),
        ("method=variational_dropout optim.lr=0.02", "adam", 0.02, 0),
        ("method=variational_dropout optim=adamw", "adamw", 1e-3, 0.01),
        ("method=variational_dropout model=hf model.name=x", "adamw", 5e-5, 0.01),
        ("method=topkast", "sgd", 0.05, 1e-4),
        ("method=topkast optim=adam", "adam", 1e-3, 1e-4),
        ("method=topkast data=cifar100 model=resnet20", "sgd", 0.1, 5e-4),
        ("method=topkast model=gpt", "adamw", 1e-3, 0.01),
        ("method=topkast optim.weight_decay=0.002", "sgd", 0.05, 0.002),
        ("method=topkast method.explore=false", "sgd", 0.05, 0),
        ("method=gmp", "sgd", 0.05, 0),
    ],
)
def test_a_method_brings_what_it_needs_unless_that_is_given(keys, optimizer, lr, decay):
    optim = compose_config(keys.split())["optim"]
    assert optim["_target_"] == f"sparsetrain.training.{optimizer}"
    assert (optim["lr"], optim["weight_decay"]) == (lr, decay)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("method=variational_dropout optim=sgd", "Use Adam"),
        ("method=variational_dropout method.start=9 method.end=9", "when the run is over"),
        ("method=topkast optim.weight_decay=0", "explores through weight decay"),
        ("method=topkast optim=torch optim.name=RMSprop", "explores through weight decay"),
        ("method=magnitude method.score=same_sign", "the very weights that it prunes"),
        ("+exp=curve method.score=same_sign", "the very weights that it prunes"),
        ("+exp=sensitivity method.budget=owl", "nothing to share out"),
        ("+exp=lottery lottery.rate=1e-6", "round 1 removes no weight"),
    ],
)
def test_a_value_that_leaves_the_method_idle_is_refused(keys, message, capsys):
    assert message in refusal(capsys, *QUICK, *keys.split(), "out=out")
    assert not Path("out/stages").exists()


def update_steps(method, steps):
    plan = method.schedulers[-1].schedule.plan(Timeline(steps))
    return [step for step in range(steps + 1) if plan(step) is not None]


@pytest.mark.parametrize("name", ["rigl", "srigl"])
@pytest.mark.parametrize("sparsity", [0.5, 0.8, 0.9, 0.93])
@pytest.mark.parametrize("steps", [200, 333, 1000, 5000])
def test_the_default_updates_add_a_twentieth_to_a_run_at_most(name, sparsity, steps):
    updates = update_steps(getattr(st.methods, name)(sparsity), steps)
    assert 0 < len(updates) * sparsity <= 0.05 * 3 * (1 - sparsity) * steps


def test_the_default_interval_is_the_papers_in_a_long_run_and_leaves_a_short_one_an_update():
    for sparsity in (0.5, 0.9, 0.999):
        assert update_steps(st.methods.rigl(sparsity), 4000) == [*range(100, 3000, 100)]
    for steps in range(3, 140):
        assert len(update_steps(st.methods.rigl(0.99), steps)) == 1
    assert update_steps(st.methods.rigl(0.99, interval=None), 200) == [*range(7, 150, 7)]


def test_granet_regrows_seldom_in_a_short_run_but_only_when_it_prunes():
    prune, _ = (method := st.methods.granet(0.95)).schedulers
    assert prune.schedule.steps(Timeline(100)) == (0, 70, 3)
    assert update_steps(method, 100) == [21, 42, 63, 84]


@pytest.mark.parametrize("rule", [st.parts.Prune, st.parts.Regrow])
@pytest.mark.parametrize(
    "amount", [{"0.weight": 0.5}, [0.5, 0.2], torch.ones(2), "0.5", -1, torch.nan]
)
def test_a_schedule_must_give_one_amount_and_is_refused_before_training(rule, amount):
    class Late:
        def plan(self, timeline):
            return lambda step: amount if step == 7 else None

    scheduler = rule(0.5, schedule=Late()) if rule is st.parts.Prune else rule(Late())
    with pytest.raises(st.UsageError, match=r"(?s)schedule Late gives .* at step 7.*one amount"):
        st.sparsify(mlp(), None, st.parts.Method(scheduler), total_steps=10)


def test_scores_that_are_all_zero_are_refused_where_no_training_can_mend_them():
    torch.nn.init.zeros_((model := mlp())[2].weight)
    with pytest.raises(st.UsageError, match=r"Every score is 0 in 2\.weight"):
        st.sparsify(model, None, st.methods.magnitude(0.5, "uniform"))
    with pytest.warns(UserWarning, match="rank nothing"):
        st.sparsify(model, None, st.methods.srste())
