"""Stamps in SGLang's real buffers. A lane is one layer's K, V, or part of a Mamba state."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from types import ModuleType

import numpy
import torch
from sglang.srt.mem_cache.hicache_storage import PoolName

from radixspec.differential.adapter.stack import Stack
from radixspec.differential.adapter.theirs import Tensor
from radixspec.differential.formats.config import RING_COMPRESSION
from radixspec.invariants.activities import Content
from radixspec.invariants.observation import Pool
from radixspec.invariants.stamps import BLANK, POISON, STAMP_BITS
from radixspec.models.state import DEVICE, FULL, HOST, MAMBA, SWA

HOST_POOL_NAMES = {FULL: PoolName.KV, SWA: PoolName.SWA, MAMBA: PoolName.MAMBA}
COMPONENTS_BY_POOL = {name: component for component, name in HOST_POOL_NAMES.items()}
_TORN = -1
# A torch tensor, or for narrow rows on CPU its numpy view, on which the same calls take a third of the time.
Array = Tensor


@dataclass
class Lanes:
    names: tuple[str, ...]
    buffers: list[Array]  # aliases of SGLang's, as 64-bit words: [pages, rows in a page, words]
    tags: Array  # [lanes, 1, words], so that a row in the wrong lane or shifted within it is wrong
    grain: int

    @cached_property
    def addresses(self) -> list[int]:
        return [torch.as_tensor(buffer).data_ptr() for buffer in self.buffers]

    def _array(self, values: Sequence[int]) -> Array:
        arrays = _library(self.tags)
        return arrays.asarray(values, dtype=arrays.int64, device=self.tags.device)

    def encode(self, stamps: Sequence[int]) -> Array:
        """[lanes, len(stamps), words]"""
        return self._array(stamps)[:, None] ^ self.tags

    def write(self, rows: Sequence[int], stamps: Sequence[int], only: int | None = None) -> None:
        index, per_page = self._array(rows), self.buffers[0].shape[1]
        place = (index // per_page, index % per_page)
        for lane, (buffer, words) in enumerate(zip(self.buffers, self.encode(stamps), strict=True)):
            if only in (None, lane):
                buffer[place] = words

    def poison(self, rows: Sequence[int]) -> None:
        self.write(rows, [POISON] * len(rows))

    def copy_of(self, lane: int) -> Array:
        return self.buffers[lane] + 0

    def decode(self, buffers: Sequence[Array] | None = None) -> Array:
        """[lanes, rows, words], each word the stamp that it holds."""
        words = (
            _library(self.tags).concatenate(buffers or self.buffers).reshape(len(self.names), -1, self.tags.shape[2])
        )
        return words ^ (self.tags * (words != BLANK))


@dataclass
class VirtualLanes(Lanes):
    """A unified sub-pool, seen by virtual id. Its buffers span the whole arena, which others share."""

    page: int
    table: Array  # an alias of SGLang's page table

    def _physical(self, rows: Array) -> Array:
        return self.table[rows // self.page].clip(0) * self.page + rows % self.page

    def write(self, rows: Sequence[int], stamps: Sequence[int], only: int | None = None) -> None:
        super().write(self._physical(self._array(rows)), stamps, only)

    def poison(self, rows: Sequence[int]) -> None:
        """A freed id has no bytes, and reads as the padding page."""

    def decode(self, buffers: Sequence[Array] | None = None) -> Array:
        return super().decode(buffers)[:, self._physical(self._array(range((len(self.table) - 1) * self.page)))]


def _library(array: Array) -> ModuleType:
    return numpy if isinstance(array, numpy.ndarray) else torch


def _agreed(words: Array, axes: tuple[int, ...]) -> Array:
    arrays = _library(words)
    lowest = arrays.amin(words, axes)
    return arrays.where(lowest == arrays.amax(words, axes), lowest, _TORN)


def read(decoded: Sequence[Array]) -> list[list[Content]]:
    """Each row's stamp. Rows are compared where they lie, and the results are fetched together."""
    fetched = _library(decoded[0]).concatenate([_agreed(words, (0, 2)) for words in decoded]).tolist()
    contents, start = [], 0
    for words in decoded:
        content = fetched[start : start + words.shape[1]]
        start += len(content)
        if _TORN in content:
            torn = [row for row, stamp in enumerate(content) if stamp == _TORN]
            for row, lanes in zip(torn, _agreed(words[:, torn], (2,)).T.tolist(), strict=True):
                content[row] = tuple(lanes)
        contents.append(content)
    return contents


def stamps_in(data: bytes) -> frozenset[int]:
    return frozenset(word & STAMP_BITS for word in memoryview(data).cast("q"))


def lanes_of(stack: Stack) -> dict[Pool, Lanes]:
    config = stack.config
    words = config.heads * config.head_bytes // 8
    lanes: dict[Pool, Lanes] = {}
    for offset, (component, layers) in enumerate(stack.layers.items()):
        parts = _part_names(stack, component)
        names = tuple(f"layer {layer} {part}" for part in parts for layer in layers)
        lane_numbers = torch.arange(len(names))[:, None, None] + 8 * offset
        tags = (1 + (lane_numbers + 29 * torch.arange(words)) % 63) << 56
        tiers = {DEVICE: _device_buffers(stack, component)}
        if config.write_policy:
            tiers[HOST] = _host_buffers(stack, component)
        for tier, buffers in tiers.items():
            aliases = [each.view(len(each), -1).view(torch.int64).view(len(each), -1, words) for each in buffers]
            arrays = [tags.to(aliases[0].device), *aliases]
            if config.unified:
                arrays.append(stack.band(component).ids.virtual_to_physical)
            if stack.device == "cpu" and words <= 2:
                arrays = [array.numpy() for array in arrays]
            if config.unified:
                page = 1 if component == MAMBA else config.page
                lanes[tier, component] = VirtualLanes(names, arrays[1:-1], arrays[0], 1, page, arrays[-1])
            else:
                lanes[tier, component] = Lanes(names, arrays[1:], arrays[0], RING_COMPRESSION if config.ring else 1)
    return lanes


def _part_names(stack: Stack, component: str) -> tuple[str, ...]:
    if component == MAMBA:
        return ("conv", "temporal")
    return ("KV",) if stack.config.ring or stack.config.attention == "mla" else ("K", "V")


def _device_buffers(stack: Stack, component: str) -> list[torch.Tensor]:
    config, pool = stack.config, stack.pool
    if component == MAMBA:
        states = stack.allocator.state.pool.mamba_cache
        return [*states.conv[0], *states.temporal]
    if config.ring:
        return [buffer[pool.unified_swa_pages :] for buffer in pool.unified_kv_pool.kv_buffer]
    if config.attention == "mla":
        return list(pool.kv_buffer)
    if config.unified:
        pool = stack.cache.kv_storage().view(stack.sub_pools.get(component, component))
    elif config.window or config.mamba:
        pool = pool.swa_kv_pool if component == SWA else pool.full_kv_pool
    return [*pool.k_buffer, *pool.v_buffer]


def _host_buffers(stack: Stack, component: str) -> list[torch.Tensor]:
    config = stack.config
    pool = stack.cache.host_pool_group.get_pool(PoolName.DEEPSEEK_V4_C4 if config.ring else HOST_POOL_NAMES[component])
    if component == MAMBA:
        parts = [pool.conv_buffer[0], pool.temporal_buffer]
    else:
        parts = [pool.kv_buffer] if config.ring or config.attention == "mla" else [pool.k_buffer, pool.v_buffer]
    return [layer for part in parts for layer in part.unbind(0 if config.host_layout == "layer_first" else 1)]
