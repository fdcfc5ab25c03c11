"""Reading weights to start from."""

import argparse
import pickle
import re
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from sparsetrain.base.added_biases import ADDED_BIASES, add_stored_biases
from sparsetrain.base.files import DamagedFileError, each_tensor, header_of, load_tensors
from sparsetrain.base.torch_internals.modules import COMPILED_CHILD
from sparsetrain.errors import UsageError, refuse_in_new_runs
from sparsetrain.models.hf_tensors import under_todays_names
from sparsetrain.models.pruned_weights import unpacked, with_masks_applied
from sparsetrain.models.zoo import torchvision_weights

Weights = dict[str, Tensor]
_NESTING_KEYS = ("state_dict", "model_state_dict", "model", "net")


def read_weights(source: str, torchvision_name: str | None = None) -> Weights:
    """Read tensors from a file, from `hf:OWNER/REPO[/FILE]`, or from `torchvision:WEIGHTS`."""
    scheme, _, rest = source.partition(":")
    if scheme == "hf":
        return read_tensors(_from_hugging_face(rest.lstrip("/")))
    if scheme == "torchvision":
        state = _from_torchvision(torchvision_name, rest)
        return _as_torchvision_builds_it(torchvision_name, state)
    path = Path(source).expanduser()
    if not path.is_file():
        raise UsageError(
            f"The weights file {path} does not exist. Give a file, hf:OWNER/REPO for Hugging Face, "
            "or torchvision:DEFAULT."
        )
    state = read_tensors(path)
    # Inception's extra heads stay in a file of the user's, whose model may be built with them.
    is_inception = torchvision_name in ("googlenet", "inception_v3")
    return state if is_inception else _as_torchvision_builds_it(torchvision_name, state)


def has_added_biases(source: str | Path) -> bool:
    """Whether it is a file of ours which says that pruning gave its model biases."""
    return bool((header_of(Path(source).expanduser()) or {}).get(ADDED_BIASES))


def load_weights(model: nn.Module, weights: Mapping[str, Tensor], adopt: bool = False) -> None:
    """Load a plain dict of weights as if this model's `state_dict()` had made it.

    With `adopt`, the model takes the tensors' own memory where it can, so the caller must not use
    them afterwards.
    """
    add_stored_biases(model, weights)
    _untie(model, weights)
    if adopt:
        for name, own in model.named_parameters():
            given = weights.get(name)
            if given is not None and _form_of(given) == _form_of(own):
                own.data = given
    state = model.state_dict()
    # A real state dict also carries each module's version, without which MNASNet refuses to load.
    state.clear()  # The versions stay, since they are an attribute of it.
    state.update(weights)
    model.load_state_dict(state)


def _form_of(tensor: Tensor) -> object:
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.device


def _untie(model: nn.Module, weights: Mapping[str, Tensor]) -> None:
    """Part the parameters that the model ties and the weights do not, or one would be lost.

    A checkpoint of transformers may have a head of its own although its config says that it is
    tied, and `from_pretrained` then unties it too. Any other model is refused.
    """
    first: dict[Tensor, str] = {}
    for name, own in list(model.named_parameters(remove_duplicate=False)):
        if name not in weights or (other := first.setdefault(own, name)) == name:
            continue
        one, two = weights[name], weights[other]
        if one.shape != two.shape or torch.equal(one, two.to(one)) or one.isnan().any():
            continue
        if not hasattr(config := getattr(model, "config", None), "tie_word_embeddings"):
            refuse_in_new_runs(
                f"The model ties {name!r} to {other!r}, but the weights have other values for "
                "each. Build the model without that tie."
            )
            continue
        path, _, key = name.rpartition(".")
        setattr(model.get_submodule(path), key, nn.Parameter(torch.empty_like(own)))
        setattr(config, "tie_word_embeddings", False)  # noqa: B010


def fitted(
    weights: Weights,
    model: nn.Module,
    new_classifier: bool = False,
    key: str = "model.weights",
    *,
    adds_biases: bool = False,
) -> Weights:
    """`weights` under the model's own names, or an error that says what does not fit.

    With `new_classifier`, the last linear or conv layer is left out, and keeps its fresh values.
    With `adds_biases`, the model is given the biases that pruning has added to the weights.
    """
    if adds_biases:
        add_stored_biases(model, weights)
    wanted = model.state_dict()
    weights = without_wrappers(with_masks_applied(weights, wanted, key), wanted)
    weights = under_todays_names(weights, model)
    # A file may hold a tied weight under only one of its names, as transformers saves it.
    ties = {name: id(tensor) for name, tensor in model.state_dict(keep_vars=True).items()}
    tied = {ties[name]: tensor for name, tensor in weights.items() if name in ties}
    weights |= {
        name: tied[tie] for name, tie in ties.items() if tie in tied and name not in weights
    }
    classifier = classifier_names(model)
    fresh = classifier if new_classifier else set()
    found = {name: tensor for name, tensor in weights.items() if name not in fresh}
    missing = [
        name
        for name in wanted
        if name not in found and name not in fresh and not name.endswith("num_batches_tracked")
    ]
    extra = [name for name in found if name not in wanted]
    if missing or extra:
        problems = [
            f"{label} {_some(names)}"
            for label, names in (("lacks", missing), ("has extra", extra))
            if names
        ]
        raise UsageError(f"{key} is for another architecture: it {' and '.join(problems)}.")
    for name, tensor in found.items():
        if tensor.shape != wanted[name].shape:
            remedy = ""
            if name in classifier:
                remedy = " For other classes, set model.new_classifier=true."
            raise UsageError(
                f"In {key}, {name!r} has shape {tuple(tensor.shape)}, but the model needs "
                f"{tuple(wanted[name].shape)}.{remedy}"
            )
    return found


