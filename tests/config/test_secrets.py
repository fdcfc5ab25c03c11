"""A secret reaches the code that needs it, and no file, message or identity."""

import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import wandb
import yaml
from hypothesis import given, strategies

from sparsetrain import UsageError, report, sweep
from sparsetrain.base import files, secrets
from sparsetrain.config.composing import compose_config, composer
from sparsetrain.records.identity import Identity
from sparsetrain.run import main
from sparsetrain.run import run as run_in_python
from tests.support import QUICK_KEYS, refusal, run

SECRET, ROTATED = "Zq7vXk29Lm4", "Rt5nWb81Yc6"
LOADER = """
import os
from pathlib import Path
from tests.support import toy_data

def load(token=None, source=None, fail=False):
    os.environ["MY_SEEN"] = f"{token} {source}"
    if Path("talk").exists():
        print("Logging in with", token)
    if fail:
        raise ConnectionError(f"401 for {token}")
    return toy_data()

def logged_in(token=os.environ.get("MY_TOKEN")):
    return load(token)

def late_failure(token, warmup=0):
    def factor(step):
        if step > 3:
            raise ConnectionError(f"401 for {token}")
        return 1.0
    return lambda timeline: factor
"""
OWN = ("+exp=train", "data._target_=my_data.load", *QUICK_KEYS)


@pytest.fixture(autouse=True)
def loader(own_code, monkeypatch):
    files.write_text(Path("my_data.py"), LOADER)
    monkeypatch.setenv("MY_SEEN", "")
    start_afresh()
    yield
    start_afresh()


def start_afresh():
    """As in a new process, which has met no secret."""
    secrets.typed.clear()
    secrets.known.clear()
    secrets.composed.clear()


def files_with(secret, folder="."):
    paths = [path for path in Path(folder).rglob("*") if path.is_file()]
    return [str(path) for path in paths if secret.encode() in path.read_bytes()]


def identity(*overrides):
    config = compose_config([*OWN, *overrides])
    del config["typed"]
    return Identity(config).digest


