"""A run protects the files that it needs of another, wherever either of them is."""

import os
import random
import shutil
from pathlib import Path

import pytest

from sparsetrain import export, runs
from sparsetrain.base import files
from sparsetrain.records import dependents, tidying
from sparsetrain.records.run_folder import RunFolder
from tests.support import QUICK, run
from tests.support.run_files import edit, file_contents
from tests.support.runs_command import listed, weights_in

LOTTERY = ("+exp=lottery", *QUICK, "lottery.rounds=3", "lottery.controls=[]")
WEIGHTS = "{}/stages/round_01/weights.safetensors"
#: Each way to use round 1 of a lottery. `linked` is a link to its weights.
WAYS = {
    "start": ("start.run={}", "start.stage=round_01"),
    "start in a folder of runs": ("start.run={}/..", "start.stage=round_01"),
    "ticket": ("start.run={}", "start.stage=round_01", "start.take=ticket"),
    "teacher": ("distill.teacher={}", "distill.stage=round_01"),
    "teacher's file": (f"distill.teacher={WEIGHTS}",),
    "teacher through a link": ("distill.teacher=linked",),
    "weights": (f"model.weights={WEIGHTS}", "method=fixed"),
    "weights through a link": ("model.weights=linked", "method=fixed"),
    "weights but the last": (
        f"model.weights={WEIGHTS}",
        "method=fixed",
        "model.new_classifier=true",
    ),
    "masks": ("method=fixed", "method.masks={}/stages/round_01/masks.safetensors"),
}


@pytest.fixture
def source(request, tmp_path_factory):
    """A lottery in project/results/runs. The first test trains it, and the others get a copy."""
    kept = tmp_path_factory.getbasetemp() / f"lottery-of-{request.module.__name__}"
    if not kept.exists():
        shutil.make_archive(str(kept / "run"), "tar", run(*LOTTERY, out="first"))
        shutil.rmtree("first")
    shutil.unpack_archive(kept / "run.tar", folder := Path("project/results/runs/lottery"))
    return folder.absolute()


def depend(way, source, monkeypatch, out="pruned", home="."):
    """Train a dependent from the working directory `home`, with relative paths."""
    Path(home).mkdir(parents=True, exist_ok=True)
    with monkeypatch.context() as patch:
        patch.chdir(home)
        typed = os.path.relpath(source)
        Path("linked").unlink(missing_ok=True)
        Path("linked").symlink_to(WEIGHTS.format(typed))
        return run(*QUICK, *(word.format(typed) for word in WAYS[way]), out=out).absolute()


def assert_protected(source, way, capsys):
    before = file_contents(source)
    assert "needs round_01" in listed(capsys, source, "--redo", "--yes")[source.name]
    assert file_contents(source) == before
    listed(capsys, source, "--free", "--final", "--yes")
    assert weights_in(source) == ([] if way == "masks" else ["round_01"])


@pytest.mark.slow
@pytest.mark.parametrize("way", WAYS)
def test_a_dependent_that_no_search_finds_protects_its_renamed_source(
    way, source, monkeypatch, capsys
):
    depend(way, source, monkeypatch, home=".far/away")
    assert_protected(source.rename(source.with_name("renamed")), way, capsys)


@pytest.mark.slow
@pytest.mark.parametrize("is_renamed", [False, True])
@pytest.mark.parametrize("way", WAYS)
def test_a_dependent_that_left_no_note_is_recognised(way, is_renamed, source, monkeypatch, capsys):
    dependent = depend(way, source, monkeypatch, out="a/b/pruned", home="project")
    shutil.rmtree(source / ".dependents")
    edit(dependent / "config.yaml", lambda config: config.update(working_directory=None))
    edit(source / "config.yaml", lambda config: config.update(out="results/runs/lottery"))
    edit(source / "config.yaml", lambda config: config.update(working_directory=None))
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    if is_renamed:
        source = source.rename(source.with_name("renamed"))
    assert_protected(source, way, capsys)


