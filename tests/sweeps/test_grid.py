import re
from itertools import product
from pathlib import Path

import pytest
from hypothesis import given, settings, strategies
from rich.console import Console

from sparsetrain import sweep
from sparsetrain.analysis import load_runs
from sparsetrain.base import files
from sparsetrain.config.composing import compose_config, composer
from sparsetrain.config.group_files import groups
from sparsetrain.job.binding import bind_job
from sparsetrain.sweeps.grid import make_grid
from sparsetrain.sweeps.launchers import make_launcher
from sparsetrain.sweeps.planning import distinct_jobs
from tests.support import QUICK, TOY, run
from tests.support.run_files import file_contents

MISTAKES = {
    "+sweep=method": "Did you mean 'methods'",
    "+sweep=methods +sweep=lottery": "only once",
    "seed=range(101) optim.lr=range(100)": "limit of 10,000 jobs",
    "seed=range(0)": "grid is empty",
    "method=dense,rigle": "Did you mean 'rigl'",
    "method=dense,rigl method.sparsty=0.5": "no key 'method.sparsty'",
    "method=dense,str method.sparsity=0.5,0.9": "no key 'method.sparsity'",
    "method=glob(z*)": "matches nothing",
    "method=static,gmp method.end=9ep": "method=gmp method.end=9ep\nThe target sparsity",
    "method=static masks.exclude=fc1,fc9": "'fc9' matches no tensor",
    "train.eval_every=1,0": "at least one step",
    "data=fashion_mini,mnist data.root=no/such/folder": "does not exist",
    "seed=0,1 device=cuda:99": "GPU 99",
    "seed": "is no KEY=VALUE",
    "launcher=slurm": "submitit_slurm",
    "launcher.n_job=2": "Did you mean 'n_jobs'",
    "launcher.n_jobs=0": "at least 1",
    "launcher.n_jobs=1,2": "Ambiguous",
    "launcher=basic launcher.n_jobs=2": "launcher=joblib",
    "launcher=submitit_slurm launcher.timeout_min=soon": "timeout_min cannot be 'soon'",
    "launcher=submitit_slurm launcher.nodes=2": "one node",
}


def jobs_of(*overrides, config_dirs=()):
    with composer(config_dirs) as configs:
        return [" ".join(job) for job, _ in distinct_jobs(make_grid(overrides, configs), configs)]


@pytest.mark.slow
@pytest.mark.parametrize("line", MISTAKES)
def test_a_mistake_in_any_job_is_refused_before_all(line, capsys):
    assert sweep.main(line.split()) == 1
    error = capsys.readouterr().err
    assert re.search(MISTAKES[line], error), error
    assert len(error.splitlines()) <= 3
    assert not Path("results").exists()


@pytest.mark.slow
def test_a_key_is_dropped_where_it_is_foreign_and_duplicates_run_once():
    assert jobs_of(
        "method=dense,static,rigl", "method.sparsity=0.5,0.50", "method.interval=2,3"
    ) == [
        "method=dense",
        "method=static method.sparsity=0.5",
        "method=rigl method.sparsity=0.5 method.interval=2",
        "method=rigl method.sparsity=0.5 method.interval=3",
    ]
    assert jobs_of("optim=glob(adam*)", "optim.eps=0.1") == [
        "optim=adam optim.eps=0.1",
        "optim=adamw optim.eps=0.1",
    ]


@settings(max_examples=10)
@given(
    strategies.lists(
        strategies.lists(strategies.integers(1, 9), min_size=1, max_size=3), min_size=3, max_size=3
    )
)
def test_a_grid_is_the_product_of_its_axes(axes):
    keys = ("seed", "train.epochs", "train.batch_size")
    line = [f"{key}={','.join(map(str, axis))}" for key, axis in zip(keys, axes, strict=True)]
    with composer() as configs:
        jobs = make_grid(line, configs).jobs
    assert jobs == [[f"{k}={v}" for k, v in zip(keys, job, strict=True)] for job in product(*axes)]


SWEEP_FILE = """# Café
params:
  method: gmp
  seed: 0, 1
cases:
  - {method.pattern: 2:4}
  - {method: static, masks.exclude: '[first,last]'}
"""


@pytest.mark.slow
@pytest.mark.parametrize(("encoding", "newline"), [("utf-8-sig", "\r\n"), ("utf-16", "\n")])
def test_cases_replace_params_and_the_command_line_replaces_both(encoding, newline):
    Path("mine/sweep").mkdir(parents=True)
    Path("mine/sweep/try.yml").write_text(SWEEP_FILE, encoding=encoding, newline=newline)
    assert len(jobs_of("+sweep=try", config_dirs=["mine"])) == 4
    assert jobs_of("+sweep=try", "seed=7", config_dirs=["mine"]) == [
        r"method=gmp seed=7 method.pattern=2\:4",
        "method=static seed=7 masks.exclude=[first,last]",
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("params:\n  seed: [0, 1]\n", "a,b,c for an axis"),
        ("params:\n  method:\n    sparsity: 0.5\n", "a dotted key"),
        ("params:\n  seed: 0\n  seed: 1\n", "'seed' is given twice"),
        ("param:\n  seed: 0\n", "Did you mean 'params'"),
        ("params:\n\tseed: 0\n", "line 2"),
        ("cases:\n  seed: 0\n", "a list of mappings"),
        ("cases:\n  - {method: set,rigl}\n", "write rigl as on the command line"),
        ("", "needs a mapping"),
    ],
)
def test_a_sweep_file_that_could_be_misread_is_refused(text, message, capsys):
    files.write_text(Path("mine/sweep/try.yaml"), text)
    assert sweep.main(["--config-dir", "mine", "+sweep=try"]) == 1
    assert message in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize("name", [n for n in groups()["sweep"] if not n.startswith("papers/")])