@pytest.mark.slow
@pytest.mark.parametrize(
    "override",
    [
        "data.token={}",
        "data.source=${{oc.env:MY_TOKEN}}",
        "data.source=Bearer_${{oc.env:MY_TOKEN}}",
        "data.token=${{oc.env:UNREMARKABLE}}",
        "data.source=https://me:{}@example.invalid/a",
        "data.source=https://me:${{oc.env:UNREMARKABLE}}@example.invalid/a",
        "data.source=https://me:a@{}@example.invalid/a",
        "data.source=https://{}@example.invalid/a",
        "data.source=https://example.invalid/a?x=1&X-Amz-Signature={}",
        "data.source=${{oc.env:DATABASE}}",
        "data.source={{headers:{{Authorization:{}}}}}",
        "data.source={{apiKey:{}}}",
        "data.source={{auth:[me,{}]}}",
        "data.source='Server=db;Password={};Port=1'",
        "data.source=hf_{0}{0}",
        "data.db_pass={}",
        "data.source={{smtpPass:{}}}",
        "data.api_tokens=[{}]",
        "data.source=${{oc.env:UNSET_TOKEN,{}}}",
        "data.source='${{oc.env:UNSET_TOKEN,${{oc.env:UNSET,{}}}}}'",
        "data.source='AccountName=a;AccountKey={}==;'",
        "data.source='Pwd={{a;{}}};Uid=me'",
        "data.source='jdbc:oracle:thin:bob/{}@127.0.0.1:1521/x'",
        """data.source='{{"user":"me","password":"a\\"{}"}}'""",
        """data.source='{{"db":{{"apiKey":"{}"}}}}'""",
        "callbacks=[{{_target_:my.Notify,slack_token:{}}}]",
        "data.token={} data.source=${{data.token}}",
        "data.token=${{oc.env:UNREMARKABLE}} wandb.name=${{data.token}}",
    ],
)
def test_a_secret_is_in_no_config_and_rotating_it_makes_no_other_run(override, monkeypatch):
    digests = set()
    for secret in (SECRET, ROTATED):
        is_read = "MY_TOKEN" in override
        monkeypatch.setenv("MY_TOKEN" if is_read else "UNREMARKABLE", secret)
        monkeypatch.setenv("DATABASE", f"postgres://me:{secret}@example.invalid/a")
        words = override.format(secret).split()
        config = compose_config([*OWN, *words])
        assert secret not in repr(config)
        assert secret in repr(secrets.revealed("", config))
        assert secrets.concealed(config) == config
        digests.add(identity(*words))
    assert len(digests) == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("override", "one", "other", "is_stored"),
    [
        ("seed=${oc.decode:${oc.env:VALUE}}", "1", "2", True),
        ("seed=${oc.env:VALUE}", "1", "2", True),
        ("method=static method.budget=${oc.env:VALUE}", "uniform_plus", "erk", True),
        ("data.source=${oc.env:VALUE}", "/data/first", "/data/other", True),
        ("data.source=${oc.env:VALUE}", "small", "large", False),
        ("data.source=${oc.env:VALUE} out=runs/${data.source}", "smallest", "largest", True),
        ("data.source=${oc.env:VALUE}", "[1, 2.5e-3]", "true", True),
        ("data.source={pad_token:VALUE}", "endoftext", "extra_id_10", True),
        ("data.source={max_tokens:VALUE}", "'10000000000000000'", "auto", True),
        ("data.source={passes:VALUE}", "2", "several", True),
        ("data.source={second_pass:VALUE}", "greedy", "beam", True),
        ("data.source={mixing_pass:VALUE}", "greedy", "beam", False),
        ("data.tokens=[VALUE]", "the", "'<pad>'", True),
        ("data.tokens=[VALUE]", SECRET, ROTATED, False),
        ("""data.source='{"token":"VALUE"}'""", "cls", "mean", True),
        ("data.source='token=${oc.env:VALUE}'", "cls", "mean", False),
        ("data.source=${oc.env:VALUE}", "wikitext-103", "wikitext-2-raw", False),
        ("data.source=${oc.env:VALUE}", "db://me:x@first/a", "db://me:x@other/a", False),
        ("data.source={pad_token:VALUE}", "'<pad>'", "'[PAD]'", True),
        ("data.source={text_key:VALUE}", "sentence1", "sentence2", True),
        ("data.source={max_tokens:VALUE}", "100000", "200000", True),
        ("data.source={pool_token:VALUE}", "first_patch", "last_patch", False),
        ("data.token=VALUE", "cls", "mean", False),
        ("data.source=VALUE", "https://host:8080/a@v1", "https://host:8080/a@v2", True),
    ],
)
def test_what_may_be_a_setting_tells_runs_apart(override, one, other, is_stored, monkeypatch):
    digests = []
    for value in (one, other, one):
        monkeypatch.setenv("VALUE", value)
        words = (override if "oc.env" in override else override.replace("VALUE", value)).split()
        config = compose_config([*OWN, *words])
        assert ("oc.env" not in repr(config)) == is_stored
        assert secrets.concealed(config) == config
        digests.append(identity(*words))
    assert digests[0] == digests[2] != digests[1]


@given(strategies.from_regex(r"Z[a-z0-9@!%]{2,9}", fullmatch=True))
def test_text_from_a_variable_is_hidden_however_short(value):
    written = {"data.p": "${oc.env:VALUE}", "data.copy": "${.p}", "data.other": "${seed}"}
    section = {"_target_": "my.load", "p": value, "copy": value}
    with mock.patch.dict(os.environ, VALUE=value), mock.patch.object(secrets, "_digest") as digest:
        digest.return_value = "0" * 8  # The real one is slow on purpose.
        config = secrets.concealed({"data": section}, written)
        assert value not in repr(config)
        assert secrets.revealed("", config) == {"data": section}


def test_a_hidden_variable_can_still_be_decoded(monkeypatch):
    monkeypatch.setenv("VALUE", f"[en, {SECRET}]")
    run(*OWN, "data.source=${oc.decode:${oc.env:VALUE}}")
    assert os.environ["MY_SEEN"] == f"None ['en', '{SECRET}']"
    assert files_with(SECRET) == []


def test_our_own_keys_and_harmless_fallbacks_keep_their_values(monkeypatch):
    monkeypatch.setenv("VALUE", "hf:owner/net")
    words = ["model._target_=my.net", "model.weights=${oc.env:VALUE}", "data.a=${oc.env:UNSET,big}"]
    config = compose_config([*OWN, *words])
    assert (config["model"]["weights"], config["data"]["a"]) == ("hf:owner/net", "big")


def test_a_fallback_that_is_not_used_is_still_kept_out_of_the_command(monkeypatch):
    monkeypatch.setenv("MY_TOKEN", ROTATED)
    compose_config([*OWN, word := f"data.source=${{oc.env:MY_TOKEN,{SECRET}}}"])
    assert secrets.scrubbed(word) == "data.source=${oc.env:MY_TOKEN,***}"


