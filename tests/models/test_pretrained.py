import math
import sys
from pathlib import Path

import pytest
import timm
import torch
import torchvision
import transformers
from PIL import Image
from timm.models import save_for_hf

from sparsetrain import UsageError, export, models
from sparsetrain.config.composing import compose_config
from sparsetrain.job.binding import bind_job
from sparsetrain.models.weights import fitted, read_weights
from sparsetrain.run import run
from tests.support import TOY, refusal
from tests.support.comparisons import assert_same_tensors
from tests.support.hub_folders import WORDS, saved_bert, saved_gpt2
from tests.support.run_files import assert_same_run
from tests.support.trainers import interrupt

QUIET = "wandb.mode=disabled"
REVIEWS = [("very good film", "good"), ("bad", "bad"), ("not so good plot , bad", "bad")] * 4
LABELLED = ("data=labelled_text", "data.train=b.csv", "data.test=a.csv", "model=hf", QUIET)
TEXT = ("data=text", "data.train=b.txt", "data.test=a.txt", "data.length=8", "model=hf", QUIET)


@pytest.fixture(autouse=True)
def own_files(isolated):
    Path("a.csv").write_text("text,label\n" + "".join(f'"{t}",{n}\n' for t, n in REVIEWS))
    Path("a.txt").write_text("very good film , not so bad plot so " * 9)
    Path("b.csv").write_text("text,label\n" + "".join(f'"{t} film",{n}\n' for t, n in REVIEWS))
    Path("b.txt").write_text("so very bad film , not good plot " * 9)
    noise = torch.randint(256, (8, 120, 150, 3), dtype=torch.uint8).numpy()
    for index, pixels in enumerate(noise):
        folder = Path("photos", ("train", "val")[index // 4], "ab"[index % 2])
        folder.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(folder / f"{index}.png")


def numbered(text):
    return torch.tensor([[WORDS.index(word) for word in text.split()]])


def first_test_image(*overrides):
    photos = ("data=folder", "data.root=photos", "data.workers=0")
    bench = bind_job(compose_config([*photos, *overrides])).workbench()
    return next(bench.data.test.batches([torch.tensor([0])]))[0][0], bench


def photo():
    return Image.open("photos/val/a/4.png")


@pytest.mark.slow
def test_a_language_model_has_the_perplexity_that_transformers_gives_it():
    model, windows = saved_gpt2(), numbered(Path("a.txt").read_text())[0, :80].view(10, 8)
    result = run(*TEXT, "model.name=gpt2", "train.epochs=0")
    expected = math.exp(model(windows, labels=windows).loss.item())
    assert result.stages["train"]["test_perplexity"] == pytest.approx(expected, 1e-5)
    assert type(result.model()) is transformers.GPT2LMHeadModel
    assert_same_tensors(dict(result.model().state_dict()), dict(model.state_dict()))


@pytest.mark.slow
def test_a_lottery_in_gpt2_has_its_channels_along_the_outputs_and_resumes(monkeypatch):
    saved_gpt2()
    lottery = ("+exp=lottery", "lottery.rounds=1", "lottery.controls=[reinit,shuffle]")
    overrides = (*TEXT, "model.name=gpt2", *lottery, "method.pattern=block1x8", "train.steps=4")
    assert interrupt(monkeypatch, overrides, 2) > 0
    result = run(*overrides, "out=out")
    assert_same_run(result.path, run(*overrides).path)
    for stage in ("round_01", "round_01_shuffle"):
        blocks = result.masks(stage)["transformer.h.0.mlp.c_fc.weight"].T.reshape(-1, 8)
        assert set(blocks.sum(1).tolist()) == {0, 8}
    assert export.main(["out", "--format", "state_dict", "packed", "--batch-size", "2"]) == 0


@pytest.mark.slow
@pytest.mark.parametrize("order", [("BAD", "GOOD"), ("GOOD", "BAD")])
def test_a_trained_classifiers_outputs_follow_the_names_of_the_labels(order):
    model = saved_bert(labels=order)
    logits = torch.cat([model(numbered(text)).logits for text, _ in REVIEWS])
    labels = torch.tensor([order.index(name.upper()) for _, name in REVIEWS])
    result = run(*LABELLED, "model.name=bert", "train.epochs=0")
    expected = torch.nn.functional.cross_entropy(logits, labels).item()
    assert result.stages["train"]["test_loss"] == pytest.approx(expected, 1e-5)
    assert result.model().config.id2label == {0: "bad", 1: "good"}


@pytest.mark.slow
@pytest.mark.parametrize(("save", "name"), [(saved_bert, "bert"), (saved_gpt2, "gpt2")])
def test_a_bare_model_gets_a_new_head_and_is_pruned_as_it_learns(save, name, capsys):
    save()
    assert "outputs would be random" in refusal(
        capsys, *LABELLED, f"model.name={name}", "train.epochs=0"
    )
    recipe = ("method=gmp", "method.sparsity=0.5", "optim.lr=0.01", "train.steps=20")
    with pytest.warns(UserWarning, match="Those layers start untrained"):
        result = run(*LABELLED, f"model.name={name}", *recipe).stages["train"]
    assert (result["test_accuracy"], result["masked_sparsity"]) == (1, 0.5)


@pytest.mark.slow
def test_numbers_are_regressed_on():
    saved_bert()
    Path("a.csv").write_text("text;label\n" + "good;4.5\nbad;1\n" * 4)
    Path("b.csv").write_text(
        "text;label\n" + "good so;4.5\nbad so;1\ngood film;4.5\nbad film;1\n" * 4
    )
    with pytest.warns(UserWarning, match="start untrained"):
        result = run(
            *LABELLED, "model.name=bert", "task=regression", "optim.lr=0.03", "train.steps=40"
        )
    assert result.stages["train"]["test_r2"] > 0.8


def test_a_fresh_model_follows_the_seed_and_its_folder_is_in_the_identity(capsys):
    pretrained = saved_gpt2().state_dict()
    fresh = (
        *TEXT,
        "model.name=gpt2",
        "model.pretrained=false",
        "model.options={n_layer:1}",
        "train.epochs=0",
    )
    first, second = (run(*fresh, f"seed={seed}", f"out={seed}").weights() for seed in (0, 1))
    name = "transformer.wte.weight"
    assert len({each[name].sum().item() for each in (first, second, pretrained)}) == 3
    assert not any(".h.1." in key for key in first)
    config = Path("gpt2/config.json")
    config.write_text(config.read_text().replace("gelu_new", "relu"))
    assert "inputs.model" in refusal(capsys, *fresh, "out=0")


def test_a_vision_model_of_transformers_gets_what_its_processor_gives():
    sizes = {
        "hidden_size": 8,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
        "intermediate_size": 8,
    }
    config = transformers.ViTConfig(image_size=32, patch_size=16, **sizes)
    transformers.ViTForImageClassification(config).save_pretrained("vit")
    processor = transformers.ViTImageProcessor(size={"height": 32, "width": 32})
    processor.save_pretrained("vit")
    image, _ = first_test_image("model=hf", "model.name=vit")
    expected = processor(photo(), return_tensors="pt")["pixel_values"][0]
    torch.testing.assert_close(image, expected, atol=2.1 / 255, rtol=0)


def test_both_heads_of_a_distilled_model_follow_the_names_of_the_classes():
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "image_size": 32}
    config = transformers.DeiTConfig(id2label={0: "b", 1: "a"}, intermediate_size=8, **sizes)
    saved = transformers.DeiTForImageClassificationWithTeacher(config).eval()
    saved.save_pretrained("deit")
    model = models.hf(2, "images", ["a", "b"], name="deit").eval()
    images = torch.randn(3, 3, 32, 32)
    torch.testing.assert_close(model(images).logits, saved(images).logits.flip(1))


def test_a_timm_model_from_a_folder_brings_its_weights_and_its_preprocessing():
    model = timm.create_model("test_vit", num_classes=2).eval()
    save_for_hf(model, "tiny", safe_serialization=True)
    image, bench = first_test_image("model=timm", "model.name=tiny")
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    torch.testing.assert_close(image, transform(photo()))
    assert_same_tensors(dict(bench.initial_model().state_dict()), dict(model.state_dict()))
    assert first_test_image("model=timm", "model.name=test_resnet")[1].given_weights is None


@pytest.mark.slow
def test_small_grey_images_are_brought_to_a_pretrained_model_and_stay_so_in_later_runs():
    save_for_hf(timm.create_model("test_resnet"), "tiny", safe_serialization=True)
    write = (
        "data._target_=tests.models.test_pretrained.few_images",
        "model=timm",
        "model.name=tiny",
    )
    short = (*write, "train.steps=1", "train.batch_size=4", QUIET)
    with pytest.warns(UserWarning, match="no weights for fc"):
        first = run(*short, "out=first")
    later = run(*short, "start.run=first", "method=magnitude", "model.pretrained=false")
    assert (
        first.config["inputs"]["input_shape"]
        == later.config["inputs"]["input_shape"]
        == [3, 160, 160]
    )
    with pytest.warns(UserWarning, match="no weights for fc"):
        assert run(*short, "preprocessing=data").model().conv1[0].in_channels == 1


def few_images():
    from sparsetrain.data import fashion_mini

    return fashion_mini().each_split(lambda split: split.subset(torch.arange(4)))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["squeezenet1_1", "mobilenet_v2", "efficientnet_b0", "googlenet"])
