"""Pools, caches and their stand-ins, as older releases build them."""

import threading
import time
from contextlib import nullcontext
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from sglang.srt.distributed import parallel_state
from sglang.srt.environ import envs
from sglang.srt.managers import cache_controller
from sglang.srt.mem_cache import deepseek_v4_memory_pool, kv_cache_builder, memory_pool, unified_radix_cache, utils
from sglang.srt.mem_cache.allocator import BaseTokenToKVPoolAllocator, paged
from sglang.srt.mem_cache.allocator.swa import SWATokenToKVPoolAllocator
from sglang.srt.mem_cache.cache_init_params import CacheInitParams
from sglang.srt.mem_cache.cpp_utils import native_hash
from sglang.srt.mem_cache.hybrid_cache import hybrid_cache_controller
from sglang.srt.runtime_context import publish
from sglang.srt.server_args import ServerArgs
from sglang.srt.utils import poll_timer

from radixspec.differential.adapter.directed import build, deployment, forward  # noqa: F401
from radixspec.differential.adapter.directed.build import TYPES
from radixspec.differential.adapter.hardware import standins
from radixspec.differential.adapter.probes import launches, servers  # noqa: F401
from radixspec.differential.errors import NotOffered
from radixspec.differential.formats.config import Config

from .lending import Derived, accepted, lend, parameters_of, replace


class States:
    """The Mamba slots of a row pool, and the waits that guard them."""

    def __init__(self, rows: Any) -> None:
        self.rows, self.pool = rows, rows.mamba_pool
        self.copy = getattr(rows, "copy_mamba_state", self.pool.copy_from)

    def bind_routes(self, router: Any) -> None:
        router.read = lambda layer, part: self.rows.mamba2_layer_index(layer)

    def pending_request_slots(self, rows: Any, request: Any) -> int:
        lacks_track = rows.enable_mamba_extra_buffer and request.kv.mamba_ping_pong_track_buffer is None
        return int((not request.kv.holds_mamba) + lacks_track * rows.mamba_ping_pong_track_buffer_size)


def _router(pool: Any) -> Any:
    pool.layer_router = SimpleNamespace(wait_for_part=lambda part: None)  # where there is a wait, the copy makes it
    return pool.layer_router


def _with_known_arguments(function: Any, /, **arguments: Any) -> Any:
    return function(**accepted(function, **arguments))


def _server_args(**arguments: Any) -> Any:
    if arguments.get("enable_encoder_swa_bounded_replay") and not hasattr(
        ServerArgs, "enable_encoder_swa_bounded_replay"
    ):
        raise NotOffered("the request window")
    return _with_known_arguments(ServerArgs, **{name: value for name, value in arguments.items() if value is not None})


def _platform(is_integrated_gpu: bool) -> Any:
    if is_integrated_gpu:
        raise NotOffered("a rule for integrated GPUs")
    return nullcontext()


def _rows(kind: Any, row_width: int, **arguments: Any) -> Any:
    return kind(max_context_len=row_width, **arguments)


def _write_place(slots: Any, physical: bool, window_locs: dict[str, Any] | None) -> Any:
    if not (window_locs or "physical" in parameters_of(memory_pool.KVWriteLoc)):
        return slots
    window = window_locs and next(iter(window_locs.values()))
    return _with_known_arguments(memory_pool.KVWriteLoc, loc=slots, swa_loc=window, physical=physical)


def _new_cache(new_cache: Any, config: Config, core: str, params: Any) -> Any:
    if config.policy in ("slru", "tlru") and "eviction_policy_config" not in parameters_of(CacheInitParams):
        raise NotOffered(f"the {config.policy} threshold")
    if config.policy not in utils._EVICTION_POLICY_FACTORIES:
        raise NotOffered(f"the {config.policy} policy")
    if config.ring and not params.token_to_kv_pool_allocator.swa_req_ring:
        raise NotOffered("the ring")
    params.tree_components = tuple(TYPES[name] for name in config.settings().components)
    with envs.SGLANG_UNIFIED_RADIX_TREE_CORE_BACKEND.override(core):
        return new_cache(config, core, params)


def _configured(configured: Any, config: Config, device: str) -> Any:
    if config.sessions or config.host_only_states or config.prefix_keys or config.media:
        raise NotOffered("sessions, host-only states, media or prefix keys in their present form")
    if config.unified or config.linker:
        raise NotOffered("the unified pool or the linker in their present form")
    return configured(config, device)


def _build(build: Any, *arguments: Any) -> Any:
    try:
        return build(*arguments)
    except ValueError as refusal:
        if "support" not in str(refusal):
            raise
        raise NotOffered(f"what they need ({str(refusal).split(';')[0]})") from None


