"""Noticing that a state dict is for `from_pretrained`, which needs the keys of a stock model."""

import traceback

#: How transformers, PEFT, diffusers, the hub's mixin and timm write a model for others to load.
_SAVING_FUNCTIONS = ("save_pretrained", "_save_pretrained", "save_for_hf")


def is_saving_pretrained() -> bool:
    """By the call stack, since the model that saves may be one around the part that we masked."""
    return any(frame.f_code.co_name in _SAVING_FUNCTIONS for frame, _ in traceback.walk_stack(None))
