"""SGLang's own rows, pools and allocators, built tiny. The unified pool has a builder of SGLang's."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from sglang.srt.configs.mamba_utils import Mamba2CacheParams, Mamba2StateDType, Mamba2StateShape
from sglang.srt.mem_cache.allocator import PagedTokenToKVPoolAllocator, TokenToKVPoolAllocator
from sglang.srt.mem_cache.allocator.swa import SWATokenToKVPoolAllocator
from sglang.srt.mem_cache.deepseek_v4_memory_pool import DeepSeekV4TokenToKVPool
from sglang.srt.mem_cache.memory_pool import (
    HybridLinearKVPool,
    HybridReqToTokenPool,
    MHATokenToKVPool,
    MLATokenToKVPool,
    ReqToTokenPool,
)
from sglang.srt.mem_cache.swa_memory_pool import SWAKVPool

from radixspec.differential.adapter import release
from radixspec.differential.adapter.stack import Layers
from radixspec.differential.adapter.theirs import Allocator, KvPool, Rows
from radixspec.differential.formats.config import RING_COMPRESSION, Config
from radixspec.models.state import FULL, MAMBA, SWA

LAYERS_PER_POOL = 2


class Pools(NamedTuple):
    rows: Rows
    kv: KvPool
    allocator: Allocator


class DeepSeekV4(NamedTuple):
    """A pipeline stage of that model. The launch arguments say whether its SWA is paged, a ring or a request window."""

    ratios: Sequence[int]  # each layer's compression
    stage: range
    head_dims: tuple[int, int] = (448, 64)  # without and with positions; paged SWA takes no others
    state_slots: int = 0


def layers_of(config: Config) -> Layers:
    """Interleaved, so that a layer's place in the model is not its place in its pool."""
    components = (FULL,) if config.ring else config.settings().components
    return {
        component: [config.first_layer + offset + len(components) * index for index in range(LAYERS_PER_POOL)]
        for offset, component in enumerate(components)
    }


def static_pools(config: Config, device: str, layers: Layers | DeepSeekV4 | None = None) -> Pools:
    """With the layers of a case, unless others are given."""
    if layers is None:
        layers = _ring_of(config) if config.ring else layers_of(config)
    if isinstance(layers, DeepSeekV4):
        rows, pool = _rows(config, device, []), _deepseek_v4_pool(config, device, layers)
        pages_swa = pool.needs_paged_swa_allocator
    else:
        rows = _rows(config, device, layers.get(MAMBA, []))
        pool, pages_swa = _pool(config, device, layers, rows), bool(config.window)
    allocator = _allocator(config, device, rows, pool, pages_swa)
    if config.mamba:
        allocator.state = rows.state
        rows.state.bind_routes(pool.layer_router)
    return Pools(rows, pool, allocator)


def _ring_of(config: Config) -> DeepSeekV4:
    half_row = config.head_bytes // torch.bfloat16.itemsize // 2
    return DeepSeekV4([RING_COMPRESSION] * LAYERS_PER_POOL, range(LAYERS_PER_POOL), (half_row, half_row))


def _rows(config: Config, device: str, layers: list[int]) -> Rows:
    common = {
        "size": config.rows,
        "row_width": config.row_width,
        "device": device,
        "enable_memory_saver": False,
    }
    if not config.mamba:
        return release.adapted(ReqToTokenPool)(**common)
    width = config.heads * config.head_bytes // torch.bfloat16.itemsize
    shape = Mamba2StateShape(
        conv=[(width, 1)], temporal=(1, 1, width), intermediate_size=1, conv_dim=width, ssm_state_size=width,
        num_heads=1, head_dim=1, state_size=width, conv_kernel=2,
    )  # fmt: skip
    dtype = Mamba2StateDType(conv=torch.bfloat16, temporal=torch.bfloat16)
    return release.adapted(HybridReqToTokenPool)(
        **common,
        mamba_size=config.states,
        mamba_spec_state_size=config.rows,
        cache_params=Mamba2CacheParams(shape=shape, layers=layers, dtype=dtype),
        mamba_layer_ids=layers,
        enable_mamba_extra_buffer=config.mamba == "extra_buffer",
        enable_overlap_schedule=config.two_track_slots,
        start_layer=config.first_layer,
    )


def _pool(config: Config, device: str, layers: Layers, rows: Rows) -> KvPool:
    dtype = getattr(torch, config.dtype)
    head_dim = config.head_bytes // dtype.itemsize
    common = {
        "size": config.full_pages * config.page,
        "page_size": config.page,
        "dtype": dtype,
        "device": device,
        "enable_memory_saver": False,
    }
    stage = {
        "layer_num": len(layers[FULL]),
        "start_layer": config.first_layer,
        "end_layer": max(layers[FULL], default=0) + 1,
    }
    if config.attention == "mla":
        return MLATokenToKVPool(
            **common, **stage, kv_lora_rank=head_dim - head_dim // 2, qk_rope_head_dim=head_dim // 2
        )
    common |= {"head_num": config.heads, "head_dim": head_dim}
    if config.window:
        return SWAKVPool(
            **common,
            size_swa=config.swa_pages * config.page,
            full_attention_layer_ids=layers[FULL],
            swa_attention_layer_ids=layers[SWA],
        )
    if config.mamba:
        return HybridLinearKVPool(
            **common, full_attention_layer_ids=layers[FULL], mamba_pool=rows.mamba_pool, start_layer=config.first_layer
        )
    return MHATokenToKVPool(**common, **stage)


def _deepseek_v4_pool(config: Config, device: str, model: DeepSeekV4) -> KvPool:
    tokens = config.full_pages * config.page
    return DeepSeekV4TokenToKVPool(
        max_num_reqs=config.rows,
        swa_size=config.swa_pages * config.page,
        c4_size=tokens // RING_COMPRESSION,
        c128_size=math.ceil((tokens + config.page) / 128),  # with the padding page
        c4_state_pool_size=model.state_slots,
        c128_state_pool_size=0,
        page_size=config.page,
        swa_page_size=config.page,
        dtype=torch.bfloat16 if config.ring else torch.float8_e4m3fn,
        c4_state_dtype=torch.float32,
        c128_state_dtype=torch.float32,
        qk_nope_head_dim=model.head_dims[0],
        qk_rope_head_dim=model.head_dims[1],
        indexer_head_dim=128,
        layer_num=len(model.stage),
        start_layer=model.stage.start,
        end_layer=model.stage.stop,
        device=device,
        enable_memory_saver=False,
        compression_ratios=list(model.ratios),
        sliding_window=config.window,
    )


def _allocator(config: Config, device: str, rows: Rows, pool: KvPool, pages_swa: bool) -> Allocator:
    common = {
        "size": config.full_pages * config.page,
        "dtype": getattr(torch, config.dtype),
        "device": device,
        "kvcache": pool,
        "need_sort": config.sorted_free_lists,
    }
    if pages_swa:
        sizes = {"size_swa": config.swa_pages * config.page, "page_size": config.page}
        return release.adapted(SWATokenToKVPoolAllocator)(**common, **sizes, req_to_token_pool=rows)
    if config.page > 1:
        return PagedTokenToKVPoolAllocator(**common, page_size=config.page)
    return TokenToKVPoolAllocator(**common)
