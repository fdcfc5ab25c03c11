"""Scores say which weights matter. Higher scores are kept.

A score is any function from a `Network` to one tensor for each of its weights.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from sparsetrain.base import accelerators, ranks
from sparsetrain.base.declarations import is_declared, is_known
from sparsetrain.base.seeds import derive_seed
from sparsetrain.base.torch_internals.modules import batch_norms
from sparsetrain.errors import UsageError, resolved, suggest
from sparsetrain.sparsity.layers.batched import are_finite
from sparsetrain.sparsity.layers.deferred_reads import read_later
from sparsetrain.sparsity.layers.examples import output_sum, run_example
from sparsetrain.sparsity.masking.preservation import preserved_generators
from sparsetrain.sparsity.parts import rows
from sparsetrain.sparsity.parts.network import LossByExample, Network

Scores = dict[str, Tensor]
Score = Callable[[Network], Mapping[str, Tensor]]
AnyScore = TypeVar("AnyScore", bound=Score)

_GRASP_TEMPERATURE = 200


def uses_gradients(score: AnyScore) -> AnyScore:
    """Mark a score that reads `network.gradients`, so that they are captured for it.

    They are the dense gradients of the step before the update, so such a score cannot prune before
    the first step. A layer that got no gradient is missing from them.

    Args:
        score: A function from a `Network` to a tensor for each weight. It is marked and returned.

    Examples:
        >>> @st.parts.uses_gradients
        ... def steepest(network):
        ...     return {name: gradient.abs() for name, gradient in network.gradients.items()}
        >>> model = nn.Linear(4, 1)
        >>> optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        >>> method = st.methods.magnitude(0.5, score=steepest, at=1)
        >>> sparsifier = st.sparsify(model, optimizer, method)
        >>> model(torch.tensor([1.0, 9.0, 8.0, 2.0])).backward()
        >>> optimizer.step()
        >>> sparsifier.masks["weight"].tolist()
        [[False, True, True, False]]
    """
    vars(score)["uses_gradients"] = True
    return score


def uses_initial_weights(score: AnyScore) -> AnyScore:
    """Mark a score that reads `network.initial_weights`, so that they are kept for it.

    They are copies of the weights from when `st.sparsify` was called or, in a lottery, from its
    rewind step. They are saved with the Sparsifier's state.

    Args:
        score: A function from a `Network` to a tensor for each weight. It is marked and returned.

    Examples:
        >>> @st.parts.uses_initial_weights
        ... def largest_at_first(network):
        ...     return {name: weight.abs() for name, weight in network.initial_weights.items()}
        >>> model = nn.Linear(4, 1)
        >>> model.weight.data = torch.tensor([[1.0, -4.0, 2.0, 3.0]])
        >>> method = st.methods.magnitude(0.5, score=largest_at_first)
        >>> st.sparsify(model, None, method).masks["weight"].tolist()
        [[False, True, False, True]]
    """
    vars(score)["uses_initial_weights"] = True
    return score


def without_loss(score: AnyScore) -> AnyScore:
    """Mark a score that never calls `network.loss`."""
    vars(score)["may_use_loss"] = False
    return score


def by_layer(score: AnyScore) -> AnyScore:
    """Mark a score that needs nothing but a layer's own tensors, in any layout."""
    vars(score)["works_by_layer"] = True
    return score


def on_device(score: AnyScore) -> AnyScore:
    """Mark a score that reads only tensors on the device, so that a graph can replay it."""
    vars(score)["stays_on_device"] = True
    return score


def stays_on_device(score: Score) -> bool:
    """Whether a graph can replay the score: ours if it is marked, and the user's if declared."""
    if is_declared(score):
        return not needs_gradients(score)
    return bool(getattr(score, "stays_on_device", False)) and is_known(score)


def works_by_layer(score: Score) -> bool:
    return bool(getattr(score, "works_by_layer", False))


def may_use_loss(score: Score) -> bool:
    return bool(getattr(score, "may_use_loss", True))


def needs_gradients(score: Score) -> bool:
    return bool(getattr(score, "uses_gradients", False))


def needs_initial_weights(score: Score) -> bool:
    return bool(getattr(score, "uses_initial_weights", False))


def name_of(score: Score) -> str:
    return str(getattr(score, "__name__", type(score).__name__))


@on_device
@by_layer
@without_loss
def magnitude(network: Network) -> Scores:
    return {name: weight.abs() for name, weight in network.weights.items()}


@by_layer
@without_loss
def random(network: Network) -> Scores:
    """Uniform draws. They are made on the CPU, so that every device gets the same masks."""
    sizes, scores = network.sizes, Scores()
    devices = {name: weight.device for name, weight in network.weights.items()}
    for device in set(devices.values()):
        names = [name for name in sizes if devices[name] == device]
        draws = [torch.rand(sizes[name], generator=network.generator(name)) for name in names]
        scores |= zip(names, accelerators.sent_together(draws, device), strict=True)
    return {name: scores[name] for name in sizes}


