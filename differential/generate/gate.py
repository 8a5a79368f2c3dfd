"""The gate's cases: a fixed number of generated ones for each driver, then those distilled from long campaigns."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from pathlib import Path
from random import Random

import msgspec

from radixspec.differential.formats.case import DEPLOYED, Case
from radixspec.differential.formats.config import DRIVERS, TIERS

from .deployments import DEPLOYMENTS
from .generator import generate
from .shapes import deeper_than_a_stack
from .tours import tours
from .traffic import generate_served

GENERATED = 640
SERVED_EVERY = 16  # a served case costs as much as several directed ones
SERVED_EVERY_FRESH = 6
DEPLOYED_EVERY_FRESH = 12 * SERVED_EVERY_FRESH
DISTILLED = Path(__file__).parents[1] / "data" / "distilled.jsonl"
SEEDS_PER_RUN = 1 << 32  # so that runs with different seeds share no case
Names = tuple[str, ...]


def in_scope(case: Case, tiers: Sequence[str], drivers: Sequence[str] = DRIVERS) -> bool:
    is_in_tiers = case.config.tier in tiers and (tuple(tiers) != ("device",) or not case.config.hashes_pages)
    return is_in_tiers and case.driver in drivers


def generated(number: int, seed: int, tiers: Names, lane: str = "directed", deployments: Names = DEPLOYMENTS) -> Case:
    own = seed * SEEDS_PER_RUN + number
    if lane == DEPLOYED:
        return generate_served(own, tiers, Random(f"deployment {own}").choice(deployments))
    return (generate_served if lane == "served" else generate)(own, tiers)


@cache
def generated_cases(seed: int, tiers: Names, drivers: Names = DRIVERS) -> list[Case]:
    """Fewer tiers or drivers only leave cases out, so what was accepted for all holds for some."""
    numbers = ((number, driver) for number in range(GENERATED) for driver in DRIVERS[: 2 - bool(number % SERVED_EVERY)])
    cases = (generated(number, seed, TIERS, driver) for number, driver in numbers if driver in drivers)
    return [case for case in cases if in_scope(case, tiers)]


def distilled_cases(tiers: Names, drivers: Names = DRIVERS) -> list[Case]:
    cases = msgspec.json.Decoder(Case).decode_lines(DISTILLED.read_bytes())
    return [case for case in (*cases, deeper_than_a_stack(), *tours()) if in_scope(case, tiers, drivers)]


@cache
def gate_cases(seed: int, tiers: Names, drivers: Names = DRIVERS) -> list[Case]:
    return generated_cases(seed, tiers, drivers) + distilled_cases(tiers, drivers)


def numbered_case(number: int, seed: int, tiers: Names, drivers: Names = DRIVERS) -> Case:
    """The gate's cases, and beyond them more of their kind."""
    gate = gate_cases(seed, tiers, drivers)
    return (
        gate[number] if number < len(gate) else generated(GENERATED + number, seed, tiers, driver_of(number, drivers))
    )


def driver_of(number: int, drivers: Names) -> str:
    """Of a fresh case. Each driver gets about half of the time."""
    return drivers[-1] if number % SERVED_EVERY_FRESH == 0 else drivers[0]


def lane_of(number: int, drivers: Names) -> str:
    """Of a fresh case on the CPU. Whole deployments get about a fifth of the time."""
    is_deployed = "served" in drivers and number % DEPLOYED_EVERY_FRESH == DEPLOYED_EVERY_FRESH // 2
    return DEPLOYED if is_deployed else driver_of(number, drivers)
