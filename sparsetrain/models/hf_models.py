"""The models of Hugging Face's transformers, by their name on the hub or from a folder."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import torch
from PIL import Image
from torch import nn

from sparsetrain.base import files
from sparsetrain.base.preprocessing import Preprocessing
from sparsetrain.errors import UsageError, refuse_in_new_runs, suggest
from sparsetrain.models.hf_source import checkpoint_dtype, library
from sparsetrain.models.output_order import ordered_outputs
from sparsetrain.models.weights import classifier_names

_AUTO_CLASSES = {
    "tokens": "AutoModelForCausalLM",
    "sentences": "AutoModelForSequenceClassification",
    "images": "AutoModelForImageClassification",
}
_UNTRAINED = "sparsetrain_untrained_tensors"


def hf(
    classes: int = 2,
    input_kind: str = "tokens",
    class_names: Sequence[str] | None = None,
    *,
    name: str,
    pretrained: bool = True,
    auto_class: str | None = None,
    options: Mapping[str, Any] | None = None,
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "float32",
) -> nn.Module:
    """Build a model of Hugging Face's transformers. Needs the `transformers` extra.

    The model is in training mode. No code from its repository is run. If a trained
    classifier has the same class names as the data, its outputs are put in the data's order. Other
    names are refused, unless those of one side are mere numbers.

    Args:
        classes: The number of outputs, if the model is a classifier.
        input_kind: What the data holds, which chooses the head: `tokens` for a causal language
            model, and `sentences` or `images` for a classifier.
        class_names: The names of the data's classes, by label.
        name: A repository on the hub, or a folder with a `config.json`.
        pretrained: Whether to load its weights, or only its architecture.
        auto_class: The name of a class of transformers, such as `AutoModelForMaskedLM`, to use
            whatever the `input_kind`.
        options: Changes to the model's config, such as `{"n_layer": 2}`.
        dtype: That of the weights. `auto` is the checkpoint's own.

    Raises:
        UsageError: If the model cannot be loaded, lacks that head or one of the options, or
            was trained on as many classes with other names.

    Examples:
        ```sh
        python -m sparsetrain.run +exp=train data=tiny_shakespeare model=hf model.name=gpt2
        ```
    """
    with library(name) as (transformers, address):
        auto_class = auto_class or _AUTO_CLASSES.get(input_kind)
        if auto_class is None or not hasattr(transformers, auto_class):
            raise UsageError(
                "Name a class of transformers, such as AutoModel, in model.auto_class."
            )
        config = _config_of(name, options)
        known_names = _class_names(config)
        classifies = auto_class.endswith("Classification")
        if classifies:
            _fit_to_classes(config, classes, class_names, known_names)
        builder = getattr(transformers, auto_class)
        resolved = checkpoint_dtype(name) if dtype == "auto" else getattr(torch, dtype)
        try:
            model: nn.Module = (
                _loaded(builder, address, config, resolved)
                if pretrained
                else builder.from_config(config, dtype=resolved, trust_remote_code=False)
            )
        except ValueError as error:
            if "Unrecognized configuration class" not in str(error):
                raise
            raise UsageError(
                f"{name} is a {config.model_type} model, which does not fit this data: "
                f"transformers has no {auto_class} for it."
            ) from None
    if pretrained and classifies and class_names and len(known_names) == classes:
        example = ",".join(f"{number}:{label}" for number, label in enumerate(class_names[:8]))
        remedy = f"Say which output is which, as in 'model.options={{id2label:{{{example}}}}}'"
        state = model.state_dict()
        # A distilled DeiT averages the outputs of two heads.
        heads = {
            f"{child}.{part}"
            for child, layer in model.named_children()
            if isinstance(layer, nn.Linear) and layer.out_features == classes != layer.in_features
            for part in ("weight", "bias")
        }
        head = {key: state[key] for key in (heads | classifier_names(model)) & state.keys()}
        head = ordered_outputs(head, name, known_names, class_names, remedy)
        model.load_state_dict(head, strict=False)
    return model.train()


def untrained_tensors(model: nn.Module) -> set[str]:
    """Name the tensors that `hf` drew, as the checkpoint lacked them or had another shape."""
    return set(getattr(model, _UNTRAINED, ()))


def _loaded(builder: Any, address: str, config: Any, dtype: torch.dtype) -> Any:
    model, report = builder.from_pretrained(
        address,
        config=config,
        dtype=dtype,
        ignore_mismatched_sizes=True,
        output_loading_info=True,
        trust_remote_code=False,
    )
    lacking = {*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])}
    state = model.state_dict(keep_vars=True)
    # A tied tensor is reported under only one of its names.
    drawn = {id(state[key]) for key in lacking if key in state}
    setattr(model, _UNTRAINED, sorted(key for key in state if id(state[key]) in drawn))
    # A checkpoint with a head of its own is loaded untied, whatever its config says. The config is
    # corrected, so that a model that is built from it can hold these weights.
    head = model.get_output_embeddings()
    if head is not None and head.weight is not model.get_input_embeddings().weight:
        for part in (model.config, model.config.get_text_config()):
            if getattr(part, "tie_word_embeddings", False):
                part.tie_word_embeddings = False
    return model


def classifier_classes(name: str, options: Mapping[str, Any] | None) -> list[str] | None:
    """Name a trained classifier's classes, or return None if the model is none."""
    config = _config_of(name, options)
    is_classifier = any(kind.endswith("Classification") for kind in config.architectures or ())
    return _class_names(config) if is_classifier else None


