"""All methods take the same tensors, so that their results compare."""

import pytest
import torch
import transformers
from torch import nn

import sparsetrain as st
from sparsetrain import analysis
from tests.support import METHODS, QUICK, STRUCTURED, TOY, refusal, run
from tests.support.language_models import Untied, language_loss, language_model, tokens
from tests.support.run_files import edit, stages, tensors
from tests.support.small_models import mlp

UNTIED = (
    *("data._target_=tests.support.own_problem.sentences", "train.batch_size=8", "train.steps=2"),
    "model._target_=tests.support.language_models.Untied",
)
BODY = {"up.weight", "down.weight"}


def pruned_in(folder):
    return {name for name, mask in tensors(folder, kind="masks").items() if not mask.all()}


def as_released(folder):
    """The path of the run's config, as it would be had no key said which tensors methods take."""

    def forget(config):
        del config["masks"]["by_method"], config["masks"]["all_matrices"]
        config["inputs"].pop("unpruned", None)

    edit(folder / "config.yaml", forget)
    return str(folder / "config.yaml")


@pytest.mark.filterwarnings("ignore:.*rows to fit them on", "ignore:No weight is left")
@pytest.mark.parametrize(
    "name", sorted(set(METHODS) - STRUCTURED - {"dense", "small_dense", "slimming"})
)
def test_every_method_takes_a_language_models_blocks_and_not_its_head(name):
    model = language_model("llama")
    blocks = [f"{n}.weight" for n, m in model.named_modules() if n.endswith("_proj")]
    learns_sparsity = name in ("maskllm", "str", "variational_dropout")
    options = {"iterations": 1} if name == "synflow" else {}
    method = getattr(st.methods, name)(*(() if learns_sparsity else (0.5,)), **options)
    loss = (lambda m: language_loss(m)[None]) if name == "obd" else language_loss
    if name == "grasp":
        loss = lambda m: m(tokens()).logits.square().mean()  # noqa: E731
    given = {"calibration": [tokens()]} if method.needs_calibration else {}
    sparsifier = st.sparsify(
        model,
        None,
        method,
        total_steps=99,
        training_examples=9,
        loss=loss,
        example=tokens(),
        **given,
    )
    assert list(sparsifier.masks) == blocks


def test_a_head_is_pruned_if_it_is_included():
    masks = st.sparsify(Untied(), None, st.methods.magnitude(0.5), include=["up", "last"]).masks
    assert set(masks) == {"up.weight", "head.weight"}


@pytest.mark.parametrize("positions", [10, 12, 40])
@pytest.mark.parametrize("pattern", ["unstructured", "2:4", "fan_in"])
def test_a_head_is_found_wherever_it_is_registered(positions, pattern):
    method = st.methods.magnitude(0.5, "uniform", pattern=pattern)
    example = torch.zeros(1, 4, dtype=torch.long)
    assert (
        set(st.sparsify(Untied(positions=positions), None, method, example=example).masks) == BODY
    )


def test_a_wrapper_without_layers_has_the_head_of_the_model_inside():
    method = st.methods.magnitude(0.5)
    untied = nn.ModuleDict({"net": language_model("llama")})
    assert "net.lm_head.weight" not in st.sparsify(untied, None, method).masks
    tied = nn.ModuleDict({"net": language_model("gpt2")})
    assert len(st.sparsify(tied, None, method, exclude="last").masks) == 8


def test_a_classifier_of_texts_is_no_head_though_it_has_a_class_for_each_token_type():
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
    config = transformers.BertConfig(vocab_size=20, num_hidden_layers=1, num_labels=2, **sizes)
    model = transformers.BertForSequenceClassification(config)
    assert "classifier.weight" in st.sparsify(model, None, st.methods.magnitude(0.5)).masks


def test_the_zeros_of_a_head_that_was_pruned_elsewhere_are_kept():
    (model := Untied()).head.weight.data[0] = 0
    assert not st.nonzero_masks(model)["head.weight"][0].any()


def test_a_tensor_that_one_method_alone_cannot_prune_must_be_excluded():
    model = nn.Sequential(nn.Conv2d(2, 4, 1), nn.ConvTranspose2d(4, 2, 1))
    batches = [torch.randn(3, 2, 2, 2)]
    with pytest.raises(st.UsageError, match=r"cannot prune 1\.weight .*Exclude"):
        st.sparsify(model, None, st.methods.wanda(0.5), calibration=batches)
    sparsifier = st.sparsify(model, None, st.methods.wanda(0.5), calibration=batches, exclude="1")
    assert list(sparsifier.masks) == ["0.weight"]


