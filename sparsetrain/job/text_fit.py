"""Trying a model on the texts that ask the most of it, so that none stops it in mid-training."""

from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from sparsetrain import models
from sparsetrain.data.batches import inputs_and_targets
from sparsetrain.data.dataset import Dataset
from sparsetrain.errors import UsageError, refuse_in_new_runs
from sparsetrain.sparsity.layers.examples import run_example
from sparsetrain.sparsity.masking.preservation import preserved_generators

Inputs = Tensor | Mapping[str, Any]
"""Tokens as (texts, length), or a mapping that has them under `input_ids`."""
_BATCH_SIZE = 256


def check_takes_labels(target: object, data: Dataset) -> None:
    """Refuse our language model for labelled texts, whose classes would become its vocabulary."""
    has_labels = data.task in ("classification", "regression")
    if target is models.gpt and data.test.input_kind == "sentences" and has_labels:
        raise UsageError(
            "model=gpt predicts the next token, and this data has a label for each text. Use "
            "model=hf to learn the labels, or data=text to train a language model."
        )


def check_texts_fit(model: object, data: Dataset) -> None:
    """Refuse data with a text that is too long for the model, or a token that it lacks.

    A model that takes none of the texts, for another reason, is left to `check_fit`.
    """
    if data.test.input_kind not in ("tokens", "sentences") or not isinstance(model, nn.Module):
        return
    with preserved_generators(), torch.no_grad():
        if not (candidates := list(_extreme_texts(data))):
            return
        model.eval()
        _check_vocabulary(model, max(candidates, key=lambda text: int(_tokens_of(text).max())))
        longest = max(candidates, key=lambda text: (_mask_of(text).numel(), int(_lengths(text))))
        if not _takes(model, longest):
            _explain_length(model, longest)
        _check_keeps_its_attention(model, _tokens_of(longest).shape[1])


def _check_keeps_its_attention(model: nn.Module, length: int) -> None:
    """BigBird leaves block-sparse attention for good once it has seen one short batch."""
    config: Any = getattr(model, "config", None)
    if getattr(config, "attention_type", None) != "block_sparse":
        return
    if length > (short := (5 + 2 * config.num_random_blocks) * config.block_size):
        refuse_in_new_runs(
            f"This model changes from block-sparse to full attention at its first batch of up to "
            f"{short:,} tokens, so its scores on longer texts would not be those of the saved "
            f"model. Set 'model.options={{attention_type:original_full}}', or data.length={short}."
        )


def _extreme_texts(data: Dataset) -> Iterator[Inputs]:
    """From each batch, the longest text, and the one with the highest token."""
    for split in data.splits().values():
        for batch in split.batches(split.evaluation_order().split(_BATCH_SIZE)):
            inputs = inputs_and_targets(batch)[0]
            tokens = inputs.get("input_ids") if isinstance(inputs, Mapping) else inputs
            if not isinstance(tokens, Tensor) or tokens.dim() != 2:
                return
            lengths = _lengths(inputs)
            rows = (lengths.argmax(), tokens.amax(1).argmax())
            yield from (_one_text(inputs, int(row)) for row in rows)


def _check_vocabulary(model: nn.Module, text: Inputs) -> None:
    tokens = _tokens_of(text)[0]
    short, common = (_one_text(text, 0, [int(tokens.argmax()), _end_of(text)]) for _ in range(2))
    _tokens_of(common).clamp_(max=3)
    if not _takes(model, short) and _takes(model, common):
        raise UsageError(
            f"The data has the token {int(tokens.max()):,}, which is beyond the model's "
            "vocabulary. Use the model's own tokenizer, which data.tokenizer names."
        )


def _explain_length(model: nn.Module, text: Inputs) -> None:
    """Raise, if the model takes the start of a text on which it has failed."""
    if isinstance(text, Mapping) and "token_type_ids" in text:
        without_types = {key: value for key, value in text.items() if key != "token_type_ids"}
        if _takes(model, without_types):
            raise UsageError(
                "The tokenizer gives token types for pairs, and the model takes none. Use the "
                "model's own tokenizer, which data.tokenizer names."
            )
    length = _tokens_of(text).shape[1]

    def fails_at(count: int) -> bool:
        return not _takes(model, _one_text(text, 0, [*range(count - 1), _end_of(text)]))

    # A config's count of positions may include some that no token can have, as RoBERTa's does.
    if most := bisect_left(range(1, length), True, key=fails_at):
        raise UsageError(
            f"The data has a text of {length:,} tokens, and the model has positions for only "
            f"{most:,}. Cut the texts off there, as data.length={most} does."
        )


def _takes(model: nn.Module, inputs: Inputs) -> bool:
    try:
        run_example(model, inputs)
    except MemoryError:
        raise
    except Exception:  # A model of the user's can raise anything.
        return False
    return True


def _tokens_of(inputs: Inputs) -> Tensor:
    return inputs if isinstance(inputs, Tensor) else inputs["input_ids"]


def _mask_of(inputs: Inputs) -> Tensor:
    """Which of the tokens are no padding."""
    mask = inputs.get("attention_mask") if isinstance(inputs, Mapping) else None
    if isinstance(mask, Tensor) and mask.shape == _tokens_of(inputs).shape:
        return mask.bool()
    return torch.ones_like(_tokens_of(inputs), dtype=torch.bool)


def _lengths(inputs: Inputs) -> Tensor:
    return _mask_of(inputs).sum(1)


def _end_of(text: Inputs) -> int:
    """The place of a text's last token, which a shortened text must keep for BART and T5."""
    return int(_mask_of(text)[0].cumsum(0).argmax())


def _one_text(inputs: Inputs, row: int, places: Sequence[int] | None = None) -> Inputs:
    """Copy one text of a batch to the CPU, as a batch of its own: whole, or only these tokens."""
    shape = _tokens_of(inputs).shape

    def cut(value: Any) -> Any:
        if not isinstance(value, Tensor) or value.shape[:1] != shape[:1]:
            return value
        own = value[[row]].cpu()
        return own[:, list(places)] if places is not None and value.shape == shape else own

    if isinstance(inputs, Tensor):
        tokens: Tensor = cut(inputs)
        return tokens
    return {key: cut(value) for key, value in inputs.items()}
