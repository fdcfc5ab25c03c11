"""Our pipeline gives the pixels of a model's own processor, or that processor is refused."""

from pathlib import Path

import pytest
import timm
import torch
import transformers
from PIL import Image
from timm.models import save_for_hf
from transformers.models.auto.image_processing_auto import IMAGE_PROCESSOR_MAPPING_NAMES
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES

from sparsetrain import UsageError, data
from sparsetrain.data.dataset import Normalisation
from sparsetrain.job.image_processors import preprocessing_of, save_processor

CLASSES = {
    IMAGE_PROCESSOR_MAPPING_NAMES[family].get("torchvision")
    for family in MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES
    if family in IMAGE_PROCESSOR_MAPPING_NAMES
}
REFUSED = {"Donut", "ImageGPT", "PPLCNet", "Siglip2", "TextNet"}


def square(side):
    return {"height": side, "width": side}


#: Settings that published checkpoints have, beside each class's defaults.
CASES = [
    *((name.removesuffix("ImageProcessor"), {}) for name in sorted(filter(None, CLASSES))),
    ("ConvNext", {"size": {"shortest_edge": 224}}),
    ("MobileViT", {"size": {"shortest_edge": 288}, "resample": 2}),
    ("EfficientNet", {"size": square(224), "resample": 0, "image_std": [0.478, 0.473, 0.474]}),
    ("EfficientNet", {"rescale_offset": True, "rescale_factor": 1 / 127.5, "include_top": False}),
    ("ViT", {"do_rescale": False, "image_mean": 0.5, "image_std": 0.5}),
    ("DeiT", {"size": square(67), "crop_size": square(64)}),
]


def saved(kind, settings):
    transformers.ViTConfig().save_pretrained("model")
    processor = getattr(transformers, f"{kind}ImageProcessor")(**settings)
    processor.save_pretrained("model")
    return processor


def assert_same_pixels(ours, processor, photos, wanted):
    for pixels, photo in zip(ours, photos, strict=True):
        theirs = processor(photo, return_tensors="pt")["pixel_values"][0]
        levels = (pixels - theirs).abs() * 255 * torch.tensor(wanted.std)[:, None, None]
        assert levels.max() < 2.5


@pytest.mark.parametrize(("kind", "settings"), [c for c in CASES if c[0] not in REFUSED], ids=str)
def test_a_processor_is_reproduced_and_exported(kind, settings, isolated):
    processor, photos = saved(kind, settings), []
    for number, shape in enumerate([(151, 113, 3), (85, 131, 3)]):
        Path(f"photos/val/{number}").mkdir(parents=True)
        photos.append(Image.fromarray(torch.randint(40, 200, shape).byte().numpy()))
        photos[-1].save(f"photos/val/{number}/photo.png")
    wanted = preprocessing_of("model")
    split = data.imagenet("photos", workers=0).test.preprocessed(wanted)
    ours = next(split.batches([torch.arange(2)]))[0]
    assert_same_pixels(ours, processor, photos, wanted)
    assert save_processor(wanted, None, Path("export"))
    exported = transformers.AutoImageProcessor.from_pretrained("export")
    assert_same_pixels(ours, exported, photos, wanted)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        *((kind, {}) for kind in sorted(REFUSED - {"Donut"})),
        ("Donut", {"size": square(64)}),
        ("ViT", {"size": {"height": 32, "width": 48}}),
        ("ViT", {"do_resize": False}),
    ],
    ids=str,
)
def test_a_processor_that_does_more_is_refused_by_name(kind, settings, isolated):
    saved(kind, settings)
    with pytest.raises(UsageError, match=f"{kind}ImageProcessor, does more than"):
        preprocessing_of("model")


def test_images_in_memory_get_the_channels_in_the_processors_order(isolated):
    processor = saved("MobileViT", {"size": {"shortest_edge": 8}, "crop_size": square(8)})
    images = torch.randint(256, (1, 3, 8, 8)).byte()
    split = data.TensorSplit(images, torch.zeros(1).long(), Normalisation([0.5] * 3, [0.5] * 3))
    ours = next(split.preprocessed(preprocessing_of("model")).batches([torch.arange(1)]))[0]
    torch.testing.assert_close(ours, processor(images, return_tensors="pt")["pixel_values"])


def test_a_repository_of_timm_is_sent_to_timm(isolated):
    save_for_hf(timm.create_model("test_resnet"), "tiny", safe_serialization=True)
    with pytest.raises(UsageError, match=r"Use model=timm model\.name=tiny"):
        preprocessing_of("tiny")
