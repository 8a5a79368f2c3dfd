"""Stamps in SGLang's real buffers. A lane is one layer's K, V, or part of a Mamba state."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from types import ModuleType

import numpy
import torch
from sglang.srt.mem_cache.hicache_storage import PoolName

from radixspec.differential.adapter import release
from radixspec.differential.adapter.exceptions import Reported
from radixspec.differential.adapter.stack import Stack
from radixspec.differential.adapter.theirs import KvPool, Tensor
from radixspec.differential.formats.config import RING_COMPRESSION
from radixspec.invariants.activities import Content
from radixspec.invariants.observation import CHECKPOINTS, Pool
from radixspec.invariants.stamps import BLANK, POISON, STAMP_BITS
from radixspec.invariants.violation import contract, pool_label
from radixspec.models.state import DEVICE, FULL, HOST, MAMBA, SWA

from .sides import TORN, Quantised, Side, rows_at, sides_of

HOST_POOL_NAMES = {FULL: PoolName.KV, SWA: PoolName.SWA, MAMBA: PoolName.MAMBA}
COMPONENTS_BY_POOL = {name: component for component, name in HOST_POOL_NAMES.items()}
# A torch tensor, or for narrow rows on CPU its numpy view, on which the same calls take a third of the time.
Array = Tensor


@dataclass
class Lanes:
    names: tuple[str, ...]
    buffers: list[Array]  # aliases of SGLang's, as 64-bit words: [pages, rows in a page, words]
    tags: Array  # [lanes, 1, words], so that a row in the wrong lane or shifted within it is wrong
    grain: int
    phase: int = 0
    sides: Sequence[Side] = ()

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
        if not only:
            self.write_sides(rows, stamps)

    def write_sides(self, rows: Sequence[int], stamps: Sequence[int], of_the_draft: bool = False) -> None:
        for side in self.sides:
            if side.is_draft == of_the_draft:
                side.write(rows, stamps)

    def as_bytes(self, name: str, stamps: Sequence[int]) -> Tensor:
        """The rows that a kernel would give for the lane of that name."""
        if side := next((side for side in self.sides if side.name == name), None):
            return torch.as_tensor(side.pattern(stamps))
        return torch.as_tensor(self.encode(stamps)[self.names.index(name)]).view(torch.uint8)

    def poison(self, rows: Sequence[int]) -> None:
        self.write(rows, [POISON] * len(rows))
        self.write_sides(rows, [POISON] * len(rows), of_the_draft=True)

    def named(self, slots: list[int]) -> list[int]:
        """The ids by which the tree knows the slots that a kernel is given."""
        return slots

    def copy_of(self, lane: int) -> Array:
        return self.buffers[lane] + 0

    def decode(self, buffers: Sequence[Array] | None = None) -> Array:
        """[lanes, rows, words], each word the stamp that it holds."""
        arrays = _library(self.tags)
        words = arrays.concatenate(buffers or self.buffers).reshape(len(self.buffers), -1, self.tags.shape[2])
        words = words ^ (self.tags * (words != BLANK))
        if not self.sides:
            return words
        first = numpy.asarray(words[0, :, 0])
        others = numpy.stack([side.decode(first) for side in self.sides])[:, :, None].repeat(words.shape[2], 2)
        return arrays.concatenate([words, arrays.asarray(others)])


@dataclass(kw_only=True)
class VirtualLanes(Lanes):
    """A unified sub-pool, seen by virtual id. Its buffers span the whole arena, which others share."""

    page: int
    table: Array  # an alias of SGLang's page table

    def _physical(self, rows: Array) -> Array:
        return self.table[rows // self.page].clip(0) * self.page + rows % self.page

    def write(self, rows: Sequence[int], stamps: Sequence[int], only: int | None = None) -> None:
        super().write(self._physical(self._array(rows)), stamps, only)

    def named(self, slots: list[int]) -> list[int]:
        pages = {physical: virtual for virtual, physical in enumerate(self.table.tolist())} | {0: 0}
        return [pages.get(slot // self.page, 0) * self.page + slot % self.page for slot in slots]

    def poison(self, rows: Sequence[int]) -> None:
        """A freed id has no bytes, and reads as the padding page."""

    def decode(self, buffers: Sequence[Array] | None = None) -> Array:
        return super().decode(buffers)[:, self._physical(self._array(range((len(self.table) - 1) * self.page)))]


def _library(array: Array) -> ModuleType:
    return numpy if isinstance(array, numpy.ndarray) else torch


def _agreed(words: Array, axes: tuple[int, ...]) -> Array:
    arrays = _library(words)
    lowest = arrays.amin(words, axes)
    return arrays.where(lowest == arrays.amax(words, axes), lowest, TORN)


def read(decoded: Sequence[Array]) -> list[list[Content]]:
    """Each row's stamp. Rows are compared where they lie, and the results are fetched together."""
    fetched = _library(decoded[0]).concatenate([_agreed(words, (0, 2)) for words in decoded]).tolist()
    contents, start = [], 0
    for words in decoded:
        content = fetched[start : start + words.shape[1]]
        start += len(content)
        if TORN in content:
            torn = [row for row, stamp in enumerate(content) if stamp == TORN]
            for row, lanes in zip(torn, _agreed(words[:, torn], (2,)).T.tolist(), strict=True):
                content[row] = tuple(lanes)
        contents.append(content)
    return contents


def stamps_in(data: bytes) -> frozenset[int]:
    return frozenset(word & STAMP_BITS for word in memoryview(data).cast("q"))