@uses_gradients
@by_layer
@without_loss
def gradient(network: Network) -> Scores:
    """The magnitude of the dense gradient."""
    return {name: dense.abs() for name, dense in network.gradients.items()}


@by_layer
@without_loss
def lamp(network: Network) -> Scores:
    """Each squared weight over the sum of itself and all larger ones in its layer."""
    scores = {}
    for name, weight in network.weights.items():
        masked = torch.where(network.masks[name], weight, 0).to(_float64_device(weight))
        squares, order = masked.double().square().flatten().sort(descending=True, stable=True)
        shares = squares / _running_sums(squares).clamp(min=torch.finfo(torch.float64).tiny)
        scores[name] = torch.empty_like(shares).scatter_(0, order, shares).view(weight.shape)
    return scores


def _running_sums(values: Tensor) -> Tensor:
    """Return the cumulative sum, from the CPU if algorithms must be deterministic.

    CUDA refuses a cumulative sum of floats in that mode.
    """
    if torch.are_deterministic_algorithms_enabled():
        return values.cpu().cumsum(0).to(values.device)
    return values.cumsum(0)


def snip(network: Network) -> Scores:
    """|weight × gradient| of the scoring loss."""
    return _first_order_change(network, "snip")


def taylor(network: Network) -> Scores:
    """SNIP's score under the name that it has for trained channels and heads."""
    return _first_order_change(network, "taylor")


def _first_order_change(network: Network, name: str) -> Scores:
    with _scoring(network, name) as (_, weights, loss):
        gradients = ranks.averaged(_gradients(loss(), weights))
    return {n: (w.detach() * g).abs() for (n, w), g in zip(weights.items(), gradients, strict=True)}


def snip_with_batch_norm(mode: str | None) -> Score:
    """SNIP with BatchNorm in `"train"` or `"eval"` mode, or by default as the model has it."""
    if mode is None:
        return snip
    if mode not in ("train", "eval"):
        raise UsageError(f"batch_norm must be train, eval or None, not {mode!r}.")

    def score(network: Network) -> Scores:
        with ExitStack() as stack:
            for norm in batch_norms(network.model):  # The copy that is scored takes their mode.
                stack.callback(norm.train, norm.training)
                norm.train(mode == "train")
            return snip(network)

    score.__name__ = f"snip_{mode}"
    return score


def obd(network: Network) -> Scores:
    """Half the squared weight, times the mean of its squared gradient over single examples."""
    with _scoring(network, "obd") as (plain, weights, loss):
        plain.eval()
        given = network.loss
        losses: Any = given.by_example(plain) if isinstance(given, LossByExample) else loss()
        if isinstance(losses, Tensor) and losses.dim() == 0:
            raise UsageError(
                "The obd score squares each example's gradient, so loss(model) must give one loss "
                "for each: a vector, as from reduction='none', or a generator of scalars."
            )
        wide = [torch.promote_types(weight.dtype, torch.float32) for weight in weights.values()]
        sums = [torch.zeros_like(w, dtype=d) for w, d in zip(weights.values(), wide, strict=True)]
        count = 0
        for one in losses.flatten() if isinstance(losses, Tensor) else losses:
            count += 1
            for total, own in zip(sums, _gradients(one, weights, keeps_graph=True), strict=True):
                total.addcmul_(own, own)
    if not (count := sum(ranks.gathered(count))):
        raise UsageError("The obd score got no example: loss(model) gave nothing.")
    fishers = zip(weights.items(), ranks.summed(sums), strict=True)
    return {name: total / (2 * count) * w.detach().square() for (name, w), total in fishers}


@uses_initial_weights
@by_layer
@without_loss
def same_sign(network: Network) -> Scores:
    """The magnitude, or 0 where the sign has changed. It finds supermasks (Zhou et al. 2019)."""
    initial = network.initial_weights
    return {n: (w * initial[n].sign().to(w)).clamp(min=0) for n, w in network.weights.items()}


def grasp(network: Network) -> Scores:
    """Signed weight × Hessian-gradient product, with the model's output at temperature 200."""
    # Only the plain kernel of attention has second derivatives.
    with _scoring(network, "grasp") as (plain, weights, loss), sdpa_kernel(SDPBackend.MATH):
        plain.register_forward_hook(_soften)
        gradients = _gradients(loss(), weights, create_graph=True)
        constant = ranks.averaged([gradient.detach() for gradient in gradients])
        kept = [network.masks[name] for name in weights]
        flow = [(c * g * m).sum() for c, g, m in zip(constant, gradients, kept, strict=True)]
        products = ranks.averaged(_gradients(torch.stack(flow).sum(), weights))
    return {n: w.detach() * p for (n, w), p in zip(weights.items(), products, strict=True)}