def test_torchvisions_weights_bring_their_own_transforms(name, monkeypatch):
    weights = torchvision.models.get_model_weights(name).DEFAULT
    monkeypatch.setattr(
        type(weights), "get_state_dict", lambda *_, **__: models.torchvision(name=name).state_dict()
    )
    image, bench = first_test_image(
        f"model={name}", "model.weights=torchvision:DEFAULT", "model.new_classifier=true"
    )
    torch.testing.assert_close(image, weights.transforms()(photo()))
    assert getattr(bench.initial_model(), "transform_input", False) == (name == "googlenet")
    # Where the weights expect what the data does anyway, the identity gains nothing.
    assert ("preprocessing" in bench.inputs()) == (name != "squeezenet1_1")


def test_a_size_that_the_user_chose_is_kept():
    save_for_hf(timm.create_model("test_resnet", num_classes=2), "tiny", safe_serialization=True)
    assert first_test_image("model=timm", "model.name=tiny", "data.size=112")[0].shape == (
        3,
        112,
        112,
    )


def test_a_typed_size_is_kept_even_if_it_is_the_default():
    save_for_hf(timm.create_model("test_resnet", num_classes=2), "tiny", safe_serialization=True)
    photos = (
        "data=imagenet",
        "data.root=photos",
        "data.workers=0",
        "model=timm",
        "model.name=tiny",
    )
    for typed, size in (((), 160), (("data.size=224",), 224)):
        config = bind_job(compose_config([*photos, *typed])).config
        assert bind_job(config).workbench().inputs()["input_shape"] == [3, size, size]


