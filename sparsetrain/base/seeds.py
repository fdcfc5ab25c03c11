"""Random streams as pure functions of a seed and a label, so that no generator state is saved."""

import hashlib
import random
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import numpy as np
import torch

from sparsetrain.base import accelerators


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
def seeded(seed: int, device: torch.device | None = None) -> Iterator[None]:
    """Run a block under `seed_every_library`, and put those generators back afterwards.

    The same is done for the generator of `device`, if one is given.
    """
    with ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        stack.callback(torch.set_rng_state, torch.get_rng_state())
        seed_every_library(seed)
        if device is not None and device.type != "cpu":
            accelerators.restore_generators_on_leaving(stack)
            accelerators.seed(device, seed)
        yield
