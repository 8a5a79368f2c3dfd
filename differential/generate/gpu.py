"""Cases for a GPU, real or emulated: ordinary ones with rows that its kernels take, and shapes that fill their loops."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from random import Random

from msgspec.structs import replace

from radixspec.differential.formats import operations as ops
from radixspec.differential.formats.case import Case, make_case
from radixspec.differential.formats.config import DRIVERS, TIERS, Config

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
GENERATED = {"directed": 110, "served": 12}
_FIRST_NUMBER = 1 << 29  # beyond those of the CPU's gate


def for_a_gpu(case: Case, rng: Random) -> Case:
    config, launch = case.config, case.launch
    routes = [route for route in ROUTES if not (config.mamba and route[1] == "layer_first")]
    backend, layout = rng.choices(routes, [4 if backend == "kernel" else 1 for backend, _ in routes])[0]
    if launch:
        route = {"hicache_io_backend": backend, "hicache_mem_layout": layout} if config.write_policy else {}
        model = replace(launch.model, heads=ROW_BYTES // config.head_bytes)
        return make_case(replace(launch, flags=replace(launch.flags, **route), model=model), *case.ops)
    config = replace(config, head_bytes=ROW_BYTES)
    changes: list[dict[str, object]] = [{"dtype": rng.choice(DTYPES)}] * (not config.unified)
    changes += [{"io_backend": backend, "host_layout": layout}] * bool(config.write_policy)
    changes += [{"attention": "mla"}] * (rng.random() < 0.3) + [{"first_layer": 5}] * (rng.random() < 0.3)
    for change in changes:
        with suppress(ValueError):  # not every pool takes each
            config = Config(**{name: getattr(config, name) for name in config.__struct_fields__} | change)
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
    """Prompts that end at every place in a page, extended in chunks and decoded past a page's end."""
    names = tuple(f"r{number}" for number in range(requests))
    prompts = (ops.Prompt(name, ops.Key((at + 1,) * (1 + at % (3 * config.page)))) for at, name in enumerate(names))
    return make_case(config, ops.Admit(tuple(prompts)), ops.Decode(names, (1,) * min(config.page, 2)))


def _copying(route: int = 0, **options: object) -> Config:
    usual = {"page": 2, "head_bytes": ROW_BYTES, "write_policy": "write_through"}
    return Config(**usual | dict(zip(("io_backend", "host_layout"), ROUTES[route], strict=True)) | options)  # type: ignore[arg-type]


def _usual_shapes() -> Iterator[Case]:
    states = {"mamba": "extra_buffer", "checkpoint_level": 3}
    # More tokens than the copy kernels have workers, and more pages than are staged at once.
    yield round_trip(_copying(1, page=8, full_pages=80), 600)
    yield round_trip(_copying(0, full_pages=80, write_policy="write_back", dtype="float8_e4m3fn"), 140)
    yield round_trip(_copying(0, window=3, first_layer=5, **states), 8)
    yield round_trip(_copying(0, attention="mla", dtype="float16"), 8)
    yield round_trip(_copying(1, attention="mla", write_policy="write_back"), 8)
    yield _batch(_copying(page=4, window=5, rows=8, full_pages=48, swa_pages=48), 7)


def _large_shapes() -> Iterator[Case]:
    # The kernels move 8 bytes a thread in rows of 1 KiB, and 4 in wider ones. A Mamba state goes 16 KiB at a time.
    yield round_trip(_copying(0, heads=4, full_pages=8), 6)
    wide = {"heads": 24, "head_bytes": 2048, "full_pages": 6, "page": 1, "host_ratio": 1.5, "states": 6, "rows": 1}
    yield round_trip(_copying(0, mamba="no_buffer", checkpoint_level=3, **wide), 3)
    # On compute capability 9 and later, these pages go through TMA, to the host and back.
    yield round_trip(_copying(1, page=128, full_pages=4), 256)
    yield round_trip(_copying(1, page=128, full_pages=4, attention="mla"), 256)
    # The allocator's kernels work in blocks of 256 requests and of 4,096 tokens.
    yield _batch(Config(page=2, head_bytes=ROW_BYTES, rows=260, full_pages=1100), 258)
    yield make_case(Config(page=16, head_bytes=ROW_BYTES, full_pages=280), _served("long", (1,) * 4200))


def _generated(seed: int, driver: str, count: int) -> Iterator[Case]:
    for number in range(_FIRST_NUMBER, _FIRST_NUMBER + count):
        yield for_a_gpu(generated(number, seed, TIERS, driver), Random(f"gpu {seed} {number}"))


@cache
def few_gpu_cases(tiers: Names, drivers: Names = DRIVERS) -> list[Case]:
    """They reach each copy kernel and the allocator's, with one size of row."""
    return [case for case in _usual_shapes() if in_scope(case, tiers, drivers)]


@cache
def gpu_cases(seed: int, tiers: Names, drivers: Names = DRIVERS) -> list[Case]:
    drawn = (case for driver in drivers for case in _generated(seed, driver, GENERATED[driver]))
    return [case for case in (*_usual_shapes(), *_large_shapes(), *drawn) if in_scope(case, tiers, drivers)]
