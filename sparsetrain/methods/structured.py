"""Methods that make a trained model narrower or shallower, by what it does on calibration data."""

from sparsetrain.sparsity.parts.flap import Flap
from sparsetrain.sparsity.parts.method import Method
from sparsetrain.sparsity.parts.patterns import Pattern
from sparsetrain.sparsity.parts.shortgpt import ShortGPT


def flap(sparsity: float, *, pattern: str | Pattern = "channel", refit: bool = True) -> Method:
    """Prune the channels or heads whose outputs vary least, and make up for them (FLAP).

    A channel's score is its variance on `calibration=` in `st.sparsify`, times the squared length
    of the columns that read it. A head's is the sum of its channels'. Each group loses the same
    share, and a removed channel's mean moves into its readers' biases.

    A linear reader without a bias gets one, which does not train. In a model of transformers it
    does so only if the config has `mlp_bias` or `attention_bias` to say so. Otherwise the kept
    weights make up for the mean.

    Args:
        sparsity: The share of each group's units to prune.
        pattern: `"channel"`, `"head"`, `"channel+head"`, or one such as `"channel8"`.
        refit: Whether the readers' kept weights also take over what the kept channels can predict
            of the removed ones, by least squares.

    Differences from the paper:
        The authors rank the units of the whole model together, and have no refit.

    Reference:
        An et al. 2024, [Fluctuation-based Adaptive Structured Pruning for Large Language
        Models](https://arxiv.org/abs/2312.11983)

    Examples:
        >>> model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 1))
        >>> model[0].weight.data[1] = 0  # The second channel is a constant.
        >>> batch = torch.randn(8, 2)
        >>> before = model(batch)
        >>> sparsifier = st.sparsify(model, None, st.methods.flap(0.5), calibration=[batch])
        >>> sparsifier.masks["1.weight"].tolist(), torch.allclose(model(batch), before, atol=1e-6)
        ([[True, False]], True)
    """
    return Method(Flap(sparsity, pattern, refit))


def shortgpt(sparsity: float) -> Method:
    """Drop the blocks that change their input least (ShortGPT).

    A block's influence is 1 minus the mean, over the tokens of `calibration=` in `st.sparsify`, of
    the cosine between its input and its output. Those with the least have all their parameters
    masked, so that they return their input, and `deploy.shrink` deletes them. Blocks that would
    not return it, such as BERT's, cannot be dropped. Every list of blocks keeps at least one.

    Args:
        sparsity: The share of the blocks to drop, which is rounded to a whole number of them.

    Reference:
        Men et al. 2024, [ShortGPT](https://arxiv.org/abs/2403.03853)

    Examples:
        >>> blocks = [nn.TransformerEncoderLayer(8, 2, 16, norm_first=True) for _ in range(4)]
        >>> model, batch = nn.Sequential(*blocks), torch.randn(5, 2, 8)
        >>> sparsifier = st.sparsify(model, None, st.methods.shortgpt(0.25), calibration=[batch])
        >>> sparsifier.report().sparsity
        0.25
    """
    return Method(ShortGPT(sparsity))
