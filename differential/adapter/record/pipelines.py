"""What the storage pipelines decide: which prefetches are staged or dropped, and which writes start or wait."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from radixspec.differential.adapter.directed.build import Stack
from radixspec.models.state import FULL, MAMBA

from .log import CallLog
from .memory import COMPONENTS_BY_POOL, HOST_POOL_NAMES


class Pipelines:
    def __init__(self, stack: Stack, log: CallLog) -> None:
        self.cache, self.log, self.page = stack.cache, log, stack.config.page
        self.controller, self.pipeline = stack.cache.cache_controller, stack.cache.buffer_pipeline
        self.retried: set[str] = set()
        self.found: dict[int, tuple[int, int]] = {}  # by operation: the positions that its query found
        if self.pipeline:
            self.controller.write = partial(self._stage_write, self.controller.write)
            self.pipeline.init_load_back = partial(self._load_staged, self.pipeline.init_load_back)

    def _load_staged(self, load: Callable[[Any], Any], params: Any) -> Any:
        with self.log.span("load_staged") as result:
            loaded = load(params)
            result["deferred"] = loaded is None
            result["is_kept"] = self.pipeline.has_staged(params.req.cache_request_handle)
        return loaded

    def _retry(self, call: Callable[..., None], request: str, *args: Any) -> None:
        self.retried.add(request)
        call(request, *args)

    def _stage_prefetch(self, put: Callable[[Any], None], operation: Any) -> None:
        start, slots = operation.storage_start, {FULL: len(operation.host_indices)}
        for transfer in operation.pool_transfers or ():
            if transfer.name in COMPONENTS_BY_POOL and transfer.host_indices is not None:
                slots[COMPONENTS_BY_POOL[transfer.name]] = len(transfer.host_indices)
        call = self.log.note(
            "stage_prefetch",
            request=operation.handle.rid,
            found=self.found[operation.id],
            start=start,
            end=start + len(operation.hash_value) * self.page,
            slots=slots,
        )
        if self.pipeline:
            pins = {handle: pin.tokens for handle, pin in self.pipeline.anchor_locks.items()}
            call.args |= {"pinned": pins.get(operation.handle, 0), "all_pinned": sum(pins.values())}
        put(operation)

    def _stage_write(self, write: Callable[..., Any], full: Any, *args: Any, **options: Any) -> Any:
        own = [each for each in options.get("extra_pools") or () if each.name in COMPONENTS_BY_POOL]
        component, slots = (COMPONENTS_BY_POOL[own[0].name], own[0].device_indices) if own else (FULL, full)
        call = self._note_write(component, len(slots))
        taken = write(full, *args, **options)
        call.result["started"] = taken is not None
        return taken

    def _note_write(self, component: str, size: int) -> Any:
        pool = self.cache.host_pool_group.get_pool(HOST_POOL_NAMES[component])
        entries = (*self.pipeline.ongoing_write_through.values(), *self.pipeline.ongoing_backup.values())
        return self.log.note(
            "staged_write",
            component=component,
            size=size,
            pool=pool.size,
            free=pool.available_size(),
            writing=sum(len(entry.host_indices) for entry in entries),
            fetching=self.controller.prefetch_tokens_occupied,
        )

    def _note_stranded(self) -> None:
        controller = self.controller
        asking = [*controller.prefetch_queue.queue, *controller.prefetch_hit_queue.queue]
        asking += self.pipeline.pending_hit_allocs if self.pipeline else ()
        reading = (controller.prefetch_buffer, controller.prefetch_sync_queue, controller.ack_prefetch_queue)
        for info in self.cache.ongoing_prefetch.values():
            is_asking = any(info.operation is each for each in asking)
            if not is_asking and (info.host_indices is None or all(queue.empty() for queue in reading)):
                self.log.note("prefetch_stranded", request=info.operation.handle.rid)

    def _read_load(self) -> dict[str, Any]:
        """What can make a hit wait, as a poll finds it."""
        pools = self.cache.host_pool_group.entry_map
        return {
            "free": {
                part: pools[name].host_pool.available_size()
                for name, part in COMPONENTS_BY_POOL.items()
                if name in pools
            },
            "is_busy": bool(self.controller.prefetch_rate_limited() or self.pipeline.anchor_locks),
        }

    @contextmanager
    def polling(self) -> Iterator[None]:
        self.retried.clear()
        load = self._read_load() if self.pipeline else {}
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
                self.log.note("prefetch_dropped", request=name, end=end, is_retried=name in self.retried)
        if self.pipeline and self.pipeline.pending_hit_allocs:
            parked = self.pipeline.pending_hit_allocs[0]
            self.log.note("prefetch_parked", request=parked.handle.rid, found=self.found.get(parked.id), **load)
        if self.pipeline and self.pipeline.pending_write_queue:
            waiting = self.pipeline.pending_write_queue[0]
            component = COMPONENTS_BY_POOL[waiting.pool]
            size = len(waiting.keys) * (1 if component == MAMBA else self.page)
            self._note_write(component, size).result["started"] = False
