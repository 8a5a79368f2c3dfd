"""Builds one rank's scheduler, and reads from it what the judges must be told."""

from __future__ import annotations

import atexit
import zlib
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

from sglang.srt.arg_groups.model_override_base import resolving_view
from sglang.srt.environ import envs
from sglang.srt.managers import scheduler
from sglang.srt.managers.req import Req
from sglang.srt.managers.scheduler_components import ipc_channels
from sglang.srt.runtime_context import SpawnRanks, publish
from sglang.srt.server_args import PortArgs

from radixspec.differential.adapter import release
from radixspec.differential.adapter.directed import unified
from radixspec.differential.adapter.directed.build import require_core
from radixspec.differential.adapter.hardware import standins
from radixspec.differential.adapter.stack import Share, Stack, kinds_of
from radixspec.differential.adapter.theirs import Arguments, Server
from radixspec.differential.formats.launch import Flags, Launch, Variables
from radixspec.models.serving.scheduling import END_OF_TEXT, Scheduling
from radixspec.models.state import SWA

from . import architecture
from .arguments import refusal_of
from .loop import Loop
from .server import Served
from .taps import Taps

USUAL_PREFETCH_THRESHOLD = 256


def addresses_of(rank: int) -> ExitStack:
    """SGLang walks sets of nodes and of requests, whose order follows memory addresses. Each rank has its own."""
    undo = ExitStack()
    undo.enter_context(standins.repeatable_addresses(rank))
    undo.enter_context(patch.object(Req, "__hash__", lambda it: zlib.crc32((it.rid * (rank + 1)).encode())))
    return undo


def built(launch: Launch, arguments: Arguments, storage: Path, loop: Loop, core: str, rank: int = 0) -> Served:
    Taps.active = None
    storage.mkdir(parents=True, exist_ok=True)
    publish(arguments, role="scheduler", ranks=SpawnRanks(world_rank=rank, gpu_id=0))
    ports = PortArgs.init_new(arguments)
    with (
        patch.object(
            ipc_channels, "get_zmq_socket", lambda _, __, name, ___: loop.socket(name == ports.scheduler_input_ipc_name)
        ),
        envs.SGLANG_UNIFIED_RADIX_TREE_CORE_BACKEND.override(core),
        envs.SGLANG_HICACHE_FILE_BACKEND_STORAGE_DIR.override(str(storage)),
    ):
        try:
            server = scheduler.Scheduler(arguments, ports)
        except (ValueError, RuntimeError, AssertionError) as error:
            # Some launches are refused only as the pools are built. Such an error names a flag, or says that it is one.
            if not any(word in str(error) for word in ("--", "too small", "support")):
                raise
            raise refusal_of(error) from None
    atexit.unregister(server.tree_cache.shutdown)
    require_core(server.tree_cache, core)
    # Only copies between tiers are put off. The rest runs at once, and is judged by its order.
    for name in ("forward_stream", "schedule_stream", "copy_stream"):
        getattr(server, name, SimpleNamespace()).eager = True
    server.model_config.think_end_ids = [END_OF_TEXT]  # a tokenizer would give it
    resolved = resolving_view(arguments)
    stack = _stack_of(launch, resolved, server, rank)
    return Served(server, loop, stack, _scheduling_of(launch, resolved, server, rank), storage, launch)


def _stack_of(launch: Launch, resolved: Arguments, server: Server, rank: int) -> Stack:
    flags, values = launch.flags, {name: getattr(resolved, name, None) for name in Flags.__struct_fields__}
    values |= {
        name: getattr(envs, name).get()
        for name in Variables.__struct_fields__
        if hasattr(getattr(envs, name, None), "get")
    }
    stage, within = divmod(rank, flags.tp_size or 1)
    share = Share(within, flags.tp_size or 1, flags.pp_size or 1, flags.dcp_size or 1)
    cache, allocator, page = server.tree_cache, server.token_to_kv_pool_allocator, server.page_size * share.stride
    pools = {"full_pages": getattr(allocator, "full_attn_allocator", allocator).size // page}
    if launch.model.window and not flags.enable_unified_memory:
        pools["swa_pages"] = allocator.swa_attn_allocator.size // page
    if launch.model.mamba_chunk_size and flags.disaggregation_mode == "decode":  # it is raised to what its rows need
        pools["states"] = allocator.state.pool.size
    if rank:  # only the first tells a router
        pools["kv_events"] = False
    config = launch.config(values, **pools, load_back_threshold=getattr(cache, "load_back_threshold", 1))
    if config.mamba:
        release.ready_states(server)
    sub_pools = unified.sub_pools_of(config) if config.unified else {SWA: SWA} if config.window else {}
    kinds = kinds_of(config, cache, sub_pools)
    rows, pool, layers = server.req_to_token_pool, allocator.get_kvcache(), architecture.layers_of(launch, stage)
    draft_pool = server.draft_worker.primary_draft_kv_pool if flags.speculative_algorithm else None
    return Stack(config, server.device, rows, pool, allocator, cache, kinds, sub_pools, layers, None, share, draft_pool)


def _scheduling_of(launch: Launch, resolved: Arguments, server: Server, rank: int) -> Scheduling:
    chunk, by_priority, flags = resolved.chunked_prefill_size, resolved.enable_priority_scheduling, launch.flags
    preempts, storage = (
        by_priority and not (resolved.disable_priority_preemption or flags.enable_unified_memory),
        flags.hicache_storage_backend_extra_config,
    )
    return Scheduling(
        overlaps=not resolved.disable_overlap_schedule,
        most_running=server.max_running_requests,  # it is cut to what the pools hold
        chunk=chunk if chunk and chunk > 0 else None,
        most_prefilled=resolved.prefill_max_requests,
        prefill_tokens=server.max_prefill_tokens,
        most_queued=resolved.max_queued_requests,
        mixes=bool(resolved.enable_mixed_chunk and chunk and chunk > 0),
        queue_policy=resolved.schedule_policy,
        by_priority=by_priority,
        low_first=resolved.schedule_low_priority_values_first,
        preempts_beyond=resolved.priority_scheduling_preemption_threshold if preempts else None,
        retracts_by_priority=resolved.retraction_policy == "priority",
        strips_thinking=resolved.strip_thinking_cache,
        tracks_lazily=resolved.mamba_radix_cache_strategy == "extra_buffer_lazy",
        least_prefetched=storage.prefetch_threshold if storage else USUAL_PREFETCH_THRESHOLD,
        most_retries=getattr(resolved, "hicache_storage_prefetch_retry_max_attempts", None),
        ranks=flags.tp_size or 1,
        share_of_the_pool=flags.max_total_tokens if (flags.dcp_size or 1) > 1 else None,
        stages=flags.pp_size or 1,
        stage=rank // (flags.tp_size or 1),
        async_depth=flags.pp_async_batch_depth or 0,
        role=flags.disaggregation_mode,
        drafts=flags.speculative_num_steps or 0,
    )
