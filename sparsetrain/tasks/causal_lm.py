"""Predicting each token from those before it."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from sparsetrain.base.accelerators import widest_float
from sparsetrain.base.measures import LOSS, Measure
from sparsetrain.base.torch_internals.tensors import leaves_of, map_leaves
from sparsetrain.data.batches import inputs_and_targets
from sparsetrain.data.dataset import Batch
from sparsetrain.errors import UsageError
from sparsetrain.tasks.protocol import Evaluator, Sums
from sparsetrain.tasks.supervised import Supervised, call, logits_of, shape_of

#: The target of a position that has nothing to predict, as in PyTorch and transformers.
IGNORED = -100
#: The most tokens and logits of one pass without gradients. A window is never divided, though.
#: A CPU is at full speed with a small pass, and an accelerator needs a larger one.
_PASS_ON_CPU, _PASS_ON_ACCELERATOR = (1 << 11, 1 << 26), (1 << 16, 1 << 28)
#: The most logits that are widened to float32 and normalised at once.
_PIECE_ON_CPU, _PIECE_ON_ACCELERATOR = 1 << 21, 1 << 26


class CausalLM(Supervised):
    """Predict each token from those before it, by cross-entropy.

    The loss is summed over the tokens that are predicted. The measures are `perplexity`, which is
    the exponential of the mean loss, then `loss` and `token_accuracy`. A batch takes one of three
    forms.

    - A tensor of tokens. A window of L tokens has L − 1 predictions.
    - A mapping as transformers has it: `input_ids`, and perhaps `attention_mask` and `labels`.
      Padding, and positions with the label −100, are not predicted.
    - A pair of tokens and the tokens that follow each of them.

    An evaluation runs a few windows at a time, and logits are scored in pieces, so neither a large
    vocabulary nor a large batch takes much memory.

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

    def pieces(self, batch: Batch) -> list[Batch]:
        """Divide a batch's windows among passes that need little memory without gradients."""
        _, targets = self.unpacked(batch)
        tokens, logits = _PASS_ON_CPU if targets.is_cpu else _PASS_ON_ACCELERATOR
        size = max(min(tokens, logits // self.data.classes) // max(targets.shape[1], 1), 1)
        leaves = leaves_of(batch)
        # Anything but a tensor with a row for each window may not bear being divided.
        has_rows = all(isinstance(x, Tensor) and x.shape[:1] == targets.shape[:1] for x in leaves)
        if size >= len(targets) or not has_rows:
            return [batch]
        parts = (itemgetter(slice(start, start + size)) for start in range(0, len(targets), size))
        return [map_leaves(part, batch) for part in parts]

    def predicted(self, model: nn.Module, batch: Batch) -> tuple[Any, Any]:
        """The logits stay in the model's dtype, unless a subclass scores them."""
        if type(self) is not CausalLM:
            return super().predicted(model, batch)
        inputs, targets = self.unpacked(batch)
        output = call(model, inputs)
        return getattr(output, "logits", output), targets

    def evaluator(self) -> Evaluator:
        def sums(model: nn.Module, batch: Batch) -> Mapping[str, Tensor | float]:
            parts = [self.sums(*self.predicted(model, piece)) for piece in self.pieces(batch)]
            return {key: _total([part[key] for part in parts]) for key in parts[0]}

        return Evaluator(sums, self.scores)

    def summed_loss(self, outputs: Any, targets: Tensor) -> Tensor:
        self._check_logits(outputs, targets)
        logits, wanted = outputs.flatten(0, 1), targets.flatten()
        size = max(
            (_PIECE_ON_CPU if logits.is_cpu else _PIECE_ON_ACCELERATOR) // logits.shape[1], 1
        )
        is_cheap_to_keep = logits.requires_grad and logits.numel() <= _PIECE_ON_ACCELERATOR
        if size >= len(logits) or is_cheap_to_keep or torch.compiler.is_compiling():
            return _cross_entropy(logits, wanted)
        score: Callable[..., Tensor] = _cross_entropy
        if logits.requires_grad:  # The backward pass normalises each piece again.
            score = partial(checkpoint, score, use_reentrant=False, preserve_rng_state=False)
        return torch.stack(list(map(score, logits.split(size), wanted.split(size)))).sum()

    def sums(self, outputs: Any, targets: Tensor) -> Mapping[str, Tensor | float]:
        loss = self.summed_loss(outputs, targets)
        return {"loss": loss, "right": (outputs.argmax(-1) == targets).sum()}

    def _check_logits(self, outputs: Any, targets: Tensor) -> None:
        """A tokenizer may have tokens that the model lacks, as Gemma 3's has, if none occurs."""
        fits = isinstance(outputs, Tensor) and outputs.shape[:-1] == targets.shape
        count = outputs.shape[-1] if fits else 0
        if not fits or (count < self.data.classes and count < self._needed_logits):
            raise UsageError(
                f"task=causal_lm needs {self._needed_logits if fits else self.data.classes:,} "
                f"logits for each token, but for tokens of {shape_of(targets)} the model returns "
                f"{shape_of(outputs)}. Use a language model, such as model=gpt, with this data's "
                "vocabulary."
            )

    @cached_property
    def _needed_logits(self) -> int:
        """One more than the highest token that the data has as a target."""
        return 1 + max(
            int(self.unpacked(batch)[1].max())
            for split in self.data.splits().values()
            for batch in split.batches(split.evaluation_order().split(256))
        )

    def scores(self, sums: Sums) -> Mapping[str, Any]:
        loss = sums["loss"] / sums["count"]
        return {
            "loss": loss,
            "perplexity": loss.exp(),
            "token_accuracy": sums["right"] / sums["count"],
            "tokens": int(sums["count"]),
        }


def _cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    return functional.cross_entropy(logits_of(logits), targets, reduction="sum")


def _total(parts: Sequence[Any]) -> Any:
    if len(parts) == 1:
        return parts[0]
    stacked = torch.stack([torch.as_tensor(part) for part in parts])
    return stacked.to(widest_float(stacked.device)).sum(0)
