"""Trees of extreme shapes, which small random cases never build."""

from collections.abc import Callable
from random import Random

from msgspec import convert, structs

from radixspec.differential.formats import operations as ops
from radixspec.differential.formats.case import Case, make_case
from radixspec.differential.formats.config import MAX_POOL_TOKENS, Config

from .generator import draw_config

DEEPER = 1020  # than Python's default limit on recursion
Shape = Callable[[int, int], list[ops.Op]]  # of the size and the page


def _served(number: int, tokens: tuple[int, ...], chunk: int | None = None) -> list[ops.Op]:
    prompt = ops.Prompt(f"r{number}", ops.Key(tokens), ends_at_prefill=True)
    return [ops.Arrive(prompt), ops.Settle(), ops.Admit((prompt,), chunk)]


def deep(size: int, page: int) -> list[ops.Op]:
    """One prompt in chunks of a page: a chain of `size` nodes."""
    return [*_served(0, (1,) * (size * page + 1), chunk=page), *[ops.Admit(chunk=page)] * size]


def split(size: int, page: int) -> list[ops.Op]:
    """The same chain, cut from the far end out of one node. No step walks it, so it can be far deeper."""
    ends = range((size - 1) * page, 0, -page)
    return [*_served(0, (1,) * (size * page)), ops.Settle(), *(ops.Match(ops.Key((1,) * end)) for end in ends)]


def wide(size: int, page: int) -> list[ops.Op]:
    """`size` children of one node."""
    return [op for number in range(size) for op in _served(number, (1,) * page + (number + 2,) * (page + 1))]


def long(size: int, page: int) -> list[ops.Op]:
    """Two keys of `size` pages that part in the middle."""
    half = (1,) * (size * page // 2)
    return _served(0, half + half) + _served(1, half + (2,) * len(half))


SHAPES: dict[str, Shape] = {"deep": deep, "split": split, "wide": wide, "long": long}


def deeper_than_a_stack() -> Case:
    """Whatever walks a path by recursion fails on it. Every tier's code meets it, from a prefetch to an eviction."""
    config = Config(
        full_pages=DEEPER + 16, write_policy="write_through", host_ratio=1.1, storage=True, prefix_keys=True
    )
    further = [op for more in (2, 3) for op in (*_served(more, (1,) * DEEPER + (more,) * 3), ops.Settle())]
    return make_case(config, *split(DEEPER, 1), *further[:4], ops.Evict(full=DEEPER + 16), *further[4:], ops.Flush())


def extreme(rng: Random, shape: Shape, size: int, tiers: tuple[str, ...]) -> Case:
    """The shape is built, pushed off the device, and asked for again."""
    drawn = draw_config(rng, tiers)
    pages = min(2 * size + 16, MAX_POOL_TOKENS // drawn.page)
    roomy: dict[str, object] = {
        "full_pages": pages,
        "swa_pages": pages,
        "states": min(size + 16, 4096),
        "host_ratio": 2.0,
    }
    roomy |= {"checkpoint_level": 3, "ranks": 1}
    config = convert(structs.asdict(drawn) | roomy, Config)
    building = shape(size, config.page)
    first = next(op.prompt.key.tokens for op in building if isinstance(op, ops.Arrive))
    leaving: list[ops.Op] = [ops.Settle(), ops.Evict(full=pages * config.page)]
    return make_case(config, *building, *leaving, *_served(size + 1, (*first, 3)))
