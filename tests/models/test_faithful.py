"""A run computes what `from_pretrained` does, and exports what it scored, from its own files."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file
from torch.nn import functional

from sparsetrain import UsageError, export
from sparsetrain.base import files
from sparsetrain.records.run_folder import RunFolder
from sparsetrain.run import run
from sparsetrain.training.checkpoints import Checkpoints
from tests.support import refusal
from tests.support.comparisons import assert_same_tensors
from tests.support.hub_folders import WORDS, save_tokenizer
from tests.support.run_files import edit
from tests.support.tables import table, written
from tests.support.tiny_families import tiny

SCORED = ("model=hf", "model.name=source", "train.epochs=0", "wandb.mode=disabled")
HALVED = ("method=magnitude", "method.sparsity=0.5")
DATA = {
    "CausalLM": ("data=text", "data.test=a.txt", "data.length=8"),
    "SequenceClassification": ("data=labelled_text", "data.test=a.csv"),
    "ImageClassification": ("data=imagenet", "data.root=photos", "data.workers=0"),
}
TEXT, TEXTS, IMAGES = ((*words, *SCORED) for words in DATA.values())
REVIEWS = ["very good film", "bad", "not so good plot , bad", "so so"]
NUMBERS = ["3", "7"]
TEMPLATE = "{% for message in messages %}{{ message.content }} ,{% endfor %}"
#: transformers loads a temperature without sampling, and refuses to save it.
GENERATION = {"eos_token_id": [1, 9], "temperature": 0.6, "repetition_penalty": 1.3}


@pytest.fixture(autouse=True)
def own_files(isolated):
    Path("a.txt").write_text("very good film , not so bad plot " * 2 + "so bad , so good é film ,")
    written("a.csv", table(zip(REVIEWS, NUMBERS * 2, strict=True)))
    for name in NUMBERS:
        Path("photos/val", name).mkdir(parents=True)
        pixels = torch.randint(256, (41, 55, 3), generator=torch.manual_seed(int(name))).byte()
        Image.fromarray(pixels.numpy()).save(f"photos/val/{name}/photo.png")


def save_source(family, head="CausalLM", dtype=torch.float32, **changes):
    model = tiny(family, head, **changes).to(dtype)
    model.save_pretrained("source")
    if head == "ImageClassification":
        size = {"shortest_edge": 32}
        transformers.ConvNextImageProcessor(size=size, resample=2).save_pretrained("source")
        return
    save_tokenizer("source")
    Path("source/chat_template.jinja").write_text(TEMPLATE)
    if head == "CausalLM":
        Path("source/generation_config.json").write_text(json.dumps(GENERATION))


def loaded(folder, head):
    return getattr(transformers, f"AutoModelFor{head}").from_pretrained(folder)


def plain_loss(folder, head, in_one_batch=False):
    """The mean loss of a folder's model on the test data, by transformers alone."""
    model = loaded(folder, head)
    if head == "ImageClassification":
        photos = [Image.open(f"photos/val/{name}/photo.png") for name in NUMBERS]
        processor = transformers.AutoImageProcessor.from_pretrained(folder, backend="pil")
        logits = model(**processor(photos, return_tensors="pt")).logits
        return functional.cross_entropy(logits, torch.arange(2)).item()
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    if head == "CausalLM":
        windows = torch.tensor(tokenizer(Path("a.txt").read_text())["input_ids"]).view(3, 8)
        return model(windows, labels=windows).loss.item()
    batches = [REVIEWS] if in_one_batch else [[text] for text in REVIEWS]
    inputs = (tokenizer(texts, padding=True, return_tensors="pt") for texts in batches)
    logits = torch.cat([model(**batch).logits for batch in inputs])
    return functional.cross_entropy(logits.float(), torch.tensor([0, 1, 0, 1])).item()


def loss_of(result):
    return pytest.approx(result.stages["train"]["test_loss"], 1e-5)


def exported(folder):
    assert export.main([folder, "--format", "hf", "--out", "shipped"]) == 0
    return "shipped"


