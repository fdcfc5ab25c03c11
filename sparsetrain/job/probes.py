"""A few short forward passes that show whether a model's scores can be trusted.

Rounding, the routing of experts and random layers all move a sound model's outputs a little. So
each probe measures that noise on a repeated example, and refuses only what shows in every trial.
"""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from sparsetrain.base.out_of_memory import is_out_of_memory
from sparsetrain.data.dataset import Dataset, Split
from sparsetrain.errors import refuse_in_new_runs
from sparsetrain.models.hf_tensors import is_of_transformers
from sparsetrain.sparsity.layers.examples import run_example
from sparsetrain.sparsity.masking.preservation import preserved_buffers, preserved_generators
from sparsetrain.tasks.causal_lm import IGNORED, CausalLM
from sparsetrain.tasks.protocol import Task, TaskWrapper
from sparsetrain.tasks.supervised import Supervised, logits_of

_TRIALS = 3
#: A language model is tried on this many tokens, since its logits are large.
_SHORT = 16
_TO_GO_ON = "If that is intended, set model.probe=false."


def check_sound(model: nn.Module, task: Task, data: Dataset, role: str = "The model") -> None:
    """Refuse a language model that sees the future, and outputs that depend on the batch."""
    while isinstance(task, TaskWrapper):
        task = task.inner
    if not isinstance(task, Supervised):  # Only such a task shows us the model's inputs.
        return
    split = data.test
    with preserved_generators(), preserved_buffers(model), torch.no_grad():
        model.eval()
        sees_future = isinstance(task, CausalLM) and _tried(_sees_future, model, task, split)
        dependence = None if sees_future else _tried(_dependence, model, task, split)
    if sees_future:
        remedy = "Give its attention a causal mask."
        if is_of_transformers(model):
            remedy = "Use a decoder, or train an encoder with 'model.options={is_decoder:true}'."
        refuse_in_new_runs(
            f"{role} sees the future: changing later tokens changes what it predicts before "
            f"them, so its perplexity would mean nothing. {remedy} {_TO_GO_ON}"
        )
    elif dependence:
        refuse_in_new_runs(
            f"{role}'s scores would depend on the batch size. {dependence} {_TO_GO_ON}"
        )


def _tried(probe: Callable[..., Any], model: nn.Module, task: Supervised, split: Split) -> Any:
    """What a probe finds on short texts or, if the model takes none, on whole ones."""
    for length in (_SHORT, None) if isinstance(task, CausalLM) else (None,):
        try:
            return probe(model, task, split, length)
        except Exception as error:  # A model that takes no such batch is left to `check_fit`.
            if is_out_of_memory(error):
                raise
    return None


