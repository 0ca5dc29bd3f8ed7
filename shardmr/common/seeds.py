"""Seeds and random numbers that are the same in every process and every release."""

from typing import Any

import xxhash


def seed_of(*parts: object) -> int:
    """A 64-bit seed that stands for its parts, the same in every process."""
    return xxhash.xxh3_64_intdigest(repr(parts).encode())


def split_mix(state: Any) -> Any:
    """SplitMix64's hash of each number."""
    import numpy as np

    state = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    state = (state ^ (state >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return state ^ (state >> np.uint64(31))
