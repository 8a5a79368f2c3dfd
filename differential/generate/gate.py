"""The gate's cases: a fixed number of generated ones for each driver, then those distilled from long campaigns."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from pathlib import Path

import msgspec

from radixspec.differential.formats.case import Case
from radixspec.differential.formats.config import DRIVERS, TIERS

from .generator import generate
from .shapes import deeper_than_a_stack
from .traffic import generate_served

GENERATED = 640
SERVED_EVERY = 16  # a served case costs as much as several directed ones
SERVED_EVERY_FRESH = 6
DISTILLED = Path(__file__).parents[1] / "data" / "distilled.jsonl"
SEEDS_PER_RUN = 1 << 32  # so that runs with different seeds share no case
Names = tuple[str, ...]


def in_scope(case: Case, tiers: Sequence[str], drivers: Sequence[str] = DRIVERS) -> bool:
    is_in_tiers = case.config.tier in tiers and (tuple(tiers) != ("device",) or not case.config.hashes_pages)
    return is_in_tiers and case.driver in drivers


def generated(number: int, seed: int, tiers: Names, driver: str = "directed") -> Case:
    return (generate_served if driver == "served" else generate)(seed * SEEDS_PER_RUN + number, tiers)


@cache
def generated_cases(seed: int, tiers: Names, drivers: Names = DRIVERS) -> list[Case]:
    """Fewer tiers or drivers only leave cases out, so what was accepted for all holds for some."""
    numbers = ((number, driver) for number in range(GENERATED) for driver in DRIVERS[: 2 - bool(number % SERVED_EVERY)])
    cases = (generated(number, seed, TIERS, driver) for number, driver in numbers if driver in drivers)
    return [case for case in cases if in_scope(case, tiers)]


def distilled_cases(tiers: Names, drivers: Names = DRIVERS) -> list[Case]:
    cases = msgspec.json.Decoder(Case).decode_lines(DISTILLED.read_bytes())
    return [case for case in (*cases, deeper_than_a_stack()) if in_scope(case, tiers, drivers)]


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