def test_torchvisions_weights_bring_their_preprocessing_to_small_images_too(monkeypatch):
    weights = torchvision.models.SqueezeNet1_1_Weights
    state = models.torchvision(name="squeezenet1_1").state_dict()
    monkeypatch.setattr(weights, "get_state_dict", lambda *_, **__: state)
    words = [
        "model=squeezenet1_1",
        "model.weights=torchvision:DEFAULT",
        "model.new_classifier=true",
    ]
    inputs = bind_job(compose_config(words)).workbench().inputs()
    assert inputs["input_shape"] == [3, 224, 224]
    assert inputs["preprocessing"]["mean"] == weights.DEFAULT.transforms().mean


@pytest.mark.slow
def test_a_folder_of_transformers_teaches_as_a_run_of_it_does(capsys):
    saved_gpt2("teacher")
    saved_gpt2()
    run(*TEXT, "model.name=teacher", "train.epochs=0", "out=scored")
    student = (*TEXT, "model.name=gpt2", "model.pretrained=false", "model.options={n_layer:1}")
    direct, by_run = (
        run(*student, "train.steps=2", f"distill.teacher={name}") for name in ("teacher", "scored")
    )
    assert_same_tensors(direct.weights(), by_run.weights())
    tokenizer = Path("teacher/tokenizer.json")
    tokenizer.write_text(tokenizer.read_text().replace("film", "movie"))
    assert "another tokenizer" in refusal(capsys, *student, "distill.teacher=teacher")
    assert "needs model=hf" in refusal(capsys, *TOY, "distill.teacher=teacher")


