"""Hashes by which a window of text is recognised, wherever the text was cut or reordered.

Runs store the digests that follow from these, so they must never change.
"""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from sparsetrain.data.digests import Array, row_digests
from sparsetrain.data.texts.token_files import release_pages

#: A passage of this many characters, or tokens of a larger vocabulary, seldom recurs by chance.
_PASSAGE_CHARACTERS, _PASSAGE_TOKENS = 64, 32
#: Nor does a whole line with this many letters and digits. Headings and speakers' names have fewer.
_LETTERS_OF_A_LINE = 20
_MULTIPLIER = 0x9E3779B97F4A7C15
_SIGN = np.int64(-(2**63))
_TOKENS_AT_ONCE = 2**17


def window_digests(
    tokens: Array, width: int, count: int, vocabulary: int, spell: Callable[[int], str]
) -> Tensor:
    """Digest the first `count` windows of `width` tokens, a few windows at a time."""
    passage = _PASSAGE_CHARACTERS if vocabulary <= 256 else _PASSAGE_TOKENS
    ends_line, letters = np.zeros(vocabulary, bool), np.full(vocabulary, -1, np.int32)
    digests, step = torch.empty(count, dtype=torch.long), max(_TOKENS_AT_ONCE // width, 1)
    for first in range(0, count, step):
        start, stop = first * width, min(first + step, count) * width
        # A hash depends on nothing further than a passage away, so these margins make it exact.
        before = min(start, 2 * passage)
        ids = tokens[start - before : stop + 2 * passage].astype(np.int64)
        release_pages(tokens)
        for token in np.unique(ids[letters[ids] < 0]).tolist():
            spelt = spell(token)
            ends_line[token], letters[token] = "\n" in spelt, sum(map(str.isalnum, spelt))
        hashes = _passage_hashes(ids, passage, ends_line, letters)[before : before + stop - start]
        digests[first : first + step] = row_digests(hashes.view(-1, width).amin(1, keepdim=True))
    return digests


def _passage_hashes(ids: Array, passage: int, ends_line: Array, letters: Array) -> Tensor:
    """Hash the passage that starts at each token, or the token's whole line if that is shorter.

    A window's digest follows from the least of its hashes, as in MinHash. A hash of the whole
    window would recognise it only if the text were cut in just the same places again. The least one
    is often shared by windows that merely overlap, whatever their lengths. Hashes that depend on
    one line alone are negative, so that they come first: they survive a shuffle of the lines.
    """
    starts = np.append(0, ends_line[ids].nonzero()[0] + 1)
    lengths = np.diff(starts, append=len(ids) + 1) - 1  # Without the token that ends the line.
    line_letters = np.add.reduceat(np.append(letters[ids], np.int32(0)), starts)

    values = np.pad(ids + 1, (0, passage)).view(np.uint64)
    hashes = values[:-1]
    for doubling in range(passage.bit_length() - 1):
        half = 2**doubling
        hashes = (hashes[:-half] * np.uint64(pow(_MULTIPLIER, half, 2**64))) + hashes[half:]

    is_short = (lengths < passage) & (line_letters >= _LETTERS_OF_A_LINE)
    short_starts, short_lengths = starts[is_short], lengths[is_short]
    of_lines = np.zeros(len(short_starts), np.uint64)
    for offset in range(passage):
        longer = of_lines * np.uint64(_MULTIPLIER) + values[short_starts + offset]
        of_lines = np.where(offset < short_lengths, longer, of_lines)

    # Each line begins with the tokens whose hash lies within it, and then come the others.
    within = np.where(is_short, lengths, (lengths - passage + 1).clip(0))
    runs = np.stack([within, lengths + 1 - within], 1).ravel()
    is_within = np.tile([True, False], len(starts)).repeat(runs)[:-1]
    hashes[is_within & is_short.repeat(lengths + 1)[:-1]] = of_lines.repeat(short_lengths)
    mixed = ((hashes * np.uint64(_MULTIPLIER)) >> np.uint64(1)).view(np.int64)
    mixed[is_within] |= _SIGN
    return torch.from_numpy(mixed)
