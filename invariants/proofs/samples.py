"""Inputs on which code is really run: to confirm its lifted form, or in its place."""

import itertools
import math
import random
from collections.abc import Iterator, Sequence

from .evidence import Inputs
from .symbols import Variables

LARGEST = 1 << 20  # of a pool, a window or a key that is really built
_LARGE = (129, 4096, 200_000)
_MOST_LISTED = 20_000


def is_number(values: Sequence[object]) -> bool:
    return type(values[0]) is int


def combinations(**choices: Sequence[object]) -> list[Inputs]:
    return [dict(zip(choices, values, strict=True)) for values in itertools.product(*choices.values())]


def listed(variables: Variables) -> list[Inputs]:
    return combinations(**variables) if math.prod(map(len, variables.values())) <= _MOST_LISTED else []


def scattered(variables: Variables, constants: Sequence[int]) -> Iterator[Inputs]:
    """Without end, and always the same. Faults sit at large values, and beside the code's constants and each other."""
    chance = random.Random(0)
    notable = [*_LARGE, *(each for each in constants if 2 < abs(each) < LARGEST - len(variables))]
    while True:
        point = {name: chance.choice(values) for name, values in variables.items()}
        pool = chance.sample(notable, 2)
        for name, values in variables.items():
            if is_number(values) and chance.random() < 0.6:
                point[name] = chance.choice(pool) + chance.choice((-1, 0, 0, 1))
        yield point
