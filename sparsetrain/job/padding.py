"""Making a decoder that classifies texts agree with their padding.

It reads a text at the last token that is not its `pad_token_id`, and ignores the attention mask.
"""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from sparsetrain import models
from sparsetrain.data.batches import inputs_and_targets
from sparsetrain.data.dataset import Dataset, Split
from sparsetrain.data.texts.sentences import SentenceSplit
from sparsetrain.models.hf_models import finds_end_by_padding, usual_padding
from sparsetrain.models.hf_options import config_of

_BATCH_SIZE = 256


def with_agreed_padding(
    architecture: "partial[nn.Module]", data: Dataset
) -> tuple[Dataset, dict[str, int]]:
    """The data, and what the run's inputs gain if the model must be told of its padding.

    Either way, a text gets the outputs that the checkpoint gives it alone.
    """
    keywords = architecture.keywords
    if architecture.func is not models.hf or data.test.input_kind != "sentences":
        return data, {}
    classifies = (keywords.get("auto_class") or "Classification").endswith("Classification")
    config = config_of(keywords["name"], options := keywords.get("options") or {})
    if not (classifies and finds_end_by_padding(config)):
        return data, {}
    paddings, endings = _paddings_and_endings(data)
    own, text_config = usual_padding(config), config.get_text_config()
    if not paddings and own is None:  # The model takes no batch until it has been told of one.
        paddings = {min(set(range(len(endings) + 1)) - endings)}
    if len(paddings) != 1 or (padding := paddings.pop()) == own:
        return data, {}
    vocabulary = range(text_config.vocab_size)
    has_own = text_config.pad_token_id is not None and own in vocabulary
    must_keep_own = "pad_token_id" in options or endings & {own, padding}
    if own is not None and has_own and (must_keep_own or padding not in vocabulary):
        return data.each_split(partial(_padded_with, own)), {}
    return data, {"padding": padding}


def _paddings_and_endings(data: Dataset) -> tuple[set[int], set[int]]:
    """The tokens that batches are padded with on the right, and those that texts end in."""
    paddings: set[int] = set()
    endings: set[int] = set()
    for split in data.splits().values():
        for batch in split.batches(torch.arange(len(split)).split(_BATCH_SIZE)):
            inputs: Any = inputs_and_targets(batch)[0]
            mask = inputs.get("attention_mask") if isinstance(inputs, Mapping) else None
            if not isinstance(mask, Tensor):
                return set(), set()
            tokens, ends = inputs["input_ids"], mask.long().cumsum(1).argmax(1, keepdim=True)
            paddings.update(tokens[:, -1][mask[:, -1] == 0].tolist())
            endings.update(tokens.gather(1, ends).flatten().tolist())
    return paddings, endings


def _padded_with(token: int, split: Split) -> Split:
    """A user's own split stays as it is, and the probe of its padding then refuses it."""
    if not isinstance(split, SentenceSplit):
        return split
    is_padding = torch.arange(split.tokens.shape[1]) >= split.lengths[:, None]
    return replace(split, tokens=split.tokens.masked_fill(is_padding, token))
