"""What every device's sampler shares: the token to choose, and its random number."""

import hashlib
from typing import NamedTuple

from sordino.replicas.protocol.sampling_params import SamplingParams


class Draw(NamedTuple):
    sampling: SamplingParams
    position: int  # of the token to choose
    given: int = -1  # a prompt's token, whose logprobs alone are wanted


def uniform(seed: int, position: int) -> float:
    """Derive a number in (0, 1] from a seed and a position.

    It keeps no state, so recomputing or drafting a token draws the same number.
    """
    message = (seed % 2**64).to_bytes(8) + position.to_bytes(8)
    bits = int.from_bytes(hashlib.blake2b(message, digest_size=8).digest()) >> 11
    return (bits + 1) / 2**53
