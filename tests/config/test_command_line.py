import re
from pathlib import Path

import pytest
import yaml
from hydra.core.override_parser.overrides_parser import OverridesParser
from hypothesis import given, strategies

from sparsetrain.base import files
from sparsetrain.config.composing import compose_config, quoted
from sparsetrain.config.group_files import groups
from sparsetrain.job.binding import bind_job
from sparsetrain.run import main
from tests.support import TOY, refusal, run
from tests.support.run_files import stages

MISTAKES = {
    "+exp=lotery": "Did you mean 'lottery'",
    "exp=lottery": r"Write \+exp=",
    "lottery": "is no KEY=VALUE",
    "model=resnet21": "no model 'resnet21'.*resnet20",
    "+model=lenet5": "Leave out the plus",
    "train.epoch=3": "Did you mean 'epochs'",
    "+train.epoch=3": "no key 'train.epoch'.*'epochs'",
    "+trian.epochs=3": "no key 'trian'.*'train'",
    "method=rigl sparsity=90": "'method.sparsity'",
    "method=rigl method.sparsity=90": "write 0.9",
    "method=rigl method.sparsity=90%": "method.sparsity cannot be '90%'",
    "method=static +method.interval=5": "no key 'method.interval'",
    "method=static method.interval=5": "static takes: sparsity, budget",
    "method.sparsity=0.5": "no key 'method.sparsity'",
    "method=gmp method.end=9ep": "the run ends at step 632",
    "method=rigl method.pattern=channel": "rows patterns cannot",
    "method=rigl method.grow=no.such.score": "cannot be imported",
    "method=small_dense model=resnet18": "cannot take this data|width key",
    "optim=adam optim.momentum=0.5": "no key 'optim.momentum'",
    "optim.lr=fast": "optim.lr cannot be 'fast': it should be a number",
    "optim.layer_lr={fc9:0.1}": "'fc9' matches no tensor",
    "optim.nesterov=true optim.momentum=0": "Nesterov",
    "train.batch_size=0": "at least 1",
    "train.batch_size=1.5": "should be an integer",
    "train.precision=fp8": "'fp32', 'bf16' or 'fp16'",
    "train.eval_every=0": "at least one step",
    "train.average_start=5": "does nothing without",
    "train.bn_batches=5": "BatchNorm",
    "train.compile=fast": "no backend 'fast'",
    "masks.exclude=[fc9]": "'fc9' matches no tensor",
    "device=tpu": "auto, cpu, cuda",
    "device=cuda:99": "GPU 99",
    "seed=1,2": "add -m",
    "data=mnist data.root=no/such/folder": "does not exist",
    "data=folder": "Set data.root",
    "model=resnet50": "cannot take this data's images",
    "model.weights=nothing.pt": "does not exist",
    "lottery.rounds=3": r"need \+exp=lottery",
    "+exp=lottery method=rigl": r"use \+exp=train",
    "+exp=lottery method=dense": r"use \+exp=train",
    "+exp=lottery method.sparsity=90": "lottery.rate",
    "+exp=lottery lottery.rate=20": "write 0.2",
    "+exp=lottery lottery.rewind=8ep": "leaves nothing",
    "+exp=lottery lottery.rewind=soon": "is no duration",
    "+exp=lottery lottery.controls=[reint]": "'reinit', 'shuffle', 'random' or",
    "+exp=lottery lottery.controls=reinit": "a list",
    "+exp=lottery lottery.retrain=finetune": "Set lottery.finetune_lr",
    "+exp=lottery lottery.finetune_lr=0.1": "does nothing",
    "train.validate_every=5": "needs a validation split",
    "start.take=ticket": "do nothing without start.run",
    "start.run=nowhere": "nowhere does not exist",
    "start.run=a model.weights=b": "Give one of them",
    "instability.at=5": r"need \+exp=instability",
    "+exp=instability method=rigl": "same masks throughout",
    "+exp=instability instability.at=100%": "leaves nothing",
    "+exp=instability instability.data_seeds=[1]": "needs two seeds",
    "+sweep=methods": "sparsetrain.sweep",
    "-m method=static method.sparsity=0.5,50": "Nothing was run",
    "-m seed=range(999999999)": "limit of 10,000 jobs",
}


