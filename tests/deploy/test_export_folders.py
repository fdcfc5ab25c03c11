"""An export's folder holds one network, and a run is exported from any working directory."""

import shutil
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file

from sparsetrain import UsageError, deploy, export, runs
from sparsetrain.analysis import load_runs
from sparsetrain.deploy import measured_formats
from tests.support import QUICK, run
from tests.support.comparisons import assert_same_tensors
from tests.support.hub_folders import WORDS, saved_gpt2
from tests.support.run_files import edit, file_contents, tensors

pytestmark = pytest.mark.slow

LANGUAGE = ("data=text", "data.train=words.txt", "data.length=8", "train.steps=1", "model=hf")
BYTES = ("model.pretrained=false", "model.options={vocab_size:256}")


@pytest.fixture(autouse=True)
def untimed(monkeypatch):
    monkeypatch.setattr(measured_formats, "latencies", lambda exports, _: [1.0] * len(exports))


def exported(*words):
    return export.main([str(word) for word in words]) == 0


def language_run(*overrides, name="models/tiny", out="out"):
    saved_gpt2(name)
    draws = torch.randint(2, 9, (2000,), generator=torch.Generator().manual_seed(0))
    Path("words.txt").write_text(" ".join(WORDS[draw] for draw in draws))
    return run(
        *LANGUAGE, f"model.name={name}", "train.batch_size=4", *overrides, out=out
    ).absolute()


@pytest.mark.parametrize("format", ["state_dict", "packed"])
@pytest.mark.parametrize("other", [["b"], ["a", "--stage", "round_00"]])
def test_a_folder_with_one_networks_export_is_refused_to_another(other, format, capsys):
    run("+exp=lottery", *QUICK, "lottery.rounds=1", "lottery.controls=[]", out="a")
    run(*QUICK, "seed=1", out="b")
    assert exported("a", "--out", "shared", "--format", "state_dict")
    before = file_contents("shared")
    assert not exported(*other, "--out", "shared", "--format", format)
    assert "other weights, from round_01 of a" in capsys.readouterr().err
    assert file_contents("shared") == before
    Path("shared/state_dict.safetensors").unlink()
    assert exported(*other, "--out", "shared", "--format", format)


def test_the_same_network_gains_formats_even_after_a_move():
    run(*QUICK, out="a")
    assert exported("a", "--out", "shared", "--format", "state_dict")
    Path("a").rename("moved")
    assert exported("moved", "--out", "shared", "--format", "packed", "state_dict")
    names = ["packed.safetensors", "sparsetrain-export.json", "state_dict.safetensors"]
    assert sorted(path.name for path in Path("shared").glob("[!.]*")) == names


@pytest.mark.parametrize(("there", "new"), [("state_dict", "packed"), ("packed", "state_dict")])
def test_an_export_without_a_label_is_known_by_its_content(there, new, capsys):
    run(*QUICK, "method=static", out="a")
    run(*QUICK, "method=static", "seed=1", out="b")
    getattr(deploy, f"save_{there}")(load_runs("a")[0].model(), f"shared/{there}.safetensors")
    before = file_contents("shared")
    for format in (there, new):
        assert not exported("b", "--out", "shared", "--format", format)
        assert "not known to be these" in capsys.readouterr().err
    assert exported("a", "--out", "shared", "--format", new)
    assert before.items() < file_contents("shared").items()


def test_a_redone_runs_earlier_export_is_set_aside_whole():
    run(*QUICK)
    assert exported("out", "--format", "packed", "state_dict")
    earlier = Path("out/exports/train/packed.safetensors").read_bytes()
    assert runs.main(["out", "--redo", "--yes"]) == 0
    run(*QUICK, "train.accumulate=4")  # The same run, but for rounding.
    assert exported("out", "--format", "state_dict")
    assert_same_tensors(load_file("out/exports/train/state_dict.safetensors"), tensors("out"))
    assert not Path("out/exports/train/packed.safetensors").exists()
    assert Path("out/exports/train/packed.safetensors.set-aside").read_bytes() == earlier


def test_nothing_is_written_if_one_format_fails():
    run(*QUICK)
    assert not exported("out", "--out", "here", "--format", "packed", "shrunk")
    assert not Path("here").exists()


def test_no_tokenizer_of_one_model_stays_beside_the_weights_of_another(capsys):
    first, second = language_run(out="a"), language_run("data.tokenizer=bytes", *BYTES, out="b")
    assert exported(first, "--format", "hf", "--out", "shared")
    before = file_contents("shared")
    assert not exported(second, "--format", "hf", "--out", "shared")
    assert file_contents("shared") == before
    Path("shared/model.safetensors").unlink()
    assert exported(second, "--format", "hf", "--out", "shared")
    assert not Path("shared/tokenizer.json").exists()


@pytest.mark.parametrize("is_recorded", [True, False])
def test_a_relative_model_name_is_found_from_another_folder(is_recorded, monkeypatch):
    Path("project").mkdir()
    monkeypatch.chdir("project")
    folder = language_run(out="../scratch/run" if is_recorded else "runs/a").resolve()
    shutil.rmtree(folder / "model_files")  # Earlier releases kept none.
    if not is_recorded:
        edit(folder / "config.yaml", lambda config: config.update(working_directory=None))
    monkeypatch.chdir("..")
    shutil.copytree("project/models", "models")  # A namesake, with another activation.
    edit("models/tiny/config.json", lambda config: config.update(activation_function="relu"))
    assert load_runs(folder)[0].model().config.activation_function == "gelu_new"
    shutil.rmtree("models")
    assert exported(folder, "--format", "hf", "--out", "here")
    assert transformers.AutoTokenizer.from_pretrained("here")("good film")["input_ids"] == [2, 4]
    loaded = transformers.AutoModelForCausalLM.from_pretrained("here")
    assert_same_tensors(loaded.state_dict(), tensors(folder))


def test_a_model_folder_that_was_changed_or_removed_is_named():
    (saved,) = load_runs(language_run(name="./tiny"))
    shutil.rmtree("out/model_files")
    edit("tiny/config.json", lambda config: config.update(activation_function="relu"))
    with pytest.raises(UsageError, match=r"tiny has another config\.json"):
        saved.model()
    shutil.rmtree("tiny")
    with pytest.raises(UsageError, match=r"There is no .*tiny/config\.json"):
        saved.model()
