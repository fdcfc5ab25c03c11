"""The named methods. Each is a short composition of the parts in `sparsetrain.parts`.

Calling one changes no model. It returns a `Method`, which `st.sparsify` applies. These arguments
mean the same wherever they appear:

- `sparsity` is the fraction of the masked tensors' entries that is pruned in the end.
- `budget` says how many weights each layer keeps. It is `"global"` (one ranking over all layers),
  `"uniform"`, `"er"`, `"erk"`, `"owl"`, `"flops"`, a mapping from globs to sparsities, an import
  path, or a `Budget`. None is `"global"`, or `"uniform"` for channels and heads.
- `pattern` is the shape that masks must have. It is `"unstructured"`, N:M such as `"2:4"`, a block
  such as `"block4x4"`, `"fan_in"`, `"transposable"`, `"rows"`, an import path, or a `Pattern`.
  `"channel"`, `"head"` and `"channel+head"` prune whole units, and `sparsity` is then their share.
- `score` and `grow` rank the weights. Each is a score's name, its import path, or the function
  itself.
- `at`, `start`, `end` and `interval` are in steps (`500`), epochs (`"2ep"`) or a share of the run
  (`"75%"`). Shares need `total_steps=` in `st.sparsify`, and epochs need `steps_per_epoch=`.
  `interval=None` is 100 steps, or fewer in a run too short for 20 updates. `"auto"`, for the
  methods whose updates cost a dense gradient, shrinks only while those add at most 5% to the FLOPs.
  For `rigl` that is down to 27 steps at 80% sparsity and 60 at 90%. A run too short even for that
  gets one update, half way to `end`.
- `init` redraws the weights once the first masks are known. `"sparse_fan_in"` gives each unit the
  variance 2 / its kept inputs, and `"signed_constant"` is ±√(2 / the dense fan-in).
- `supar` ([Dey et al. 2024](https://arxiv.org/abs/2405.15743)) divides each layer's initial weights
  by the root of its density, and its learning rate by the density. It is for Adam and for training
  from scratch, and its derivation assumes a static random mask. μP's rules for width are left out.
- `seed_moments` starts a revived weight's second moment from its first gradient, or from its
  layer's mean if that is larger. Without it, Adam's bias correction misses that weight, which takes
  steps of up to 6.5 times the learning rate, or 1.1 times if β₂ is 0.95.
"""

from sparsetrain.methods.calibrated import ria, sparsegpt, wanda
from sparsetrain.methods.dynamic import granet, mest, rigl, set, snfs, srigl, static
from sparsetrain.methods.gradual import acdc, gmp, slimming
from sparsetrain.methods.latent import (
    dpf,
    edge_popup,
    maskllm,
    movement,
    soft_threshold,
    srste,
    sste,
    topkast,
    variational_dropout,
)
from sparsetrain.methods.one_shot import (
    dense,
    fixed,
    grasp,
    lamp,
    magnitude,
    obd,
    random,
    small_dense,
    snip,
    synflow,
)
from sparsetrain.methods.structured import flap, shortgpt

#: The paper calls it STR, so `method=str` on the command line is `st.methods.str` in Python.
str = soft_threshold

__all__ = [
    "acdc",
    "dense",
    "dpf",
    "edge_popup",
    "fixed",
    "flap",
    "gmp",
    "granet",
    "grasp",
    "lamp",
    "magnitude",
    "maskllm",
    "mest",
    "movement",
    "obd",
    "random",
    "ria",
    "rigl",
    "set",
    "shortgpt",
    "slimming",
    "small_dense",
    "snfs",
    "snip",
    "soft_threshold",
    "sparsegpt",
    "srigl",
    "srste",
    "sste",
    "static",
    "synflow",
    "topkast",
    "variational_dropout",
    "wanda",
]
