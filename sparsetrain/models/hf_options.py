"""A config of transformers with the user's options, as if its config.json had held them."""

from collections.abc import Mapping
from typing import Any

from sparsetrain.errors import UsageError, refuse_in_new_runs, suggest
from sparsetrain.models.hf_source import library

#: These choose the code that runs a layer. transformers does not save them in a config.json.
IMPLEMENTATIONS = ("attn_implementation", "experts_implementation")
DTYPE_OPTIONS = ("dtype", "torch_dtype")


def config_of(name: str, options: Mapping[str, Any] | None) -> Any:
    with library(name) as (transformers, address):
        config = transformers.AutoConfig.from_pretrained(address, trust_remote_code=False)
        if options:
            config = _with_options(config, options, name)
    if config.model_type == "rwkv":
        _without_rescaling(config, options or {})
    for key in IMPLEMENTATIONS:
        if "/" in (chosen := str(getattr(config, f"_{key}", None))):
            raise UsageError(
                f"{key}={chosen} would download code and run it. Choose one that is installed, "
                "such as eager."
            )
    return config


def _without_rescaling(config: Any, options: Mapping[str, Any]) -> None:
    """In eval mode RWKV divides its weights in place, and they would be ranked and saved so.

    It divides its activations alike, so the outputs are the same without that.
    """
    if options.get("rescale_every"):
        refuse_in_new_runs(
            "Under rescale_every, RWKV changes its weights whenever it is scored. Leave that out "
            "of model.options. If float16 overflows, set model.dtype=bfloat16."
        )
    config.rescale_every = 0


def dtype_option(options: Mapping[str, Any] | None) -> str | None:
    """The name of the dtype that the options ask for, if any."""
    asked = next((v for key, v in (options or {}).items() if key in DTYPE_OPTIONS and v), None)
    name = None if asked is None else str(asked).removeprefix("torch.")
    if name not in (None, "auto", "float32", "bfloat16", "float16"):
        raise UsageError(f"The dtype must be auto, float32, bfloat16 or float16, not {name}.")
    return name


def _with_options(config: Any, options: Mapping[str, Any], name: str) -> Any:
    """Construct the config anew, since its constructor derives some values from others."""
    stored = config.to_dict()
    changes, properties = {}, {}
    for typed, value in _nested(config, options).items():
        if (key := config.attribute_map.get(typed, typed)) in DTYPE_OPTIONS:
            continue  # It is an argument of `from_pretrained`, which puts it in the config.
        if key == "id2label":  # A config that has been through JSON has strings as keys.
            value = {int(number): str(label) for number, label in value.items()}
        elif key in config.sub_configs and isinstance(value, Mapping):
            value = _with_options(getattr(config, key), value, f"The {key} of {name}").to_dict()
        if key in stored or key in (*IMPLEMENTATIONS, "id2label"):
            changes[key] = value
        elif hasattr(config, key):
            properties[key] = value
        else:
            raise UsageError(f"{name} has no option {typed!r}. {_advice(typed, stored)}")
    changed = type(config).from_dict(stored | _lists_by_layer(config, changes) | changes)
    for key, value in changes.items():
        now = getattr(changed, key, value)
        if isinstance(value, int | float) and isinstance(now, int | float | None) and now != value:
            raise UsageError(
                f"{name} makes {now} of the option {key}={value}, since its other settings decide "
                "that. Change those in model.options too."
            )
    for key, value in properties.items():
        setattr(changed, key, value)
    return changed


def _nested(config: Any, options: Mapping[str, Any]) -> Mapping[str, Any]:
    """In a model of text and images, the options that only its text's config has go there."""
    text = config.get_text_config()
    if "text_config" not in config.sub_configs or text is config:
        return options
    inner = {
        key: value
        for key, value in options.items()
        if hasattr(text, key) and (key == "pad_token_id" or not hasattr(config, key))
    }
    outer = {
        key: value for key, value in options.items() if hasattr(config, key) or key not in inner
    }
    return outer | {"text_config": {**inner, **options.get("text_config", {})}}


def _advice(key: str, stored: Mapping[str, Any]) -> str:
    for outer, inner in stored.items():
        if isinstance(inner, Mapping) and key in inner:
            return f"Give it inside of {outer}, as in '{{{outer}:{{{key}:{inner[key]}}}}}'."
    return suggest(key, [*stored, *IMPLEMENTATIONS])


def _lists_by_layer(config: Any, changes: Mapping[str, Any]) -> dict[str, Any]:
    """New values for the lists that have an entry for each layer, such as `layer_types`."""
    stored, depth_key = config.to_dict(), "num_hidden_layers"
    depth_key = config.attribute_map.get(depth_key, depth_key)
    if not isinstance(old := stored.get(depth_key), int):
        return {}
    new, lists = changes.get(depth_key, old), {}
    for key, entries in stored.items():
        is_by_layer = isinstance(entries, list) and len(entries) == old and _names_layers(key)
        if not is_by_layer or key in changes:
            continue
        if _derived(config, key, {}) == entries:
            # Layers that remain keep their kind, even if the last layer's is a special one.
            entries = _derived(config, key, {**changes, depth_key: max(old, new)}) or entries
        if len(entries) < new and any(entry != entries[0] for entry in entries):
            raise UsageError(f"With {new} layers, model.options needs {key} for each of them.")
        lists[key] = (entries * new)[:new]
    return lists


def _names_layers(key: str) -> bool:
    """A list of token ids, or of the numbers of some layers, may be as long by chance."""
    return key.endswith(("_types", "_type", "_per_layer")) or key in (
        *("no_rope_layers", "intermediate_size", "activation_sparsity_pattern"),
    )


def _derived(config: Any, key: str, changes: Mapping[str, Any]) -> Any:
    """The list that the constructor makes if it is given none, or None if it needs one."""
    given = config.to_dict() | dict(changes)
    # The other lists of this kind would contradict a new number of layers.
    given = {k: v for k, v in given.items() if not (isinstance(v, list) and _names_layers(k))}
    try:
        return getattr(type(config).from_dict(given), key)
    except Exception:  # Each family validates its config with errors of its own.
        return None
