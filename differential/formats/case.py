"""A case: a configuration and a list of operations, and its file."""

import json
from pathlib import Path
from typing import Annotated, Literal

import msgspec

from .config import Config, Record
from .files import read_versioned, write_whole
from .operations import Op

FORMAT: Literal[1] = 1
MAX_OPERATIONS = 100_000
MOST_OPERATIONS_SEEN_SINGLY = 120
_LOOKS_AT_A_LONG_CASE = 4


class Case(Record, frozen=True):
    format: Literal[1]
    config: Config
    ops: Annotated[tuple[Op, ...], msgspec.Meta(max_length=MAX_OPERATIONS)]
    note: str = ""


def make_case(config: Config, *ops: Op) -> Case:
    return Case(FORMAT, config, ops)


def spacing_for(case: Case) -> int:
    """Reading the state costs as much as the tree is large, so a long case gets a fixed number of looks."""
    return 1 if len(case.ops) <= MOST_OPERATIONS_SEEN_SINGLY else len(case.ops) // _LOOKS_AT_A_LONG_CASE


def weight_of(case: Case) -> int:
    """Roughly how many ordinary cases it costs."""
    config = case.config
    return 1 + (len(case.ops) // MOST_OPERATIONS_SEEN_SINGLY) ** 2 + config.full_pages * config.page // 1000


def load_case(path: Path) -> Case:
    return read_versioned(path, Case, "case", FORMAT)


def save_case(case: Case, path: Path) -> None:
    """One operation to a line, so that a case reads and diffs like its story."""
    head = [f'  "format": {case.format}']
    if case.note:
        head.append(f'  "note": {json.dumps(case.note)}')
    head.append(f'  "config": {json.dumps(msgspec.to_builtins(case.config))}')
    ops = ",\n".join(f"    {json.dumps(msgspec.to_builtins(op))}" for op in case.ops)
    write_whole(path, "{\n" + ",\n".join(head) + f',\n  "ops": [\n{ops}\n  ]\n}}\n')