def test_torchvisions_vit_files_have_older_names():
    model = torchvision.models.VisionTransformer(16, 8, 1, 1, 8, 8)
    state = model.state_dict()
    older = {
        k.replace("mlp.0", "mlp.linear_1").replace("mlp.3", "mlp.linear_2"): v
        for k, v in state.items()
    }
    assert older.keys() != state.keys()
    torch.save(older, "vit.pth")
    assert_same_tensors(fitted(read_weights("vit.pth", "vit_b_16"), model), dict(state))


@pytest.mark.slow
def test_mnasnet_trains_resumes_and_is_rebuilt(monkeypatch):
    overrides = (
        "data=folder",
        "data.root=photos",
        "data.size=32",
        "model=mnasnet0_5",
        "optim.lr=1e-4",
        "train.steps=2",
    )
    assert interrupt(monkeypatch, overrides, 1) > 0
    assert isinstance(run(*overrides, QUIET, "out=out").model(), torchvision.models.MNASNet)


def test_a_file_may_hold_a_tied_weight_once():
    model = saved_gpt2()
    saved = read_weights("gpt2/model.safetensors")
    assert "lm_head.weight" not in saved
    assert_same_tensors(fitted(saved, model), dict(model.state_dict()))


def test_our_gpt_never_looks_ahead():
    model, tokens = models.gpt((6,), 9), torch.randint(8, (1, 6))
    changed = torch.cat([tokens[:, :3], tokens[:, 3:] + 1], 1)
    assert (model(tokens) == model(changed)).all(-1).tolist() == [[True] * 3 + [False] * 3]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ((*TOY, "model=hf", "model.name=gpt2"), "has no AutoModelForImageClassification"),
        (
            (*TEXT, "model.name=gpt2", "data.length=32"),
            "the model has positions for only 16",
        ),
        ((*TEXT, "model.name=gpt2", "data.tokenizer=bytes"), "beyond the model's vocabulary"),
        ((*TEXT, "model.name=./nowhere"), "./nowhere"),
        ((*TEXT, "model.name=gpt2", "model.options={n_layers:1}"), "Did you mean 'n_layer'"),
        ((*TEXT, "model.name=gpt2", "model.options={n_embd:8}"), "do not fit it"),
        ((*TEXT, "model.name=bare"), "tokenizer"),
        ((*TOY, "model=timm", "model.name=resnet_18"), "Did you mean 'resnet18'"),
        ((*TOY, "model=vit", "model.patch=3"), "does not divide"),
        ((*TOY, "preprocessing=weights"), "bring none"),
    ],
)
def test_a_model_that_does_not_fit_is_refused(overrides, message, capsys):
    saved_gpt2().save_pretrained("bare")
    assert message in refusal(capsys, *overrides, "out=out")
    assert not Path("out").exists()


@pytest.mark.parametrize(("module", "build"), [("timm", models.timm), ("transformers", models.hf)])
def test_a_missing_extra_is_named(module, build, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(UsageError, match=rf'pip install "\.\[{module}\]"'):
        build(name="any")
