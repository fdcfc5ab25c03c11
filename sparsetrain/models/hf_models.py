"""The models of Hugging Face's transformers, by their name on the hub or from a folder."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

import torch
from torch import nn

from sparsetrain.errors import UsageError, refuse_in_new_runs
from sparsetrain.models.hf_options import config_of, dtype_option
from sparsetrain.models.hf_source import (
    checkpoint_dtype,
    generation_settings,
    library,
    note_untied_head,
)
from sparsetrain.models.output_order import are_placeholders, ordered_outputs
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
    dtype: Literal["auto", "float32", "bfloat16", "float16"] | None = None,
) -> nn.Module:
    """Build a model of Hugging Face's transformers. Needs the `transformers` extra.

    The model is in training mode. No code from its repository is run. If a trained
    classifier has the same class names as the data, its outputs are put in the data's order. Other
    names are refused, unless those of one side are mere numbers. A head that the weights lack, or
    have for another number of classes, starts untrained. RWKV is built with `rescale_every=0`,
    because it would otherwise change its weights when it is evaluated.

    In a run, a decoder that classifies texts is given the tokenizer's padding token, in its export
    too. A run from before transformers renamed the model's tensors still resumes, but random masks
    and controls that have yet to be drawn may differ.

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
        dtype: That of the weights. `auto` is the checkpoint's own. By default it is float32, or
            the `dtype` among the `options`.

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
        config = config_of(name, options)
        known_names = _class_names(config)
        classifies = auto_class.endswith("Classification")
        if classifies:
            _fit_to_classes(config, classes, class_names, known_names)
        builder = getattr(transformers, auto_class)
        resolved = _resolved_dtype(name, dtype, dtype_option(options))
        try:
            model: nn.Module = (
                _loaded(builder, address, config, resolved)
                if pretrained
                else _drawn(builder, name, config, resolved)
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


def _resolved_dtype(name: str, asked: str | None, option: str | None) -> torch.dtype:
    chosen = (option or asked or "float32") if asked in (None, "auto") else asked
    if option not in (None, "auto", chosen):
        refuse_in_new_runs(f"model.options asks for {option}, and model.dtype for {asked}.")
    dtype: torch.dtype = checkpoint_dtype(name) if chosen == "auto" else getattr(torch, str(chosen))
    return dtype


def _drawn(builder: Any, name: str, config: Any, dtype: torch.dtype) -> Any:
    model = builder.from_config(config, dtype=dtype, trust_remote_code=False)
    if model.can_generate():
        model.generation_config = generation_settings(name)
    return model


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
    note_untied_head(model)
    return model


def classifier_classes(name: str, options: Mapping[str, Any] | None) -> list[str] | None:
    """Name a trained classifier's classes, or return None if the model is none."""
    config = config_of(name, options)
    is_classifier = any(kind.endswith("Classification") for kind in config.architectures or ())
    return _class_names(config) if is_classifier else None


def _class_names(config: Any) -> list[str]:
    return [str(config.id2label[number]) for number in sorted(config.id2label or ())]


def name_classes(config: Any, names: Sequence[str]) -> None:
    config.id2label = dict(enumerate(names))
    config.label2id = {name: number for number, name in enumerate(names)}


def _fit_to_classes(
    config: Any, classes: int, names: Sequence[str] | None, known: Sequence[str]
) -> None:
    if config.num_labels != classes:
        config.num_labels, config.problem_type, known = classes, None, ()
    # Mere numbers would replace names that say more.
    says_less = names and all(name.isdigit() for name in names) and not are_placeholders(known)
    if names and (sorted(names) == sorted(known) or not says_less):
        name_classes(config, names)
    if hasattr(text := config.get_text_config(), "pad_token_id"):
        text.pad_token_id = usual_padding(config)


def usual_padding(config: Any) -> int | None:
    """The token that a classifier takes for padding: its config's, or else the end of a text."""
    text = config.get_text_config()
    ends = getattr(text, "eos_token_id", None)
    known = (getattr(text, "pad_token_id", None), *(ends if isinstance(ends, list) else [ends]))
    return next((token for token in known if token is not None), None)


def finds_end_by_padding(config: Any) -> bool:
    """Whether a classifier of this family reads a text at the last token that is no padding."""
    with library("the model") as (transformers, _):
        family = type(config.get_text_config())
        is_decoder = family in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
        # BERT and its kin have a causal head too, but their classifiers read the first token.
        is_encoder = family in transformers.MODEL_FOR_MASKED_LM_MAPPING
    return is_decoder and not is_encoder and not getattr(config, "is_encoder_decoder", False)
