"""An export says what its run learnt from and how it read images, wherever it is moved."""

import shutil
from pathlib import Path

import pytest
import torch
import transformers
from PIL import Image

from sparsetrain import export
from sparsetrain.base import files
from sparsetrain.config.composing import compose_config
from sparsetrain.deploy import measured_formats
from sparsetrain.job.binding import bind_job
from tests.support import QUICK, refusal, run
from tests.support.run_files import edit, file_contents

FILE = "moved/state_dict.safetensors"
PHOTOS = ("data=folder", "data.root=photos", "data.workers=0", "model=hf", "train.batch_size=2")
VIT = (*PHOTOS, "model.name=vit", "train.steps=1")


@pytest.fixture(autouse=True)
def untimed(monkeypatch):
    monkeypatch.setattr(measured_formats, "latencies", lambda exports, _: [1.0] * len(exports))


def ship(format="state_dict"):
    """Export the run in `source`, move the export and delete the run."""
    assert export.main(["source", "--format", format, "--out", "shipped"]) == 0
    Path("shipped").rename("moved")
    shutil.rmtree("source")


def save_vit_and_photos(size=(160, 128)):
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.ViTConfig(image_size=32, patch_size=16, intermediate_size=8, **sizes)
    transformers.ViTForImageClassification(config).save_pretrained("vit")
    transformers.ViTImageProcessor(size={"height": 32, "width": 32}).save_pretrained("vit")
    for index, pixels in enumerate(torch.randint(256, (8, 4, 4, 3), dtype=torch.uint8).numpy()):
        folder = Path("photos", ("train", "val")[index // 4], "ab"[index % 2])
        folder.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).resize(size, Image.BICUBIC).save(folder / f"{index}.png")


@pytest.mark.slow
@pytest.mark.parametrize("key", ["model.weights", "distill.teacher"])
def test_a_moved_export_is_not_scored_on_what_its_run_learnt(key, capsys):
    run(*QUICK, out="source")
    ship()
    error = refusal(capsys, *QUICK, f"{key}={FILE}", "data.validation=20")
    assert "learnt from at least 20 of this run's 20 validation examples" in error
    run(*QUICK, f"{key}={FILE}", "train.steps=1")


def test_on_another_machine_an_export_is_accepted_with_a_note(capsys, monkeypatch):
    run(*QUICK, out="source")
    ship()
    monkeypatch.setattr(files, "cache_folder", lambda: Path("other cache"))
    run(*QUICK, f"model.weights={FILE}", "data.validation=20")
    assert "A leak cannot be ruled out" in " ".join(capsys.readouterr().out.split())


def test_an_export_knows_the_code_that_its_weights_are_for(capsys):
    run(*QUICK, out="source")
    edit(
        "source/config.yaml", lambda c: c["sources"]["own_code"].update({"sparsetrain/models": ""})
    )
    words = ["source", "--format", "state_dict", "--out", "moved", "--on-code-change", "keep"]
    assert export.main(words) == 0
    assert "sparsetrain/models changed since" in refusal(capsys, *QUICK, f"model.weights={FILE}")


@pytest.mark.slow
def test_a_folder_for_transformers_has_the_lineage_and_no_path(capsys):
    save_vit_and_photos()
    run(
        *VIT,
        f"model.name={Path('vit').absolute()}",
        f"data.root={Path('photos').absolute()}",
        out="source",
    )
    ship("hf")
    assert not any(bytes(Path.cwd()) in content for content in file_contents("moved").values())
    shutil.copytree("photos/train", "seen/val")
    words = (*PHOTOS, "data.root=seen", "model.name=moved")
    assert "learnt from at least 4" in refusal(capsys, *words, "train.epochs=0")


@pytest.mark.slow
@pytest.mark.parametrize(
    "overrides",
    [
        "data.size=32",
        "data.mean=[0.1,0.2,0.3]",
        "preprocessing=data data.size=32",
        "model.pretrained=false data.size=32",
        "model.pretrained=false data.size=112 model.options={image_size:112}",
    ],
)
def test_the_exported_processor_prepares_images_as_the_run_did(overrides):
    save_vit_and_photos()
    words = [*VIT, *overrides.split()]
    run(*words, out="source")
    ship("hf")
    scored = next(
        bind_job(compose_config(words)).workbench().data.test.batches([torch.tensor([0])])
    )
    processor = transformers.AutoImageProcessor.from_pretrained("moved")
    pixels = processor(Image.open("photos/val/a/4.png"), return_tensors="pt")["pixel_values"]
    torch.testing.assert_close(pixels, scored[0], atol=0.02, rtol=0)


@pytest.mark.slow
def test_no_processor_is_left_until_the_run_has_recorded_its_preprocessing(capsys):
    save_vit_and_photos()
    words, processor = (
        ["source", "--format", "hf", "--out", "to"],
        Path("to/preprocessor_config.json"),
    )
    run(*VIT, out="source")
    assert export.main(words) == 0
    edit("source/config.yaml", lambda config: config.pop("scored_images"))
    assert export.main(words) == 0
    assert "No image processor is written" in capsys.readouterr().out
    assert not processor.exists()
    run(*VIT, out="source")
    assert export.main(words) == 0
    assert processor.exists()
