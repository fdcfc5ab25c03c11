"""ONNX, checked against the model with onnxruntime. Needs the `onnx` extra."""

import importlib.util
import io
import logging
import re
import tempfile
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, redirect_stderr, suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from sparsetrain.base.out_of_memory import is_out_of_memory
from sparsetrain.deploy.file_header import FORMAT, ONNX_FORMAT_KEY, PathLike, free_path
from sparsetrain.deploy.onnx_operators import translations
from sparsetrain.errors import UsageError, described
from sparsetrain.sparsity.layers.examples import as_arguments
from sparsetrain.sparsity.masking.baking import stock_view

INSTALL_ADVICE = "ONNX needs the onnx extra: pip install '.[onnx]'."
#: One protobuf file holds under 2 GiB, and the graph needs some of that.
LARGEST_INLINE_WEIGHTS = 1_900_000_000
Inputs = Tensor | Mapping[str, Tensor]
_Named = dict[str, Tensor]


def is_available() -> bool:
    return all(importlib.util.find_spec(name) for name in ("onnx", "onnxscript", "onnxruntime"))


def save_onnx(model: nn.Module, path: PathLike, example: Inputs) -> None:
    """Save a model as ONNX, for any batch size and any length of text. Needs the `onnx` extra.

    The graph is that of the baked model in eval mode, so its zeros are stored. A bfloat16 model is
    written in float32, since onnxruntime has few kernels for it. Weights of over 1.9 GB go to a
    second file, `path` with `.data` added. Nothing is written unless onnxruntime agrees with
    PyTorch on `example`, and on shorter, longer and padded batches that are made from it.

    A mixture of experts runs only the routed ones. A model that loops over its tokens, such as
    Mamba, is refused. The `export` command gives a text classifier the inputs `input_ids`,
    `attention_mask` and, for sentence pairs, any `token_type_ids`.

    Args:
        model: A masked or stock model that returns one tensor, or has `logits` in its output. That
            is named `output`.
        path: The file to write. An earlier export there is replaced, but no other file that has
            content.
        example: A batch to trace and check the model with. One tensor is named `input`. A mapping,
            such as a tokenizer's `input_ids` and `attention_mask`, gives an input for each key.

    Raises:
        UsageError: If the extra is missing, `path` holds another file, the model has an operation
            that ONNX cannot hold, or the two runtimes disagree.

    Examples:
        >>> import onnxruntime
        >>> from sparsetrain import deploy
        >>> deploy.save_onnx(nn.Linear(8, 2), "model.onnx", torch.rand(2, 8))
        >>> session = onnxruntime.InferenceSession("model.onnx")
        >>> session.run(["output"], {"input": torch.rand(5, 8).numpy()})[0].shape
        (5, 2)
    """
    if not is_available():
        raise UsageError(INSTALL_ADVICE)
    target, has_data_file = free_path(path), weight_bytes(model) > LARGEST_INLINE_WEIGHTS
    data_file = data_file_of(target)
    had_data_file = data_file.exists() and _refers_to(target, data_file)
    if has_data_file and data_file.exists() and not had_data_file:
        raise UsageError(
            f"{data_file} exists and belongs to no export of sparsetrain's, so it was kept. Move "
            "it, or write somewhere else."
        )
    plain, inputs = _taking_tensors(model, example)
    trials = _trials(plain, inputs)
    # A model that takes one length alone gets a fixed axis, and onnxruntime then refuses others.
    texts = [n for n in _text_names(inputs) if len({batch[n].shape[1] for batch, _ in trials}) > 1]
    with _naming_failure("PyTorch cannot write this model as ONNX"):
        program = _traced(plain, inputs, texts)
    program.model.metadata_props[ONNX_FORMAT_KEY] = str(FORMAT)
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=f".{target.name}.", dir=target.parent) as folder:
        draft = Path(folder) / target.name
        _write(program, draft, has_data_file)
        _check(draft, trials)
        if has_data_file:
            data_file_of(draft).replace(data_file)
        draft.replace(target)
    if had_data_file and not has_data_file:
        data_file.unlink()


def data_file_of(path: Path) -> Path:
    return path.with_name(f"{path.name}.data")


def weight_bytes(model: nn.Module) -> int:
    """The size of the model's tensors in an ONNX file, where bfloat16 takes twice the room."""
    tensors = [*model.parameters(), *(b for b in model.buffers() if b.is_floating_point())]
    return sum(each.nbytes * (2 if each.dtype == torch.bfloat16 else 1) for each in tensors)


def onnx_runner(path: Path) -> Callable[[Inputs], Tensor]:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.log_severity_level = 4  # Its errors are raised too.
    # Idle workers would otherwise spin, and slow whatever is timed next.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])

    def run(inputs: Inputs) -> Tensor:
        arrays = {
            name: _widened(each).contiguous().numpy() for name, each in _named(inputs).items()
        }
        return torch.from_numpy(session.run(None, arrays)[0])

    return run


def _refers_to(path: Path, data_file: Path) -> bool:
    """Whether the earlier export at `path` keeps its weights in that file."""
    import onnx

    if not path.exists():
        return False
    weights = onnx.load(path, format="protobuf", load_external_data=False).graph.initializer
    return any(entry.value == data_file.name for each in weights for entry in each.external_data)


def _named(inputs: Inputs) -> _Named:
    return {"input": inputs} if isinstance(inputs, Tensor) else dict(inputs)