def test_including_a_layer_that_cannot_take_the_pattern_is_refused():
    model = nn.Sequential(nn.Linear(3, 4), nn.Linear(4, 4))
    with pytest.raises(st.UsageError, match="Nothing that include='0' names"):
        st.sparsify(model, None, st.methods.magnitude(0.5, pattern="2:4"), include=["0", "1"])


def test_a_share_for_a_dense_end_does_not_pass_to_its_neighbour(capsys):
    for end in ("first", "last"):
        with pytest.raises(st.UsageError, match=f"names the {end} layer, but"):
            st.sparsify(mlp(), None, st.methods.magnitude(0.5, {end: 0.1}), exclude=end)
    with pytest.raises(st.UsageError, match="names the last layer, but"):
        st.sparsify(language_model("llama"), None, st.methods.magnitude(0.5, {"last": 0.1}))
    line = ("+exp=lottery", *TOY, "lottery.layer_rates={last:0.1}")
    assert "lottery.layer_rates names the last layer" in refusal(capsys, *line)


@pytest.mark.slow
def test_runs_of_two_methods_prune_the_same_tensors():
    run(*UNTIED, out="dense")
    for name in ("magnitude", "wanda"):
        folder = run(*UNTIED, "start.run=dense", f"method={name}", "method.pattern=2:4", out=name)
        assert pruned_in(folder) == BODY


@pytest.mark.slow
def test_a_released_run_keeps_its_head_pruned_and_is_another_run_than_todays(capsys):
    line = (*UNTIED, "method=magnitude", "method.sparsity=0.5")
    old = run(*line, "masks.by_method=true", out="old")
    again = run(as_released(old), "--allow-import", out="again")
    assert pruned_in(old) == pruned_in(again) == {*BODY, "head.weight"}
    assert "inputs.unpruned" in refusal(capsys, *line, "out=old")


@pytest.mark.slow
def test_a_released_run_keeps_its_recurrent_weights_dense_and_is_another_run_than_todays(capsys):
    model = "model._target_=tests.support.language_models.Recurrent"
    line = (*UNTIED[:-1], model, "method=static", "optim.layer_lr={first:0}")
    old = run(*line, "masks.all_matrices=false", "masks.by_method=true", out="old")
    again, new = run(as_released(old), "--allow-import", out="again"), run(*line, out="new")
    assert pruned_in(old) == pruned_in(again) == {*BODY, "head.weight"}
    assert pruned_in(new) == {*BODY, "memory.weight_ih_l0", "memory.weight_hh_l0"}
    # Each run's first layer has not learnt.
    before = tensors(run(*line, "method=dense", "train.steps=0", out="start"))
    for folder, name in ((again, "up.bias"), (new, "memory.bias_ih_l0")):
        assert torch.equal(tensors(folder)[name], before[name])
    assert "inputs.other_matrices" in refusal(capsys, *line, "out=old")
    lottery = ("+exp=lottery", "lottery.rounds=1", "lottery.layer_rates={first:0.5}")
    folder = run(*lottery, *line[:-2], "masks.all_matrices=false", out="lottery")
    assert stages(folder)["round_01"]["layers"]["up.weight"]["kept"] == 128


def test_by_method_leaves_dense_what_cannot_take_the_pattern():
    keys = ("model.width=0.95", "method=magnitude", "method.pattern=2:4", "masks.by_method=true")
    assert pruned_in(run(*UNTIED, *keys)) == {"up.weight", "head.weight"}


@pytest.mark.slow
@pytest.mark.parametrize(
    "line",
    [
        (*UNTIED, "start.run=dense", "method=wanda"),
        (*UNTIED, "method=static", "masks.exclude=[last]"),
        (*UNTIED, "method=static", "masks.include=[up,head]"),
        (*QUICK, "method=static"),
    ],
)
def test_a_command_that_prunes_what_it_always_did_finds_its_released_run(line, capsys):
    run(*UNTIED, out="dense")
    as_released(run(*line, "masks.by_method=true"))
    capsys.readouterr()
    run(*line)
    assert "1 of 1 stages are finished" in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.parametrize(
    ("keys", "prunable"),
    [((), 512), (("masks.exclude=[up]",), 256), (("masks.by_method=true",), 608)],
)
def test_a_small_dense_model_has_as_many_parameters_as_the_others_keep(keys, prunable):
    folder = run(*UNTIED, "method=small_dense", "method.sparsity=0.5", *keys)
    whole = sum(parameter.numel() for parameter in Untied().parameters())
    parameters = stages(folder)["train"]["parameters"]
    assert parameters == pytest.approx(whole - prunable / 2, abs=17 / 2)  # A hidden unit has 17.
    model = analysis.load_runs(folder)[0].model(allow_import=True)
    assert sum(parameter.numel() for parameter in model.parameters()) == parameters
