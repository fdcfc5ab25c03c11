import gzip
import json
import math
import random
import shutil
from pathlib import Path

import pytest
import torch
import transformers

from sparsetrain import analysis
from sparsetrain.job import text_settings
from sparsetrain.run import main
from tests.support import run
from tests.support.hub_folders import WORDS, saved_gpt2
from tests.support.run_files import stages

pytestmark = pytest.mark.filterwarnings("ignore:.*rows to fit them on")


def lines(count, seed):
    draw = random.Random(seed)
    return [" ".join(draw.choices(WORDS[2:], k=12)) for _ in range(count)]


@pytest.mark.parametrize(
    ("positions", "options", "length"),
    [(8192, None, 2048), (1024, None, 1024), (1024, {"max_position_embeddings": 64}, 64)],
)
def test_a_window_has_the_papers_length_or_as_many_tokens_as_fit(positions, options, length):
    transformers.LlamaConfig(max_position_embeddings=positions).save_pretrained("llama")
    model = {"_target_": "sparsetrain.models.hf", "name": "llama", "options": options}
    config = {"data": {"_target_": "sparsetrain.data.text", "length": None}, "model": model}
    config |= {"method": {}, "start": {"take": "trained"}, "distill": {}}
    text_settings.fill_in_length(config)
    assert config["data"]["length"] == length


def test_the_papers_protocol_on_local_files_reads_only_the_start_of_a_shard(monkeypatch, capsys):
    monkeypatch.setattr(text_settings, "_TOKENS_TO_DRAW_FROM", 16 * 200)
    model, rows = saved_gpt2(), lines(9, seed=0)
    shard = "".join(json.dumps({"text": line}) + "\n" for line in lines(20_000, seed=1))
    Path("c4.json.gz").write_bytes(gzip.compress(shard.encode() + b"{broken", 1))
    Path("wiki.test.raw").write_text("\n".join(rows) + "\n")
    monkeypatch.setattr("sparsetrain.data.texts.tables._CHARACTERS_PER_PART", 1000)
    files = ["data.train=c4.json.gz", "data.test=wiki.test.raw", "wandb.mode=disabled"]
    for method in ("dense", "wanda"):
        arguments = ["+exp=oneshot_lm", "model.name=gpt2", f"method={method}", f"out={method}"]
        assert not main([*arguments, *files])
    assert "6 disjoint test windows of 16 tokens" in " ".join(capsys.readouterr().out.split())
    tokenizer = transformers.AutoTokenizer.from_pretrained("gpt2")
    windows = torch.tensor(tokenizer("\n\n".join(rows))["input_ids"][:96]).view(6, 16)
    dense, wanda = (analysis.load_runs(name)[0] for name in ("dense", "wanda"))
    expected = math.exp(model(windows, labels=windows).loss.item())
    assert dense.stages["train"]["test_perplexity"] == pytest.approx(expected, rel=1e-5)
    assert wanda.stages["train"]["calibration"]["examples"] == 128
    assert dense.config["inputs"]["data"] == wanda.config["inputs"]["data"]
    assert main(["+exp=oneshot_lm", "model.name=gpt2", *files, "train.steps=1", "out=more"])
    assert "line 20,001 is not valid JSON" in " ".join(capsys.readouterr().err.split())


def test_another_model_keeps_windows_of_256_tokens():
    Path("a.txt").write_text("\n".join(lines(20, seed=0)))
    found = run("data=text", "data.test=a.txt", "model=gpt", "model.features=8", "train.epochs=0")
    assert stages(found)["train"]["test_tokens"] % 255 == 0
    assert analysis.load_runs("out")[0].config["data"]["length"] == 256


def test_a_continued_run_takes_its_length_from_the_config_that_its_parent_kept():
    saved_gpt2()
    Path("a.txt").write_text("\n".join(lines(9, seed=0)))
    words = ["+exp=oneshot_lm", "model.name=gpt2", "data.train=null", "data.test=a.txt"]
    assert not main([*words, "wandb.mode=disabled", "out=first"])
    shutil.rmtree("gpt2")
    assert not main([*words, "wandb.mode=disabled", "start.run=first", "out=second"])
    first, second = (analysis.load_runs(name)[0] for name in ("first", "second"))
    assert second.config["data"]["length"] == 16
    assert second.result()["test_loss"] == first.result()["test_loss"]
