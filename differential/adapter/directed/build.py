"""SGLang's own pools, allocators and cache, built tiny from a configuration."""

from __future__ import annotations

import atexit
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from sglang.srt.configs.mamba_utils import Mamba2CacheParams, Mamba2StateDType, Mamba2StateShape
from sglang.srt.environ import envs
from sglang.srt.mem_cache.allocator import PagedTokenToKVPoolAllocator, TokenToKVPoolAllocator
from sglang.srt.mem_cache.allocator.swa import SWATokenToKVPoolAllocator
from sglang.srt.mem_cache.cache_init_params import CacheInitParams
from sglang.srt.mem_cache.deepseek_v4_memory_pool import DeepSeekV4TokenToKVPool
from sglang.srt.mem_cache.kv_cache_builder import swa_gates_tree_prefix_match
from sglang.srt.mem_cache.memory_pool import (
    HybridLinearKVPool,
    HybridReqToTokenPool,
    MHATokenToKVPool,
    MLATokenToKVPool,
    ReqToTokenPool,
)
from sglang.srt.mem_cache.static_kv_storage import StaticPoolShape, kv_storage_of
from sglang.srt.mem_cache.swa_memory_pool import SWAKVPool
from sglang.srt.mem_cache.unified_cache.component_type import ComponentType
from sglang.srt.mem_cache.unified_cache.unified_tree_core import UnifiedTreeCore
from sglang.srt.mem_cache.unified_radix_cache import UnifiedRadixCache
from sglang.srt.runtime_context import SpawnRanks, publish
from sglang.srt.server_args import ServerArgs

from radixspec.differential.adapter.hardware import standins
from radixspec.differential.errors import CannotCheck
from radixspec.differential.formats.config import RING_COMPRESSION, Config
from radixspec.models.state import FULL, MAMBA, SWA

from . import unified

TYPES = {FULL: ComponentType.FULL, SWA: ComponentType.SWA, MAMBA: ComponentType.MAMBA}
LAYERS_PER_POOL = 2
RETRACT_DECODE_STEPS = 2  # SGLang's 20 would empty a tiny pool at every retraction

options_set: set[str] = set()


@dataclass
class Stack:
    config: Config
    device: str
    rows: Any
    pool: Any
    allocator: Any
    cache: Any
    kinds: dict[str, Any]  # by component: its ComponentType
    sub_pools: dict[str, str]  # by window: SGLang's name for it
    params: CacheInitParams = None

    def band(self, component: str) -> Any:
        """The component's own allocator in a unified pool."""
        if component in self.sub_pools:
            return self.allocator.window_allocators[self.sub_pools[component]]
        return self.allocator.mamba_allocator if component == MAMBA else self.allocator.full_attn_allocator


def layers_of(config: Config) -> dict[str, list[int]]:
    """Interleaved, so that a layer's place in the model is not its place in its pool."""
    components = (FULL,) if config.ring else config.settings().components
    return {
        component: [config.first_layer + offset + len(components) * index for index in range(LAYERS_PER_POOL)]
        for offset, component in enumerate(components)
    }


@contextmanager
def configured(config: Config, device: str) -> Iterator[Any]:
    """Set what SGLang keeps per process, and yield its launch arguments."""
    server_args = ServerArgs(
        model_path="dummy",
        device=device,
        page_size=config.page,
        attention_backend="torch_native" if device == "cpu" else "triton",
        disable_overlap_schedule=True,
        **({"enable_unified_memory": True} if config.unified else {}),
        **config.state_flags,
        **config.hicache_flags,
    )
    standins.set_state_chunk(server_args, max(config.state_chunk, config.page))
    switches = {
        envs.SGLANG_INVARIANT_CHECK: 2,
        **{getattr(envs, name): value for name, value in config.window_switches.items()},
        envs.SGLANG_OPT_MAMBA_SKIP_DECODE_LOCK: config.decode_unlocks_state,
        envs.SGLANG_OPT_MAMBA_HOST_ONLY_CHECKPOINT: config.host_only_states,
        envs.SGLANG_RETRACT_DECODE_STEPS: RETRACT_DECODE_STEPS,
        envs.SGLANG_OPT_SCHEDULER_SHM_SYNC: False,
    }
    with ExitStack() as undo:
        undo.enter_context(standins.installed(device, config.ring))
        if config.unified and device == "cpu":
            undo.enter_context(standins.unified_allocation_kernels())
        if config.linker:
            undo.enter_context(standins.linker_clock())
        for switch, value in switches.items():
            undo.enter_context(switch.override(value))
        publish(server_args, role="scheduler", ranks=SpawnRanks(world_rank=0))
        yield server_args


def build(config: Config, core: str, device: str, server_args: Any, storage: Path | None, group: Any) -> Stack:
    if config.unified:
        slots = unified.storage_of(config, device, layers_of(config))
        rows, allocator, sub_pools = slots.requests, slots.allocator, unified.sub_pools_of(config)
    else:
        rows, allocator, slots = _static_storage(config, device)
        sub_pools = {SWA: SWA} if config.window else {}
    pool = allocator.get_kvcache()
    if config.mamba:
        allocator.state.bind_routes(pool.layer_router)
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
    params = CacheInitParams(**options)
    cache = new_cache(config, core, params)
    kinds = {
        name: cache.window_slot_of(sub_pools[name]) if config.unified and name in sub_pools else TYPES[name]
        for name in config.settings().components
    }
    stack = Stack(config, device, rows, pool, allocator, cache, kinds, sub_pools, params)
    if config.write_policy:
        with envs.SGLANG_HICACHE_FILE_BACKEND_STORAGE_DIR.override(str(storage)):
            stack.cache.init_hicache(server_args, params)
        _wire_host_tier(stack)
    return stack


