"""Cases for a real or emulated GPU: ordinary ones with rows that its kernels take, and shapes that fill their loops."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from random import Random

from msgspec import convert
from msgspec.structs import asdict, replace

from radixspec.differential.formats import operations as ops
from radixspec.differential.formats.case import Case, make_case
from radixspec.differential.formats.config import DRIVERS, TIERS, Config
from radixspec.differential.formats.launch import Flags, Launch, Model

from .gate import Names, generated, in_scope

# Each size costs three builds. The copy kernels take multiples of 128 bytes, and from two of those they loop.
ROW_BYTES = 256
ROUTES = (
    ("kernel", "page_first"),
    ("kernel", "layer_first"),
    ("direct", "page_first_direct"),
    ("direct", "layer_first"),
)
DTYPES = ("bfloat16", "float16", "float8_e4m3fn")
GENERATED = {"directed": 140, "served": 20}
_FIRST_NUMBER = 1 << 29  # beyond those of the CPU's gate


def for_a_gpu(case: Case, rng: Random) -> Case:
    config, launch = case.config, case.launch
    routes = [route for route in ROUTES if not (config.mamba and route[1] == "layer_first")]
    backend, layout = rng.choices(routes, [4 if backend == "kernel" else 1 for backend, _ in routes])[0]
    if launch:
        route = {"hicache_io_backend": backend, "hicache_mem_layout": layout} if config.write_policy else {}
        model = replace(launch.model, heads=ROW_BYTES // config.head_bytes)
        flags = replace(launch.flags, **route)
        if config.mamba and not (config.window or config.host_only_states) and backend == "kernel":
            flags = replace(flags, enable_unified_memory=rng.random() < 0.4)
        return make_case(replace(launch, flags=flags, model=model), *case.ops)
    config = replace(config, head_bytes=ROW_BYTES)
    changes: list[dict[str, object]] = [{"dtype": rng.choice(DTYPES)}] * (not config.unified)
    changes += [{"io_backend": backend, "host_layout": layout}] * bool(config.write_policy)
    changes += [{name: value} for name, value in (("attention", "mla"), ("first_layer", 5)) if rng.random() < 0.3]
    for change in changes:
        with suppress(ValueError):  # not every pool takes each
            config = convert(asdict(config) | change, Config)
    return make_case(config, *case.ops)


def _served(name: str, tokens: tuple[int, ...]) -> ops.Op:
    return ops.Admit((ops.Prompt(name, ops.Key(tokens), ends_at_prefill=True),))


def round_trip(config: Config, length: int, *more: ops.Op) -> Case:
    """Cache a prefix, push it to the host, overwrite its slots, and come back for it."""
    tokens = tuple(1 + position % 7 for position in range(length))
    return make_case(
        config,
        _served("first", tokens),
        _served("again", tokens),
        ops.Admit(),  # with Mamba, that prefill stops at the branch point first
        ops.Settle(),
        ops.Evict(full=config.full_pages * config.page),
        _served("other", tuple(token + 1 for token in tokens)),
        _served("back", (*tokens, 9)),
        *more,
    )


def _batch(config: Config, requests: int) -> Case:
    """Prompts that share a cached page, end at every place in a later one, and are decoded past its end."""
    shared = (0,) * config.page
    names = tuple(f"r{number}" for number in range(requests))
    keys = (ops.Key(shared + (at + 1,) * (1 + at % (3 * config.page))) for at in range(requests))
    prompts = tuple(map(ops.Prompt, names, keys))
    return make_case(config, _served("shared", (*shared, 0)), ops.Admit(prompts), ops.Decode(names, (1, 1)))


def _turns(page: int, lengths: tuple[int, ...]) -> Case:
    """Only a streaming session's prefill starts within a page. Two of them take their turns together."""
    flags = Flags(64 * page, 4, page_size=page, enable_streaming_session=True)
    case: list[ops.Op] = [ops.Open(session, streaming=True) for session in "ab"]
    for turn, length in enumerate(lengths):
        for more, session in enumerate("ab"):
            case.append(ops.Generate(f"{session}{turn}", ops.Key((2 + more,) * (length + more)), 2, session=session))
        case.append(ops.Settle())
    return make_case(Launch(flags, Model(heads=ROW_BYTES // Config().head_bytes)), *case)


def copying(route: int = 0, **options: object) -> Config:
    usual = {"page": 2, "head_bytes": ROW_BYTES, "write_policy": "write_through"}
    return convert(usual | dict(zip(("io_backend", "host_layout"), ROUTES[route], strict=True)) | options, Config)


def _unified() -> Case:
    """With a host tier SGLang takes only its `kernel` backend for this pool, whose rows are strided."""
    host = {"enable_hierarchical_cache": True, "hicache_ratio": 8.0, "hicache_write_policy": "write_back"}
    flags = {"max_total_tokens": 32, "max_running_requests": 2, "page_size": 2, "enable_unified_memory": True}
    flags |= {"max_mamba_cache_size": 10, "mamba_track_interval": 4}
    model = {"mamba_chunk_size": 2, "heads": ROW_BYTES // Config().head_bytes}
    others = (op for at in range(6) for op in (ops.Generate(f"o{at}", ops.Key((at + 2,) * 25)), ops.Settle()))
    first, back = ops.Generate("a", ops.Key((1,) * 17)), ops.Generate("b", ops.Key((1,)), extends="a")
    return make_case(convert({"flags": flags | host, "model": model}, Launch), first, ops.Settle(), *others, back)


_STATES = {"mamba": "extra_buffer", "checkpoint_level": 3}
_WIDE = {"heads": 24, "head_bytes": 2048, "full_pages": 12, "page": 1, "states": 10, "rows": 2}
# These reach each copy kernel and the allocator's, with one size of row.
_FEW_SHAPES = {
    "more tokens than workers": round_trip(copying(1, page=8, full_pages=80), 600),
    "more pages than are staged": round_trip(copying(full_pages=80, write_policy="write_back", dtype=DTYPES[2]), 140),
    "every component": round_trip(copying(0, window=3, first_layer=5, **_STATES), 8),
    "MLA by page": round_trip(copying(attention="mla", dtype="float16"), 8),
    "MLA by layer": round_trip(copying(1, attention="mla", write_policy="write_back"), 8),
    "a batch": _batch(copying(page=4, window=5, rows=8, full_pages=48, swa_pages=48), 7),
}
SHAPES = _FEW_SHAPES | {
    "prefills that start within a page": _turns(8, (1, 1, 14, 3, 6)),
    "the unified pool with a host tier": _unified(),
    "8 bytes for a thread": round_trip(copying(heads=4, full_pages=8), 6),
    "states of three times 16 KiB": round_trip(copying(0, mamba="no_buffer", checkpoint_level=3, **_WIDE), 3),
    # From compute capability 9 on, these go through TMA in both directions.
    "pages for TMA": round_trip(copying(1, page=128, full_pages=4), 256),
    "MLA pages for TMA": round_trip(copying(1, page=128, full_pages=4, attention="mla"), 256),
    # The allocator's kernels work in blocks of 256 requests and of 4,096 tokens.
    "two blocks of requests": _batch(Config(page=2, head_bytes=ROW_BYTES, rows=260, full_pages=1100), 258),
    "two blocks of tokens": make_case(Config(page=16, head_bytes=ROW_BYTES, full_pages=280), _served("r", (1,) * 4200)),
}


def _generated(seed: int, driver: str, count: int) -> Iterator[Case]:
    for number in range(_FIRST_NUMBER, _FIRST_NUMBER + count):
        yield for_a_gpu(generated(number, seed, TIERS, driver), Random(f"gpu {seed} {number}"))


@cache
def few_gpu_cases(tiers: Names, drivers: Names = DRIVERS) -> list[Case]:
    return [case for case in _FEW_SHAPES.values() if in_scope(case, tiers, drivers)]


@cache
def gpu_cases(seed: int, tiers: Names, drivers: Names = DRIVERS) -> list[Case]:
    drawn = (case for driver in drivers for case in _generated(seed, driver, GENERATED[driver]))
    return [case for case in (*SHAPES.values(), *drawn) if in_scope(case, tiers, drivers)]