def test_every_shipped_sweep_composes(name):
    jobs = jobs_of(f"+sweep={name}", "seed=0")
    assert jobs
    assert name != "methods" or len(jobs) == 5 * 3 + 1


@pytest.mark.parametrize("name", groups()["launcher"])
def test_every_shipped_launcher_fits_its_plugin(name):
    with composer() as configs:
        assert (make_launcher(configs.launcher([], name)) is None) == (name == "basic")


def test_a_clusters_own_launcher_file_builds_on_ours():
    text = "defaults: [submitit_slurm, _self_]\npartition: long\nsetup: [module load cuda]\n"
    files.write_text(Path("mine/launcher/ours.yaml"), text)
    with composer(["mine"]) as configs:
        section = configs.launcher(["launcher=ours", "launcher.qos=high"], "joblib")
    assert (section["partition"], section["qos"], section["timeout_min"]) == ("long", "high", 240)
    assert not make_launcher(section).on_this_machine


@pytest.mark.slow
def test_a_dry_run_gives_each_state_and_writes_nothing(capsys):
    grid = ["+exp=lottery", *TOY, "wandb.mode=disabled", "lottery.controls=[]", "out=grid"]
    assert sweep.main([*grid, "--dry-run"]) == 0
    assert not Path("grid").exists()
    assert sweep.main([*grid, "launcher=basic", "lottery.rounds=0", "seed=0,1"]) == 0
    assert sweep.main([*grid, "launcher=basic", "lottery.rounds=1", "seed=0"]) == 0
    assert {made.config["wandb"]["group"] for made in load_runs("grid")} == {"grid"}
    capsys.readouterr()
    assert sweep.main([*grid, "lottery.rounds=1", "seed=0,1,2", "--dry-run", "-m"]) == 0
    states = re.findall(r"seed=\d +(.+?) +lottery-", capsys.readouterr().out)
    assert states == ["finished", "partial, 1 of 2 stages", "new"]


@pytest.mark.parametrize("axis", ["train.backend=masked,sparse", "wandb.tags=[a],[b]"])
def test_an_axis_whose_values_are_one_run_is_refused(axis, capsys):
    assert sweep.main([*TOY, axis, "--dry-run"]) == 1
    assert f"are one run: {axis.partition('=')[0]}" in capsys.readouterr().err


def test_two_spellings_of_a_value_are_one_job(capsys):
    assert sweep.main([*TOY, "optim.weight_decay=0,0.0", "--dry-run"]) == 0
    assert "1 of 1 jobs" in capsys.readouterr().out


@pytest.mark.slow
def test_a_key_is_dropped_where_it_is_idle_and_refused_if_it_is_so_everywhere(capsys):
    assert jobs_of("method=rigl,snip", "train.score_examples=16,32") == [
        "method=rigl",
        "method=snip train.score_examples=16",
        "method=snip train.score_examples=32",
    ]
    for line in (["method=rigl,set", "train.score_examples=16"], ["train.score_examples=null,16"]):
        assert sweep.main([*line, "--dry-run"]) == 1
        assert "train.score_examples does nothing" in capsys.readouterr().err


def test_a_run_that_was_made_with_an_idle_key_is_still_found(capsys):
    line = [*QUICK, "train.score_examples=16"]
    config = compose_config([*line, "method=static"]) | {"typed": []}
    folder = bind_job(config).run(Console(quiet=True)).path
    assert sweep.main([*line, "method=static,snip", "out=results/runs", "--dry-run"]) == 0
    assert re.search(rf"finished +{folder.name}", capsys.readouterr().out)


@pytest.mark.slow
@pytest.mark.parametrize("home", ["out", "out/stages/more"])
def test_a_runs_folder_is_no_home_for_a_sweep(home, capsys):
    before = file_contents(run(*QUICK))
    assert sweep.main([*QUICK, "seed=1,2", f"out={home}"]) == 1
    assert "a sweep needs a folder of its own" in capsys.readouterr().err
    assert file_contents("out") == before


@pytest.mark.slow
def test_a_saved_config_can_be_swept():
    run(*QUICK, "optim.lr=0.02")
    line = ["out/config.yaml", "seed=1,2", "launcher=basic", "out=more", "--allow-import"]
    assert sweep.main(line) == 0
    found = [(made.seed, made.config["optim"]["lr"]) for made in load_runs("more")]
    assert found == [(1, 0.02), (2, 0.02)]
