"""Cases that lead a server's own calls to the state that a proof's counterexample describes."""

import itertools
import math
from collections.abc import Iterator, Sequence

from radixspec.differential.formats.case import Case, make_case
from radixspec.differential.formats.config import RING_COMPRESSION, Config
from radixspec.differential.formats.operations import Admit, Decode, Evict, Finish, Key, Lock, Match, Op, Prompt, Settle
from radixspec.invariants.proofs.evidence import Inputs

MOST_TOKENS = 5_000  # a longer case takes minutes to shrink


def _key(length: int) -> Key:
    return Key((1,) * length)


def _served(name: str, length: int) -> Admit:
    return Admit((Prompt(name, _key(length), ends_at_prefill=True),))


def _roomy(tokens: int, page: int) -> int:
    return 3 * math.ceil(tokens / page) + 8


def _along_a_path(
    lengths: Sequence[int], window: int | None, gated: bool, mamba: bool, hicache: bool
) -> Iterator[Case]:
    """Cache a path of such nodes, take parts of it away, and match it at each node."""
    page = 1 if gated else RING_COMPRESSION
    ends = list(itertools.accumulate(math.ceil(length / page) * page for length in lengths if length))
    if ends[-1] > MOST_TOKENS or (window or 0) > MOST_TOKENS:
        return
    config = Config(
        page=page, window=window, ring=not gated, mamba="no_buffer" if mamba else None, checkpoint_level=3,
        full_pages=_roomy(ends[-1], page), swa_pages=_roomy(ends[-1] + (window or 0), page),
        prefill_frees_window=False, write_policy="write_through" if hicache else None,
    )  # fmt: skip
    cached = [op for number, end in enumerate(ends, 1) for op in (_served(f"r{number}", end), Settle())]
    matches = [Match(_key(end)) for end in reversed(ends)]
    # The lock keeps the last window or state, so that an eviction takes those above it.
    tail_held = Lock("tail", _key(ends[-1]))
    losses: list[list[Op]] = [[], [Evict(full=ends[-1])], [tail_held, Evict(swa=ends[-1], mamba=len(ends))]]
    losses += [[Evict(swa=1, mamba=1)] * count for count in range(1, len(ends) + 1)]
    for lost in losses:
        yield make_case(config, *cached, *lost, *matches)


def of_layout(_: Inputs) -> Iterator[Case]:
    """Cases are built on paged SWA and on the ring, so only those layouts can have a witness."""
    for gated, hicache in itertools.product((True, False), repeat=2):
        yield from _along_a_path((4, 4, 4), 4, gated, mamba=False, hicache=hicache)


def of_match(inputs: Inputs) -> Iterator[Case]:
    window, gated = inputs.get("window"), inputs.get("gated", True)
    lengths = [node[0] for node in inputs.get("nodes", ())]
    lengths = lengths or [1, inputs.get("run", 1), inputs.get("length", 1), inputs.get("next_length", 0)]
    mamba = inputs.get("mamba", window is None)
    for hicache in {False, bool(inputs.get("hicache"))}:
        yield from _along_a_path(lengths, window, gated, mamba, hicache)


def of_insert(inputs: Inputs) -> Iterator[Case]:
    """A server's prev_prefix_len never lies inside a node, so a longer span without one is tried too."""
    page, floor, end = inputs.get("page", 1), inputs.get("floor", 1), inputs.get("end", 2)
    locked = bool(inputs.get("locked"))
    if end <= MOST_TOKENS:  # two like prompts in one batch need no decoding, so they are quick to shrink
        config = Config(page=page, window=end, full_pages=_roomy(end, page), swa_pages=_roomy(2 * end, page))
        yield make_case(config, Admit((Prompt("r1", _key(end + 1)), Prompt("r2", _key(end + 1)))))
    yield from _overlap(page, floor, end, min(inputs.get("prev_prefix_len", 0), end - page), locked)
    yield from _overlap(page, floor, 2 * end, 0, locked)


def _overlap(page: int, floor: int, end: int, shared: int, locked: bool) -> Iterator[Case]:
    """The second of two like requests decodes until its floor is the counterexample's, and then finishes."""
    window = max(end - floor, page)
    if (length := floor + window + page) > MOST_TOKENS:
        return
    config = Config(page=page, window=window, full_pages=_roomy(length, page), swa_pages=_roomy(length, page))
    second: list[Op] = [Admit((Prompt("r2", _key(shared + 1)),)), Decode(("r2",), (1,) * (length - shared))]
    held: list[Op] = [Lock("reader", _key(end))] * locked
    for lost in ([], [Evict(swa=1)]):
        first: list[Op] = [_served("r1", length + window), Match(_key(end)), *lost]
        yield make_case(config, *second, *first, *held, Finish("r2"))
        yield make_case(config, *first, *held, *second, Finish("r2"))