def lanes_of(stack: Stack) -> dict[Pool, Lanes]:
    lanes: dict[Pool, Lanes] = {}
    for component in stack.layers:
        buffers = {(DEVICE, component): _device_buffers(stack, component)}
        if stack.config.write_policy:
            buffers[HOST, component] = _host_buffers(stack, component)
        if component == MAMBA and stack.checkpoints:
            buffers[CHECKPOINTS] = list(stack.checkpoints.conv[0])
        words = buffers[DEVICE, component][0][0].nbytes // 8
        lanes |= {pool: _lanes(stack, pool, own, words) for pool, own in buffers.items()}
        on_device = lanes[DEVICE, component]
        on_device.sides = _sides(stack, component, on_device)
        on_device.names += tuple(side.name for side in on_device.sides)
    return lanes


def _lanes(stack: Stack, pool: Pool, buffers: list[Tensor], words: int) -> Lanes:
    config, share, component = stack.config, stack.share, pool[1]
    layers, parts = stack.layers[component], _part_names(stack, component)
    names = tuple(f"layer {layer} {part}" for part in parts for layer in layers)
    if len(buffers) != len(names):
        summary = (
            f"the {pool_label(pool)} pool has {len(buffers) // len(parts)} layers, and the model gives it {layers}"
        )
        raise Reported(contract("content", f"{pool_label(pool)} layers", summary))
    # Another rank's or stage's bytes are wrong too.
    shard = (
        share.rank % (share.writers(config, component) // share.stages) + layers[0] * (share.stages > 1) * share.ranks
    )
    numbers = torch.arange(len(names))[:, None, None] + 8 * list(stack.layers).index(component) + 11 * shard
    tags = (1 + (numbers + 29 * torch.arange(words)) % 63) << 56
    aliases = [each.view(len(each), -1).view(torch.int64).view(len(each), -1, words) for each in buffers]
    arrays, is_virtual = [tags.to(aliases[0].device), *aliases], config.unified and pool[0] == DEVICE
    if is_virtual:
        arrays.append(stack.band(component).ids.virtual_to_physical)
    if stack.device == "cpu" and config.heads * config.head_bytes <= 16:
        arrays = [array.numpy() for array in arrays]
    if is_virtual:
        page = 1 if component == MAMBA else config.page
        return VirtualLanes(names, arrays[1:-1], arrays[0], 1, page=page, table=arrays[-1])
    if config.ring:
        return Lanes(names, arrays[1:], arrays[0], RING_COMPRESSION, RING_COMPRESSION - 1)
    stride = share.stride if component == FULL else 1
    return Lanes(names, arrays[1:], arrays[0], stride, share.rank % stride)


def _sides(stack: Stack, component: str, lanes: Lanes) -> list[Side]:
    config, slots = stack.config, len(lanes.buffers[0])
    if stack.device != "cpu" or config.ring or config.unified or not release.follows_spec:
        return []
    pool, page = _pool_of(stack, component), 1 if component == MAMBA else config.page // lanes.grain
    if component == MAMBA and stack.checkpoints:
        states = zip(stack.layers[MAMBA], pool.mamba_cache.temporal, strict=True)
        return [Quantised(f"layer {at} temporal", rows_at(it.data_ptr(), it.nbytes, slots)) for at, it in states]
    sides = sides_of(pool, lanes.addresses, slots, page)
    return sides + (sides_of(stack.draft_pool, (), slots, page, True) if stack.draft_pool and component == FULL else [])


def _part_names(stack: Stack, component: str) -> tuple[str, ...]:
    if component == MAMBA:
        return ("conv",) if stack.checkpoints else ("conv", "temporal")
    return ("KV",) if stack.config.ring or stack.config.attention == "mla" else ("K", "V")


def _pool_of(stack: Stack, component: str) -> KvPool:
    config, pool = stack.config, stack.pool
    if component == MAMBA:
        return stack.allocator.state.pool
    if config.unified:
        return stack.cache.kv_storage().view(stack.sub_pools.get(component, component))
    if config.window or config.mamba:
        return pool.swa_kv_pool if component == SWA else pool.full_kv_pool
    return pool


def _device_buffers(stack: Stack, component: str) -> list[torch.Tensor]:
    if stack.config.ring:
        return [buffer[stack.pool.unified_swa_pages :] for buffer in stack.pool.unified_kv_pool.kv_buffer]
    pool = _pool_of(stack, component)
    if component == MAMBA:
        return [*pool.mamba_cache.conv[0], *(() if stack.checkpoints else pool.mamba_cache.temporal)]
    return list(pool.kv_buffer) if stack.config.attention == "mla" else [*pool.k_buffer, *pool.v_buffer]


def _host_buffers(stack: Stack, component: str) -> list[torch.Tensor]:
    config = stack.config
    pool = stack.cache.host_pool_group.get_pool(PoolName.DEEPSEEK_V4_C4 if config.ring else HOST_POOL_NAMES[component])
    if component == MAMBA:
        parts = [pool.conv_buffer[0], pool.temporal_buffer]
    else:
        parts = [pool.kv_buffer] if config.ring or config.attention == "mla" else [pool.k_buffer, pool.v_buffer]
    # A draft model's layer may be packed in behind them, and is judged when it is read back.
    own = slice(len(stack.layers[component]) if stack.draft_pool else None)
    return [layer for part in parts for layer in part.unbind(0 if config.host_layout == "layer_first" else 1)[own]]
