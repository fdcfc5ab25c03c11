"""Random streams as pure functions of a seed and a label, so that no generator state is saved."""

import hashlib
import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


def derive_seed(seed: int, *stream: object) -> int:
    """Hash a seed and labels, such as `"order"` and an epoch, into a new seed of 63 bits."""
    digest = hashlib.blake2b(repr((seed, *stream)).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1


def seeded_generator(seed: int, *stream: object) -> torch.Generator:
    """A CPU generator, whose draws are the same on every device and rank."""
    return torch.Generator().manual_seed(derive_seed(seed, *stream))


def seed_every_library(seed: int) -> None:
    """Seed the CPU generators that a user's code may draw from: torch's, Python's and NumPy's."""
    torch.default_generator.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed % 2**32)


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Run a block under `seed_every_library`, and put those generators back afterwards."""
    python, numpy, own = random.getstate(), np.random.get_state(), torch.get_rng_state()
    seed_every_library(seed)
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
        torch.set_rng_state(own)
