"""Methods that prune a trained network once, by the inputs that its layers see."""

from typing import Literal

from sparsetrain.sparsity.calibration.input_scores import InputScore
from sparsetrain.sparsity.parts.budgets import BudgetLike
from sparsetrain.sparsity.parts.calibrated import SparseGPT, Wanda
from sparsetrain.sparsity.parts.calibrating import Blocks
from sparsetrain.sparsity.parts.method import Method
from sparsetrain.sparsity.parts.patterns import Pattern


def wanda(
    sparsity: float,
    budget: BudgetLike = "uniform",
    *,
    pattern: str | Pattern = "unstructured",
    blocks: Blocks = None,
    score: str | InputScore = "wanda",
    compare: Literal["output", "layer"] = "output",
) -> Method:
    """Prune a trained model once, by its weights and the size of their inputs (Wanda).

    Each output keeps its weights with the highest |weight| × norm of the input, measured on
    `calibration=` in `st.sparsify`. Kept weights do not change. The model is pruned block by block,
    so each block is measured on the outputs of the pruned blocks before it.

    Padding is left out. It is what an `attention_mask`, `decoder_attention_mask`,
    `encoder_attention_mask` or `key_padding_mask` marks, or the -100 that ends an encoder-decoder's
    labels. If a layer regroups the tokens, as experts and convolutions do, each example of a padded
    batch runs alone, which is slower.

    Args:
        sparsity: The fraction of the masked weights to prune.
        budget: How the kept weights are shared out among the layers. It cannot be `"global"`.
        pattern: `"unstructured"`, or N:M such as `"2:4"`.
        blocks: Globs of the modules that are calibrated together. By default they are found.
        score: What to rank by instead: a function `score(weight, inputs)`, or its import path. It
            gets a matrix of (outputs, inputs) and its `LayerInputs`. The highest are kept.
        compare: Whether weights compete within each `"output"`, or over the whole `"layer"`.

    Differences from the paper:
        Each layer meets its count exactly, where the authors round each row down.

    Reference:
        Sun et al. 2024, [A Simple and Effective Pruning Approach for Large Language
        Models](https://arxiv.org/abs/2306.11695)

    Examples:
        >>> model = nn.Linear(4, 1)
        >>> model.weight.data = torch.tensor([[1.0, -4.0, 2.0, 3.0]])
        >>> batches = [torch.tensor([[9.0, 0.1, 1.0, 1.0]])]
        >>> sparsifier = st.sparsify(model, None, st.methods.wanda(0.5), calibration=batches)
        >>> model.weight.tolist()
        [[1.0, 0.0, 0.0, 3.0]]
    """
    return Method(Wanda(sparsity, budget, pattern, blocks, score, compare))


def ria(
    sparsity: float,
    budget: BudgetLike = "uniform",
    *,
    pattern: str | Pattern = "unstructured",
    blocks: Blocks = None,
) -> Method:
    """Prune a trained model once, by relative importance and activations (RIA).

    A weight's score is its share of its row's magnitudes plus its share of its column's, times the
    square root of its input's norm. The whole layer is ranked together. All else is as in `wanda`.
    The paper's permutation of channels for N:M is not applied, since it changes the model's layout.

    Args:
        sparsity: The fraction of the masked weights to prune.
        budget: How the kept weights are shared out among the layers. It cannot be `"global"`.
        pattern: `"unstructured"`, or N:M such as `"2:4"`.
        blocks: Globs of the modules that are calibrated together. By default they are found.

    Reference:
        Zhang et al. 2024, [Plug-and-Play: An Efficient Post-training Pruning Method for Large
        Language Models](https://openreview.net/forum?id=Tr0lPx9woF)

    Examples:
        >>> model = nn.Linear(2, 2)
        >>> model.weight.data = torch.tensor([[9.0, 1.0], [8.0, 0.1]])
        >>> batches = [torch.tensor([[1.0, 4.0]])]
        >>> st.sparsify(model, None, st.methods.ria(0.75), calibration=batches).masks["weight"]
        tensor([[False,  True],
                [False, False]])
    """
    return wanda(sparsity, budget, pattern=pattern, blocks=blocks, score="ria", compare="layer")


def sparsegpt(
    sparsity: float,
    budget: BudgetLike = "uniform",
    *,
    pattern: str | Pattern = "unstructured",
    blocks: Blocks = None,
    damping: float = 0.01,
    block_size: int = 128,
    bits: int | None = None,
) -> Method:
    """Prune a trained model once, and refit the kept weights to make up for it (SparseGPT).

    Each layer is pruned one input column at a time, and the columns still to come are adjusted so
    that its outputs on `calibration=` in `st.sparsify` change as little as possible. As in `wanda`,
    the model is pruned block by block. Weights that were zero stay zero. In a lottery it needs
    `lr_rewind` or `finetune`, because rewinding the weights would discard its updates.

    Args:
        sparsity: The fraction of the masked weights to prune.
        budget: How the kept weights are shared out among the layers. It cannot be `"global"`.
        pattern: `"unstructured"`, or N:M such as `"2:4"`.
        blocks: Globs of the modules that are calibrated together. By default they are found.
        damping: What is added to the diagonal of each layer's Hessian, as a share of its mean.
        block_size: The number of columns for which masks are chosen at a time.
        bits: Round the kept weights too, to this many bits on a grid for each output. They keep
            their dtype. Some round to zero and still count as kept. Training leaves the grid.

    Differences from the paper:
        Counts are exact, where the authors' threshold removes a few more weights.

    Reference:
        Frantar and Alistarh 2023, [SparseGPT](https://arxiv.org/abs/2301.00774)

    Examples:
        >>> model = nn.Linear(2, 1)
        >>> model.weight.data = torch.tensor([[1.0, 20.0]])
        >>> batches = [torch.ones(8, 2)]  # The inputs are equal, so one can do the work of both.
        >>> sparsifier = st.sparsify(model, None, st.methods.sparsegpt(0.5), calibration=batches)
        >>> model.weight.round().tolist()
        [[0.0, 21.0]]
    """
    return Method(SparseGPT(sparsity, budget, pattern, blocks, damping, block_size, bits))
