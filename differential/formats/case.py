"""A case and its file. A directed one has a configuration and is of format 1; a served one has a launch."""

import json
import os
from pathlib import Path
from typing import Annotated, Literal

import msgspec

from radixspec.differential.errors import CannotCheck

from .config import Config, Record
from .files import digest_of, read_text_only, write_whole
from .launch import Launch
from .operations import Admit, Arrive, Decode, DirectedOp, Generate, Iterate, Op, Prompt, ServedOp

FORMAT = 2
DEPLOYED = "deployed"
MAX_OPERATIONS = 100_000
MAX_PROMPTS_PER_ADMIT = 16_384
MAX_DECODED_TOKENS = 1 << 18
MAX_SERVED_TOKENS = 1 << 16
MOST_OPERATIONS_SEEN_SINGLY = 120
_LOOKS_AT_A_LONG_CASE = 4
_BYTES_PER_DECODE_WORK = 48  # measured


_NOT_GIVEN = Config()


class Case(Record, frozen=True, kw_only=True):
    format: Literal[1, 2]
    config: Config = _NOT_GIVEN  # a served case's follows from its launch
    launch: Launch | None = None
    ops: Annotated[tuple[Op, ...], msgspec.Meta(max_length=MAX_OPERATIONS)]
    note: str = ""

    def __post_init__(self) -> None:
        if self.format == 1 and (self.launch or self.config is _NOT_GIVEN):
            raise ValueError("format 1 needs the field `config`, and takes no `launch`")
        if self.format == 1 and self.config.served:
            raise ValueError("`served` is not for a directed case")
        if self.format == 2:
            if not self.launch or (self.config is not _NOT_GIVEN and self.config != self.launch.config()):
                raise ValueError("format 2 needs the field `launch`, and takes no `config`")
            self.launch.require_a_pair()
            msgspec.structs.force_setattr(self, "config", self.launch.config())
        if foreign := next(
            (op for op in self.ops if not isinstance(op, ServedOp if self.launch else DirectedOp)), None
        ):
            raise ValueError(f"a {self.driver} case has no operation `{foreign.__struct_config__.tag}`")

    @property
    def driver(self) -> str:
        return "served" if self.launch else "directed"

    @property
    def deployments(self) -> set[str]:
        return self.launch.deployments if self.launch else set()

    @property
    def lane(self) -> str:
        """Cases of one lane cost about the same."""
        return DEPLOYED if self.deployments else self.driver

    @property
    def processes(self) -> int:
        return self.launch.processes if self.launch else 1


def make_case(setting: Config | Launch, *ops: Op) -> Case:
    if isinstance(setting, Launch):
        return Case(format=2, launch=setting, ops=ops)
    return Case(format=1, config=setting, ops=ops)


def spacing_for(case: Case) -> int:
    """Reading the state costs as much as the tree is large, so a long case gets a fixed number of looks."""
    is_long = len(case.ops) > MOST_OPERATIONS_SEEN_SINGLY and not case.launch
    return len(case.ops) // _LOOKS_AT_A_LONG_CASE if is_long else 1


def case_digest(case: Case) -> str:
    """Of what is run, so a note does not count."""
    return digest_of([case.launch or case.config, case.ops])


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
    decoding += _served_tokens(case) // 2000
    return 1 + (len(case.ops) // MOST_OPERATIONS_SEEN_SINGLY) ** 2 + requests + decoding + pools


def _served_tokens(case: Case) -> int:
    return sum(len(op.key.tokens) + op.max_new_tokens for op in case.ops if isinstance(op, Generate))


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
        ("served tokens", _served_tokens(case), MAX_SERVED_TOKENS),
        ("iterations", sum(op.times for op in case.ops if isinstance(op, Iterate)), MAX_SERVED_TOKENS),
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
    setting = "launch" if case.launch else "config"
    head.append(f'  "{setting}": {json.dumps(msgspec.to_builtins(case.launch or case.config))}')
    ops = ",\n".join(f"    {json.dumps(msgspec.to_builtins(op))}" for op in case.ops)
    return "{\n" + ",\n".join(head) + f',\n  "ops": [\n{ops}\n  ]\n}}\n'
