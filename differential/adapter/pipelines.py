"""What the storage pipelines decide: which prefetches are staged or dropped, and which writes start or wait."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from radixspec.models.tree import FULL, MAMBA

from .build import Stack
from .log import CallLog
from .memory import COMPONENTS_BY_POOL, HOST_POOL_NAMES


class Pipelines:
    def __init__(self, stack: Stack, log: CallLog) -> None:
        self.cache, self.log, self.page = stack.cache, log, stack.config.page
        self.controller, self.pipeline = stack.cache.cache_controller, stack.cache.buffer_pipeline
        self.retried: set[str] = set()
        self.asked_from: dict[int, int] = {}  # by operation: its start before the device's share was trimmed
        if self.pipeline:
            self.controller.write = partial(self._stage_write, self.controller.write)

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
            asked_from=self.asked_from[operation.id],
            start=start,
            end=start + len(operation.hash_value) * self.page,
            slots=slots,
        )
        if self.pipeline:
            pins = {handle: pin.tokens for handle, pin in self.pipeline.anchor_locks.items()}
            anchor = self.cache.tree_core.match_full_device_prefix(self.pipeline.prefetch_prefix_key(operation.handle))
            call.args |= {
                "anchor": anchor[2],
                "pinned": pins.get(operation.handle, 0),
                "all_pinned": sum(pins.values()),
            }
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

    @contextmanager
    def polling(self) -> Iterator[None]:
        self.retried.clear()
        unread = [info.operation for info in self.cache.ongoing_prefetch.values() if info.host_indices is None]
        self.asked_from = {it.id: self.asked_from.get(it.id, it.storage_start) for it in unread}
        # A flush makes both anew.
        reads, retries = self.controller.prefetch_buffer, self.cache.storage_prefetch_retries
        reads.put = partial(self._stage_prefetch, reads.put)
        retries.poll_miss, retries.refetch = (partial(self._retry, it) for it in (retries.poll_miss, retries.refetch))
        try:
            yield
        finally:
            del reads.put, retries.poll_miss, retries.refetch
        for operation in unread:
            if not self.cache.has_ongoing_prefetch(operation.handle):
                name, end = operation.handle.rid, operation.storage_start + operation.storage_hit_count
                self.log.note("prefetch_dropped", request=name, end=end, is_retried=name in self.retried)
        if self.pipeline and self.pipeline.pending_write_queue:
            waiting = self.pipeline.pending_write_queue[0]
            component = COMPONENTS_BY_POOL[waiting.pool]
            size = len(waiting.keys) * (1 if component == MAMBA else self.page)
            self._note_write(component, size).result["started"] = False