def _sees_future(model: nn.Module, task: CausalLM, split: Split, length: int | None) -> bool:
    longest = int(split.evaluation_order()[-1])
    inputs, targets = _unpacked(task, split, [longest] * 3, length)
    # A prompt that is not predicted may be read in both directions.
    predicted = (targets[0, :-1] != IGNORED).nonzero().flatten().tolist()
    if not predicted:
        return False
    middle = max(len(predicted) // 2 - 1, 0)
    places = predicted[middle : middle + _TRIALS]
    are_large = []
    for place in places:
        tokens = _tokens_of(inputs).clone()
        tokens[2, place + 1 :] = (tokens[2, place + 1 :] - 1).abs()
        changed = {**inputs, "input_ids": tokens} if isinstance(inputs, Mapping) else tokens
        first, again, other = _outputs(model, changed)[:, place]
        if torch.equal(first, other):
            return False
        are_large.append(_differ(first, again, other, _tolerance(model, 1e-4)))
    return all(are_large) or _has_gradient_from_future(model, inputs, places[0])


def _has_gradient_from_future(model: nn.Module, inputs: Any, place: int) -> bool:
    """A leak may be as small as rounding. A causal model's gradient there is zero nonetheless."""
    tokens, embedded = _tokens_of(inputs), []

    def keep(_: nn.Module, arguments: tuple[Any, ...], output: Tensor) -> Tensor:
        if not (arguments and torch.equal(arguments[0].cpu(), tokens.cpu())):
            return output
        embedded.append(output.detach().requires_grad_())
        return embedded[-1].clone()

    with ExitStack() as stack, torch.enable_grad():
        for module in model.modules():
            if isinstance(module, nn.Embedding):
                stack.callback(module.register_forward_hook(keep).remove)
        logits = _outputs(model, inputs)[0, place]
        if not embedded:
            return False
        sizes = torch.autograd.grad(logits.square().sum(), embedded[0])[0][0].abs()
    # A convolution by Fourier transform leaves rounding errors in place of zeros.
    return bool(sizes[place + 1 :].max() > 1e-4 * sizes.max())


def _dependence(model: nn.Module, task: Supervised, split: Split, length: int | None) -> str | None:
    """Say what an example's outputs depend on, other than the example."""
    *others, longest = split.evaluation_order().tolist()
    verdicts: list[bool] = []
    for index in others[:_TRIALS]:
        alone, beside = (_unpacked(task, split, [index, n], length)[0] for n in (index, longest))
        is_padded = _is_padded(beside)
        if verdicts and verdicts[0] != is_padded:  # Only the shortest texts were padded.
            break
        twice, mixed = _outputs(model, alone), _outputs(model, beside)
        if len(twice) != 2:  # The first axis does not count examples.
            return None
        (first, again), other = twice, mixed[0]
        if first.shape != other.shape:  # There is an output for each token, and for the padding.
            first, again = (own[alone["attention_mask"][0].bool().cpu()] for own in twice)
            other = other[beside["attention_mask"][0].bool().cpu()]
        if not _differ(first, again, other, _tolerance(model, 1e-3)):
            return None
        verdicts.append(is_padded)
    if not verdicts:
        return None
    if not verdicts[0]:
        return (
            "In eval mode, its outputs for one example change with the other examples in "
            "its batch, as under a BatchNorm without running statistics."
        )
    known = getattr(getattr(model, "config", None), "pad_token_id", None)
    padded = _unpacked(task, split, [others[0], longest], length)[0]
    padding = int(padded["input_ids"][padded["attention_mask"] == 0][0])
    if known in (None, padding):
        return "Its outputs for a text change with the padding that its batch adds to it."
    return (
        f"The texts are padded with the token {padding}, and the model expects {known}, so it "
        f"reads the padding. Pad them with {known}."
    )


def _differ(first: Tensor, again: Tensor, other: Tensor, tolerance: float) -> bool:
    """Whether `other` is further from `first` than a repeat of it and rounding explain."""
    if not torch.allclose(first, again, rtol=0, atol=tolerance * float(first.abs().max())):
        return False  # The model draws random numbers even in eval mode.
    # Outputs that nearly cancel out have the rounding errors of the larger numbers before them.
    scale = max(float(first.abs().max()), float(other.abs().max()), 0.01)
    return bool((first - other).abs().max() > tolerance * scale)


def _tolerance(model: nn.Module, in_float32: float) -> float:
    """The share of the largest output by which rounding may move the others."""
    is_half = any(p.is_floating_point() and p.itemsize < 4 for p in model.parameters())
    return 0.15 if is_half else in_float32


def _unpacked(
    task: Supervised, split: Split, indices: list[int], length: int | None
) -> tuple[Any, Any]:
    inputs, targets = task.unpacked(next(iter(split.batches([torch.tensor(indices)]))))
    if length is None or not isinstance(inputs, Tensor):
        return inputs, targets
    end = length + int((targets[0] != IGNORED).byte().argmax())
    return inputs[:, :end], targets[:, :end]


def _outputs(model: nn.Module, inputs: Any) -> Tensor:
    outputs: Tensor = logits_of(run_example(model, inputs)).cpu()
    return outputs


def _tokens_of(inputs: Any) -> Tensor:
    tokens: Tensor = inputs["input_ids"] if isinstance(inputs, Mapping) else inputs
    return tokens


def _is_padded(inputs: Any) -> bool:
    mask = inputs.get("attention_mask") if isinstance(inputs, Mapping) else None
    return isinstance(mask, Tensor) and "input_ids" in inputs and not bool(mask[0].all())
