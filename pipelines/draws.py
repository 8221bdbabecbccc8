"""Random numbers without state: each one is a hash of what it is drawn for.

Changing these functions changes every job's batches, and so breaks every run that resumes.
"""

import zlib
from dataclasses import dataclass

import numpy as np

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_SHIFTS = tuple(map(np.uint64, (30, 27, 31)))
_FACTORS = tuple(map(np.uint64, (0xBF58476D1CE4E5B9, 0x94D049BB133111EB)))


def mix(*parts: int | str | np.ndarray) -> np.ndarray:
    """Hashes integers, names and integer arrays, which broadcast, to 64 uniform bits each."""
    state = np.zeros(1, np.uint64)
    for part in parts:
        state = _absorb(state, part)
    return state


def _absorb(state: np.ndarray, part: int | str | np.ndarray) -> np.ndarray:
    """One round of SplitMix64."""
    if isinstance(part, str):
        bits = state + np.uint64((zlib.crc32(part.encode()) + 1) * int(_GOLDEN) % 2**64)
    else:
        bits = state + (np.atleast_1d(part).astype(np.uint64) + 1) * _GOLDEN
    bits ^= bits >> _SHIFTS[0]
    bits *= _FACTORS[0]
    bits ^= bits >> _SHIFTS[1]
    bits *= _FACTORS[1]
    bits ^= bits >> _SHIFTS[2]
    return bits


def to_uniform(bits: np.ndarray) -> np.ndarray:
    """Floats in [0, 1)."""
    return (bits >> np.uint64(11)).view(np.int64) * 2.0**-53


@dataclass(frozen=True)
class Draws:
    """The randomness of some examples, which does not depend on what shares their batch."""

    keys: np.ndarray  # [examples], a hash of (seed, source, epoch, example)

    def per_example(self, purpose: str) -> np.ndarray:
        """A float in [0, 1) for each example."""
        return to_uniform(_absorb(self.keys, purpose))

    def per_token(self, purpose: str, rows: np.ndarray, positions: np.ndarray) -> np.ndarray:
        """A float in [0, 1) for each of the `positions`, in the examples `rows`."""
        return to_uniform(_absorb(_absorb(self.keys, purpose)[rows], positions))
