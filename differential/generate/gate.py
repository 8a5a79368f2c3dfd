"""The gate's cases: a fixed number of generated ones, then those distilled from long campaigns."""

from collections.abc import Sequence
from functools import cache
from pathlib import Path

import msgspec

from radixspec.differential.formats.case import Case
from radixspec.differential.formats.config import TIERS

from .generator import generate

GENERATED = 640
DISTILLED = Path(__file__).parents[1] / "data" / "distilled.jsonl"
SEEDS_PER_RUN = 1 << 32  # so that runs with different seeds share no case


def in_scope(case: Case, tiers: Sequence[str]) -> bool:
    return case.config.tier in tiers and (tuple(tiers) != ("device",) or not case.config.hashes_pages)


def generated(number: int, seed: int, tiers: tuple[str, ...]) -> Case:
    return generate(seed * SEEDS_PER_RUN + number, tiers)


@cache
def generated_cases(seed: int, tiers: tuple[str, ...]) -> list[Case]:
    """Fewer tiers only leave cases out, so what was accepted for all tiers holds for some."""
    cases = (generated(number, seed, TIERS) for number in range(GENERATED))
    return [case for case in cases if in_scope(case, tiers)]


def distilled_cases(tiers: tuple[str, ...]) -> list[Case]:
    return [case for case in msgspec.json.Decoder(Case).decode_lines(DISTILLED.read_bytes()) if in_scope(case, tiers)]


@cache
def gate_cases(seed: int, tiers: tuple[str, ...]) -> list[Case]:
    return generated_cases(seed, tiers) + distilled_cases(tiers)


def numbered_case(number: int, seed: int, tiers: tuple[str, ...]) -> Case:
    """The gate's cases, and beyond them more of their kind."""
    gate = gate_cases(seed, tiers)
    return gate[number] if number < len(gate) else generated(GENERATED + number, seed, tiers)