@pytest.mark.slow
def test_a_dependent_that_is_gone_protects_until_the_user_says_otherwise(
    source, monkeypatch, capsys
):
    depend("start", source, monkeypatch).rename("renamed")
    assert "renamed needs round_01." in listed(capsys, source, "--free")["lottery"]
    listed(capsys, source, "--free", "--yes", "--ignore-missing")
    Path("renamed").rename(".out of sight")
    assert "add --ignore-missing" in listed(capsys, source, "--free", "--yes")["lottery"]
    depend("masks", source, monkeypatch)  # Another run in its old place does not speak for it.
    listed(capsys, source, "pruned", "--redo", "--yes")
    assert weights_in(source) == ["round_00", "round_01", "round_03"]
    listed(capsys, source, "--free", "--yes", "--ignore-missing")
    assert weights_in(source) == ["round_00", "round_03"]


def test_a_copy_of_a_whole_project_is_redone_apart_from_the_original(source, monkeypatch, capsys):
    depend("teacher", source, monkeypatch, home="project")
    shutil.copytree("project", "far/copy", symlinks=True)
    monkeypatch.chdir("far/copy")
    listed(capsys, "results", "pruned", "--redo", "--yes")
    assert weights_in("results/runs/lottery") == weights_in("pruned") == []
    assert len(weights_in(source)) == 4


@pytest.mark.slow
@pytest.mark.parametrize("is_renamed", [False, True])
@pytest.mark.parametrize("way", ["start", "ticket", "teacher"])
def test_a_twin_with_other_weights_is_not_taken_for_the_source(
    way, is_renamed, source, monkeypatch, capsys
):
    twin = Path(shutil.copytree(source, source.with_name("twin")))
    for path in (*twin.glob("stages/*/weights.*"), *twin.glob("stages/*/rewind.*")):
        tensors = files.load_tensors(path)[0]
        files.save_tensors(path, {name: 2 * tensors[name] for name in tensors}, {"format": 2})
    depend(way, source, monkeypatch)
    shutil.rmtree(source / ".dependents")
    if is_renamed:
        source = source.rename(source.with_name("renamed"))
    assert "needs round_01" in listed(capsys, source, "--redo")[source.name]
    listed(capsys, twin, "--redo", "--yes")
    assert weights_in(twin) == []


@pytest.mark.slow
@pytest.mark.parametrize("has_note", [True, False])
def test_a_run_whose_export_is_read_is_redone_only_with_its_reader(has_note, source, capsys):
    assert export.main([str(source), "--format", "state_dict"]) == 0
    weights = source / "exports/round_03/state_dict.safetensors"
    reader = ".far/reader" if has_note else "reader"
    run(*QUICK, f"model.weights={weights}", "method=fixed", out=reader)
    if not has_note:
        shutil.rmtree(source / ".dependents")
    source = source.rename(source.with_name("renamed"))
    assert "reader needs exports/round_03." in listed(capsys, source, "--redo", "--yes")["renamed"]
    listed(capsys, source, "--free", "--final", "--yes")
    assert weights_in(source) == []
    listed(capsys, source, reader, "--redo", "--yes")
    assert not list(source.glob("stages/*/result.json"))


@pytest.mark.parametrize("key", ["model.name", "distill.teacher"])
def test_an_exported_folder_is_needed_too(key, source, capsys):
    (folder := source / "exports/round_03").mkdir(parents=True)
    reader = RunFolder(Path(shutil.copytree(source, ".far/reader")))
    section, name = key.split(".")
    edit(reader.path / "config.yaml", lambda config: config[section].update({name: str(folder)}))
    dependents.leave_notes(reader, reader.config())
    assert "reader needs exports/round_03." in listed(capsys, source, "--redo")["lottery"]


@pytest.mark.parametrize("action", ["--free", "--redo"])
def test_an_empty_path_is_not_the_working_directory(action, source, capsys):
    with pytest.raises(SystemExit):
        runs.main(["", action, "--yes"])
    assert "the path is empty" in capsys.readouterr().err
    assert runs.main(["--where", "", action, "--yes", "."]) == 1
    assert len(weights_in(source)) == 4


