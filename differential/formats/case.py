"""A case: a configuration and a list of operations, and its file."""

import json
import os
from pathlib import Path
from typing import Annotated, Literal

import msgspec

from radixspec.differential.errors import CannotCheck

from .config import Config, Record
from .files import digest_of, read_text_only, write_whole
from .operations import Admit, Arrive, Decode, Op, Prompt

FORMAT: Literal[1] = 1
MAX_OPERATIONS = 100_000
MAX_PROMPTS_PER_ADMIT = 16_384
MAX_DECODED_TOKENS = 1 << 18
MOST_OPERATIONS_SEEN_SINGLY = 120
_LOOKS_AT_A_LONG_CASE = 4
_BYTES_PER_DECODE_WORK = 48  # measured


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


def case_digest(case: Case) -> str:
    """Of what is run, so a note does not count."""
    return digest_of([case.config, case.ops])


def prompts_of(case: Case) -> list[Prompt]:
    arriving = [op.prompt for op in case.ops if isinstance(op, Arrive)]
    return arriving + [prompt for op in case.ops if isinstance(op, Admit) for prompt in op.prompts]


def _decoded(case: Case) -> list[int]:
    return [len(op.tokens) * len(op.requests) for op in case.ops if isinstance(op, Decode)]


def _decode_work(case: Case) -> int:
    """Of its largest decode. Each token is judged with the whole text before it, which is kept until the step ends."""
    longest = max((len(prompt.key.tokens) for prompt in prompts_of(case)), default=0)
    batches = sum(len(op.tokens) for op in case.ops if isinstance(op, Decode))
    return max(_decoded(case), default=0) * min(longest + batches, case.config.row_width)


def weight_of(case: Case) -> int:
    """Roughly how many ordinary cases it costs. A step may take as many times longer before it counts as a hang."""
    config, prompts = case.config, prompts_of(case)
    requests = (len(prompts) // 250) ** 2 + sum(len(prompt.key.tokens) for prompt in prompts) // 50_000
    decoding = sum(_decoded(case)) // 500 + _decode_work(case) // 500_000
    pools = config.full_pages * config.page // 1000 + _pool_bytes(config) // (1 << 26)
    return 1 + (len(case.ops) // MOST_OPERATIONS_SEEN_SINGLY) ** 2 + requests + decoding + pools


def _pool_bytes(config: Config) -> int:
    """At least this much for one core: the table of requests' slots, and K and V of one layer in each pool."""
    tokens = (config.full_pages + (config.swa_pages if config.window else 0)) * config.page
    copies = 1 + config.host_ratio if config.write_policy else 1
    return config.ranks * int(
        4 * config.rows * config.row_width + 2 * tokens * config.heads * config.head_bytes * copies
    )


def require_runnable(case: Case, path: Path, cores: int) -> None:
    """A file past these limits still opens. It is only not run."""
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    needed = cores * (_pool_bytes(case.config) + _BYTES_PER_DECODE_WORK * _decode_work(case))
    widest = max((len(op.prompts) for op in case.ops if isinstance(op, Admit)), default=0)
    for what, size, limit in (
        ("prompts in one admit", widest, MAX_PROMPTS_PER_ADMIT),
        ("decoded tokens", sum(_decoded(case)), MAX_DECODED_TOKENS),
        ("MiB of memory, for its pools and its longest decode", needed >> 20, memory * 2 // 3 >> 20),
    ):
        if size > limit:
            raise CannotCheck(f"{path} asks for {size:,} {what}, and the limit here is {limit:,}. Make it smaller.")


def load_case(path: Path) -> Case:
    return read_text_only(path, Case, "case", FORMAT)


def save_case(case: Case, path: Path) -> None:
    write_whole(path, case_text(case))


def case_text(case: Case) -> str:
    """One operation to a line, so that a case reads and diffs like its story."""
    head = [f'  "format": {case.format}']
    if case.note:
        head.append(f'  "note": {json.dumps(case.note)}')
    head.append(f'  "config": {json.dumps(msgspec.to_builtins(case.config))}')
    ops = ",\n".join(f"    {json.dumps(msgspec.to_builtins(op))}" for op in case.ops)
    return "{\n" + ",\n".join(head) + f',\n  "ops": [\n{ops}\n  ]\n}}\n'