def _widened(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype == torch.bfloat16 else tensor


def _taking_tensors(model: nn.Module, example: Inputs) -> tuple[nn.Module, _Named]:
    """Make a stock copy that takes the example's tensors in order, and returns one tensor."""
    given = _named(example) if isinstance(example, Tensor | Mapping) else {}
    if not given or not all(isinstance(t, Tensor) and t.dim() and len(t) for t in given.values()):
        raise UsageError("The example must be a batch: one tensor, or a mapping of tensors.")
    if "labels" in given:
        raise UsageError("Leave the labels out of the example, or the ONNX file would need them.")
    plain = stock_view(model).cpu().eval()
    for tensor in (*plain.parameters(), *plain.buffers()):
        tensor.data = _widened(tensor.data)
    inputs = {name: _widened(tensor.detach().cpu()) for name, tensor in given.items()}
    takes_keywords = not isinstance(example, Tensor) and bool(as_arguments(inputs, plain)[1])
    own_forward = plain.forward

    def forward(*tensors: Tensor) -> Any:
        named = dict(zip(inputs, tensors, strict=True))
        if isinstance(example, Tensor):
            output = own_forward(*tensors)
        else:
            output = own_forward(**named) if takes_keywords else own_forward(named)
        return getattr(output, "logits", output)

    plain.forward = forward
    return plain, inputs


def _text_names(inputs: _Named) -> list[str]:
    """Name the inputs that have one whole number for each token of each text."""
    texts = [name for name, t in inputs.items() if t.dim() == 2 and not t.is_floating_point()]
    return [name for name in texts if inputs[name].shape == inputs[texts[0]].shape]


def _traced(plain: nn.Module, inputs: _Named, texts: Collection[str]) -> Any:
    axes = [{0: "batch", 1: "length"} if name in texts else {0: "batch"} for name in inputs]
    # A batch of one would be taken for a constant.
    doubled = tuple(torch.cat([tensor, tensor]) for tensor in inputs.values())
    logger = logging.getLogger("torch")
    level = logger.level
    logger.setLevel(logging.CRITICAL)
    try:
        # The exporter warns of its own internals, and prints a whole graph if it fails.
        with warnings.catch_warnings(), redirect_stderr(io.StringIO()):
            warnings.simplefilter("ignore")
            return torch.onnx.export(
                plain,
                doubled,
                input_names=list(inputs),
                output_names=["output"],
                dynamic_shapes=(tuple(axes),),
                custom_translation_table=translations(),
                dynamo=True,
                verbose=False,
            )
    finally:
        logger.setLevel(level)


def _write(program: Any, path: Path, has_data_file: bool) -> None:
    import onnx_ir

    data_name = data_file_of(path).name if has_data_file else None
    onnx_ir.save(program.model, path, format="protobuf", external_data=data_name)


@torch.no_grad()
def _trials(plain: nn.Module, inputs: _Named) -> list[tuple[_Named, Tensor]]:
    """Run batches of several sizes, since tracing takes only one side of a branch on a size."""
    with _naming_failure("The model cannot take the example"):
        trials = [(inputs, plain(*inputs.values()))]
    if not isinstance(trials[0][1], Tensor):
        raise UsageError("For ONNX a model must return one tensor, or have logits in its output.")
    for batch in _variations(inputs):
        # A batch may be longer than the model's context, for instance.
        with suppress(RuntimeError, IndexError, ValueError, AssertionError, UsageError):
            trials.append((batch, plain(*batch.values())))
    return trials


def _check(path: Path, trials: list[tuple[_Named, Tensor]]) -> None:
    with _naming_failure("onnxruntime cannot load this model"):
        run = onnx_runner(path)
    for batch, expected in trials:
        where = f"on a batch of shape {tuple(next(iter(batch.values())).shape)}"
        with _naming_failure(f"onnxruntime fails {where}"):
            found = run(batch)
        if found.shape != expected.shape:
            raise UsageError(f"onnxruntime's output has another shape than PyTorch's {where}.")
        precision = 1e-2 if expected.dtype == torch.float16 else 1e-4
        tolerance = precision * max(1, float(expected.abs().max()))
        if not torch.allclose(found, expected, rtol=1e-3, atol=tolerance):
            difference = (found - expected).abs().max()
            raise UsageError(f"onnxruntime differs from PyTorch by {difference:.3g} {where}.")


def _variations(inputs: _Named) -> Iterator[_Named]:
    first = {name: tensor[:1] for name, tensor in inputs.items()}
    yield first
    if not (texts := _text_names(inputs)):
        return
    length = inputs[texts[0]].shape[1]
    yield first | {name: first[name][:, : (length + 1) // 2] for name in texts}
    yield first | {name: first[name].repeat(1, 2) for name in texts}
    if "attention_mask" in texts and length > 1:
        padded = torch.ones_like(inputs["attention_mask"])
        padded[:, (length + 1) // 2 :] = 0
        yield inputs | {"attention_mask": padded}


@contextmanager
def _naming_failure(what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Both libraries raise many kinds, with no base class of their own.
        if is_out_of_memory(error):
            raise
        cause: BaseException = error
        while cause.__cause__ is not None:  # The outer errors only say how to report a bug.
            cause = cause.__cause__
        if re.search(r"inferred a static shape .*shape\[1\]", str(cause)):
            raise UsageError(
                f"{what}. Its graph would hold for one length of text alone, as that of a model "
                "which loops over the tokens does."
            ) from None
        raise UsageError(f"{what}. {described(cause)}") from None