def test_a_launchers_script_leaves_its_secrets_to_the_shell(monkeypatch):
    monkeypatch.setenv("HF_TOKEN", SECRET)
    lines = ["export A=${oc.env:HF_TOKEN}", f"export MY_API_KEY={ROTATED}", "HF_TOKEN=$(cat file)"]
    with composer() as configs:
        section = configs.launcher([f"launcher.setup={lines}"], "submitit_slurm")
    assert section["setup"] == [
        "export A=${HF_TOKEN}",
        "export MY_API_KEY=${SPARSETRAIN_SECRET_LAUNCHER_SETUP_1}",
        lines[2],
    ]


def test_a_slurm_arrays_number_is_a_seed(monkeypatch):
    monkeypatch.setenv("SLURM_ARRAY_TASK_ID", "3")
    run(*OWN, "seed=${oc.env:SLURM_ARRAY_TASK_ID}")
    assert yaml.safe_load(Path("out/config.yaml").read_text())["seed"] == 3


@pytest.mark.slow
@given(strategies.text("ab1@:%!#$&-_.{}\\", min_size=1, max_size=12))
def test_any_password_comes_back_from_a_url(password):
    url = f"ftp://me:x{password}@example.invalid/a@b"
    stored = secrets.concealed({"url": url})["url"]
    assert secrets.masked(stored) == "ftp://me:***@example.invalid/a@b"
    assert secrets.revealed("url", stored) == url
    start_afresh()


@pytest.mark.slow
def test_a_run_and_wandb_store_no_secret_and_the_stored_config_resumes(monkeypatch, capsys):
    monkeypatch.setenv("MY_TOKEN", SECRET)
    url = f"https://me:{ROTATED}@example.invalid"
    line = [*OWN, "data.token=${oc.env:MY_TOKEN}", f"data.source={url}", "wandb.mode=offline"]
    subprocess.run(["git", "init", "-q"], check=True)
    remote = f"https://ghp_{'a1' * 18}:x-oauth-basic@example.invalid/a.git"
    subprocess.run(["git", "remote", "add", "origin", remote], check=True)
    monkeypatch.setattr(sys, "argv", ["run.py", *line])
    run(*line)
    wandb.teardown()
    assert "part of the run's identity: data.token, data.source" in capsys.readouterr().out
    assert os.environ["MY_SEEN"] == f"{SECRET} {url}"
    assert files_with("ghp_a1", "out") == []
    assert files_with("example.invalid/a.git", "out/wandb")
    assert files_with("data.source=https://me:***@", "out/wandb")
    assert files_with(SECRET) == files_with(ROTATED) == []

    start_afresh()
    again = ("out/config.yaml", "--allow-import")
    assert "SPARSETRAIN_SECRET_DATA_SOURCE, or type the key again" in refusal(capsys, *again)
    monkeypatch.setenv("SPARSETRAIN_SECRET_DATA_SOURCE", "new-password")
    monkeypatch.setenv("MY_TOKEN", "new-token")
    run(*again)
    assert "1 of 1 stages are finished already" in capsys.readouterr().out
    assert os.environ["MY_SEEN"] == "new-token https://me:new-password@example.invalid"


def test_a_concealed_setting_is_repeated_only_with_its_value(monkeypatch):
    monkeypatch.setenv("VARIANT", "wikitext-103")
    config = compose_config([*OWN, "data.source=${oc.env:VARIANT}"])
    monkeypatch.setenv("VARIANT", "wikitext-2-raw")
    with pytest.raises(UsageError, match=r"source was made with another value of .* VARIANT"):
        secrets.revealed("", config)


@pytest.mark.slow
def test_a_secret_default_of_the_users_function_is_not_stored(monkeypatch):
    monkeypatch.setenv("MY_TOKEN", SECRET)
    run(*OWN, "data._target_=my_data.logged_in")
    run("out/config.yaml", "--allow-import")
    assert os.environ["MY_SEEN"] == f"{SECRET} None"
    assert files_with(SECRET) == []


