"""One pipeline stage's real pools and host stack. Bytes go to the host and back, one transfer id at a time."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from types import SimpleNamespace

import torch
from msgspec import structs
from sglang.srt.mem_cache.kv.decl import STATE_PART

from radixspec.differential.adapter.directed.pools import DeepSeekV4, Pools, static_pools
from radixspec.differential.adapter.stack import Layers
from radixspec.differential.adapter.theirs import KvPool, Result
from radixspec.differential.formats.config import Config
from radixspec.invariants.proofs.evidence import Inputs
from radixspec.invariants.proofs.symbols import Value
from radixspec.models.launch.layer_maps import deepseek_v4_pools
from radixspec.models.launch.layouts import Layout
from radixspec.models.state import MAMBA, SWA

from . import servers

_DEEPSEEK_V4_PAGE = 256
Lane = tuple[str, int]  # a pool, and a layer of the model
# How the model reads a layer of each pool. Each of these waits for that layer's transfer.
_READERS: dict[str, Callable[[KvPool, int], torch.Tensor]] = {
    "full": lambda pool, layer: pool.get_key_buffer(layer),
    "swa": lambda pool, layer: pool.get_key_buffer(layer),
}
_DEEPSEEK_V4_READERS: dict[str, Callable[[KvPool, int], torch.Tensor]] = {
    "swa": lambda pool, layer: pool.get_swa_key_buffer_radix(layer),
    "c4": lambda pool, layer: pool.get_extra_key_buffer(layer),
    "c128": lambda pool, layer: pool.get_extra_key_buffer(layer),
    "c4 indexer": lambda pool, layer: pool.get_index_k_with_scale_buffer(layer),
    "c4 state": lambda pool, layer: pool.get_attention_compress_states(layer).kv_score_buffer.kv_score,
    "c4 indexer state": lambda pool, layer: pool.get_indexer_compress_states(layer).kv_score_buffer.kv_score,
}
_RING_READERS = _DEEPSEEK_V4_READERS | dict.fromkeys(("c4", "c128"), lambda pool, layer: pool.get_unified_kv(layer))


def _hybrid_stage(config: Config, layers: Sequence[str], stage: range) -> tuple[Config, Layers]:
    kinds = {kind for layer in layers for kind in layer.split("+")}
    config = structs.replace(
        config, window=1 if SWA in kinds else None, mamba="no_buffer" if MAMBA in kinds else None, first_layer=stage[0]
    )
    return config, {kind: [layer for layer in stage if kind in layers[layer]] for kind in kinds}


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
        config, stage = servers.config_of(layout), range(start, end)
        own: Layers | DeepSeekV4
        if deepseek_v4:
            own = DeepSeekV4(layers, stage, state_slots=servers.DEEPSEEK_V4_STATE_SLOTS)
        else:
            config, own = _hybrid_stage(config, layers, stage)
        pools = static_pools(config, "cpu", own)
        cache = servers.build_cache(server_args, layout, config, pools, core)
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
    entries: Sequence[Result], count: int, buffers: dict[Lane, torch.Tensor]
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
