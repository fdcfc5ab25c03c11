"""A saved config takes the stage that it took, whatever its source has gained since."""

import shutil
from pathlib import Path

import pytest

from sparsetrain.job.ancestors import recorded_stages
from sparsetrain.records.run_folder import RunFolder
from sparsetrain.records.saved_run import load_run
from tests.support import QUICK, run
from tests.support.run_files import assert_same_run

LOTTERY = ("+exp=lottery", *QUICK, "train.steps=2", "lottery.controls=[]")


def stage_taken(folder):
    return load_run(RunFolder(folder)).config["inputs"]["start"]["stage"]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:This is no exact repeat")
def test_a_config_finds_its_run_after_its_source_was_extended():
    run(*LOTTERY, "lottery.rounds=1", out="source")
    first = run(*QUICK, "start.run=source", out="first")
    run(*LOTTERY, "lottery.rounds=2", out="source")
    saved = ("first/config.yaml", "--allow-import")
    assert_same_run(first, run(*saved, out="again"))
    assert stage_taken(run(*saved, "start.stage=null", out="latest")) == "round_02"
    run(*QUICK, out="other")
    assert stage_taken(run(*saved, "start.run=other", out="of_other")) == "train"
    shutil.move("source", "moved")
    assert stage_taken(run(*saved, "start.run=moved", out="first")) == "round_01"


def test_a_teacher_keeps_its_stage_unless_it_is_a_file():
    Path("teacher").mkdir()
    inputs = {"teacher": {"stage": "copy_1"}}
    for teacher, expected in (("teacher", {"distill": "copy_1"}), ("teacher/file", {})):
        config = {"start": {"run": None}, "distill": {"teacher": teacher, "stage": None}}
        assert recorded_stages(config, inputs, typed=()) == expected
