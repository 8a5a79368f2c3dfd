"""What a path's answers imply about the order of its integers, so that it is asked nothing that it has settled.

Code that walks a tree would otherwise follow impossible answers without end.
"""

import math
from collections import defaultdict

CONSTANT = ""
Sum = dict[str, int]  # each variable's coefficient, and the constant term


def combine(one: Sum, other: Sum, factor: int) -> Sum:
    total = {name: one.get(name, 0) + factor * other.get(name, 0) for name in one.keys() | other.keys()}
    return {name: value for name, value in total.items() if value}


def negation(at_most_zero: Sum) -> Sum:
    return combine({CONSTANT: 1}, at_most_zero, -1)


def _as_difference(at_most_zero: Sum) -> tuple[str, str, int] | None:
    """As `x - y <= bound`, where CONSTANT stands for zero."""
    names = {factor: name for name, factor in at_most_zero.items() if name != CONSTANT}
    if len(names) != len(at_most_zero.keys() - {CONSTANT}) or not names.keys() <= {1, -1}:
        return None
    return names.get(1, CONSTANT), names.get(-1, CONSTANT), -at_most_zero.get(CONSTANT, 0)


class Orderings:
    def __init__(self) -> None:
        # The tightest known bound on x - y.
        self.bounds: defaultdict[str, dict[str, int]] = defaultdict(dict)

    def implies(self, at_most_zero: Sum) -> bool:
        if (difference := _as_difference(at_most_zero)) is None:
            return False
        x, y, bound = difference
        return (0 if x == y else self.bounds[x].get(y, math.inf)) <= bound

    def learn(self, at_most_zero: Sum) -> None:
        if (difference := _as_difference(at_most_zero)) is None:
            return
        x, y, bound = difference
        above = {name: known[x] for name, known in self.bounds.items() if x in known} | {x: 0}
        below = self.bounds[y] | {y: 0}
        for upper, before in above.items():
            known = self.bounds[upper]
            for lower, after in below.items():
                if before + bound + after < known.get(lower, math.inf):
                    known[lower] = before + bound + after
