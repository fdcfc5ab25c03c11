"""A user's project in the working directory, imported afresh as each new process would."""

import importlib
import sys
from pathlib import Path

from sparsetrain.base import files

SCORE = "def mine(network):\n    return {n: w.abs() for n, w in network.weights.items()}\n"


def save_module(path, text):
    files.write_text(Path(path), text)
    forget_modules()


def forget_modules():
    for name in [name for name in sys.modules if name.startswith("my_")]:
        del sys.modules[name]
    importlib.invalidate_caches()
