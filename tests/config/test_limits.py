"""Past a limit, the refusal names it. None of these inputs is ever expanded."""

import re
from pathlib import Path

import pytest
import yaml
from hypothesis import given, strategies

from sparsetrain import UsageError, report
from sparsetrain.base import bounded_yaml, files
from sparsetrain.config import limits
from tests.support import QUICK, ROOT, refusal, run

LINES = {
    "model.width=1e6": "model.width=1000000.0 is over the limit",
    "model.width=5000": "parameters, over the limit",
    "model=resnet20 model.depth=6000002": "model.depth",
    "optim.lr=1e39": r"optim.lr=1e\+39 is over",
    "optim.layer_lr={last:1e39}": "optim.layer_lr.last",
    "+exp=lottery lottery.rounds=1000000000": "lottery.rounds",
    "+exp=instability instability.points=1000000000": "instability.points",
    "method=synflow method.iterations=1000000000": "method.iterations",
    "method=gmp method.pattern=block999999x999999": "over the limit",
    "-m seed=range(0,1,0)": "step of 0",
    "-m optim.lr=range(0,1,0.0)": "step of 0",
    "-m seed=shuffle(range(1000000000))": "limit of 10,000 jobs",
    "-m seed=shuffle(range(1000000000)) optim.lr=range(0)": "no values",
    "-m optim.lr=range(0,inf,1)": "limit of 10,000 jobs",
    "-m optim.lr=interval(0,1)": "no list of values",
    "masks.exclude=" + "[" * 999 + "]" * 999: "nested over the limit",
    "masks.exclude=[a]b": "two pairs of quotes",
    "method=GMP": r"Did you mean 'gmp'\?",
}


def multiplying(reference, anchor=""):
    """Nine levels, each of which names the one before it nine times."""
    lines = [
        f"k{n}: {anchor.format(n)} [{', '.join([reference.format(n - 1)] * 9)}]"
        for n in range(1, 10)
    ]
    return "\n".join([f"k0: {anchor.format(0)} [1]", *lines, ""])


DOCUMENTS = {
    "deep": ("a: " + "[" * 150 + "]" * 150, "nested over the limit"),
    "recursive": ("a: &a [*a]", r"alias \*a contains itself"),
    "aliases": (multiplying("*k{}", "&k{}"), "over the limit of 50,000 values"),
}
EXPERIMENTS = DOCUMENTS | {
    "interpolations": (multiplying("'${{k{}}}'"), "over the limit of 50,000 values"),
    "itself": ("defaults: [big]", "includes itself.*exp/big.yaml"),
}


@pytest.mark.parametrize("line", LINES, ids=lambda line: line[:60])
def test_on_the_command_line(line, capsys):
    assert re.search(LINES[line], refusal(capsys, *line.split()))


@pytest.mark.parametrize("name", EXPERIMENTS)
def test_in_an_experiment_file(name, capsys):
    text, message = EXPERIMENTS[name]
    files.write_text(Path("mine/exp/big.yaml"), f"# @package _global_\n{text}")
    assert re.search(message, refusal(capsys, "-cd", "mine", "+exp=big"))


@pytest.mark.parametrize("name", DOCUMENTS)
def test_in_a_saved_config(name, capsys):
    text, message = DOCUMENTS[name]
    with (run(*QUICK) / "config.yaml").open("a") as config:
        config.write(text)
    assert report.main(["out"]) == 1
    assert re.search(rf"out/config\.yaml.*{message}", capsys.readouterr().err)


@given(strategies.integers(1, 40), strategies.integers(1, 40))
def test_an_alias_is_as_deep_as_what_it_stands_for(inner, outer):
    text = f"- &a {'[' * inner}{']' * inner}\n- {'[' * outer}*a{']' * outer}"
    if 1 + inner + outer > bounded_yaml.DEEPEST_NESTING:
        with pytest.raises(UsageError, match="nested"):
            bounded_yaml.load(text, "it")
    else:
        assert bounded_yaml.load(text, "it") == yaml.safe_load(text)


def test_the_manual_states_each_limit():
    rows = (ROOT / "docs/limits.md").read_text(encoding="utf-8").splitlines()
    for key, limit in limits.LARGEST.items():
        assert any(f"`{key}`" in row and f"| {limit:,} |" in row for row in rows), key