def test_no_error_quotes_a_secret(capsys):
    for wrong in (
        f"+train.token={SECRET}",
        f"data.token=[{SECRET}]x",
        f"out=a/hf_{SECRET}{SECRET}",
    ):
        start_afresh()
        assert SECRET not in refusal(capsys, *OWN, wrong)
    schedule = ("schedule=constant", "schedule._target_=my_data.late_failure")
    with pytest.raises(Exception, match=r"401 for \*\*\*"):
        run_in_python(*OWN, *schedule, f"schedule.token={SECRET}", "out=out")
    assert files_with("401 for ***") == ["out/config.yaml"]
    assert files_with(SECRET) == []
    start_afresh()
    with pytest.raises(SystemExit):
        main(["--token", f"--password={SECRET}"])
    assert SECRET not in capsys.readouterr().err


@pytest.mark.slow
def test_a_sweeps_jobs_get_their_secrets_and_its_files_hold_none(monkeypatch, capsys):
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([os.environ["PYTHONPATH"], str(Path.cwd())]))
    Path("talk").touch()
    sources = f"data.source='https://me:{ROTATED}@first','https://me:{ROTATED}@other'"
    assert sweep.main([*OWN, f"data.token={SECRET}", sources, "out=grid", "launcher.n_jobs=1"]) == 0
    assert "done: data.source='https://me:***@first'" in capsys.readouterr().out
    assert len(files_with("Logging in with ***", "grid/logs")) == 2
    assert files_with(SECRET) == files_with(ROTATED) == []


@pytest.mark.slow
def test_a_run_that_was_stored_with_secrets_is_found_and_does_not_spread_them(monkeypatch, capsys):
    monkeypatch.setenv("UNREMARKABLE", ROTATED)
    line = [*OWN, f"data.token={SECRET}", "data.source=${oc.env:UNREMARKABLE}"]
    with monkeypatch.context() as as_released:
        as_released.setattr(secrets, "concealed", lambda config, *_: dict(config))
        folder = run_in_python(*line).path
    stored = folder / "config.yaml"
    stored.write_text(stored.read_text().replace("format: 2", "format: 1", 1))
    assert files_with(SECRET, folder)

    monkeypatch.setenv("MY_TOKEN", ROTATED)
    assert report.main([str(folder), "--out", "new"]) == 0
    assert Path("new/report.html").exists()
    assert files_with(SECRET, "new") == files_with(ROTATED, "new") == []
    monkeypatch.delenv("MY_TOKEN")
    start_afresh()
    assert sweep.main([*line, f"out={folder.parent}"]) == 0
    assert files_with(ROTATED, folder.parent / "report") == []
    assert ROTATED not in (folder.parent / "report.html").read_text()
    start_afresh()
    assert run_in_python(*line).path == folder
    assert "1 of 1 stages are finished already" in capsys.readouterr().out
    assert files_with(SECRET) == files_with(ROTATED) == []


@pytest.mark.slow
@pytest.mark.parametrize(
    "source",
    ["${oc.env:VALUE}", f"{{db_pass:{SECRET}}}", f"{{tokens:[{SECRET}]}}", "'a=b;AccountKey=c'"],
)
def test_a_run_that_was_stored_with_a_value_in_clear_is_found(source, monkeypatch, capsys):
    monkeypatch.setenv("VALUE", "small")
    with monkeypatch.context() as as_released:
        as_released.setattr(secrets, "concealed", lambda config, *_: dict(config))
        folder = run_in_python(*OWN, f"data.source={source}").path
    stored = folder / "config.yaml"
    stored.write_text(stored.read_text().replace("format: 2", "format: 1", 1))
    start_afresh()
    assert run_in_python(*OWN, f"data.source={source}").path == folder
    assert "1 of 1 stages are finished already" in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.parametrize(
    "way", [["start.run=first"], ["distill.teacher=first", "out=second"]], ids=["start", "teacher"]
)
def test_a_run_whose_source_was_stored_in_clear_is_found(way, monkeypatch, capsys):
    monkeypatch.setenv("VALUE", "small")
    line = [*OWN, "data.source=${oc.env:VALUE}"]
    with monkeypatch.context() as as_released:
        as_released.setattr(secrets, "concealed", lambda config, *_: dict(config))
        folders = [run_in_python(*line, *words).path for words in (["out=first"], way)]
    for stored in (folder / "config.yaml" for folder in folders):
        stored.write_text(stored.read_text().replace("format: 2", "format: 1", 1))
    for words in (way, ["out=first"], way):  # Each run's config is rewritten on the way.
        start_afresh()
        capsys.readouterr()
        assert run_in_python(*line, *words).path in folders
        assert "1 of 1 stages are finished already" in capsys.readouterr().out
