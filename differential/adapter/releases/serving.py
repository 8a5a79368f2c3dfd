"""Requests, locks, eviction and prefetch, as older schedulers and controllers have them."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

from sglang.srt.managers.schedule_batch import Req, ReqKvInfo, ScheduleBatch
from sglang.srt.mem_cache.base_prefix_cache import DecLockRefParams, EvictParams
from sglang.srt.mem_cache.unified_radix_cache import UnifiedRadixCache

from radixspec.differential.adapter import rank
from radixspec.differential.adapter.directed import deployment, scheduler, transfers  # noqa: F401
from radixspec.differential.adapter.directed.build import TYPES
from radixspec.models.state import FULL, MAMBA, SWA

from .lending import Derived, accepted, lend, parameters_of, replace

_NO_PENALTIES = SimpleNamespace(
    penalizer_orchestrator=SimpleNamespace(is_required=False), filter_batch=lambda *indices: None
)
_NO_CHUNK_LIMIT = 1 << 24


@dataclass
class Lock:
    node: int
    receipt: Any
    swa_released: bool = False


def _lock_of(request: Any) -> Lock | None:
    if not request.kv.holds_kv:
        return None
    receipt = getattr(request, "lock_receipt", request)  # at first the request was its own receipt
    return Lock(request.last_node, receipt, request.swa_prefix_lock_released)


def _release_window(cache: Any, lock: Lock) -> None:
    receipt = lock.receipt
    if not lock.swa_released:
        whole = "node_id" in parameters_of(DecLockRefParams)
        cache.dec_swa_lock_only(
            lock.node, *([receipt] if whole else [receipt.swa_uuid_for_lock, receipt.skip_lock_node_ids])
        )
    lock.swa_released = True


class StateSlots:
    def __init__(self, cache: Any) -> None:
        self.slots = cache.req_to_token_pool.mamba_allocator

    def release_state_slot(self, request: Any) -> None:
        self.slots.free(request.kv.mamba_pool_idx[None])
        request.kv.mamba_pool_idx = None

    def advance(self, request: Any, tracking: Any) -> None:
        kv = request.kv
        if hasattr(kv, "mamba_prev_track_seqlen"):
            kv.mamba_prev_track_seqlen = kv.mamba_last_track_seqlen
        kv.mamba_last_track_seqlen = tracking.boundary
        kv.mamba_last_track_idx, kv.mamba_next_track_idx = tracking.last_position, tracking.next_position


class OlderScheduler(scheduler.Scheduler):
    def prefill(self, prompts: Any, chunk: int | None) -> None:
        super().prefill(prompts, chunk or (_NO_CHUNK_LIMIT if self.chunked else None))

    def _run_past_stop(self, request: Any, drafts: Any) -> None:
        """What these releases publish past a stop token is not known to the request history."""

    def _room_for_a_chunk(self, adder: Any) -> None:
        return None

    def _look_up_to_admit(self, request: Any, adder: Any) -> None:
        self._look_up(request)

    def _stage(self, request: Any) -> bool:
        if not hasattr(self.cache, "plan_staged_splice"):
            return super()._stage(request)
        staged, window = self.cache.plan_staged_splice(request.rid, request.prefix_len)
        if staged:
            request.host_hit_length, request.swa_host_hit_length = staged, window
        return True

    def _run_prefill(self, requests: list[Any]) -> None:
        for request in requests:
            request.seqlen_at_prefill = request.seqlen
        super()._run_prefill(requests)


class OlderRank(rank.Rank):
    def _evict_for_alloc(self, call: Callable[..., Any], demand: Any, **options: Any) -> Any:
        """These releases pass the shortfall, and not what is needed in all."""
        return self._evict(lambda shortfall: call(shortfall, **options), demand)


class OlderTransfers(transfers.Transfers):
    def _queue_copy(self, call: Callable[..., Any], direction: str, *args: Any, **kwargs: Any) -> Any:
        """A write used to start at once, which empties the queue that its targets are read from."""
        with patch.object(self.controller, "start_writing") as start:
            slots = super()._queue_copy(call, direction, *args, **kwargs)
        if start.called:
            self.controller.start_writing()
        return slots

    def pending(self) -> dict[str, int]:
        """At first a pipeline called itself idle while its copies were in flight."""
        pipeline = self.cache.buffer_pipeline
        copying = pipeline is not None and (pipeline.ongoing_buffer_load_back or pipeline.ongoing_write_through)
        return super().pending() | ({"staging": 1} if copying else {})


def _new_batch(*arguments: Any) -> Any:
    *pools, algorithm = arguments
    batch = ScheduleBatch.init_new(*pools, enable_overlap=False, spec_algorithm=algorithm)
    batch.sampling_info = _NO_PENALTIES
    return batch


def _prefetch(cache: Any, *arguments: Any, **options: Any) -> None:
    cache.prefetch_from_storage(*arguments, **accepted(UnifiedRadixCache.prefetch_from_storage, **options))


def _eviction_params(asked: dict[str, int]) -> Any:
    return EvictParams(num_tokens=asked.get(FULL, 0), swa_num_tokens=asked.get(SWA, 0), mamba_num=asked.get(MAMBA, 0))


def _in_flight(cache: Any) -> bool:
    return bool(
        cache.ongoing_write_through or cache.ongoing_load_back or cache.ongoing_backup or cache.ongoing_prefetch
    )


def adapt() -> None:
    lend(
        Req,
        prefix_len=Derived(lambda request: len(request.prefix_indices)),
        cache_request_handle=Derived(lambda request: request.rid),
        lock=Derived(_lock_of),
        swa_branching_seqlen=None,
        finish_outside_step=lambda request, reason: setattr(request, "finished_reason", reason),
    )
    masks = Derived(lambda batch: None if batch.mamba_track_mask is None else batch.mamba_track_mask.tolist())
    lend(ScheduleBatch, mamba_prefill_track_mask_cpu=masks)
    lend(ReqKvInfo, get_evicted_seqlen=lambda kv, kind: kv.swa_evicted_seqlen)
    no_retries = SimpleNamespace(cancel=lambda name: None, pop_ready=lambda *waiting, **limits: [])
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
    if "storage_hit_end" not in parameters_of(UnifiedRadixCache.prefetch_from_storage):
        replace(retries_of=lambda cache: no_retries)
    replace(
        Scheduler=OlderScheduler,
        Rank=OlderRank,
        Transfers=OlderTransfers,
        ScheduleBatch=SimpleNamespace(init_new=_new_batch),
        start_prefetch=_prefetch,
        floor_of=lambda kv: kv.get_evicted_seqlen(TYPES[SWA]),
        eviction_params=_eviction_params,
    )