@without_loss
def synflow(network: Network) -> Scores:
    """Each weight's share of the flow from an all-ones input through the absolute network."""
    if network.example is None:
        raise UsageError("The synflow score needs example=, an input for the model.")
    plain, weights = network.plain_copy()
    # The flow through a deep network overflows float32.
    plain.to(_float64_device(next(iter(weights.values())))).double().eval()
    for tensor in (*plain.parameters(), *plain.buffers()):
        if tensor.is_floating_point():
            tensor.detach().abs_()
    with preserved_generators(), torch.enable_grad():
        flows = _gradients(output_sum(run_example(plain, network.example, ones=True)), weights)
    return {n: (w.detach() * f).abs() for (n, w), f in zip(weights.items(), flows, strict=True)}


_NAMED: dict[str, Score] = {
    score.__name__: score
    for score in (magnitude, random, gradient, lamp, snip, taylor, grasp, synflow, obd, same_sign)
}


def as_score(score: str | Score) -> Score:
    """Find a score by its name or by an import path such as `my_package.my_score`."""
    if isinstance(score, str) and "." in score:
        score = resolved(score, "score")
    if callable(score):
        return score
    if not isinstance(score, str) or score not in _NAMED:
        raise UsageError(f"There is no score {score!r}. {suggest(str(score), _NAMED)}")
    return _NAMED[score]


def evaluate(score: Score, network: Network) -> Scores:
    """Call `score`, and check what it returns. Only a layer without a gradient may be absent."""
    if (stored := network.as_stored) is not None and not works_by_layer(score):
        # A score that may run the model must see the tensors as it stores them, and not as rows.
        masks = {n: m for batch in rows.joined([network.masks], stored) for n, m in batch.items()}
        in_place = replace(stored, masks={name: masks[name] for name in stored.masks})
        return dict(rows.split(evaluate(score, in_place), stored.layouts))
    given = score(network)
    scores = {}
    for name, weight in network.weights.items():
        if name not in given and needs_gradients(score) and name not in network.gradients:
            continue
        values = given.get(name)
        if not isinstance(values, Tensor) or values.shape != weight.shape:
            raise UsageError(f"The score for {name!r} must be a tensor of {tuple(weight.shape)}.")
        scores[name] = values.detach().to(torch.promote_types(values.dtype, torch.float32))
    read_later(are_finite(list(scores.values())), partial(_refuse_unless_finite, list(scores)))
    return scores


def _refuse_unless_finite(names: Sequence[str], verdicts: Sequence[int]) -> None:
    for name, is_finite in zip(names, verdicts, strict=True):
        if not is_finite:
            raise UsageError(
                f"The scores of {name!r} are not finite (NaN or inf), so they cannot be ranked. "
                "Training may have diverged."
            )


@contextmanager
def _scoring(
    network: Network, name: str
) -> Iterator[tuple[nn.Module, dict[str, Tensor], Callable[[], Tensor]]]:
    """Yield a copy of the model to score, its masked weights, and a function for its loss.

    The copy is in the model's train or eval mode. The random generators are seeded inside the
    block, and restored on leaving it.
    """
    loss = network.loss
    if loss is None:
        raise UsageError(f"The {name} score needs loss=, a function from a model to a scalar loss.")
    plain, weights = network.plain_copy()
    with preserved_generators(), torch.enable_grad():
        seed = derive_seed(network.seed, "scoring", network.step, ranks.rank())
        torch.default_generator.manual_seed(seed)
        for device in {weight.device for weight in weights.values()}:
            accelerators.seed(device, seed)
        yield plain, weights, lambda: loss(plain)


def _gradients(
    loss: Tensor,
    weights: Mapping[str, Tensor],
    create_graph: bool = False,
    keeps_graph: bool = False,
) -> Sequence[Tensor]:
    found: Sequence[Tensor | None] = [None]
    if isinstance(loss, Tensor) and loss.numel() == 1 and loss.requires_grad:
        inputs = list(weights.values())
        found = torch.autograd.grad(
            loss,
            inputs,
            retain_graph=create_graph or keeps_graph,
            create_graph=create_graph,
            allow_unused=True,
        )
    if all(gradient is None for gradient in found):
        raise UsageError("loss(model) must return a scalar computed with the model it is given.")
    return [
        torch.zeros_like(weight) if gradient is None else gradient
        for weight, gradient in zip(weights.values(), found, strict=True)
    ]


def _soften(_module: nn.Module, _inputs: object, output: Any) -> Any:
    """Divide the logits by GraSP's temperature, as a forward hook."""
    if isinstance(output, Tensor):
        return output / _GRASP_TEMPERATURE
    if not isinstance(getattr(output, "logits", None), Tensor):
        raise UsageError("The grasp score needs a model whose output is one tensor of logits.")
    output.logits = output.logits / _GRASP_TEMPERATURE
    return output


def _float64_device(tensor: Tensor) -> torch.device:
    has_float64 = accelerators.widest_float(tensor.device) == torch.float64
    return tensor.device if has_float64 else torch.device("cpu")
