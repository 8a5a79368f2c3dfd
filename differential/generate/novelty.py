"""Cases for a policy or strategy that only the target knows: ordinary ones, with that choice put in."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence

from msgspec.structs import replace

from radixspec.differential.formats.case import Case, make_case
from radixspec.differential.formats.config import EVICTION
from radixspec.differential.formats.operations import Generate, Key, Op, Settle

from .gate import Names, generated

CASES_PER_CHOICE = {"directed": 40, "served": 10}
_FIRST_NUMBER = 1 << 30  # beyond the gate's own
_MOST_DRAWS = 400


def with_choice(case: Case, flag: str, value: str) -> Case | None:
    """None if the flag would have no say in this case."""
    config = case.config
    if flag == EVICTION and not case.launch:
        return make_case(replace(config, policy=value), *case.ops)
    needs = {"hicache_storage": config.storage, "hicache": config.write_policy, "mamba": config.mamba}
    if not case.launch or not all(is_met for word, is_met in needs.items() if flag.startswith(word)):
        return None
    flags, crowd = replace(case.launch.flags, **{flag: value}), []
    if flag == "schedule_policy" and flags.enable_priority_scheduling:
        return None
    if flag == "retraction_policy":  # few ordinary cases retract
        flags, crowd = replace(flags, schedule_conservativeness=0.01), _crowd(flags.max_total_tokens)
    return make_case(replace(case.launch, flags=flags), *crowd, *case.ops)


def _crowd(room: int) -> list[Op]:
    """Each answer fits alone, and no two together."""
    return [*(Generate(f"crowd{it}", Key((it,) * it), room * 3 // 5) for it in (1, 2)), Settle()]


def cases_for(choices: Mapping[str, Sequence[str]], seed: int, tiers: Names, drivers: Names) -> Iterator[Case]:
    for flag, driver in itertools.product(choices, drivers):
        for value in choices[flag]:
            drawn = (generated(_FIRST_NUMBER + number, seed, tiers, driver) for number in range(_MOST_DRAWS))
            yield from itertools.islice(
                filter(None, (with_choice(case, flag, value) for case in drawn)), CASES_PER_CHOICE[driver]
            )
