"""What the storage pipelines decide: which prefetches are staged or dropped, and which writes start or wait."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import torch

from radixspec.differential.adapter.stack import Stack
from radixspec.differential.adapter.theirs import Operation, Params, Result, Tensor
from radixspec.invariants import activities as on
from radixspec.invariants.observation import Pool
from radixspec.models.state import DEVICE, FULL, HOST, MAMBA
from radixspec.models.tiers.staging import StagingPool

from .log import CallLog
from .memory import COMPONENTS_BY_POOL, HOST_POOL_NAMES


class Pipelines:
    def __init__(self, stack: Stack, log: CallLog, in_hand: list[Operation]) -> None:
        self.cache, self.log, self.page, self.in_hand = stack.cache, log, stack.config.page, in_hand
        self.controller, self.pipeline = stack.cache.cache_controller, stack.cache.buffer_pipeline
        self.retried: set[str] = set()
        self.found: dict[int, tuple[int, int]] = {}  # by operation: the positions that its query found
        if self.pipeline:
            self.controller.write = partial(self._stage_write, self.controller.write)
            self.pipeline.init_load_back = partial(self._load_staged, self.pipeline.init_load_back)

    def _load_staged(self, load: Callable[..., Result], params: Params, *args: Params, **kwargs: Params) -> Result:
        with self.log.span(on.LoadStaged()) as noted:
            loaded = load(params, *args, **kwargs)
            noted.deferred = loaded is None
            noted.is_kept = self.pipeline.has_staged(params.req.cache_request_handle)
        return loaded

    def _retry(self, call: Callable[..., None], request: str, *args: object, **kwargs: object) -> None:
        self.retried.add(request)
        call(request, *args, **kwargs)

    def _stage_prefetch(self, put: Callable[[Operation], None], operation: Operation) -> None:
        start, slots = operation.storage_start, {FULL: len(operation.host_indices)}
        for transfer in operation.pool_transfers or ():
            if transfer.name in COMPONENTS_BY_POOL and transfer.host_indices is not None:
                slots[COMPONENTS_BY_POOL[transfer.name]] = len(transfer.host_indices)
        end = start + len(operation.hash_value) * self.page
        found = self.found.get(operation.id, (start, end))  # a later stage follows a ticket, and asks nothing itself
        staged = self.log.note(on.StagePrefetch(operation.handle.rid, found, start, end, slots))
        if self.pipeline:
            pins = {handle: pin.tokens for handle, pin in self.pipeline.anchor_locks.items()}
            staged.pinned, staged.all_pinned = pins.get(operation.handle, 0), sum(pins.values())
        put(operation)

    def _stage_write(self, write: Callable[..., Tensor], full: Tensor, *args: object, **options: Params) -> Tensor:
        own = [each for each in options.get("extra_pools") or () if each.name in COMPONENTS_BY_POOL]
        component, slots = (COMPONENTS_BY_POOL[own[0].name], own[0].device_indices) if own else (FULL, full)
        noted = self._note_write(component, len(slots))
        taken = write(full, *args, **options)
        noted.started = taken is not None
        return taken

    def _note_write(self, component: str, size: int) -> on.StagedWrite:
        pool = self.cache.host_pool_group.get_pool(HOST_POOL_NAMES[component])
        entries = (*self.pipeline.ongoing_write_through.values(), *self.pipeline.ongoing_backup.values())
        writing, fetching = sum(len(entry.host_indices) for entry in entries), self.controller.prefetch_tokens_occupied
        return self.log.note(
            on.StagedWrite(StagingPool(component, pool.size, pool.available_size(), writing, fetching), size)
        )

    def _note_stranded(self) -> None:
        controller = self.controller
        asking = [*controller.prefetch_queue.queue, *controller.prefetch_hit_queue.queue, *self.in_hand]
        asking += self.pipeline.pending_hit_allocs if self.pipeline else ()
        reading = (controller.prefetch_buffer, controller.prefetch_sync_queue, controller.ack_prefetch_queue)
        for info in self.cache.ongoing_prefetch.values():
            is_asking = any(info.operation is each for each in asking)
            is_read = self.in_hand or not all(queue.empty() for queue in reading)
            if not is_asking and (info.host_indices is None or not is_read):
                self.log.note(on.PrefetchStranded(info.operation.handle.rid))

    @contextmanager
    def polling(self) -> Iterator[None]:
        self.retried.clear()
        # What can make a hit wait, as the poll finds it.
        pools = self.cache.host_pool_group.entry_map if self.pipeline else {}
        free = {part: pools[it].host_pool.available_size() for it, part in COMPONENTS_BY_POOL.items() if it in pools}
        is_busy = bool(self.pipeline and (self.controller.prefetch_rate_limited() or self.pipeline.anchor_locks))
        unread = [info.operation for info in self.cache.ongoing_prefetch.values() if info.host_indices is None]
        # A hit that has to wait is trimmed meanwhile, so the first sight of it is kept.
        self.found = {
            it.id: self.found.get(it.id, (it.storage_start, it.storage_start + it.storage_hit_count))
            for it in unread
            if it.storage_hit_count or it.id in self.found
        }
        # A flush makes both anew.
        reads, retries = self.controller.prefetch_buffer, self.cache.storage_prefetch_retries
        reads.put = partial(self._stage_prefetch, reads.put)
        retries.poll_miss, retries.refetch = (partial(self._retry, it) for it in (retries.poll_miss, retries.refetch))
        try:
            yield
        finally:
            del reads.put, retries.poll_miss, retries.refetch
        self._note_stranded()
        for operation in unread:
            if not self.cache.has_ongoing_prefetch(operation.handle):
                name, end = operation.handle.rid, operation.storage_start + operation.storage_hit_count
                self.log.note(on.PrefetchDropped(name, end, name in self.retried))
        if self.pipeline and self.pipeline.pending_hit_allocs:
            parked = self.pipeline.pending_hit_allocs[0]
            self.log.note(on.PrefetchParked(parked.handle.rid, self.found.get(parked.id), free, is_busy))
        if self.pipeline and self.pipeline.pending_write_queue:
            waiting = self.pipeline.pending_write_queue[0]
            component = COMPONENTS_BY_POOL[waiting.pool]
            size = len(waiting.keys) * (1 if component == MAMBA else self.page)
            self._note_write(component, size)


def slots_referred_to(cache: Result, queues: list[deque[Operation]]) -> dict[Pool, set[int]]:
    """The slots that a prefetch, a staged write or a staged load may own, or that wait to be released."""
    slots: dict[Pool, set[int]] = defaultdict(set)

    def gather(item: Operation, component: str = FULL) -> None:
        if isinstance(item, torch.Tensor):
            slots[HOST, component].update(item.tolist())
        elif hasattr(item, "host_indices") or hasattr(item, "operation"):
            component = COMPONENTS_BY_POOL.get(getattr(item, "name", None), component)
            for field in ("host_indices", "pool_transfers", "comp_xfers", "aux_xfers", "operation"):
                gather(getattr(item, field, None), component)
        elif isinstance(item, dict | list | deque):
            for each in item.values() if isinstance(item, dict) else item:
                gather(each, component)

    tickets = [it for it in getattr(cache.cache_controller, "pp_prefetch_states", {}).values() if not it.consumed]
    gather([*queues, cache.ongoing_prefetch, tickets])
    for name, queue in cache.cache_controller.extra_host_mem_release_queues.items():
        gather(queue.queue, COMPONENTS_BY_POOL.get(name, FULL))
    if pipeline := cache.buffer_pipeline:
        loads = pipeline.ongoing_buffer_load_back
        gather([pipeline.staged_prefetches, pipeline.ongoing_write_through, pipeline.ongoing_backup, loads])
        for load in loads.values():
            spare = [*load.aux_device_releases, *((it.name, it.device_indices) for it in load.load_transfers)]
            for name, indices in (it for it in spare if COMPONENTS_BY_POOL.get(it[0], FULL) != FULL):
                slots[DEVICE, COMPONENTS_BY_POOL[name]].update(indices.tolist())
    return slots
