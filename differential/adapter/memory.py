"""Stamps in SGLang's real buffers. A lane is one layer's K, V, or part of a Mamba state."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from sglang.srt.mem_cache.hicache_storage import PoolName

from radixspec.differential.config import RING_COMPRESSION
from radixspec.invariants.observation import Content, Pool
from radixspec.invariants.stamps import BLANK, POISON, STAMP_BITS
from radixspec.models.tree import DEVICE, FULL, HOST, MAMBA, SWA

from .build import Stack, layers_of

HOST_POOL_NAMES = {FULL: PoolName.KV, SWA: PoolName.SWA, MAMBA: PoolName.MAMBA}
_TORN = -1


@dataclass
class Lanes:
    names: tuple[str, ...]
    buffers: list[torch.Tensor]  # aliases of SGLang's, as 64-bit words: [pages, rows in a page, words]
    tags: torch.Tensor  # [lanes, 1, words], so that a row in the wrong lane or shifted within it is wrong
    grain: int

    def encode(self, stamps: Sequence[int]) -> torch.Tensor:
        """[lanes, len(stamps), words]"""
        return torch.tensor(stamps, dtype=torch.int64, device=self.tags.device)[:, None] ^ self.tags

    def write(self, rows: Sequence[int], stamps: Sequence[int]) -> None:
        index = torch.tensor(rows, dtype=torch.int64, device=self.tags.device)
        per_page = self.buffers[0].shape[1]
        place = (index // per_page, index % per_page)
        for buffer, words in zip(self.buffers, self.encode(stamps), strict=True):
            buffer[place] = words

    def poison(self, rows: Sequence[int]) -> None:
        self.write(rows, [POISON] * len(rows))

    def decode(self, buffers: Sequence[torch.Tensor] | None = None) -> torch.Tensor:
        """[lanes, rows, words], each word the stamp that it holds."""
        words = torch.stack(buffers or self.buffers).flatten(1, 2)
        return torch.where(words == BLANK, words, words ^ self.tags)


def read(decoded: Sequence[torch.Tensor]) -> list[list[Content]]:
    """Each row's stamp. Rows are compared where they lie, and the results fetched together."""
    summaries = []
    for words in decoded:
        lowest, highest = words.amin((0, 2)), words.amax((0, 2))
        summaries.append(lowest.masked_fill_(lowest != highest, _TORN))
    fetched = torch.cat(summaries).tolist()
    contents, start = [], 0
    for words in decoded:
        content = fetched[start : start + words.shape[1]]
        start += len(content)
        if _TORN in content:
            torn = [row for row, stamp in enumerate(content) if stamp == _TORN]
            for row, lanes in zip(torn, _per_lane(words[:, torn]), strict=True):
                content[row] = tuple(lanes)
        contents.append(content)
    return contents


def _per_lane(words: torch.Tensor) -> Any:
    lowest, highest = words.amin(2), words.amax(2)
    return lowest.masked_fill_(lowest != highest, _TORN).T.tolist()


def stamps_in(data: bytes) -> frozenset[int]:
    return frozenset(word & STAMP_BITS for word in memoryview(data).cast("q"))


def lanes_of(stack: Stack) -> dict[Pool, Lanes]:
    config = stack.config
    words = config.heads * config.head_bytes // 8
    lanes = {}
    for offset, (component, layers) in enumerate(layers_of(config).items()):
        parts = _part_names(stack, component)
        names = tuple(f"layer {layer} {part}" for part in parts for layer in layers)
        lane_numbers = torch.arange(len(names))[:, None, None] + 8 * offset
        tags = (1 + (lane_numbers + 29 * torch.arange(words)) % 63) << 56
        tiers = {DEVICE: _device_buffers(stack, component)}
        if config.write_policy:
            tiers[HOST] = _host_buffers(stack, component)
        for tier, buffers in tiers.items():
            aliases = [
                buffer.view(len(buffer), -1).view(torch.int64).view(len(buffer), -1, words) for buffer in buffers
            ]
            grain = RING_COMPRESSION if config.ring else 1
            lanes[tier, component] = Lanes(names, aliases, tags.to(aliases[0].device), grain)
    return lanes


def _part_names(stack: Stack, component: str) -> tuple[str, ...]:
    if component == MAMBA:
        return ("conv", "temporal")
    return ("KV",) if stack.config.ring or stack.config.attention == "mla" else ("K", "V")


def _device_buffers(stack: Stack, component: str) -> list[torch.Tensor]:
    config, pool = stack.config, stack.pool
    if component == MAMBA:
        states = stack.rows.mamba_pool.mamba_cache
        return [*states.conv[0], *states.temporal]
    if config.ring:
        return [buffer[pool.unified_swa_pages :] for buffer in pool.unified_kv_pool.kv_buffer]
    if config.attention == "mla":
        return list(pool.kv_buffer)
    if config.window or config.mamba:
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
