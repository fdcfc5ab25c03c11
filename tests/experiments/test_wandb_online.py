"""Logins and online runs, with a dummy key and a server on the loopback interface."""

import gzip
import json
import os
from http.server import BaseHTTPRequestHandler
from pathlib import Path

import pytest
import wandb
from click.testing import CliRunner
from wandb.cli import cli
from wandb.sdk.lib import urls

from sparsetrain import sweep
from sparsetrain.records.run_folder import WANDB_ID
from sparsetrain.records.wandb_mirror import WandbSettings
from sparsetrain.run import main
from sparsetrain.sweeps import execution
from tests.support import QUICK, refusal, run
from tests.support.processes import served
from tests.support.run_files import edit

KEY = "0" * 40


@pytest.fixture(autouse=True)
def own_home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("NETRC")
    monkeypatch.delenv("WANDB_MODE")
    wandb.teardown()
    yield
    wandb.teardown()


@pytest.fixture
def server(monkeypatch):
    """Notes the runs that it makes and the rows that it gets. It refuses the `deleted` ids."""

    class Server(BaseHTTPRequestHandler):
        runs, rows, deleted, entities = set(), [], set(), set()

        def do_POST(self):
            content = self.rfile.read(int(self.headers["Content-Length"]))
            is_zipped = self.headers.get("Content-Encoding") == "gzip"
            request = json.loads(gzip.decompress(content) if is_zipped else content)
            self.rows.extend(
                request.get("files", {}).get("wandb-history.jsonl", {}).get("content", ())
            )
            self.answer(*self.reply_to(request.get("query", ""), request.get("variables") or {}))

        def do_PUT(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            self.answer(200, {})

        def reply_to(self, query, variables):
            if "createRunFiles" in query:
                files = [
                    {"name": name, "uploadUrl": f"{self.url}/file"} for name in variables["files"]
                ]
                made = {"runID": "1", "uploadHeaders": [], "files": files}
                return 200, {"data": {"createRunFiles": made}}
            if "upsertBucket" not in query:
                return 200, {"data": {"viewer": {"id": "1", "entity": "lab", "username": "me"}}}
            if (name := variables.get("name")) in self.deleted:
                message = f"run {name} was previously created and deleted; try a new run name"
                return 409, {"errors": [{"message": message}]}
            self.entities.add(variables.get("entity"))
            self.runs.update([name] if name else [])
            project = {"name": "sparsetrain", "entity": {"name": "lab"}}
            bucket = {"id": "1", "name": name or "", "project": project}
            return 200, {"data": {"upsertBucket": {"bucket": bucket, "inserted": True}}}

        def answer(self, status, body):
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

        def log_message(self, *_):
            pass

    with served(Server) as Server.url:
        monkeypatch.setenv("WANDB_BASE_URL", Server.url)
        yield Server


def log_in(host, file=".netrc", mode=0o600, key=KEY):
    Path(file).write_text(f"machine {host.partition('//')[2]}\n  login user\n  password {key}\n")
    Path(file).chmod(mode)


def online_run(timeout=20):
    run(*QUICK, "wandb.mode=auto", f"wandb.timeout={timeout}")
    assert not list(Path("out/wandb").glob("offline-run-*"))
    return Path("out", WANDB_ID).read_text()


@pytest.mark.slow
@pytest.mark.parametrize(("file", "mode"), [(".netrc", 0o644), ("_netrc", 0o600)])
def test_a_login_is_found_wherever_wandb_finds_it(file, mode, server, capsys):
    log_in(server.url, file, mode)
    assert {online_run()} == server.runs
    assert "test_accuracy" in server.rows[-1]
    assert f"uploading to {server.url}/lab/sparsetrain/runs/" in capsys.readouterr().out


def test_a_login_to_wandbs_former_host_counts(server, monkeypatch):
    """The entry under the former name is all that is read, and no request is made."""
    monkeypatch.setattr(urls, "forge_upstream_url", lambda _: "http://127.0.0.2:9")
    log_in("http://127.0.0.2:9")
    assert WandbSettings("auto").resolved_mode() == "online"


def test_without_a_login_the_mode_is_offline(server):
    assert WandbSettings("auto").resolved_mode() == "offline"
    with pytest.warns(UserWarning, match="not logged in"):
        assert WandbSettings("online").resolved_mode() == "offline"
    log_in(server.url, key="short")
    with pytest.warns(UserWarning, match="login cannot be read"):
        assert WandbSettings("auto").resolved_mode() == "offline"
    assert WandbSettings("disabled").resolved_mode() == "disabled"


@pytest.mark.slow
@pytest.mark.filterwarnings("default:This run was deleted")
def test_a_run_that_was_deleted_on_the_server_is_sent_again(server, capsys):
    log_in(server.url)
    server.deleted.add(first := online_run())
    sent = len(server.rows)
    # wandb repeats a refused request until its time is up.
    assert online_run(timeout=6) not in (first, "")
    assert len(server.rows) == 2 * sent > 0
    assert "was deleted in wandb" in capsys.readouterr().err


@pytest.mark.parametrize("wrong", ["wandb.project=a/b", f"wandb.tags=[{'x' * 65}]"])
def test_what_wandb_would_refuse_is_refused_before_training(wrong, capsys):
    error = refusal(capsys, *QUICK, "wandb.mode=offline", wrong, "out=out")
    assert f"does not take this {wrong.partition('=')[0]}" in error
    assert not Path("out").exists()


@pytest.mark.parametrize("mode", ["offline", "disabled"])
def test_wandbs_own_command_keeps_a_run_from_being_uploaded(mode, server, capsys):
    log_in(server.url)
    assert WandbSettings().resolved_mode() == "online"
    assert CliRunner().invoke(getattr(cli, mode)).exit_code == 0
    run(*QUICK, "wandb.mode=auto")
    assert not server.runs
    assert len(list(Path("out").glob("wandb/offline-run-*"))) == (mode == "offline")
    assert "uploading" not in capsys.readouterr().out
    assert WandbSettings("online").resolved_mode() == "online"


def test_the_global_settings_file_holds_and_a_variable_outranks_it(server, monkeypatch):
    log_in(server.url)
    Path(os.environ["WANDB_CONFIG_DIR"]).mkdir(parents=True)
    Path(os.environ["WANDB_CONFIG_DIR"], "settings").write_text(
        "[default]\nmode = offline\nentity = ours\nproject = pruning\n"
    )
    assert WandbSettings().resolved_mode() == "offline"
    assert WandbSettings().destination() == f"{server.url}, project pruning of the entity ours"
    monkeypatch.setenv("WANDB_MODE", "online")
    assert WandbSettings().resolved_mode() == "online"


@pytest.mark.slow
def test_a_stored_section_neither_turns_uploads_on_nor_chooses_the_entity(server, monkeypatch):
    log_in(server.url)
    theirs = {"mode": "online", "entity": "strangers"}
    edit(run(*QUICK, out="theirs") / "config.yaml", lambda config: config["wandb"].update(theirs))
    monkeypatch.setenv("WANDB_MODE", "disabled")
    assert main(["theirs/config.yaml", "--allow-import", "out=first"]) == 0
    assert not server.runs
    monkeypatch.setenv("WANDB_MODE", "online")
    monkeypatch.setenv("WANDB_ENTITY", "lab")
    assert main(["theirs/config.yaml", "--allow-import", "out=second"]) == 0
    assert server.entities - {None} == {"lab"}


def test_a_sweep_says_where_its_jobs_upload(server, monkeypatch, capsys):
    log_in(server.url)
    monkeypatch.setattr(execution, "run_in_workers", lambda *_: [])
    assert sweep.main([*QUICK, "wandb.mode=auto", "wandb.project=grids", "seed=0,1"]) == 0
    assert capsys.readouterr().out.count(f"uploading to {server.url}, project grids") == 1


def test_a_variable_that_wandb_refuses_is_named(monkeypatch, capsys):
    monkeypatch.setenv("WANDB_MODE", "ofline")
    assert "own settings: mode" in refusal(capsys, *QUICK, "wandb.mode=auto", "out=out")
