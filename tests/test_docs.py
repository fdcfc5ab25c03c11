"""The manual's code and commands run, and its links lead somewhere."""

import importlib
import re
import shlex
from pathlib import Path

import pytest
import yaml

import sparsetrain
from sparsetrain.base import files
from sparsetrain.config.composing import composer
from sparsetrain.config.group_files import groups
from sparsetrain.sweeps.grid import make_grid
from sparsetrain.sweeps.launchers import make_launcher
from sparsetrain.sweeps.planning import distinct_jobs
from tests.support import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
SMALL = ["train.steps=40", "wandb.mode=disabled"]


def commands(block):
    pattern = r"(?:-m sparsetrain\.|scripts/(?=run))(\w+)(.*)"
    for name, arguments in re.findall(pattern, block.replace("\\\n", "").replace("&&", "\n")):
        yield name, shlex.split(arguments, comments=True)


def run_small(name, arguments):
    if name in ("run", "sweep"):
        has_own_model = re.search(r"model\._target_|waves", " ".join(arguments))
        arguments += [] if has_own_model else ["model.width=0.2"]
        arguments += ["train.batch_size=500"] if "lottery.rewind=1ep" in arguments else []
        arguments += SMALL
        if "+exp=lottery" in arguments and "lottery.rounds=2" not in arguments:
            arguments += ["lottery.rounds=1"]
    if name == "sweep":
        arguments += ["launcher=basic"]
        if {"+sweep=methods", "+sweep=search", "+sweep=fair"}.intersection(arguments):
            arguments += ["seed=0", "method.sparsity=0.9"]
        if "+sweep=search" in arguments:
            arguments += ["search.samples=2"]
    assert importlib.import_module(f"sparsetrain.{name}").main(arguments) == 0


def check_configs(name, arguments):
    if name in ("export", "report"):  # They have no config.
        return
    if name == "reproduce":
        arguments = [f"+sweep=papers/{arguments[0]}", *(word for word in arguments if "=" in word)]
    with composer() as configs:
        grid = make_grid([*arguments, "seed=0"], configs)
        make_launcher(configs.launcher(grid.launcher, "joblib"))
        assert distinct_jobs(grid, configs)


@pytest.mark.slow
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_page_runs(page, tmp_path, monkeypatch):
    text, namespace = page.read_text(encoding="utf-8"), {}
    monkeypatch.syspath_prepend(tmp_path)
    for language, block in re.findall(r"```(python|yaml|bash|sh)\n(.*?)```", text, re.DOTALL):
        if named := re.search(r"^# (\S+\.(?:py|yaml))", block, re.MULTILINE):
            files.write_text(Path(named[1]), block)
        elif language == "python":
            exec(block, namespace)
        for name, arguments in commands(block):
            (run_small if language == "bash" else check_configs)(name, arguments)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_links_resolve(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        path = page.parent / target if target else page
        assert path.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


@pytest.mark.parametrize(("page", "group"), [("methods", "method"), ("papers", "sweep")])
def test_the_tables_have_every_method_and_paper(page, group):
    text = (ROOT / f"docs/{page}.md").read_text(encoding="utf-8")
    names = [n for n in groups()[group] if group == "method" or n.startswith("papers/")]
    assert [n for n in names if not re.search(rf"\n\| \[?`{Path(n).name}`", text)] == []


def test_the_citation_is_of_this_version():
    version = yaml.safe_load((ROOT / "CITATION.cff").read_text())["version"]
    assert version == sparsetrain.__version__
