"""ONNX, checked against the model with onnxruntime. Needs the `onnx` extra."""

import importlib.util
import logging
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from sparsetrain.base import files
from sparsetrain.deploy.file_header import FORMAT, ONNX_FORMAT_KEY, PathLike, free_path
from sparsetrain.errors import UsageError
from sparsetrain.sparsity.masking.baking import bake

INSTALL_ADVICE = "ONNX needs the onnx extra: pip install '.[onnx]'."


def is_available() -> bool:
    return all(importlib.util.find_spec(name) for name in ("onnx", "onnxscript", "onnxruntime"))


def save_onnx(model: nn.Module, path: PathLike, example: Tensor) -> None:
    """Save a model as ONNX, with a free batch size. Needs the `onnx` extra.

    The graph is that of the baked model in eval mode, so its zeros are stored. Its input is named
    `input` and its output `output`. Nothing is written unless onnxruntime agrees with PyTorch on
    `example`.

    Args:
        model: A masked or stock model that takes one tensor, and returns one or has `logits` in its
            output.
        path: The file to write. An earlier export there is replaced, but no other file that has
            content.
        example: A batch of inputs to trace and check the model with.

    Raises:
        UsageError: If the extra is missing, `path` holds another file, or the two runtimes
            disagree.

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
    target = free_path(path)
    plain, example = bake(model).cpu().eval(), example.cpu()
    plain.register_forward_hook(lambda _, __, output: getattr(output, "logits", None))
    traced = torch.cat([example, example])  # A batch of one would be taken for a constant.
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # The exporter warns of its own internals.
            program: Any = torch.onnx.export(
                plain,
                (traced,),
                input_names=["input"],
                output_names=["output"],
                dynamic_shapes=({0: "batch"},),
                dynamo=True,
                verbose=False,
            )
    finally:
        logger.setLevel(level)
    program.model.metadata_props[ONNX_FORMAT_KEY] = str(FORMAT)
    content = program.model_proto.SerializeToString()
    with torch.no_grad():
        expected, found = plain(example), onnx_runner(content)(example)
    tolerance = 1e-4 * max(1, float(expected.abs().max()))
    if not torch.allclose(found, expected, rtol=1e-3, atol=tolerance):
        raise UsageError(
            f"onnxruntime differs from PyTorch by {(found - expected).abs().max():.3g}."
        )
    files.write_bytes(target, content)


def onnx_runner(content: bytes) -> Callable[[Tensor], Tensor]:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    # Idle workers would otherwise spin, and slow whatever is timed next.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    session = onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])
    return lambda inputs: torch.from_numpy(
        session.run(None, {"input": inputs.contiguous().numpy()})[0]
    )
