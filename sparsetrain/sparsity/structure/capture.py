"""A forward pass as a list of steps, from `torch.export` or from watching it run."""

import io
import operator
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, redirect_stderr
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.utils.weak import WeakIdKeyDictionary

from sparsetrain.base.torch_internals.fake_tensors import without_tracebacks
from sparsetrain.base.torch_internals.operators import Operator, as_operator, routing_operators
from sparsetrain.base.torch_internals.tensors import map_leaves
from sparsetrain.sparsity.layers.examples import run_example, tensors_in
from sparsetrain.sparsity.masking.preservation import preserved_generators
from sparsetrain.sparsity.structure.couplings import Step, Value
from sparsetrain.sparsity.structure.skeleton import FakeModel

#: Export moves a `no_grad` or `autocast` block to a graph of its own, under one of these calls.
_BLOCKS = ("wrap_with_set_grad_enabled", "wrap_with_autocast")


@dataclass(frozen=True)
class Capture:
    steps: list[Step]
    outputs: list[Value]


@contextmanager
def passes_without_effects() -> Iterator[None]:
    """A block for passes on fake tensors, which print nothing and draw no random numbers."""
    with ExitStack() as stack:
        stack.enter_context(preserved_generators())
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.no_grad())
        stack.enter_context(without_tracebacks())
        stack.enter_context(redirect_stderr(io.StringIO()))  # Export prints graphs when it fails.
        stack.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")
        # The fast path would hide a whole attention layer in one operator.
        attention = torch.backends.mha
        stack.callback(attention.set_fastpath_enabled, attention.get_fastpath_enabled())
        attention.set_fastpath_enabled(False)
        yield


def export_steps(fake: FakeModel) -> Capture:
    """Capture the forward pass in the model's present mode."""
    program = torch.export.export(fake, fake.inputs, strict=False)
    signature = program.graph_signature
    stored = {**signature.inputs_to_parameters, **signature.inputs_to_buffers}
    first_names: dict[int, str] = {}
    plain_names = {
        f"model.{name}": first_names.setdefault(id(tensor), name)
        for listing in (fake.model.named_parameters, fake.model.named_buffers)
        for name, tensor in listing(remove_duplicate=False)
    }
    inputs = []
    for node in program.graph.find_nodes(op="placeholder"):
        value = _values_like(node.meta.get("val"))
        if node.name in stored:
            value.tensor = plain_names[stored[node.name]]
        inputs.append(value)
    modules = dict(fake.model.named_modules(remove_duplicate=False))
    steps: list[Step] = []
    outputs = _read_graph(program.graph_module, inputs, modules, steps)
    return Capture(steps, [output for output in outputs if isinstance(output, Value)])


def observed_steps(model: nn.Module, example: Any) -> list[Step]:
    """Run a stock model on real tensors, and list its steps. Other inputs may take other steps."""
    values: Any = WeakIdKeyDictionary()
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        values[tensor] = Value(shape_of(tensor), name)
    modules, running = dict(model.named_modules()), [""]
    steps: list[Step] = []

    def value_of(leaf: Any) -> Any:
        return values.setdefault(leaf, Value(shape_of(leaf))) if isinstance(leaf, Tensor) else leaf

    def record(called: Operator, arguments: dict[str, Any], proceed: Callable[[], Any]) -> Any:
        given, result = map_leaves(value_of, arguments), proceed()
        made = {tensor: Value(shape_of(tensor)) for tensor in tensors_in(result)}
        values.update(made)
        path, results = running[-1], list(made.values())
        kind, callers = type(modules[path]), tuple(filter(None, running))
        steps.append(Step(called.name, called, given, results, path, kind, True, callers))
        return result

    def enter(path: str, *_: Any) -> None:
        running.append(path)

    def leave(*_: Any) -> None:
        running.pop()

    with ExitStack() as stack:
        for path, module in modules.items():
            stack.enter_context(module.register_forward_pre_hook(partial(enter, path)))
            stack.enter_context(module.register_forward_hook(leave))
        # In inference mode operators arrive whole, as in an export.
        with passes_without_effects(), torch.inference_mode(), routing_operators(record):
            run_example(model, example)
    return steps


def shape_of(tensor: Tensor) -> tuple[int, ...]:
    """A tensor's shape, with -1 for a size that depends on the data."""
    return tuple(size if isinstance(size, int) else -1 for size in tensor.shape)


def _values_like(result: Any) -> Any:
    if isinstance(result, tuple | list):
        return [_values_like(item) for item in result]
    return Value(shape_of(result)) if isinstance(result, Tensor) else result


def _read_graph(
    graph: fx.GraphModule,
    inputs: Sequence[Any],
    modules: Mapping[str, nn.Module],
    steps: list[Step],
) -> Any:
    """Append a graph's calls to `steps`, and return its outputs."""
    known: dict[fx.Node, Any] = {}
    given = iter(inputs)
    for node in graph.graph.nodes:
        args: Any = fx.node.map_arg(node.args, known.__getitem__)
        kwargs: Any = fx.node.map_arg(node.kwargs, known.__getitem__)
        name = getattr(node.target, "__name__", str(node.target))
        if node.op == "output":
            return args[0]
        if node.op == "placeholder":
            known[node] = next(given)
        elif node.op == "get_attr":
            known[node] = operator.attrgetter(node.target)(graph)
        elif node.target is operator.getitem:
            known[node] = args[0][args[1]]
        elif name in _BLOCKS:
            at = next(i for i, arg in enumerate(args) if isinstance(arg, fx.GraphModule))
            known[node] = _read_graph(args[at], args[at + 1 :], modules, steps)
        else:
            known[node] = result = _values_like(node.meta.get("val"))
            called, callers = as_operator(node.target), _callers_of(node, modules)
            module = callers[-1] if callers else ""
            results = result if isinstance(result, list) else [result]
            steps.append(
                Step(
                    name=called.name if called else name,
                    operator=called,
                    arguments=called.named(args, kwargs) if called else dict(args=args, **kwargs),
                    results=[value for value in results if isinstance(value, Value)],
                    module=module,
                    module_class=type(modules[module]),
                    is_used=bool(node.users),
                    callers=callers,
                )
            )
    raise AssertionError("A graph ends with its outputs.")


def _callers_of(node: fx.Node, modules: Mapping[str, nn.Module]) -> tuple[str, ...]:
    paths = (path for path, _ in node.meta.get("nn_module_stack", {}).values())
    names = (path.removeprefix("model.") for path in paths if path.startswith("model."))
    return tuple(name for name in names if name in modules)
