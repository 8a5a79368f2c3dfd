"""Time for the host and storage tiers: when a copy lands, an ack is seen, or a storage worker runs."""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from pathlib import Path

from radixspec.differential.adapter.hardware import streams
from radixspec.differential.adapter.record.log import CallLog
from radixspec.differential.adapter.record.memory import COMPONENTS_BY_POOL
from radixspec.differential.adapter.record.pipelines import Pipelines, slots_referred_to
from radixspec.differential.adapter.record.snapshot import free_pages
from radixspec.differential.adapter.stack import Stack
from radixspec.differential.adapter.store import Store
from radixspec.differential.adapter.theirs import Params, Result, Transfer
from radixspec.differential.formats.operations import Worker
from radixspec.invariants import activities as on
from radixspec.invariants.observation import Pool, StoredPage
from radixspec.models.state import DEVICE, FULL, HOST

# Each worker's queue, and the loop that serves it.
WORKERS: dict[Worker, tuple[str, str]] = {
    "write": ("backup_queue", "backup_thread_func"),
    "query": ("prefetch_queue", "prefetch_thread_func"),
    "read": ("prefetch_buffer", "prefetch_io_aux_func"),
    "sync": ("prefetch_sync_queue", "prefetch_sync_thread_func"),
}
_RESULT_QUEUES = ("prefetch_hit_queue", "ack_prefetch_queue", "ack_backup_queue", "host_mem_release_queue")


class _Paused(BaseException):
    """Leaves a worker's endless loop when it asks for a second item."""