@pytest.mark.parametrize(
    ("family", "head", "changes"),
    [
        ("gpt2", "CausalLM", {}),
        ("llama", "CausalLM", {"dtype": torch.bfloat16}),
        ("qwen3", "CausalLM", {"says_tied": True}),
        ("gemma2", "CausalLM", {"dtype": torch.bfloat16}),
        ("mixtral", "CausalLM", {}),
        ("opt", "CausalLM", {"dtype": torch.float16}),
        ("bert", "SequenceClassification", {"pad_token_id": 0}),
        ("mistral", "SequenceClassification", {}),
        ("vit", "ImageClassification", {}),
    ],
    ids=str,
)
def test_a_family_is_scored_and_exported_faithfully(family, head, changes):
    changes = dict(changes)
    says_tied = changes.pop("says_tied", False)
    save_source(family, head, **changes)
    if says_tied:
        edit("source/config.json", lambda config: config.update(tie_word_embeddings=True))
    source, dense = loaded("source", head), run(*DATA[head], *SCORED)
    assert plain_loss("source", head) == loss_of(dense)
    assert_same_tensors(dict(dense.model().state_dict()), dict(source.state_dict()))

    pruned = run(*DATA[head], *SCORED, *HALVED, "out=pruned")
    shutil.rmtree("source")
    shipped, model = loaded(exported("pruned"), head), pruned.model()
    assert plain_loss("shipped", head, in_one_batch=True) == loss_of(pruned) != loss_of(dense)
    assert shipped.dtype == model.dtype == source.dtype
    assert_same_tensors(dict(shipped.state_dict()), pruned.weights())
    inputs = torch.randn(2, 3, 32, 32) if family == "vit" else torch.tensor([[2, 5, 3]])
    assert torch.equal(shipped(inputs).logits, model(inputs).logits)
    if head == "CausalLM":
        for own in (shipped, model):
            assert {key: getattr(own.generation_config, key) for key in GENERATION} == GENERATION
    else:
        assert shipped.config.id2label == dict(enumerate(NUMBERS))
    if family != "vit":
        assert transformers.AutoTokenizer.from_pretrained("shipped").chat_template == TEMPLATE


@pytest.mark.parametrize(
    "tokens",
    [
        {"pad_token_id": 1},
        {"pad_token_id": None, "eos_token_id": WORDS.index("bad")},
        {"pad_token_id": WORDS.index("film")},  # A text ends in it, so the model must keep it.
    ],
    ids=str,
)
def test_a_decoder_classifies_a_text_alike_in_any_batch(tokens):
    save_source("gpt2", head := "SequenceClassification", **tokens)
    edit("source/tokenizer_config.json", lambda config: config.update(padding_side="left"))
    result = run(*TEXTS, "out=out")
    assert plain_loss("source", head) == loss_of(result)
    assert plain_loss(exported("out"), head, in_one_batch=True) == loss_of(result)


def test_a_teacher_is_told_of_the_padding_and_is_probed(capsys):
    save_source("gpt2", "SequenceClassification")
    shutil.copytree("source", "teacher")
    written("b.csv", table(zip(["so film", "plot"], NUMBERS, strict=True)))
    taught = ("data.train=b.csv", "train.epochs=1", "distill.teacher=teacher")
    assert run(*TEXTS, *taught).finished
    Path("b.txt").write_text("so plot film very " * 6)
    tiny("bert").save_pretrained("teacher")
    save_source("gpt2")
    assert "The teacher sees the future" in refusal(capsys, *TEXT, *taught, "data.train=b.txt")


def test_an_encoder_is_refused_as_a_language_model(capsys):
    save_source("bert")
    assert "sees the future" in refusal(capsys, *TEXT, "out=out")
    assert not Path("out").exists()


def test_a_run_is_continued_and_teaches_from_its_own_files(capsys):
    save_source("llama")
    first = run(*TEXT, *HALVED, "out=first")
    edit("source/config.json", lambda config: config.update(hidden_act="relu"))
    tokenizer = Path("source/tokenizer.json")
    tokenizer.write_text(tokenizer.read_text().replace("film", "movie"))
    assert loss_of(run(*TEXT, "start.run=first")) == first.stages["train"]["test_loss"]
    shutil.move("source", "other")
    assert (
        loss_of(run(*TEXT, "start.run=first", "out=second")) == (first.stages["train"]["test_loss"])
    )
    assert plain_loss(exported("second"), "CausalLM") == loss_of(first)
    for role in ("start.run=first", "distill.teacher=first"):
        words = (*TEXT, "model.name=first/model_files", "data.tokenizer=other", role)
        trained = ("data.train=a.txt", "train.epochs=1", "model.pretrained=false")
        assert "with another tokenizer" in refusal(capsys, *words, *trained)
    edit("first/model_files/config.json", lambda config: config.update(hidden_act="relu"))
    with pytest.raises(UsageError, match=r"config\.json was changed or removed"):
        first.model()


def test_a_run_under_earlier_names_opens_with_its_masks():
    save_source("vit", head := "ImageClassification")
    first = run(*IMAGES, *HALVED, "out=first")
    weights, masks, folder = first.weights(), first.masks(), RunFolder(Path("first"))
    # A folder of transformers has the names that the parameters had in version 5.0.
    earlier = load_file(Path(exported("first"), "model.safetensors"))
    assert earlier.keys() != weights.keys()
    earlier_masks = {
        name: masks[now]
        for now in masks
        for name in earlier
        if torch.equal(earlier[name], weights[now])
    }
    folder.save_tensors("train", "weights", earlier)
    folder.save_tensors("train", "masks", earlier_masks)
    shutil.rmtree("first/model_files")
    shutil.rmtree("shipped")
    assert_same_tensors(dict(first.model().state_dict()), weights)
    assert plain_loss(exported("first"), head) == loss_of(first)
    for words in (
        "start.run=first",
        "method=fixed method.masks=first/stages/train/masks.safetensors",
    ):
        later = run(*IMAGES, *words.split())
        assert_same_tensors(later.masks(), masks)
        assert later.stages["train"]["test_loss"] == loss_of(first)


