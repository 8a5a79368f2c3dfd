"""A store behind SGLang's external cache linker. It holds pages in memory, and copies only when the case says so."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass

from sglang.srt.mem_cache.hicache_storage import PoolHitPolicy, PoolName
from sglang.srt.mem_cache.unified_cache.unified_cache_linker import LayerWiseLoadCounter, UnifiedCacheLinker

from radixspec.differential.adapter.record import memory
from radixspec.differential.adapter.record.log import CallLog
from radixspec.differential.adapter.record.memory import COMPONENTS_BY_POOL
from radixspec.differential.adapter.stack import Stack
from radixspec.differential.adapter.theirs import Transfer
from radixspec.differential.formats.operations import Worker
from radixspec.invariants import activities as on
from radixspec.invariants.activities import Content
from radixspec.invariants.observation import Pool, StoredPage
from radixspec.models.state import DEVICE, MAMBA

from .pools import LAYERS_PER_POOL, layers_of


@dataclass
class Copy:
    transfers: list[Transfer]
    result: Future[bool]
    is_write: bool


class Store(UnifiedCacheLinker):  # type: ignore[misc]
    """Pages that are found stay readable until they are read, as under a real store's lease."""

    def __init__(self, stack: Stack, lanes: dict[Pool, memory.Lanes], log: CallLog) -> None:
        config = stack.config
        self.stack, self.cache, self.log = stack, stack.cache, log
        self.layers = layers_of(config)
        self.lanes = {component: lanes[DEVICE, component] for component in self.layers}
        self.pools = {memory.HOST_POOL_NAMES[component]: None for component in self.layers}
        self.load_mode = "layer_wise" if config.linker == "layer_wise" else "prefetch"
        self.prefetch_async_lookup, self.prefetch_policy = config.linker == "async_prefetch", config.prefetch_policy
        self.layer_done_counter = LayerWiseLoadCounter(LAYERS_PER_POOL * len(self.layers), self._load_layers)
        self.pages: dict[tuple[str, str], list[Content]] = {}  # by component and hash
        self.leased: dict[tuple[str, str], list[Content]] = {}
        self.failures: dict[str, int] = {}
        self.reset()
        self.cache.init_cache_linker(self)
        if MAMBA in self.layers:
            stack.pool.layer_router.load_parts_layer_wise()
        stack.pool.register_layer_transfer_counter(self.layer_done_counter)

    def reset(self) -> None:
        self.copies: deque[Copy] = deque()
        self.offloads: deque[Future[bool]] = deque()
        self.queries: deque[tuple[list[Transfer], Future[list[int]]]] = deque()
        self.queued_loads: dict[str, list[Transfer]] = {}
        self.loading: list[Transfer] = []
        self.lanes_loaded: set[tuple[str, int]] = set()
        self.failed_loads: set[str] = set()

    close = reset

    def _pages_of(self, transfer: Transfer) -> Iterator[tuple[str, str, list[int]]]:
        """Each page's component, hash and rows."""
        component = COMPONENTS_BY_POOL[transfer.name]
        grain = self.lanes[component].grain
        rows = [slot // grain for slot in transfer.device_indices.tolist()[::grain]]
        size = 1 if component == MAMBA else self.stack.config.page // grain
        assert len(rows) == size * len(transfer.keys), "a transfer's keys do not match its slots"
        for index, key in enumerate(transfer.keys):
            yield component, key, rows[index * size : (index + 1) * size]

    def _fails(self, access: str, transfers: list[Transfer]) -> bool:
        if access not in self.failures:
            return False
        self.failures[access] -= sum(len(transfer.keys) for transfer in transfers)
        if failed := self.failures[access] < 0:
            del self.failures[access]
            pages = [page for transfer in transfers for page in self._pages_of(transfer)]
            held = self._held(pages) if access == "write" else {page[:2]: self.leased[page[:2]] for page in pages}
            stamps = frozenset(it for contents in held.values() for it in contents if isinstance(it, int))
            self.log.note(on.StorageFailure(access, stamps))
        return failed

    def _held(self, pages: Iterable[tuple[str, str, list[int]]]) -> dict[tuple[str, str], list[Content]]:
        device = dict(zip(self.lanes, memory.read([lanes.decode() for lanes in self.lanes.values()]), strict=True))
        return {(component, key): [device[component][row] for row in rows] for component, key, rows in pages}

    def lookup(self, rid: str, transfers: list[Transfer]) -> list[int]:
        hashes = next(transfer.keys for transfer in transfers if transfer.name == PoolName.KV)

        def needs(transfer: Transfer, end: int) -> list[tuple[str, str]]:
            start = max(end - len(transfer.keys), 0) if transfer.hit_policy == PoolHitPolicy.TRAILING_PAGES else 0
            return [(COMPONENTS_BY_POOL[transfer.name], key) for key in hashes[start:end]]

        self.leased |= {
            name: self.pages[name] for part in self.layers for key in hashes if (name := (part, key)) in self.pages
        }
        reach = next(
            (end for end in range(len(hashes)) if (COMPONENTS_BY_POOL[PoolName.KV], hashes[end]) not in self.pages),
            len(hashes),
        )
        others = [transfer for transfer in transfers if transfer.name != PoolName.KV]
        return [
            end for end in range(1, reach + 1) if all(name in self.pages for it in others for name in needs(it, end))
        ]

    def submit_lookup(self, rid: str, transfers: list[Transfer], peer_hint: str | None = None) -> Future[list[int]]:
        self.queries.append((transfers, Future()))
        return self.queries[-1][1]

    def load(self, rid: str, transfers: list[Transfer]) -> bool:
        self.queued_loads[rid] = transfers
        self.log.note(on.LinkedLoad(rid))
        return True

    def cancel_queued_load(self, rid: str) -> bool:
        return self.queued_loads.pop(rid, None) is not None

    def start_layer_wise_loading(self) -> int:
        loads, self.queued_loads = self.queued_loads, {}
        if not loads:
            return -1
        counter, transfers = self.layer_done_counter, [transfer for some in loads.values() for transfer in some]
        index, self.lanes_loaded = counter.update_producer(), set()
        if self._fails("read", transfers):
            self.failed_loads = set(loads)
            counter.fail(index, OSError("the store failed"))
        else:
            self.loading = transfers
            for layer in range(counter.num_layers):
                counter.complete(index, layer)
        return int(index)

    def _load_layers(self, index: int, last: int) -> None:
        """A layer's bytes arrive when the forward pass waits for that layer, and no sooner."""
        first = self.stack.config.first_layer
        due = {
            (component, lane)
            for component, lanes in self.lanes.items()
            for lane in range(len(lanes.names))
            if self.layers[component][lane % LAYERS_PER_POOL] - first <= last
        }
        self._read(self.loading, due - self.lanes_loaded)
        self.lanes_loaded |= due

    def _read(self, transfers: list[Transfer], due: set[tuple[str, int]] | None = None) -> None:
        for transfer in transfers:
            component, pages = COMPONENTS_BY_POOL[transfer.name], list(self._pages_of(transfer))
            lanes = self.lanes[component]
            rows = [row for _, _, own in pages for row in own]
            contents = [content for _, key, _ in pages for content in self.leased[component, key]]
            for lane in range(len(lanes.names)):
                if due is None or (component, lane) in due:
                    lanes.write(rows, [it if isinstance(it, int) else it[lane] for it in contents], only=lane)

    def finish_layer_wise_loading(self, counter_index: int) -> bool:
        self._load_layers(counter_index, self.layer_done_counter.num_layers)
        self.loading, self.failed_loads = [], set()
        return bool(self.layer_done_counter.finish(counter_index))

    def prefetch(self, transfers: list[Transfer]) -> Future[bool]:
        self.copies.append(Copy(transfers, Future(), is_write=False))
        # A copy that has begun cannot be called off, so its slots must outlast it.
        self.copies[-1].result.set_running_or_notify_cancel()
        return self.copies[-1].result

    def offload(self, transfers: list[Transfer], session_id: str | None = None) -> bool:
        self.copies.append(Copy(transfers, Future(), is_write=True))
        self.offloads.append(self.copies[-1].result)
        return True

    def num_completed_offloads(self) -> int:
        return sum(result.done() for result in self.offloads)

    def pop_completed_offload(self) -> bool:
        return self.offloads.popleft().result()

    # From here on it is what a case steps, like `Transfers`.

    def land(self) -> bool:
        if not self.copies:
            return False
        copy = self.copies.popleft()
        failed = self._fails("write" if copy.is_write else "read", copy.transfers)
        if copy.is_write and not failed:
            self.pages |= self._held(page for transfer in copy.transfers for page in self._pages_of(transfer))
        elif not failed:
            self._read(copy.transfers)
        copy.result.set_result(not failed)
        return True

    def land_all(self) -> None:
        while self.land():
            self.log.note(on.Landed())

    def has_work(self, worker: Worker) -> bool:
        return worker == "query" and bool(self.queries)

    def work(self, worker: Worker) -> None:
        transfers, result = self.queries.popleft()
        if result.set_running_or_notify_cancel():
            result.set_result(self.lookup("", transfers))

    def poll(self, check: Callable[[], None]) -> int:
        check()
        return self.num_completed_offloads()

    def lose_page(self, index: int) -> bool:
        if self.pages:
            del self.pages[sorted(self.pages)[index % len(self.pages)]]
            return True
        return False

    def arriving(self) -> dict[Pool, set[int]]:
        targets: dict[Pool, set[int]] = {}
        for transfer in (transfer for copy in self.copies if not copy.is_write for transfer in copy.transfers):
            targets.setdefault((DEVICE, COMPONENTS_BY_POOL[transfer.name]), set()).update(
                transfer.device_indices.tolist()
            )
        return targets

    def staged(self) -> dict[Pool, tuple[int, ...]]:
        slots: dict[Pool, tuple[int, ...]] = {}
        for _, transfer in (it for fetch in self.cache.linker.prefetches.values() for it in fetch.component_transfers):
            pool = DEVICE, COMPONENTS_BY_POOL[transfer.name]
            slots[pool] = slots.get(pool, ()) + tuple(transfer.device_indices.tolist())
        return slots

    def in_pipeline(self) -> dict[Pool, set[int]] | None:
        return {}

    def pending(self) -> dict[str, int]:
        linker = self.cache.linker
        counts = {
            "offloads": len(linker.pending_offloads),
            "prefetches": len(linker.prefetches),
            "storage items": len(self.copies) + len(self.queries),
            "linked loads": len(linker.inflight_load_rids) + len(linker.private_load_indices),
        }
        return {kind: count for kind, count in counts.items() if count}

    @property
    def restorable(self) -> dict[str, StoredPage]:
        return {
            f"{key}.{component}": StoredPage(component, frozenset(it if isinstance(it, int) else -1 for it in contents))
            for (component, key), contents in self.pages.items()
        }