class Transfers:
    polls_loads = False  # a decode server holds a request back until its load is done

    watches_pipelines = True

    def __init__(self, stack: Stack, folder: Path | None, log: CallLog) -> None:
        self.stack, self.cache, self.log = stack, stack.cache, log
        self.controller = stack.cache.cache_controller
        self.store = Store(stack, folder, log)
        self.failures = self.store.failures
        for method in ("write", "load"):
            setattr(self.controller, method, partial(self._queue_copy, getattr(self.controller, method), method))
        if self.watches_pipelines and not stack.config.buffer_only:
            self.cache.init_load_back = partial(self._load_back, self.cache.init_load_back)
        self.copies: dict[str, dict[int, dict[str, list[int]]]] = {"write": {}, "load": {}}
        self.watch_backend()
        is_watched = stack.config.storage and stack.config.ranks == 1 and self.watches_pipelines
        self.in_hand: list[Params] = []  # of the workers that wait for another rank
        self.pipelines = Pipelines(stack, log, self.in_hand) if is_watched else None

    def watch_backend(self) -> None:
        if self.controller.enable_storage:
            self.store.watch(self.controller)

    @property
    def restorable(self) -> dict[str, StoredPage]:
        return self.store.restorable

    def _load_back(self, call: Callable[..., Result], params: Params, *args: Params, **kwargs: Params) -> Result:
        is_shared = params.best_match_node in self.cache.ongoing_load_back
        if (loaded := call(params, *args, **kwargs)) is None:
            self.log.note(on.LoadPutOff(is_shared))
        return loaded

    def _queue_copy(self, call: Callable[..., Result], direction: str, *args: Params, **kwargs: Params) -> Result:
        with self.log.span(on.QueueWrite() if direction == "write" else on.QueueLoad()) as copy:
            slots = call(*args, **kwargs)
            copy.queued = slots is not None
            if slots is None:
                copy.short_of = self._pools_without_room(direction, *args, **kwargs)
        if slots is not None:
            operation = getattr(self.controller, f"{direction}_queue")[-1]
            side = "host_indices" if direction == "write" else "device_indices"
            targets = {FULL: slots.tolist()}
            for transfer in operation.pool_transfers or ():
                if transfer.name in COMPONENTS_BY_POOL:
                    targets.setdefault(COMPONENTS_BY_POOL[transfer.name], []).extend(getattr(transfer, side).tolist())
            self.copies[direction][operation.node_ids[0]] = targets
        return slots

    def _pools_without_room(
        self, direction: str, *args: Params, extra_pools: list[Transfer] | None = None, **kwargs: Params
    ) -> list[str]:
        source, target = ("device_indices", "host_indices")[:: 1 if direction == "write" else -1]
        needed = Counter({FULL: len(args[0] if args else kwargs[source])})
        for transfer in extra_pools or ():
            if transfer.name in COMPONENTS_BY_POOL and getattr(transfer, target) is None:
                needed[COMPONENTS_BY_POOL[transfer.name]] += len(getattr(transfer, source))
        tier = HOST if direction == "write" else DEVICE
        return [name for name, count in needed.items() if free_pages(self.stack, (tier, name))[-1] < count]

    def arriving(self) -> dict[Pool, set[int]]:
        """The targets of copies that nobody has waited for. A forward waits for every load that was sent."""
        controller = self.controller
        slots: dict[Pool, set[int]] = {}
        polled = [
            it for it in controller.ack_load_queue if self.polls_loads and not streams.has_landed(it.finish_event)
        ]
        for direction, tier, queued in (
            ("write", HOST, controller.write_queue + controller.ack_write_queue),
            ("load", DEVICE, controller.load_queue + polled),
        ):
            open_ids = {node_id for item in queued for node_id in item.node_ids}
            copies = {key: targets for key, targets in self.copies[direction].items() if key in open_ids}
            self.copies[direction] = copies
            for targets in copies.values():
                for component, indices in targets.items():
                    slots.setdefault((tier, component), set()).update(indices)
        return slots

    def staged(self) -> dict[Pool, tuple[int, ...]]:
        return {}

    def in_pipeline(self) -> dict[Pool, set[int]] | None:
        if not self.controller.enable_storage:
            return {}
        queues = [getattr(self.controller, name).queue for name in (*_RESULT_QUEUES, *(q for q, _ in WORKERS.values()))]
        return slots_referred_to(self.cache, [*queues, deque(self.in_hand)])

    def pending(self) -> dict[str, int]:
        cache, controller = self.cache, self.controller
        counts = {
            "unsent backups": len(cache.queued_backups) + len(controller.write_queue),
            "unsent loads": len(controller.load_queue),
            "backup acks": len(controller.ack_write_queue),
            "load acks": len(controller.ack_load_queue),
            "backups": len(cache.ongoing_write_through),
            "loads": len(cache.ongoing_load_back),
        }
        if controller.enable_storage:
            queues = [getattr(controller, name) for name in (*_RESULT_QUEUES, *(q for q, _ in WORKERS.values()))]
            counts |= {
                "storage writes": len(cache.ongoing_backup),
                "prefetches": len(cache.ongoing_prefetch),
                "prefetch budget": controller.prefetch_tokens_occupied,
                "storage items": sum(q.qsize() for q in (*queues, *controller.extra_host_mem_release_queues.values())),
                "staging": int(cache.buffer_pipeline is not None and not cache.buffer_pipeline.is_idle()),
            }
        return {kind: count for kind, count in counts.items() if count}

    def land(self) -> bool:
        ack = next((ack for ack in self.controller.ack_write_queue if not streams.has_landed(ack.finish_event)), None)
        if ack is not None:
            streams.land(ack.finish_event)
        return ack is not None

    def landed_acks(self) -> list[Params]:
        """The next of each direction. Among several ranks one waits for the other, so none is due."""
        controller, is_alone = self.controller, self.stack.config.ranks == 1 and self.stack.share.is_alone()
        acks = (*controller.ack_write_queue[:1], *controller.ack_load_queue[:1]) if is_alone else ()
        return [ack for ack in acks if streams.has_landed(ack.finish_event)]

    def count_untaken(self, acks: list[Params]) -> int:
        queued = (*self.controller.ack_write_queue, *self.controller.ack_load_queue)
        return sum(ack is left for ack in acks for left in queued)

    def poll(self, check: Callable[[], None]) -> int:
        """Returns how many landed copies were left unacknowledged."""
        landed = self.landed_acks()
        with self.pipelines.polling() if self.pipelines and self.controller.enable_storage else nullcontext():
            check()
        return self.count_untaken(landed)

    def land_all(self) -> None:
        self.cache.ready_to_load_host_cache()
        self.land_what_was_sent()

    def land_what_was_sent(self) -> None:
        for ack in (*self.controller.ack_write_queue, *self.controller.ack_load_queue):
            streams.land(ack.finish_event)

    def has_work(self, worker: Worker) -> bool:
        return self.controller.enable_storage and not getattr(self.controller, WORKERS[worker][0]).empty()

    def work(self, worker: Worker) -> None:
        queue_name, loop = WORKERS[worker]
        queue = getattr(self.controller, queue_name)
        item = queue.get_nowait()
        items = [item]
        if worker == "write" and self.stack.config.prefix_keys:
            self.log.note(on.KeyChain("write", item.prefix_keys or [], item.hash_value))

        def get_once(*args: Params, **kwargs: Params) -> Result:
            if not items:
                raise _Paused
            return items.pop()

        queue.get = get_once
        self.in_hand.append(item)
        try:
            getattr(self.controller, loop)()
        except _Paused:
            pass
        finally:
            del queue.get
            self.in_hand[:] = [it for it in self.in_hand if it is not item]
        if worker == "write" and self.pipelines:
            share = self.stack.share
            is_a_writer = share.rank * share.stages < share.writers(self.stack.config, FULL)
            self.log.note(on.WriteToStorage(list(item.hash_value), item.completed_tokens if is_a_writer else None))
        if worker == "write":
            self.store.has_changed()

    def lose_page(self, index: int) -> bool:
        return self.store.lose_page(index)