def classifier_names(model: nn.Module) -> set[str]:
    layers = [name for name, m in model.named_modules() if isinstance(m, nn.Linear | nn.Conv2d)]
    return {f"{name}.{part}" for name in layers[-1:] for part in ("weight", "bias")}


def without_wrappers(tensors: Weights, wanted: Mapping[str, Tensor]) -> Weights:
    """`tensors` without the prefixes that DDP, `torch.compile` or a training wrapper added."""
    tensors = {name.replace(f"{COMPILED_CHILD}.", ""): each for name, each in tensors.items()}
    prefix = _wrapper_prefix(tensors, wanted)
    return {n.removeprefix(prefix): each for n, each in tensors.items() if n.startswith(prefix)}


def _some(names: list[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")


def _wrapper_prefix(weights: Weights, wanted: Mapping[str, Tensor]) -> str:
    """The prefix, such as DDP's `module.`, under which most of the model's names are found."""
    votes = Counter({"": 0})
    for name in weights:
        cuts = [0, *(index + 1 for index, letter in enumerate(name) if letter == ".")]
        votes.update(name[:cut] for cut in cuts if name[cut:] in wanted)
    (best, count), *others = votes.most_common(2)
    tied = [prefix for prefix, other_count in others if other_count == count]
    if best and tied:
        raise UsageError(
            f"model.weights holds the model twice, under {best!r} and {tied[0]!r}. Save the "
            "one you want in a file of its own."
        )
    return best


def read_tensors(path: Path) -> Weights:
    """Read a safetensors file or a PyTorch state dict. No code in the file is run."""
    if (header := header_of(path) or {}).get("kind") == "packed":
        return unpacked(path, *load_tensors(path))[0]
    if "bits" in header:
        return load_tensors(path)[0]
    with path.open("rb") as file:
        is_safetensors = file.read(9)[8:] == b"{"  # Its JSON header follows a length of 8 bytes.
    content: Any
    try:
        if is_safetensors:
            return dict(each_tensor(path))
        with torch.serialization.safe_globals([argparse.Namespace]):
            content = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise UsageError(
            f"{path} is corrupt, or holds objects other than tensors, and loading those could run "
            "code. Save model.state_dict() alone."
        ) from None
    except Exception as error:  # Each reader has its own errors for a damaged file.
        reason = str(error).partition("\n")[0]
        raise DamagedFileError(
            f"{path} is truncated, corrupt or no weights file: {reason}"
        ) from None
    while isinstance(content, Mapping) and (
        inner := [content[key] for key in _NESTING_KEYS if isinstance(content.get(key), Mapping)]
    ):
        content = inner[0]
    items = content.items() if isinstance(content, Mapping) else ()
    if not (tensors := {str(name): value for name, value in items if isinstance(value, Tensor)}):
        raise UsageError(f"{path} holds no state dict, at the top or under {_NESTING_KEYS}.")
    return tensors


def _from_hugging_face(address: str) -> Path:
    from huggingface_hub import hf_hub_download

    parts = address.split("/")
    repository, file = "/".join(parts[:2]), "/".join(parts[2:]) or "model.safetensors"
    try:
        return Path(hf_hub_download(repository, file))
    except Exception as error:  # The hub's errors derive from those of its HTTP client.
        reason = str(error).strip().partition("\n")[0]
        raise UsageError(f"Hugging Face did not give {file} of {repository}: {reason}") from None


def _from_torchvision(name: str | None, version: str) -> Weights:
    published = torchvision_weights(name, version)
    try:
        return dict(published.get_state_dict(check_hash=True, weights_only=True))
    except (OSError, RuntimeError) as error:
        raise UsageError(f"Fetching {published.url} failed: {error}") from None


def _as_torchvision_builds_it(name: str | None, state: Weights) -> Weights:
    """Rename or drop the keys of published weights that torchvision's present models lack."""
    if name in ("googlenet", "inception_v3"):
        return {key: value for key, value in state.items() if not key.lower().startswith("aux")}
    if name is not None and name.startswith("densenet"):
        return {re.sub(r"\.(norm|conv)\.([12])\.", r".\1\2.", key): v for key, v in state.items()}
    if name is not None and name.startswith("vit_"):
        return {
            key.replace(".mlp.linear_1.", ".mlp.0.").replace(".mlp.linear_2.", ".mlp.3."): value
            for key, value in state.items()
        }
    return state