def _build_kv_cache(**arguments: Any) -> Any:
    alone = SimpleNamespace(cpu_group=None, tp_size=1, tp_rank=0, pp_size=1, pp_rank=0, attn_cp_size=1, attn_cp_rank=0)
    groups = dict.fromkeys(("attn_tp_cpu_group", "tp_cpu_group", "attn_cp_cpu_group"))
    worker = arguments["tp_worker"]
    pools = worker.get_memory_pool()[:2]
    worker.get_memory_pool = lambda: pools
    arguments["model_config"].is_deepseek_v4_arch = arguments["model_config"].is_compressed_kv_arch
    groups |= dict.fromkeys(("tp_group", "pp_group", "ps"), alone)
    return _with_known_arguments(kv_cache_builder.build_kv_cache, **arguments, **groups)


class _UnstartedThread(threading.Thread):
    def start(self) -> None:
        """The case steps the storage workers."""

    def join(self, timeout: float | None = None) -> None:
        pass


def _extend(starts: Any, ends: Any, last_slots: Any, free_pages: Any, out: Any, _: int, page: int) -> None:
    """Each request fills its last page, and then takes pages from the head of the free list."""
    pages, slots = iter(free_pages.tolist()), []
    for start, end, slot in zip(starts.tolist(), ends.tolist(), last_slots.tolist(), strict=True):
        for position in range(start, end):
            slot = slot + 1 if position % page else next(pages, 0) * page
            slots.append(slot)
    out.copy_(torch.tensor(slots))


def _unpinned(make: Any, *arguments: Any, pin_memory: bool = False, **options: Any) -> Any:
    return make(*arguments, **options)


def _groups() -> list[tuple[Any, str, Any]]:
    """Before ranks could be published, they were read from the process groups."""
    alone = SimpleNamespace(world_size=1, rank_in_group=0, cpu_group=None)
    names = () if "ranks" in parameters_of(publish) else ("_TP", "_PP", "_ATTN_TP", "_ATTN_CP")
    return [(parallel_state, name, alone) for name in names]


def _timing() -> list[tuple[Any, str, Any]]:
    clock = SimpleNamespace(**vars(time) | dict.fromkeys(("monotonic", "perf_counter"), lambda: standins.Clock.now))
    timed = (cache_controller, hybrid_cache_controller, unified_radix_cache, poll_timer)
    threads = SimpleNamespace(**vars(threading) | {"Thread": _UnstartedThread})
    unpinned = [] if torch.cuda.is_available() else [(torch, "tensor", partial(_unpinned, torch.tensor))]
    return [
        (cache_controller, "threading", threads),
        *((module, "time", clock) for module in timed),
        *unpinned,
        *_groups(),
    ]


def adapt() -> None:
    lend(memory_pool.HybridReqToTokenPool, state=Derived(States))
    lend(memory_pool.KVCache, layer_router=Derived(_router))
    lend(BaseTokenToKVPoolAllocator, swa_req_ring=False, state_slots=Derived(lambda it: it.state.rows.mamba_allocator))
    lend(BaseTokenToKVPoolAllocator, get_all_free_pages=lambda it: torch.cat([it.free_pages, it.release_pages]))
    if not (hasattr(paged, "alloc_decode_naive") or torch.cuda.is_available()):
        paged.alloc_extend_kernel = standins.OnCpu(_extend)
        paged.alloc_decode_kernel = standins.OnCpu(lambda ends, *others: _extend(ends - 1, ends, *others))
    lend(native_hash, ensure_native_hash=native_hash._load_native_hash_module)
    lend(deepseek_v4_memory_pool, uses_draft_swa_ring=None)
    lend(deepseek_v4_memory_pool.DeepSeekV4TokenToKVPool, needs_paged_swa_allocator=True)
    replace(
        ServerArgs=_server_args,
        publish=lambda arguments, **options: publish(arguments, **accepted(publish, **options)),
        CacheInitParams=partial(_with_known_arguments, CacheInitParams),
        SWATokenToKVPoolAllocator=partial(_with_known_arguments, SWATokenToKVPoolAllocator),
        ReqToTokenPool=partial(_rows, memory_pool.ReqToTokenPool),
        HybridReqToTokenPool=partial(_rows, memory_pool.HybridReqToTokenPool),
        KVWriteLoc=_write_place,
        new_cache=partial(_new_cache, build.new_cache),
        configured=partial(_configured, build.configured),
        build=partial(_build, build.build),
        build_kv_cache=_build_kv_cache,
        timing=_timing,
        override_platform=_platform,
    )
