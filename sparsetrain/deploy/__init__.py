"""Exports of a sparse network: packed, physically smaller, ONNX, and 2:4."""

from sparsetrain.deploy.onnx_files import save_onnx
from sparsetrain.deploy.packed import load_packed, save_packed
from sparsetrain.deploy.semi_structured import semi_structured_layers, to_semi_structured
from sparsetrain.deploy.shrinking import shrink
from sparsetrain.deploy.shrunk_files import load_shrunk, save_shrunk
from sparsetrain.deploy.state_files import save_state_dict

__all__ = [
    "load_packed",
    "load_shrunk",
    "save_onnx",
    "save_packed",
    "save_shrunk",
    "save_state_dict",
    "semi_structured_layers",
    "shrink",
    "to_semi_structured",
]
