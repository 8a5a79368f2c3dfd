"""Written cases for the gate. Each takes a deployment past the places where its parts can fall out of step."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from msgspec import convert

from radixspec.differential.formats.case import Case, make_case
from radixspec.differential.formats.launch import Launch
from radixspec.differential.formats.operations import (
    Abort,
    FailStorage,
    FailTransfer,
    Flush,
    Generate,
    Iterate,
    Key,
    Op,
    Settle,
)

Given = Mapping[str, object]
_HOST: Given = {"enable_hierarchical_cache": True, "hicache_ratio": 3.0}
_STORAGE: Given = {
    **_HOST,
    "hicache_storage_backend": "file",
    "hicache_storage_prefetch_policy": "wait_complete",
    "hicache_storage_backend_extra_config": {"prefetch_threshold": 1},
}
_STATES: Given = {"max_mamba_cache_size": 15, "mamba_track_interval": 4}
_MAMBA: Given = {"mamba_chunk_size": 2}


def _launch(flags: Given, model: Given, page: int = 2, pages: int = 16, decode: Given | None = None) -> Launch:
    usual = {"page_size": page, "max_total_tokens": page * pages, "max_running_requests": 2}
    own = {"flags": {**usual, **flags}, "model": model, "decode": decode and {**usual, **decode}}
    return convert(own, Launch)


def _new(name: str, length: int, answer: int = 1) -> Generate:
    return Generate(name, Key((ord(name[0]),) * length), answer)


def _after(name: str, first: str, token: int = 1) -> Generate:
    return Generate(name, Key((token,)), extends=first)


def _through_the_host(length: int, late: int, *asking_storage: Op) -> Iterator[Op]:
    """A prefix of half the pool goes to the host and returns for two requests, while one rank's copies are late."""
    yield from (_new("a", length + 1), *asking_storage, Iterate(4, held=True, rank=late), Settle())
    yield from (_new("x", length * 3 // 2), Settle())
    yield from (_after("b", "a"), _after("c", "a", 2), *asking_storage, Iterate(2, held=True, rank=late), Settle())


def _through_storage(length: int, odd: int) -> Iterator[Op]:
    """One rank fails to write a prefix, fails to read another, and is late with a third."""
    yield from (FailStorage("write", rank=odd), _new("d", length + 1), Settle(), Flush(), Iterate())
    yield from (_after("e", "d"), Settle(), FailStorage("read", after=2, rank=odd), _after("f", "a"), Settle())
    yield from (Flush(), Iterate(), _after("g", "a"), _after("h", "d"), Iterate(2, held=True, rank=odd), Abort("h"))


def _through_both(launch: Launch, length: int = 16) -> Case:
    last = launch.processes - 1
    return make_case(launch, *_through_the_host(length, last, Iterate(2)), *_through_storage(length // 2, last))


def _stopping_among_drafts() -> Iterator[Op]:
    """At each place of a step, and before and after a track boundary. Each answer is then continued."""
    for stop, accepts in ((2, ()), (3, ()), (4, ()), (6, (1,)), (7, (0, 2))):
        yield Generate(f"s{stop}", Key((stop,) * 5), 9, stop_after=stop, accepts=accepts)
    yield Settle()
    yield from (_after(f"t{stop}", f"s{stop}") for stop in (2, 3, 4, 6, 7))


def _in_chunks_off_the_trees_page() -> Iterator[Op]:
    yield from (_new("k", 15), Settle())
    yield from (Generate(f"k{cut}", Key((1,)), extends="k", without_last=cut) for cut in (3, 7))


def tours() -> list[Case]:
    drafts = {"speculative_algorithm": "EAGLE", "speculative_num_steps": 2, **_STATES, "mamba_track_interval": 6}
    no_buffer = {"mamba_radix_cache_strategy": "no_buffer", "disable_overlap_schedule": True}
    widened = {**_HOST, **_STATES, "tp_size": 2, "dcp_size": 2, "chunked_prefill_size": 6}
    decode = {"disaggregation_mode": "decode", "num_reserved_decode_tokens": 1, "max_total_tokens": 64}
    pair = _launch({**_HOST, "disaggregation_mode": "prefill"}, {}, decode=decode)
    return [
        _through_both(_launch({**_STORAGE, "tp_size": 2}, {})),
        _through_both(_launch({**_STORAGE, **_STATES, "pp_size": 2}, _MAMBA)),
        make_case(pair, *_through_the_host(16, 0), FailTransfer(), _after("f", "a")),
        make_case(_launch(drafts | no_buffer, _MAMBA, 1, 96), *_stopping_among_drafts()),
        make_case(_launch(drafts, _MAMBA, 2, 48), *_stopping_among_drafts()),
        make_case(_launch(widened, {**_MAMBA, "attention": "mla"}), *_in_chunks_off_the_trees_page()),
        _through_both(_launch(_STORAGE, {"attention": "dsa"}, 64, 6), 192),
        _through_both(_launch({**_STORAGE, **_STATES}, {**_MAMBA, "side_states": True})),
    ]