@pytest.mark.slow
@pytest.mark.parametrize("line", MISTAKES)
def test_a_mistake_gets_a_short_message_and_leaves_nothing(line, capsys):
    error = refusal(capsys, *line.split(), "out=results/out")
    assert re.search(MISTAKES[line], error), error
    assert len(error.splitlines()) <= 3
    assert not Path("results").exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    "choice",
    [
        f"+exp={option}" if group == "exp" else f"{group}={option}"
        for group, options in groups().items()
        for option in options
        if group not in ("recipe", "sweep", "launcher")
    ],
)
def test_every_shipped_file_composes_and_needs_no_default_filled_in(choice):
    needs_a_name = choice.partition("=")[2] in ("torchvision", "timm", "hf", "torch", "oneshot_lm")
    name = "optim.name=Adam" if choice == "optim=torch" else "model.name=resnet18"
    config = compose_config([choice, name] if needs_a_name else [choice])
    if config["data"]["_target_"] == "sparsetrain.data.text":  # These would follow from the model.
        config["data"] |= {"length": 64, "tokenizer": "bytes"}
    assert bind_job(config).config == {key: config[key] for key in config if key != "typed"}


@pytest.mark.slow
def test_the_typed_keys_are_those_of_the_command_line_and_of_the_users_files():
    line = ["method=rigl", "seed=0", "optim.layer_lr={last:0.1}", "++train={epochs:8}"]
    assert compose_config(line)["typed"] == ["optim.layer_lr", "seed", "train.epochs"]
    assert compose_config(["out={a}"])["typed"] == ["out"]
    files.write_text(Path("mine/exp/try.yaml"), EXPERIMENT)
    assert compose_config(["+exp=try", "seed=0"], ["mine"])["typed"] == ["optim.lr", "seed"]


def test_every_recipe_is_for_a_choice_that_exists():
    names = groups()
    pairs = [f"{data}-{model}" for data in names["data"] for model in names["model"]]
    by_method = [f"{exp}-{method}" for exp in names["exp"] for method in names["method"]]
    for recipe in names["recipe"]:
        kind, _, name = recipe.partition("/")
        assert name in (names | {"pair": pairs, "exp": by_method})[kind]


@pytest.mark.slow
def test_a_pair_brings_a_recipe_that_any_key_overrides():
    pair = ("data=cifar10", "model=wrn_22_2")
    config = compose_config(pair)
    assert (config["train"]["epochs"], config["optim"]["lr"], config["optim"]["weight_decay"]) == (
        200,
        0.1,
        5e-4,
    )
    assert compose_config(["data=cifar10", "model=conv4"])["optim"]["lr"] == 0.01
    assert compose_config([*pair, "optim=adam"])["optim"]["lr"] == 0.001
    assert compose_config([*pair, "optim.lr=0.3"])["optim"]["lr"] == 0.3


EXPERIMENT = (
    "# @package _global_\n# Café\ndefaults:\n  - override /method: gmp\noptim:\n  lr: 1e-3\n"
)


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8-sig", "\r\n"), ("utf-16", "\n")])
def test_experiment_files_as_editors_save_them(encoding, newline, capsys):
    Path("mine/exp").mkdir(parents=True)
    Path("mine/exp/try.yml").write_text(
        "# Mine\n---\n" + EXPERIMENT, encoding=encoding, newline=newline
    )
    assert main(["--config-dir", "mine", "+exp=try", "--cfg", "job"]) == 0
    config = yaml.safe_load(capsys.readouterr().out)
    assert (config["optim"]["lr"], config["method"]["sparsity"]) == (0.001, 0.9)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("optim:\n  lr: 0.1\n", "@package _global_"),
        ("# @package _global_\noptim:\n  rate: 0.1\n", "no key 'optim.rate'"),
        ("# @package _global_\noptim:\n\tlr: 0.1\n", r"exp/try\.yaml.*line 3"),
        (EXPERIMENT + "method:\n  pattern: 2:4\n", "method.pattern cannot be 124"),
    ],
)
def test_an_experiment_file_that_would_do_nothing_is_refused(text, message, capsys):
    files.write_text(Path("mine/exp/try.yaml"), text)
    assert re.search(message, refusal(capsys, "--config-dir", "mine", "+exp=try"), re.DOTALL)


@given(
    strategies.text("ab/\\'\" ,=~é()[1:", min_size=1, max_size=8).filter(
        lambda t: t[0] not in "'\"["
    )
)
def test_any_path_survives_hydras_grammar(path):
    assert OverridesParser.create().parse_override(quoted(f"out={path}")).value() == path


@pytest.mark.slow
@pytest.mark.parametrize(
    "line",
    ["method=gmp method.pattern=2:4", "method=rigl method.pattern=block4x4 method.sparsity=0.5"],
)
def test_parts_combine_from_the_command_line(line):
    result = stages(run("+exp=train", *TOY, *line.split()))["train"]
    assert result["sparsity"] == pytest.approx(0.5, abs=1e-3)
