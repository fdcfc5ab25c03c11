import re
from itertools import product
from pathlib import Path

import pytest
from hypothesis import given, settings, strategies

from sparsetrain import sweep
from sparsetrain.analysis import load_runs
from sparsetrain.base import files
from sparsetrain.config.composing import composer
from sparsetrain.config.group_files import groups
from sparsetrain.sweeps.grid import make_grid
from sparsetrain.sweeps.launchers import make_launcher
from sparsetrain.sweeps.planning import distinct_jobs
from tests.support import TOY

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


@pytest.mark.parametrize("line", MISTAKES)
def test_a_mistake_in_any_job_is_refused_before_all(line, capsys):
    assert sweep.main(line.split()) == 1
    error = capsys.readouterr().err
    assert re.search(MISTAKES[line], error), error
    assert len(error.splitlines()) <= 3
    assert not Path("results").exists()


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


def test_a_dry_run_gives_each_state_and_writes_nothing(capsys):
    grid = ["+exp=lottery", *TOY, "wandb.mode=disabled", "lottery.controls=[]", "out=grid"]
    assert sweep.main([*grid, "--dry-run"]) == 0
    assert not Path("grid").exists()
    assert sweep.main([*grid, "launcher=basic", "lottery.rounds=0", "seed=0,1"]) == 0
    assert sweep.main([*grid, "launcher=basic", "lottery.rounds=1", "seed=0"]) == 0
    assert {run.config["wandb"]["group"] for run in load_runs("grid")} == {"grid"}
    capsys.readouterr()
    assert sweep.main([*grid, "lottery.rounds=1", "seed=0,1,2", "--dry-run", "-m"]) == 0
    states = re.findall(r"seed=\d +(.+?) +lottery-", capsys.readouterr().out)
    assert states == ["finished", "partial, 1 of 2 stages", "new"]


def test_jobs_that_are_one_run_are_pointed_out(capsys):
    assert sweep.main([*TOY, "train.backend=masked,sparse", "--dry-run"]) == 0
    assert "are one run" in capsys.readouterr().err
