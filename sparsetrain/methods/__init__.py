"""The named methods. Each is a short composition of the parts in `sparsetrain.parts`.

Arguments that several share:

- `sparsity`: the fraction of the masked tensors' entries that is pruned in the end.
- `budget`: `"global"`, `"uniform"`, `"er"`, `"erk"`, `"owl"`, `"flops"`, an import path, or a
  mapping from globs to sparsities.
- `pattern`: `"unstructured"`, `"2:4"`, `"block4x4"`, `"fan_in"`, `"channel"`,
  `"transposable"`, or an import path.
- `score`, `grow`: a score's name, its import path, or the function itself.
- `at`, `start`, `end`, `interval`: steps (`500`), epochs (`"2ep"`) or a share of the run
  (`"75%"`). `interval=None` is 100 steps, or fewer in a run too short for 20 updates.
- `init`: `"sparse_fan_in"` or `"signed_constant"` redraws the masked weights.
- `seed_moments`: keeps Adam from overshooting on revived weights.
- `supar`: scales each layer's initial weights and Adam's steps by its density.
"""

from sparsetrain.methods.dynamic import (
    acdc,
    gmp,
    granet,
    mest,
    rigl,
    set,
    slimming,
    snfs,
    srigl,
    static,
)
from sparsetrain.methods.latent import (
    dpf,
    edge_popup,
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
    sparsegpt,
    synflow,
    wanda,
)

#: `method=str` has the name of its paper.
str = soft_threshold

__all__ = [
    "acdc",
    "dense",
    "dpf",
    "edge_popup",
    "fixed",
    "gmp",
    "granet",
    "grasp",
    "lamp",
    "magnitude",
    "mest",
    "movement",
    "obd",
    "random",
    "rigl",
    "set",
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