def _static_storage(config: Config, device: str) -> tuple[Any, Any, Any]:
    rows = _rows(config, device)
    pool = _ring_pool(config, device) if config.ring else _pool(config, device, rows)
    allocator = _allocator(config, device, rows, pool)
    if config.mamba:
        allocator.state = rows.state
    shape = StaticPoolShape(
        has_window=bool(config.window),
        has_state=bool(config.mamba),
        token_capacity=allocator.size,
        window=config.window,
        checkpoint_interval=config.state_chunk if config.mamba else None,
    )
    return rows, allocator, kv_storage_of(rows, allocator, shape=shape)


def new_cache(config: Config, core: str, params: Any) -> Any:
    cache = UnifiedRadixCache(params)
    if isinstance(cache.tree_core, UnifiedTreeCore) != (core == "python"):
        raise CannotCheck(
            f"asked for the {core} core, but SGLang built {type(cache.tree_core).__name__} under torch "
            f"{torch.__version__}. Install an SGLang and torch that have this core, or leave it out of --cores."
        )
    return cache


def _wire_host_tier(stack: Stack) -> None:
    cache, controller = stack.cache, stack.cache.cache_controller
    atexit.unregister(cache.shutdown)
    cache.load_back_threshold = stack.config.load_back_threshold
    # As in a scheduler without overlap: both fences name the forward stream, and forwards run on the current one.
    controller.load_fence_stream = controller.write_fence_stream = torch.get_device_module(stack.device).Stream()
    for entry in cache.host_pool_group.entry_map.values() if stack.device == "cpu" else ():
        entry.host_pool.pin_memory = False


def _rows(config: Config, device: str) -> Any:
    common = {
        "size": config.rows,
        "row_width": config.row_width,
        "device": device,
        "enable_memory_saver": False,
    }
    if not config.mamba:
        return ReqToTokenPool(**common)
    layers = layers_of(config)[MAMBA]
    width = config.heads * config.head_bytes // torch.bfloat16.itemsize
    shape = Mamba2StateShape(
        conv=[(width, 1)], temporal=(1, 1, width), intermediate_size=1, conv_dim=width, ssm_state_size=width,
        num_heads=1, head_dim=1, state_size=width, conv_kernel=2,
    )  # fmt: skip
    dtype = Mamba2StateDType(conv=torch.bfloat16, temporal=torch.bfloat16)
    return HybridReqToTokenPool(
        **common,
        mamba_size=config.states,
        mamba_spec_state_size=config.rows,
        cache_params=Mamba2CacheParams(shape=shape, layers=layers, dtype=dtype),
        mamba_layer_ids=layers,
        enable_mamba_extra_buffer=config.mamba == "extra_buffer",
        enable_overlap_schedule=config.two_track_slots,
        start_layer=config.first_layer,
    )


def _pool(config: Config, device: str, rows: Any) -> Any:
    layers, dtype = layers_of(config), getattr(torch, config.dtype)
    head_dim = config.head_bytes // dtype.itemsize
    common = {
        "size": config.full_pages * config.page,
        "page_size": config.page,
        "dtype": dtype,
        "device": device,
        "enable_memory_saver": False,
    }
    stage = {"layer_num": LAYERS_PER_POOL, "start_layer": layers[FULL][0], "end_layer": layers[FULL][-1] + 1}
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


def _ring_pool(config: Config, device: str) -> Any:
    tokens = config.full_pages * config.page
    half_row = config.head_bytes // torch.bfloat16.itemsize // 2
    return DeepSeekV4TokenToKVPool(
        max_num_reqs=config.rows,
        swa_size=config.swa_pages * config.page,
        c4_size=tokens // RING_COMPRESSION,
        c128_size=tokens // 128 + 1,
        c4_state_pool_size=0,
        c128_state_pool_size=0,
        page_size=config.page,
        swa_page_size=config.page,
        dtype=torch.bfloat16,
        c4_state_dtype=torch.float32,
        c128_state_dtype=torch.float32,
        qk_nope_head_dim=half_row,
        qk_rope_head_dim=half_row,
        indexer_head_dim=128,
        layer_num=LAYERS_PER_POOL,
        start_layer=0,
        end_layer=LAYERS_PER_POOL,
        device=device,
        enable_memory_saver=False,
        compression_ratios=[RING_COMPRESSION] * LAYERS_PER_POOL,
        sliding_window=config.window,
    )


def _allocator(config: Config, device: str, rows: Any, pool: Any) -> Any:
    common = {
        "size": config.full_pages * config.page,
        "dtype": getattr(torch, config.dtype),
        "device": device,
        "kvcache": pool,
        "need_sort": config.sorted_free_lists,
    }
    if config.window:
        size_swa = config.swa_pages * config.page
        return SWATokenToKVPoolAllocator(**common, size_swa=size_swa, page_size=config.page, req_to_token_pool=rows)
    if config.page > 1:
        return PagedTokenToKVPoolAllocator(**common, page_size=config.page)
    return TokenToKVPoolAllocator(**common)