def test_scoring_rwkv_leaves_its_weights_as_they_were():
    save_source("rwkv", rescale_every=1)
    result, stored = run(*TEXT, "out=first"), load_file("source/model.safetensors")
    assert plain_loss("source", "CausalLM") == pytest.approx(result.result()["test_loss"], 1e-4)
    assert_same_tensors(result.weights(), stored)
    assert_same_tensors(load_file(Path(exported("first"), "model.safetensors")), stored)


def test_bigbird_is_scored_only_with_the_attention_that_it_keeps(capsys):
    sizes = {"block_size": 1, "num_random_blocks": 0, "pad_token_id": 0}
    save_source("big_bird", head := "SequenceClassification", **sizes)
    assert "data.length=5" in refusal(capsys, *TEXTS)
    result = run(*TEXTS, "model.options={attention_type:original_full}", "out=first")
    assert plain_loss(exported("first"), head) == loss_of(result)


def test_a_run_under_earlier_names_resumes_in_place(monkeypatch):
    save_source("vit", "ImageClassification", num_hidden_layers=1)
    shutil.copytree("photos/val", "photos/train")
    for path in Path("photos/train").glob("*/*"):
        Image.open(path).rotate(180).save(path)
    words = ["+exp=lottery", "lottery.rounds=1", "lottery.controls=[]", "checkpoint.every=1"]
    words += ["data=folder", "data.root=photos", "data.workers=0", "model=hf", "model.name=source"]
    words += ["train.steps=3", "train.backend=masked", "distill.teacher=source", SCORED[-1]]
    save = Checkpoints.save

    def copying(checkpoints, step, state):
        save(checkpoints, step, state)
        if (checkpoints.folder.name, step) == ("round_01", 1):
            shutil.copytree("whole", "early")

    with monkeypatch.context() as patch:
        patch.setattr(Checkpoints, "save", copying)
        whole = run(*words, "out=whole")

    def earlier(text):  # The names of transformers 5.0.
        for now, then in {
            "vit.layers.": "vit.encoder.layer.",
            **{f"{name[0]}_proj": f"attention.{name}" for name in ("query", "key", "value")},
            **{
                "o_proj": "output.dense",
                "mlp.fc1": "intermediate.dense",
                "mlp.fc2": "output.dense",
            },
        }.items():
            text = text.replace(now, then)
        return text

    for path in Path("early/stages").rglob("*.safetensors"):
        tensors, header = files.load_tensors(path)
        tensors = {earlier(name): tensor for name, tensor in tensors.items()}
        files.save_tensors(path, tensors, json.loads(earlier(json.dumps(header))))
    checksum = files.tensors_checksum(load_file("source/model.safetensors"))
    config = (folder := RunFolder(Path("early"))).config()
    assert config["inputs"]["weights"] != checksum
    config["inputs"] |= {"weights": checksum, "teacher": {"weights": checksum}}
    folder.write_config(config)
    resumed = run("early/config.yaml", "out=early")
    for kind in ("weights", "masks"):
        wanted = {earlier(name): own for name, own in getattr(whole, kind)().items()}
        assert_same_tensors(getattr(resumed, kind)(), wanted)
    assert list(resumed.result()["layers"]) == list(map(earlier, whole.result()["layers"]))


@pytest.mark.parametrize(
    ("what", "changes"), [("config", {"rms_norm_eps": 0.5}), ("weights", {})], ids=str
)
def test_a_source_that_changes_between_stages_stops_the_run(what, changes, monkeypatch):
    save_source("llama", num_hidden_layers=1)
    finish = RunFolder.finish_stage

    def replacing(*arguments):
        model = tiny("llama", num_hidden_layers=1, **changes)
        model.lm_head.weight.data *= 1 if changes else 2
        model.save_pretrained("source")
        finish(*arguments)

    monkeypatch.setattr(RunFolder, "finish_stage", replacing)
    Path("b.txt").write_text("bad " * 16)
    words = ("+exp=lottery", "data.train=b.txt", "train.steps=1", "train.backend=masked")
    with pytest.raises(UsageError, match=f"The {what} of source ha.* changed since this run began"):
        run(*words, *(word for word in TEXT if word != "train.epochs=0"))
