"""Predicting each token from those before it."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from sparsetrain.base.measures import LOSS, Measure
from sparsetrain.data.batches import inputs_and_targets
from sparsetrain.data.dataset import Batch
from sparsetrain.errors import UsageError
from sparsetrain.tasks.protocol import Sums
from sparsetrain.tasks.supervised import Supervised, shape_of

#: The target of a position that has nothing to predict, as in PyTorch and transformers.
IGNORED = -100


class CausalLM(Supervised):
    """Predict each token from those before it, by cross-entropy.

    The loss is summed over the tokens that are predicted. The measures are `perplexity`, which is
    the exponential of the mean loss, then `loss` and `token_accuracy`. A batch takes one of three
    forms.

    - A tensor of tokens. A window of L tokens has L − 1 predictions.
    - A mapping as transformers has it: `input_ids`, and perhaps `attention_mask` and `labels`.
      Padding, and positions with the label −100, are not predicted.
    - A pair of tokens and the tokens that follow each of them.

    Args:
        data: The dataset. Its `classes` is the size of the vocabulary.

    Examples:
        >>> from sparsetrain import data, models, tasks
        >>> task = tasks.CausalLM(data.tiny_shakespeare(length=16))
        >>> batch = next(task.data.test.batches([torch.arange(4)]))
        >>> task.count(batch)
        60
        >>> mean_loss = task.loss(models.gpt(), batch) / task.count(batch)
        >>> round(mean_loss.item())  # An untrained model is near log(65).
        4
    """

    measures = (
        Measure("perplexity", format=".2f", higher_is_better=False),
        LOSS,
        Measure("token_accuracy", "next-token accuracy", ".2%"),
    )
    unit = "tokens"

    def count(self, batch: Batch) -> int:
        # Plain windows are counted from their shape, so that the host need not wait for the device.
        if isinstance(batch, Tensor) and batch.dim() == 2:
            return len(batch) * (batch.shape[1] - 1)
        return int(self.labelled(batch).count_nonzero())

    def labelled(self, batch: Batch) -> Tensor:
        """Which of the model's output positions have a token to predict."""
        _, targets = self.unpacked(batch)
        has_target: Tensor = targets != IGNORED
        return has_target

    def unpacked(self, batch: Batch) -> tuple[Any, Any]:
        """Return the model's inputs, and for each position the next token or `IGNORED`."""
        inputs, targets = inputs_and_targets(batch)
        tokens: Any = inputs.get("input_ids") if isinstance(inputs, Mapping) else inputs
        is_tokens = isinstance(tokens, Tensor) and not tokens.is_floating_point()
        if (
            not is_tokens
            or tokens.dim() != 2
            or getattr(targets, "shape", tokens.shape) != tokens.shape
        ):
            raise UsageError(
                "task=causal_lm needs sequences of tokens with no other label, such as data=text."
            )
        if targets is not None and not isinstance(batch, Mapping):
            return inputs, targets
        following = (tokens if targets is None else targets)[:, 1:]
        if isinstance(inputs, Mapping) and "attention_mask" in inputs:
            is_real = inputs["attention_mask"].bool()
            following = torch.where(is_real[:, 1:] & is_real[:, :-1], following, IGNORED)
        return inputs, functional.pad(following, (0, 1), value=IGNORED)

    def summed_loss(self, outputs: Any, targets: Tensor) -> Tensor:
        fits = isinstance(outputs, Tensor) and outputs.shape[:-1] == targets.shape
        if not fits or outputs.shape[-1] < self.data.classes:
            raise UsageError(
                f"task=causal_lm needs {self.data.classes:,} logits for each token, but for tokens "
                f"of {shape_of(targets)} the model returns {shape_of(outputs)}. Use a language "
                "model, such as model=gpt, with this data's vocabulary."
            )
        return functional.cross_entropy(outputs.flatten(0, 1), targets.flatten(), reduction="sum")

    def sums(self, outputs: Any, targets: Tensor) -> Mapping[str, Tensor | float]:
        loss = self.summed_loss(outputs, targets)
        return {"loss": loss, "right": (outputs.argmax(-1) == targets).sum()}

    def scores(self, sums: Sums) -> Mapping[str, Any]:
        loss = sums["loss"] / sums["count"]
        return {
            "loss": loss,
            "perplexity": loss.exp(),
            "token_accuracy": sums["right"] / sums["count"],
            "tokens": int(sums["count"]),
        }
