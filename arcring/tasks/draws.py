"""Random choices that are a function of a few numbers, the same under every version of Python and numpy."""

import hashlib
import random

import numpy as np
from numpy.typing import NDArray


def derive_seed(*parts: int | str) -> int:
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()) >> 1


class Draws:
    """A seeded random generator. It uses only `Random.random`, whose sequence Python promises to keep."""

    def __init__(self, *parts: int | str) -> None:
        self.uniform = random.Random(derive_seed(*parts)).random

    def below(self, count: int) -> int:
        return int(self.uniform() * count)

    def sample(self, population: int, count: int) -> list[int]:
        """`count` different numbers below `population`, in random order."""
        moved: dict[int, int] = {}
        chosen = []
        for place in range(count):
            other = place + self.below(population - place)
            chosen.append(moved.get(other, other))
            moved[other] = moved.get(place, place)
        return chosen


def permutation(count: int, *parts: int | str) -> NDArray[np.intp]:
    keys = hashlib.shake_128(repr(parts).encode()).digest(8 * count)
    return np.argsort(np.frombuffer(keys, "<u8"), kind="stable")
