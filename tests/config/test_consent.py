"""A run's config.yaml may be another person's, so it imports, calls and reads nothing unasked."""

import copy
from pathlib import Path

import pytest
import yaml

from sparsetrain import UsageError, sweep
from sparsetrain.base import files, secrets
from sparsetrain.config.composing import compose_config
from sparsetrain.config.consent import ImportPolicy, needing_consent
from sparsetrain.config.group_files import CONF
from sparsetrain.job.binding import bind_job
from sparsetrain.run import main
from sparsetrain.run import run as run_in_python
from tests.support import refusal
from tests.support.invented_runs import CONFIG

THEIR_CODE = """
from pathlib import Path
from tests.support import toy_data
Path("imported").touch()
def thing(*args, **kwargs):
    return kwargs
"""
THEIRS = "theirs/config.yaml"
THING = "my_theirs.thing"
NAMING_CODE = {
    "data._target_": THING,
    "model._target_": "sparsetrain.models.zoo.UsageError",
    "schedule._target_": "sparsetrain.config.composing.shutil.which",
    "method._target_": "sparsetrain.parts.Prune",
    "optim._target_": "torch.optim.optimizer.functools.partial",
    "task._target_": THING,
    "task.penalty": "my_theirs",
    "method.score": THING,
    "method.pattern": THING,
    "method.budget": {"_target_": "sparsetrain.parts.Owl", "inner": [{"_target_": THING}]},
    "model.width": {"_target_": "sparsetrain.parts.Prune", "score": THING},
    "optim.base": "my_theirs:thing.x",
    "model.options": {"trust_remote_code": True},
    "model.options ": {"_attn_implementation": "someone/kernel"},
    "distill.allow_import": True,
    "data.root": "${oc.env:MY_VALUE}",
    "callbacks": ["my_theirs"],
    "callbacks ": [{"_target_": THING}],
    "callbacks  ": ["my_theirs.hf_" + "a" * 20],
}


@pytest.fixture(autouse=True)
def their_code(own_code):
    files.write_text(Path("my_theirs.py"), THEIR_CODE)


def share(**changes):
    config = copy.deepcopy(CONFIG)
    for key, value in changes.items():
        section, _, name = key.strip().rpartition(".")
        (config.setdefault(section, {}) if section else config)[name] = value
    files.write_text(Path(THEIRS), yaml.safe_dump(config))


@pytest.mark.slow
@pytest.mark.parametrize("key", NAMING_CODE)
def test_a_config_that_names_code_is_refused_and_can_be_shown(key, capsys):
    share(**{key: NAMING_CODE[key]})
    error = refusal(capsys, THEIRS)
    assert f"  {key.strip()}" in error
    assert "--allow-import" in error
    assert main([THEIRS, "--cfg", "job"]) == 0
    assert yaml.safe_load(capsys.readouterr().out)["seed"] == CONFIG["seed"]
    assert not Path("imported").exists()
    assert not Path("results").exists()


@pytest.mark.slow
def test_every_way_to_run_a_config_asks(capsys):
    share(callbacks=[THING])
    with pytest.raises(UsageError, match="allow_import=True"):
        run_in_python(THEIRS)
    assert "--allow-import" in refusal(capsys, THEIRS, "-m", "seed=0,1")
    assert sweep.main([THEIRS, "seed=0,1", "--dry-run"]) == 1
    assert "--allow-import" in capsys.readouterr().err
    assert main([THEIRS, "--cfg", "job", "--allow-import"]) == 0
    assert not Path("imported").exists()
    assert sweep.main([THEIRS, "seed=0,1", "--dry-run", "--allow-import"]) == 0
    assert "2 of 2 jobs would run" in capsys.readouterr().out
    assert Path("imported").exists()


def test_what_the_command_itself_names_needs_no_consent():
    share(**{"callbacks": [THING], "task.penalty": THING})
    mine = ["callbacks=[my.Callback]", "task.penalty=my.penalty"]
    assert compose_config([THEIRS, *mine])["callbacks"] == ["my.Callback"]
    with pytest.raises(UsageError, match=r"task\.penalty=my_theirs"):
        compose_config([THEIRS, mine[0]])


@pytest.mark.parametrize("word", [f"model._target_={THING}", f"method.pattern={THING}"])
def test_showing_a_typed_config_imports_nothing_either(word, capsys):
    assert main(["method=gmp", word, "--cfg", "job"]) == 0
    assert THING in capsys.readouterr().out
    assert not Path("imported").exists()


def test_our_own_parts_and_pytorchs_optimizers_need_no_consent():
    words = [
        "callbacks=[sparsetrain.callbacks.MaskFlips,{_target_:sparsetrain.callbacks.GradientNorms}]",
        "task.penalty={_target_:sparsetrain.tasks.l1,strength:1e-4}",
        *("optim._target_=torch.optim.AdamW", "masks.exclude=[fc1.weight]", "method=gmp"),
        *("model.weights=best.pt", "method.end=1.5ep", "method.budget={fc1.weight:0.5}"),
    ]
    assert needing_consent(compose_config(words)) == []
    for group in ("data", "model", "task", "method", "optim", "schedule"):
        for path in (CONF / group).glob("*.yaml"):
            content = yaml.safe_load(path.read_text())
            target = content.get(group, content).get("_target_")
            assert needing_consent({group: {"_target_": target}}) == [], path


@pytest.mark.parametrize(
    "key", [{"hydra": {"searchpath": ["pkg://my_theirs"]}}, {"defaults": ["exp: lottery"]}]
)
def test_hydras_own_keys_are_refused(key, capsys):
    share(**key)
    assert "which no run writes" in refusal(capsys, THEIRS, "--cfg", "job")
    assert not Path("imported").exists()


def test_text_in_a_config_is_never_resolved(monkeypatch):
    monkeypatch.setenv("MY_VALUE", "3")
    text = "${oc.decode:${oc.env:MY_VALUE,1}} \\${seed}"
    share(callbacks=[{"_target_": "my_theirs.keep", "kept": {"_target_": THING, "text": text}}])
    with Path("my_theirs.py").open("a") as module:
        module.write("class keep:\n    def __init__(self, kept):\n        self.kept = kept\n")
        module.write("    def on_step(self, moment): pass\n")
    job = bind_job(compose_config([THEIRS], policy=ImportPolicy.ALLOW))
    assert job.recipe.callbacks[0]().kept == {"text": text}


def test_a_mirror_that_would_get_my_variable_needs_consent(monkeypatch):
    monkeypatch.setenv("MY_VALUE", "mine")
    url = "http://127.0.0.1:9/${oc.env:MY_VALUE}"
    share(data={"_target_": "sparsetrain.data.mnist", "url": url})
    with pytest.raises(UsageError, match=r"(?s)data\.url=http.*--allow-import.*data\.url=null"):
        compose_config([THEIRS])
    assert compose_config([THEIRS, "data.url=null"])["data"]["url"] is None
    assert compose_config([THEIRS], policy=ImportPolicy.ALLOW)["data"]["url"] == url


@pytest.mark.parametrize("url", ["http://127.0.0.1:9/m", "http://bob:made-up-1@127.0.0.1:9/m"])
def test_a_mirror_that_reads_no_variable_is_used(url, monkeypatch):
    monkeypatch.setattr(secrets, "typed", {})
    monkeypatch.setattr(secrets, "composed", {})
    share(data={"_target_": "sparsetrain.data.mnist", "url": url})
    stored = compose_config([THEIRS])["data"]["url"]
    assert "made-up" not in stored
    assert secrets.revealed("data.url", stored) == url
