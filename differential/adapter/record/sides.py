"""Buffers that share a pool's slots and are no lane of ours: an indexer's keys, a side state, a draft model's KV.

They are found by asking the pool, so one that a change adds is stamped and judged like the rest.
"""

from __future__ import annotations

import ctypes
from collections.abc import Collection, Iterator, Sequence

import numpy
from numpy.typing import NDArray

from radixspec.differential.adapter.theirs import KvPool
from radixspec.invariants.stamps import BLANK

TORN = -1
_TAG = 0x3F << 56
_LARGEST_INT8 = 127
Stamps = Sequence[int] | NDArray[numpy.int64]


class Side:
    """A row is right if it is what its slot's first lane implies, so it may be of any width."""

    def __init__(self, name: str, rows: NDArray[numpy.uint8], is_draft: bool = False) -> None:
        """`rows` is an alias of SGLang's buffer: [pages, rows in a page, bytes]."""
        self.name, self.rows, self.is_draft = name, rows, is_draft
        self.cleared = rows[-1, -1].copy()

    def pattern(self, stamps: Stamps) -> NDArray[numpy.uint8]:
        words = (numpy.asarray(stamps, numpy.int64) ^ _TAG).reshape(-1, 1).view(numpy.uint8)
        return words[:, numpy.arange(self.rows.shape[2]) % 8]

    def write(self, rows: Sequence[int], stamps: Stamps) -> None:
        self.rows[numpy.divmod(numpy.asarray(rows, numpy.int64), self.rows.shape[1])] = self.pattern(stamps)

    def decode(self, first_lane: NDArray[numpy.int64]) -> NDArray[numpy.int64]:
        held = self.rows.reshape(len(first_lane), -1)
        is_cleared = (held == self.cleared).all(1)
        is_right = (held == self.pattern(first_lane)).all(1) | (is_cleared & (first_lane == BLANK))
        return numpy.where(is_right, first_lane, numpy.where(is_cleared, BLANK, self._other(held, first_lane)))

    def _other(self, held: NDArray[numpy.uint8], first_lane: NDArray[numpy.int64]) -> NDArray[numpy.int64] | int:
        if held.shape[1] < 8:
            return TORN
        stamps = held[:, :8].copy().view(numpy.int64)[:, 0] ^ _TAG
        return numpy.where(stamps == first_lane, TORN, stamps)


class Quantised(Side):
    """Pairs of floats, of which the first is 127. So the scale is 1, and int8 keeps the second exactly."""

    def pattern(self, stamps: Stamps) -> NDArray[numpy.uint8]:
        floats = numpy.full((len(stamps), self.rows.shape[2] // 4), _LARGEST_INT8, numpy.float32)
        floats[:, 1::2] = numpy.asarray(stamps, numpy.int64)[:, None] % _LARGEST_INT8
        return floats.view(numpy.uint8)

    def _other(self, held: NDArray[numpy.uint8], first_lane: NDArray[numpy.int64]) -> int:
        return TORN


def rows_at(address: int, size: int, slots: int, page: int = 1) -> NDArray[numpy.uint8]:
    pages = numpy.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(address)).reshape(slots // page, -1)
    return numpy.lib.stride_tricks.as_strided(
        pages, (len(pages), page, pages.shape[1] // page), (pages.shape[1], pages.shape[1] // page, 1)
    )


def _declared(pool: KvPool) -> Iterator[tuple[int, int, str]]:
    """To a decode server, and to the host tier. A buffer that one of the two lists forgets is in the other."""
    for method, what in (("get_contiguous_buf_infos", "buffer"), ("get_state_buf_infos", "side buffer")):
        addresses, sizes, _ = getattr(pool, method, lambda: ((), (), ()))()
        yield from ((*it, f"{what} {at}") for at, it in enumerate(zip(addresses, sizes, strict=True)))
    for info in pool.get_device_pool_infos() if hasattr(pool, "mamba_cache") else ():
        for at, buffer in enumerate(info.buffer_info.extra_checkpoint_buffers):
            yield buffer.data_ptr(), buffer.nbytes, f"side state {at}"


def sides_of(pool: KvPool, known: Collection[int], slots: int, page: int, is_draft: bool = False) -> list[Side]:
    """`known` are the addresses of the lanes."""
    found = {address: (size, name) for address, size, name in _declared(pool) if size and address not in known}
    owner = f"the draft's {type(pool).__name__}" if is_draft else type(pool).__name__
    return [
        Side(f"{name} of {owner}", rows_at(address, size, slots, page), is_draft)
        for address, (size, name) in found.items()
        if size % (slots // page) == 0 and size >= slots  # or it goes by other ids
    ]