def preprocessing(name: str) -> Preprocessing | None:
    """Read a model's image preprocessing, or return None if it has no image processor."""
    with library(name) as (transformers, address):
        try:
            processor = transformers.AutoImageProcessor.from_pretrained(
                address, trust_remote_code=False
            )
        except OSError:
            return None
    short_side = processor.size.get("shortest_edge")
    size = resize = short_side or processor.size.get("height")
    squashes = short_side is None
    if getattr(processor, "do_center_crop", False):
        size = processor.crop_size.get("height")
    elif getattr(processor, "crop_pct", None):  # ConvNeXt's processor crops only under 384 pixels.
        squashes = size >= 384
        resize = size if squashes else int(size / processor.crop_pct)
    mean, std = (0.0,) * 3, (1.0,) * 3
    if getattr(processor, "do_normalize", False):
        mean, std = processor.image_mean, processor.image_std
    # Some processors do more than their mean and std say, such as swapping the channels.
    colour = (200, 120, 30)
    pixels = processor(Image.new("RGB", (64, 64), colour), return_tensors="pt")["pixel_values"]
    expected = (torch.tensor(colour) / 255 - torch.tensor(mean)) / torch.tensor(std)
    if not torch.allclose(pixels.flatten(-2).median(-1).values, expected, atol=0.05):
        refuse_in_new_runs(
            f"The image processor of {name} does more than scale, crop and normalise, so the model "
            "would get other images than it expects. Apply the processor in a dataset of your "
            "own, and set preprocessing=data."
        )
    interpolation = Image.Resampling(processor.resample).name.lower()
    return Preprocessing(size, resize, interpolation, tuple(mean), tuple(std), squashes)


def save_with_tokenizer(model: Any, folder: str, source: str | None) -> None:
    """Save a model, and the tokenizer of `source` if that names one."""
    source = None if source == "bytes" else source
    with library(source or "the model") as (transformers, address):
        model.save_pretrained(folder)
        if source is not None:
            tokenizer = transformers.AutoTokenizer.from_pretrained(address, trust_remote_code=False)
            tokenizer.save_pretrained(folder)


def save_image_processor(wanted: Preprocessing, folder: str) -> None:
    """Save a processor that does just this. A model's own class of processor may do more."""
    whole = {"height": wanted.resize, "width": wanted.resize}
    with library("the image processor") as (transformers, _):
        transformers.BitImageProcessor(
            size=whole if wanted.squashes else {"shortest_edge": wanted.resize},
            crop_size={"height": wanted.size, "width": wanted.size},
            resample=Image.Resampling[wanted.interpolation.upper()],
            image_mean=list(wanted.mean),
            image_std=list(wanted.std),
        ).save_pretrained(folder)


def config_checksum(name: str) -> str:
    """Take a checksum of a model's config, which may change while its name stays the same."""
    with library(name) as (transformers, address):
        saved = transformers.PretrainedConfig.get_config_dict(address)[0]
    counted = {k: v for k, v in saved.items() if k[0] != "_" and k != "transformers_version"}
    return files.checksum([json.dumps(counted, sort_keys=True, default=str)])


def _config_of(name: str, options: Mapping[str, Any] | None) -> Any:
    with library(name) as (transformers, address):
        config = transformers.AutoConfig.from_pretrained(address, trust_remote_code=False)
        for key, value in (options or {}).items():
            if not hasattr(config, key):
                raise UsageError(f"{name} has no option {key!r}. {suggest(key, config.to_dict())}")
            if key == "id2label":  # A config that has been through JSON has strings as keys.
                value = {int(number): str(label) for number, label in value.items()}
            setattr(config, key, value)
    return config


def _class_names(config: Any) -> list[str]:
    return [str(config.id2label[number]) for number in sorted(config.id2label or ())]


def _fit_to_classes(
    config: Any, classes: int, names: Sequence[str] | None, known: Sequence[str]
) -> None:
    if config.num_labels != classes:
        config.num_labels = classes
    # Mere numbers would replace names that say more.
    if names and (sorted(names) == sorted(known) or not all(name.isdigit() for name in names)):
        config.id2label = dict(enumerate(names))
        config.label2id = {name: number for number, name in enumerate(names)}
    if getattr(config, "pad_token_id", 0) is None:  # A decoder finds the end of a text by it.
        ends = getattr(config, "eos_token_id", None)
        config.pad_token_id = ends[0] if isinstance(ends, list) else ends
