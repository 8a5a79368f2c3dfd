"""Attributes that the newest release's objects have, worked out from what an older one's do."""

from contextlib import nullcontext
from dataclasses import dataclass
from types import SimpleNamespace

import torch
from sglang.srt.disaggregation import kv_events
from sglang.srt.managers import schedule_batch
from sglang.srt.mem_cache import base_prefix_cache as base
from sglang.srt.mem_cache import deepseek_v4_memory_pool, memory_pool
from sglang.srt.mem_cache.allocator import BaseTokenToKVPoolAllocator, paged
from sglang.srt.mem_cache.cpp_utils import native_hash
from sglang.srt.mem_cache.unified_cache import unified_tree_core_interface as interface
from sglang.srt.mem_cache.unified_cache.component_type import ComponentType
from sglang.srt.mem_cache.unified_radix_cache import UnifiedRadixCache

from radixspec.differential.adapter.hardware import standins
from radixspec.differential.adapter.theirs import (
    Cache,
    KvPool,
    Params,
    Receipt,
    Req,
    Result,
    Rows,
    Tensor,
)
from radixspec.models.state import SWA

from .lending import Derived, lend, parameters_of


class States:
    """The Mamba slots of a row pool, and the waits that guard them."""

    def __init__(self, rows: Rows) -> None:
        self.rows, self.pool = rows, rows.mamba_pool
        self.copy = getattr(rows, "copy_mamba_state", self.pool.copy_from)

    def bind_routes(self, router: Result) -> None:
        router.read = lambda layer, part: self.rows.mamba2_layer_index(layer)

    def pending_request_slots(self, rows: Rows, request: Req) -> int:
        lacks_track = rows.enable_mamba_extra_buffer and request.kv.mamba_ping_pong_track_buffer is None
        return int((not request.kv.holds_mamba) + lacks_track * rows.mamba_ping_pong_track_buffer_size)


def _router(pool: KvPool) -> Result:
    pool.layer_router = SimpleNamespace(wait_for_part=lambda part: None)  # where there is a wait, the copy makes it
    return pool.layer_router


def _extend(
    starts: Tensor, ends: Tensor, last_slots: Tensor, free_pages: Tensor, out: Tensor, _: int, page: int
) -> None:
    """Each request fills its last page, and then takes pages from the head of the free list."""
    pages, slots = iter(free_pages.tolist()), []
    for start, end, slot in zip(starts.tolist(), ends.tolist(), last_slots.tolist(), strict=True):
        for position in range(start, end):
            slot = slot + 1 if position % page else next(pages, 0) * page
            slots.append(slot)
    out.copy_(torch.tensor(slots))


@dataclass
class Lock:
    node: int
    receipt: Receipt
    swa_released: bool = False


def _lock_of(request: Req) -> Lock | None:
    if not request.kv.holds_kv:
        return None
    receipt = getattr(request, "lock_receipt", request)  # at first the request was its own receipt
    return Lock(request.last_node, receipt, request.swa_prefix_lock_released)


def _release_window(cache: Cache, lock: Lock) -> None:
    receipt = lock.receipt
    if not lock.swa_released:
        whole = "node_id" in parameters_of(base.DecLockRefParams)
        cache.dec_swa_lock_only(
            lock.node, *([receipt] if whole else [receipt.swa_uuid_for_lock, receipt.skip_lock_node_ids])
        )
    lock.swa_released = True


class StateSlots:
    def __init__(self, cache: Cache) -> None:
        self.slots = cache.req_to_token_pool.mamba_allocator

    def release_state_slot(self, request: Req) -> None:
        self.slots.free(request.kv.mamba_pool_idx[None])
        request.kv.mamba_pool_idx = None

    def advance(self, request: Req, tracking: Params) -> None:
        kv = request.kv
        if hasattr(kv, "mamba_prev_track_seqlen"):
            kv.mamba_prev_track_seqlen = kv.mamba_last_track_seqlen
        kv.mamba_last_track_seqlen = tracking.boundary
        kv.mamba_last_track_idx, kv.mamba_next_track_idx = tracking.last_position, tracking.next_position


def _in_flight(cache: Cache) -> bool:
    return bool(
        cache.ongoing_write_through or cache.ongoing_load_back or cache.ongoing_backup or cache.ongoing_prefetch
    )


def lend_attributes() -> None:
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
    lend(
        base.MatchResult,
        device_prefix_len=Derived(lambda result: len(result.device_indices)),
        window_host_hit_lengths=Derived(lambda result: {ComponentType.SWA: result.swa_host_hit_length}),
        last_visited_node_id=None,
        swa_branching_seqlen=None,
    )
    lend(
        base.InsertParams,
        get_evicted_seqlen=lambda params, kind: params.swa_evicted_seqlen,
        set_evicted_seqlen=lambda params, kind, floor: setattr(params, "swa_evicted_seqlen", floor),
        inserted_len=Derived(lambda params: params.prev_prefix_len),
    )
    lend(
        kv_events.BlockStored,
        cache_salt=Derived(lambda it: it.metadata.cache_salt if hasattr(it, "metadata") else None),
    )
    lend(base.EvictParams, window_num_tokens=Derived(lambda params: {SWA: params.swa_num_tokens}))
    lend(base.EvictResult, window_num_tokens_evicted=Derived(lambda result: {SWA: result.swa_num_tokens_evicted}))
    lend(
        interface.EvictDeviceNextNodeResult, swa_backup_node_id=None, mamba_backup_node_id=None, swa_backup_num_tokens=0
    )
    lend(interface.EvictDeviceLeafResult, unbacked_tokens=0)
    lend(
        schedule_batch.Req,
        prefix_len=Derived(lambda request: len(request.prefix_indices)),
        cache_request_handle=Derived(lambda request: request.rid),
        lock=Derived(_lock_of),
        swa_branching_seqlen=None,
        finish_outside_step=lambda request, reason: setattr(request, "finished_reason", reason),
    )
    masks = Derived(lambda batch: None if batch.mamba_track_mask is None else batch.mamba_track_mask.tolist())
    lend(schedule_batch.ScheduleBatch, mamba_prefill_track_mask_cpu=masks)
    lend(schedule_batch.ReqKvInfo, get_evicted_seqlen=lambda kv, kind: kv.swa_evicted_seqlen)
    lend(
        UnifiedRadixCache,
        lock=lambda cache, node, skip: Lock(node, cache.inc_lock_ref(node, skip).to_dec_params()),
        unlock=lambda cache, lock: cache.dec_lock_ref(lock.node, lock.receipt, skip_swa=lock.swa_released),
        release_swa=_release_window,
        kv_storage=lambda cache: StateSlots(cache),
        lease_checkpoint_state_slots=lambda cache, requests: nullcontext(),
        flush_pending_backups=lambda cache: None,
        transfers_in_flight=_in_flight,
        queued_backups={},
        pop_prefetch_loaded_span=UnifiedRadixCache.pop_prefetch_loaded_tokens,
        window_evictable_size=lambda cache, name: cache.swa_evictable_size(),
        window_protected_size=lambda cache, name: cache.swa_protected_size(),
    )
