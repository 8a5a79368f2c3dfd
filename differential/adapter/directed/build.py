"""SGLang's own cache, built on tiny pools from a configuration."""

from __future__ import annotations

import atexit
from pathlib import Path

import torch
from sglang.srt.environ import envs
from sglang.srt.mem_cache.cache_init_params import CacheInitParams
from sglang.srt.mem_cache.kv_cache_builder import swa_gates_tree_prefix_match
from sglang.srt.mem_cache.static_kv_storage import StaticPoolShape, kv_storage_of
from sglang.srt.mem_cache.unified_cache.unified_tree_core import UnifiedTreeCore
from sglang.srt.mem_cache.unified_radix_cache import UnifiedRadixCache

from radixspec.differential.adapter import release
from radixspec.differential.adapter.stack import Stack, kinds_of
from radixspec.differential.adapter.theirs import Allocator, Arguments, Cache, Rows, Storage
from radixspec.differential.errors import CannotCheck
from radixspec.differential.formats.config import Config
from radixspec.models.state import SWA

from . import unified
from .pools import layers_of, static_pools

options_set: set[str] = set()


def build(
    config: Config, core: str, device: str, server_args: Arguments, storage: Path | None, group: str | None
) -> Stack:
    if config.unified:
        slots = unified.storage_of(config, device, layers_of(config))
        rows, allocator, sub_pools = slots.requests, slots.allocator, unified.sub_pools_of(config)
        pool = allocator.get_kvcache()
        if config.mamba:
            allocator.state.bind_routes(pool.layer_router)
    else:
        rows, pool, allocator = static_pools(config, device)
        slots = _storage_of(config, rows, allocator)
        sub_pools = {SWA: SWA} if config.window else {}
    slots.bind_window_retention(config.window, None)
    options = dict(  # noqa: C408
        disable=False,
        req_to_token_pool=rows,
        token_to_kv_pool_allocator=allocator,
        page_size=config.page,
        is_eagle=config.eagle,
        tp_cache_group=group,
        eviction_policy=config.policy,
        eviction_policy_config=config.policy_config,
        enable_media_prefix=config.media,
        enable_session_radix_cache=config.sessions,
        enable_kv_cache_events=config.kv_events,
        enable_mamba_extra_buffer=config.mamba == "extra_buffer",
        sliding_window_size=config.window,
        swa_gates_prefix_match=swa_gates_tree_prefix_match(allocator, pool),
        tree_slots=slots.tree_slots(),
        tree_core_backend=core,
    )
    options_set.update(options)
    params = release.adapted(CacheInitParams)(**options)
    with release.building(config, core, params):
        cache = UnifiedRadixCache(params)
        require_core(cache, core)
        kinds = kinds_of(config, cache, sub_pools)
        stack = Stack(config, device, rows, pool, allocator, cache, kinds, sub_pools, layers_of(config), params)
        if config.write_policy:
            with envs.SGLANG_HICACHE_FILE_BACKEND_STORAGE_DIR.override(str(storage)):
                cache.init_hicache(server_args, params)
            _wire_host_tier(stack)
    return stack


def _storage_of(config: Config, rows: Rows, allocator: Allocator) -> Storage:
    shape = StaticPoolShape(
        has_window=bool(config.window),
        has_state=bool(config.mamba),
        token_capacity=allocator.size,
        window=config.window,
        checkpoint_interval=config.state_chunk if config.mamba else None,
    )
    return kv_storage_of(rows, allocator, shape=shape)


def require_core(cache: Cache, core: str) -> None:
    if isinstance(cache.tree_core, UnifiedTreeCore) != (core == "python"):
        raise CannotCheck(
            f"asked for the {core} core, but SGLang built {type(cache.tree_core).__name__} under torch "
            f"{torch.__version__}. Install an SGLang and torch that have this core, or leave it out of --cores."
        )


def _wire_host_tier(stack: Stack) -> None:
    cache, controller = stack.cache, stack.cache.cache_controller
    atexit.unregister(cache.shutdown)
    cache.load_back_threshold = stack.config.load_back_threshold
    # As in a scheduler without overlap: both fences name the forward stream, and forwards run on the current one.
    controller.load_fence_stream = controller.write_fence_stream = torch.get_device_module(stack.device).Stream()
    for entry in cache.host_pool_group.entry_map.values() if stack.device == "cpu" else ():
        entry.host_pool.pin_memory = False