def test_the_preview_names_a_run_whose_dependents_may_have_left_no_note(source, capsys):
    assert "Dependents" not in listed(capsys, source, "--free")
    for change in (lambda c: c["sources"].update(version=None), lambda c: c.update(sources=None)):
        edit(source / "config.yaml", change)
        assert "left no note in lottery" in listed(capsys, source, "--free")["Dependents"]


def test_a_source_is_recognised_after_a_value_of_its_config_was_concealed(
    source, monkeypatch, capsys
):
    depend("start", source, monkeypatch)
    shutil.rmtree(source / ".dependents")
    edit(source / "config.yaml", lambda config: config["data"].update(db_pass="${oc.env:MINE}"))
    assert_protected(source, "start", capsys)


def test_a_source_that_takes_no_note_can_still_be_used(source, monkeypatch, capsys):
    (source / ".dependents").touch()
    depend("start", source, monkeypatch)
    assert_protected(source, "start", capsys)


def test_a_damaged_note_protects_everything_and_is_named(source, monkeypatch, capsys):
    depend("start", source, monkeypatch)
    (note,) = (source / ".dependents").iterdir()
    note.write_text("[]")
    assert note.name in listed(capsys, source, "--free", "--yes")["lottery"]
    assert len(weights_in(source)) == 4


def test_a_dependent_that_begins_after_the_plan_is_made_stops_it(source, monkeypatch, capsys):
    free = tidying.Tidying.free

    def late(*arguments):
        depend("start", source, monkeypatch)
        free(*arguments)

    monkeypatch.setattr(tidying.Tidying, "free", late)
    assert runs.main([str(source), "--free", "--yes"]) == 1
    assert "another run has begun to use it" in capsys.readouterr().err
    assert len(weights_in(source)) == 4


@pytest.mark.slow
def test_redoing_any_runs_of_a_family_leaves_no_result_without_its_source(monkeypatch, capsys):
    parents = {"a": None, "b": "a", "c": "b", "d": "b", "e": "a"}
    for seed, (name, parent) in enumerate(parents.items()):
        start = [f"start.run=.family/{parent}"] if parent else []
        run(*QUICK, f"seed={seed}", *start, out=f".family/{name}")

    def descendants(name):
        children = [child for child, parent in parents.items() if parent == name]
        return {name}.union(*map(descendants, children))

    generator = random.Random(0)
    for trial in range(8):
        chosen = set(generator.sample(sorted(parents), generator.randint(2, 5)))
        home = Path(shutil.copytree(".family", f".trial{trial}/family"))
        with monkeypatch.context() as patch:
            patch.chdir(home)
            listed(capsys, *chosen, "--redo", "--yes")
        emptied = {name for name in parents if not weights_in(home / name)}
        assert emptied == {name for name in parents if descendants(name) <= chosen}


def test_an_emptied_dependent_lets_its_source_be_redone_but_not_freed(source, monkeypatch, capsys):
    listed(capsys, depend("start", source, monkeypatch), "--redo", "--yes")
    listed(capsys, source, "--free", "--final", "--yes")
    assert weights_in(source) == ["round_01"]
    listed(capsys, source, "--redo", "--yes")
    assert weights_in(source) == []


def test_the_search_takes_the_nearest_runs_first_and_ends_in_a_loop_of_links(monkeypatch):
    for folder in ("a/b/c/deep", "near", "venv/lib"):
        Path(folder).mkdir(parents=True)
        Path(folder, "config.yaml").touch()
    Path("venv/pyvenv.cfg").touch()
    Path("a/up").symlink_to("..")
    Path("a/loop").symlink_to("loop")
    assert [found.path.name for found in dependents.runs_near([Path()])] == ["near", "deep"]
    monkeypatch.setattr(dependents, "_MOST_ENTRIES", 10)
    assert [found.path.name for found in dependents.runs_near([Path()])] == ["near"]
