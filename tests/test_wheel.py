import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import ROOT
from tests.support.processes import RUN
from tests.support.run_files import stages

pytestmark = pytest.mark.slow


def test_the_wheel_runs_from_an_unrelated_directory(tmp_path):
    install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target=site"]
    subprocess.run([*install, str(ROOT)], check=True)
    assert Path("site/sparsetrain/conf/config.yaml").is_file()
    shipped = {path.parent.name for path in Path("site/sparsetrain/results").glob("*/values.json")}
    assert shipped == {path.parent.name for path in ROOT.glob("results/*/values.json")}
    environment = {**os.environ, "PYTHONPATH": str(tmp_path / "site")}
    where = [sys.executable, "-c", "import sparsetrain.config.composing as c; print(c.CONF)"]
    assert subprocess.check_output(where, env=environment, text=True).startswith(str(tmp_path))
    short = ["+exp=lottery", "train.steps=5", "lottery.rounds=1", "wandb.mode=disabled"]
    subprocess.run([*RUN, *short], env=environment, check=True)
    (folder,) = Path("results/runs").iterdir()
    assert list(stages(folder)) == ["round_00", "round_01", "round_01_reinit"]
