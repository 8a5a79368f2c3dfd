"""One pipeline stage's real pools and host stack. Bytes go to the host and back, one transfer id at a time."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from sglang.srt.configs.mamba_utils import Mamba2CacheParams, Mamba2StateDType, Mamba2StateShape
from sglang.srt.mem_cache.allocator import TokenToKVPoolAllocator
from sglang.srt.mem_cache.kv.decl import STATE_PART
from sglang.srt.mem_cache.memory_pool import HybridLinearKVPool, HybridReqToTokenPool, ReqToTokenPool

from radixspec.invariants.proofs.evidence import Inputs
from radixspec.invariants.proofs.symbols import Value
from radixspec.models.launch.layer_maps import deepseek_v4_pools
from radixspec.models.launch.layouts import Layout

from . import servers
from .servers import Pools

_DEEPSEEK_V4_PAGE = 256
Lane = tuple[str, int]  # a pool, and a layer of the model
# How the model reads a layer of each pool. Each of these waits for that layer's transfer.
_READERS: dict[str, Callable[[Any, int], torch.Tensor]] = {
    "full": lambda pool, layer: pool.get_key_buffer(layer),
    "swa": lambda pool, layer: pool.get_key_buffer(layer),
}
_DEEPSEEK_V4_READERS: dict[str, Callable[[Any, int], torch.Tensor]] = {
    "swa": lambda pool, layer: pool.get_swa_key_buffer_radix(layer),
    "c4": lambda pool, layer: pool.get_extra_key_buffer(layer),
    "c128": lambda pool, layer: pool.get_extra_key_buffer(layer),
    "c4 indexer": lambda pool, layer: pool.get_index_k_with_scale_buffer(layer),
    "c4 state": lambda pool, layer: pool.get_attention_compress_states(layer).kv_score_buffer.kv_score,
    "c4 indexer state": lambda pool, layer: pool.get_indexer_compress_states(layer).kv_score_buffer.kv_score,
}
_RING_READERS = _DEEPSEEK_V4_READERS | dict.fromkeys(("c4", "c128"), lambda pool, layer: pool.get_unified_kv(layer))


def _hybrid_pools(layers: Sequence[str], start: int, end: int) -> Pools:
    def stage_layers(kind: str) -> list[int]:
        return [layer for layer in range(start, end) if kind in layers[layer]]

    has_window, has_states = (any(kind in layer for layer in layers) for kind in ("swa", "mamba"))
    rows = _state_rows(stage_layers("mamba"), start) if has_states else ReqToTokenPool(**servers.plain_rows(1))
    if has_window:
        pools = servers.swa_pools(rows, 1, stage_layers("full"), stage_layers("swa"))
    else:
        common = {"size": servers.PAGES, **servers.ON_CPU}
        pool = HybridLinearKVPool(
            **common, **servers.HEAD, page_size=1, full_attention_layer_ids=stage_layers("full"),
            mamba_pool=rows.mamba_pool, start_layer=start,
        )  # fmt: skip
        pools = Pools(rows, pool, TokenToKVPoolAllocator(**common, kvcache=pool, need_sort=False), window=None)
    if has_states:
        pools.allocator.state = rows.state
        rows.state.bind_routes(pools.kv.layer_router)
    return pools._replace(has_states=has_states)


def _state_rows(layers: list[int], start: int) -> HybridReqToTokenPool:
    sizes = dict.fromkeys(("intermediate_size", "conv_dim", "ssm_state_size", "num_heads", "head_dim", "state_size"), 1)
    shape = Mamba2StateShape(conv=[(4, 1)], temporal=(1, 1, 4), conv_kernel=2, **sizes)
    dtype = Mamba2StateDType(conv=torch.bfloat16, temporal=torch.bfloat16)
    params = Mamba2CacheParams(shape=shape, layers=layers, dtype=dtype)
    return HybridReqToTokenPool(
        **servers.plain_rows(1), mamba_size=servers.PAGES, mamba_spec_state_size=servers.ROWS, cache_params=params,
        mamba_layer_ids=layers, enable_mamba_extra_buffer=False, start_layer=start,
    )  # fmt: skip


def _read(pools: Pools, layout: Layout, lane: Lane) -> torch.Tensor:
    name, layer = lane
    if name == "mamba":
        return pools.rows.mamba_pool.mamba_cache.temporal[pools.kv.layer_router.read(layer, STATE_PART).view_layer_id]
    readers = _RING_READERS if layout.ring else _DEEPSEEK_V4_READERS if layout.deepseek_v4 else _READERS
    return readers[name](pools.kv, layer)


def transfer_stage(core: str, model: str, layers: list[Value], start: int, end: int, **_: object) -> Inputs:
    deepseek_v4, ring = model.startswith("DeepSeek-V4"), model.endswith("ring")
    layout = Layout(ring=ring, deepseek_v4=deepseek_v4, page=_DEEPSEEK_V4_PAGE if deepseek_v4 else 1, hicache=True)
    names = [deepseek_v4_pools(layer, ring) if deepseek_v4 else layer.split("+") for layer in layers]
    with servers.launched(layout, core) as server_args:
        if deepseek_v4:
            pools = servers.deepseek_v4_pools(layout, layers, start, end)
        else:
            pools = _hybrid_pools(layers, start, end)
        cache = servers.build_cache(server_args, layout, pools, core)
        waited: list[int] = []
        pools.kv.register_layer_transfer_counter(SimpleNamespace(wait_until=waited.append))
        buffers, waits = {}, []
        for lane in [(name, layer) for layer in range(start, end) for name in sorted(names[layer])]:
            buffers[lane] = _read(pools, layout, lane).view(torch.uint8)
            waits.append((*lane, waited.copy()))
            waited.clear()
        count = cache.cache_controller.transfer_layer_id_max
        moved = list(_round_trip(cache.host_pool_group.entries, count, buffers))
    stamps = dict(enumerate(buffers, 1))
    return {
        "transfers": count,
        "waits": waits,
        "routes": [(transfer, pool, place, layer) for transfer, place, (pool, layer), _ in moved],
        "garbled": [
            f"layer {lane[1]} of the {lane[0]} pool gets the bytes of {stamps.get(stamp, 'no layer')}"
            for _, _, lane, stamp in moved
            if stamps.get(stamp) != lane
        ],
    }


def _round_trip(
    entries: Sequence[Any], count: int, buffers: dict[Lane, torch.Tensor]
) -> Iterator[tuple[int, int, Lane, int]]:
    """Yields each transfer id and place in a pool, with the lane that it filled and the stamp that arrived."""
    pages = {entry.name: torch.arange(entry.host_pool.page_size, 2 * entry.host_pool.page_size) for entry in entries}
    for stamp, buffer in enumerate(buffers.values(), 1):
        buffer.fill_(stamp)
    for entry in entries:
        entry.host_pool.backup_from_device_all_layer(entry.device_pool, pages[entry.name], pages[entry.name], "direct")
    torch.cpu.current_stream().synchronize()
    for buffer in buffers.values():
        buffer.zero_()
    for transfer in range(count):
        for entry in entries:
            if (place := entry.layer_mapper(transfer)) is None:
                continue
            page = pages[entry.name]
            entry.host_pool.load_to_device_per_layer(entry.device_pool, page, page, place, "direct")
            torch.cpu.current_stream().synchronize()
            for lane, buffer in buffers.items():
                if stamp := int(buffer.max()):
                    yield transfer, place, lane, stamp
                    buffer.zero_()
