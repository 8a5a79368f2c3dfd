"""One scheduler process as both drivers see it: its evictions, its lower tiers, and what it holds after a step."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from sglang.srt.mem_cache.base_prefix_cache import EvictParams

from radixspec.differential.formats import operations as ops
from radixspec.invariants import activities as on
from radixspec.invariants.observation import NodeView, Observation, Snapshot
from radixspec.models.events import FREES_ON_DEVICE
from radixspec.models.state import DEVICE, FULL, HOST, MAMBA, SHORT_SWA, SWA, Prefix, Slots

from . import release
from .directed import unified
from .hardware import accesses, kernels
from .record import memory, snapshot
from .record.log import CallLog
from .recorder import Recorder
from .stack import Stack
from .theirs import Params, Receipt, Result
from .transfers import Transfers

if TYPE_CHECKING:
    from .directed.linker import Store

PAST_EVERY_DEADLINE = 1e6
TALLY_EVERY = 7
MOST_NODES_TALLIED = 200  # the Python core walks them by recursion


class Rank:
    def __init__(self, stack: Stack, folder: Path | None) -> None:
        self.stack, self.cache, self.config = stack, stack.cache, stack.config
        self.log = CallLog()
        self.lanes = memory.lanes_of(stack)
        self.components: dict[Hashable, str] = {
            address: pool[1] for pool, lanes in self.lanes.items() for address in lanes.addresses
        }
        self.recorder = release.driver(Recorder)(stack, self.log, partial(snapshot.read_tree, stack))
        self.transfers: Transfers | Store | None = None
        if self.config.write_policy:
            self.transfers = release.driver(Transfers)(stack, folder, self.log)
            for component, layers in stack.layers.items() if stack.device != "cpu" and not self.config.ring else ():
                pool = self.cache.host_pool_group.get_pool(memory.HOST_POOL_NAMES[component])
                on_device, on_host = (self.lanes[tier, component].addresses for tier in (DEVICE, HOST))
                named = self.lanes[DEVICE, component].named if self.config.unified else None
                kernels.tell_what_is_copied(pool, on_device, on_host, len(layers), named)
        elif self.config.linker:
            from .directed.linker import Store  # older releases lack what it imports

            self.transfers = Store(stack, self.lanes, self.log)
        self.holders: Callable[[], dict[str, snapshot.Holder]] = dict  # the driver knows its requests
        self.bare_locks: dict[str, tuple[str, Receipt]] = {}
        self.other_locks: Callable[[], dict[str, Result]] = dict
        self.windows_by_sub_pool = {sub_pool: window for window, sub_pool in stack.sub_pools.items()}
        self.now = 0.0
        self.looks = 0
        self.last = Snapshot()
        self.cache.evict = partial(self._evict, self.cache.evict)
        self.cache.evict_for_alloc = partial(self._evict_for_alloc, self.cache.evict_for_alloc)

    def let_happen(self, op: ops.Op) -> None:
        """What goes on beside the scheduler: time, copies and storage."""
        transfers = self.transfers
        match op:
            case ops.Wait():
                self.now += PAST_EVERY_DEADLINE
            case ops.Land() if transfers and transfers.land():
                self.log.note(on.Landed())
            case ops.Work() if transfers and transfers.has_work(op.worker):
                transfers.work(op.worker)
                self.log.note(on.StorageWork(op.worker))
            case ops.FailStorage() if transfers:
                transfers.failures[op.access] = op.after
            case ops.LosePage() if transfers and transfers.lose_page(op.index):
                self.log.note(on.PageLost())

    def drain_device(self) -> None:
        for component in self._drain_order():
            for _ in range(len(self.last.nodes)):
                if not self.evict({component: 1}):
                    break

    def drain_host(self) -> None:
        for component in self._drain_order():
            for _ in range(2 * len(self.last.nodes)):
                if not self.evict_host(component, 1):
                    break

    def _drain_order(self) -> list[str]:
        return sorted(self.config.settings().components, key=lambda name: name != self.config.drain_first)

    def evict(self, asked: dict[str, int]) -> bool:
        amounts = {component: asked.get(component, 0) for component in self.config.settings().components}
        params = self._with_windows_named(eviction_params(amounts), self.stack.sub_pools)
        return bool(eviction_counts(self.cache.evict(params)))

    def _with_windows_named(self, params: Params, names: dict[str, str]) -> Params:
        if self.config.unified:
            return replace(params, window_num_tokens={names[name]: n for name, n in params.window_num_tokens.items()})
        return params

    def evict_host(self, component: str, count: int) -> int:
        if component not in self.config.settings().components:
            return 0
        with self.log.span(on.HostEviction(component, count)) as eviction:
            eviction.evicted = self.cache.evict_host(count, self.stack.kinds[component])
        return int(eviction.evicted)

    def _evict(self, call: Callable[..., Result], params: Params, *args: Params, **kwargs: Params) -> Result:
        asked = eviction_amounts(self._with_windows_named(params, self.windows_by_sub_pool))
        return self._note_eviction(partial(call, params, *args, **kwargs), self._eviction(asked, {}))

    def _evict_for_alloc(self, call: Callable[..., Result], demand: Params, *args: Params, **kwargs: Params) -> Result:
        evict = partial(call, demand, *args, **kwargs)
        if self.config.unified:
            return self._make_room_in_the_arena(evict, demand)
        needed = {FULL: demand.full_tokens, SWA: demand.window_tokens.get(SWA, 0), MAMBA: demand.state_slots}
        room = {name: allocator.available_size() for name, allocator in snapshot.device_allocators(self.stack).items()}
        if self.config.ring:
            room[SWA] = self.stack.allocator.swa_available_size()
        return self._note_eviction(evict, self._eviction(needed, room))

    def _make_room_in_the_arena(self, call: Callable[[], Result], demand: Params) -> Result:
        allocator = self.stack.allocator
        pages = allocator.page_demands(demand.completed(allocator.window_pool_names()))
        fits = partial(allocator.fits_after_frees, {name: count for name, count in pages.items() if count})
        eviction = self._eviction({}, {})

        def note_a_needless_victim() -> None:
            for last in eviction.inner[-1:]:
                eviction.went_on |= isinstance(last, FREES_ON_DEVICE) and bool(last.result.freed) and fits()

        self.recorder.after_each = note_a_needless_victim
        try:
            result = self._note_eviction(call, eviction)
        finally:
            self.recorder.after_each = None
        eviction.fits = fits()
        return result

    def _eviction(self, needed: dict[str, int], room: dict[str, int]) -> on.Eviction:
        asked = {component: count - room.get(component, 0) for component, count in needed.items()}
        return on.Eviction({component: count for component, count in asked.items() if count > 0}, self._evictable())

    def _note_eviction(self, call: Callable[[], Result], eviction: on.Eviction) -> Result:
        with self.log.span(eviction):
            result = call()
        counts = eviction_counts(result).items()
        eviction.evicted = {self.windows_by_sub_pool.get(name, name): count for name, count in counts}
        eviction.evictable, eviction.has_ended = self._evictable(), True
        return result

    def _evictable(self) -> dict[str, int]:
        return {name: sizes[0] for name, sizes in snapshot.read_sizes(self.stack).items()}

    def observe(self, is_same_tree: bool = False) -> Observation:
        """Most rounds of a server only decode, and do not need the tree read again."""
        stack, name, transfers = self.stack, self.recorder.name, self.transfers
        calls = self.log.take()
        if not calls and self.last.pools and not transfers:
            return Observation(calls, self.last)  # the operation did not apply
        state = Snapshot(
            self.last.nodes if is_same_tree else snapshot.read_tree(stack, name), snapshot.read_sizes(stack)
        )
        state.misplaced = [] if is_same_tree else snapshot.misplaced(stack, name, self._new_on_device(state))
        self.looks += 1
        if self.looks % TALLY_EVERY == 0 and len(state.nodes) <= MOST_NODES_TALLIED:
            state.tallies = snapshot.read_tallies(stack)
        locks = self.bare_locks | {holder: (DEVICE, lock) for holder, lock in self.other_locks().items()}
        for rid, request in self.holders().items():
            state.requests[rid] = snapshot.read_request(stack, request.kv)
            if request.lock is not None:
                locks[f"request {rid}"] = DEVICE, request.lock
        for holder, (tier, lock) in locks.items():
            state.locks.append(
                snapshot.lock_view(stack, name, holder, lock.node, lock.receipt, tier, lock.swa_released)
            )
        state.pools = snapshot.read_pools(stack, self.lanes, transfers.arriving() if transfers else {})
        state.mappings = snapshot.read_mappings(stack)
        if transfers:
            state.locks += snapshot.transfer_locks(stack, name)
            state.pending, state.stored = transfers.pending(), transfers.restorable
            state.staged, state.in_pipeline = transfers.staged(), transfers.in_pipeline()
        for (_, component), slots in state.staged.items():
            # The cache counts a prefetch's slots as protected, although the tree does not have them yet.
            state.sizes[component] = state.sizes[component][0], state.sizes[component][1] - len(slots)
        self._poison_freed(state)
        self.last = state
        events = snapshot.take_events(stack) if self.config.kv_events else []
        complaints, races = [] if is_same_tree else self._complaints(), accesses.take_races(self.components)
        return Observation(calls, state, events, complaints, kernels.take_kernels(self.config), races)

    def _new_on_device(self, state: Snapshot) -> list[Prefix]:
        def on_device(node: NodeView | None) -> Slots | None:
            return node.slots.get((DEVICE, FULL)) if node else None

        old = self.last.nodes
        return [it for it, node in state.nodes.items() if on_device(node) not in (None, on_device(old.get(it)))]

    def _poison_freed(self, state: Snapshot) -> None:
        for pool, view in state.pools.items():
            rows_per_page = view.page // view.grain
            before = self.last.pools.get(pool)
            pages = set(view.free).difference(before.free if before else ()).intersection(view.pages)
            if pages:
                self.lanes[pool].poison([page * rows_per_page + row for page in pages for row in range(rows_per_page)])

    def _complaints(self) -> list[str]:
        lines = unified.accounting_errors(self.stack)[:1] if self.config.unified else []
        try:
            snapshot.printed_by(self.cache.sanity_check)
        except (AssertionError, AttributeError, RuntimeError) as error:
            headline, *others = str(error).splitlines() or [type(error).__name__]
            lines += others or [headline]
        return [line.strip() for line in lines]


def drain(ranks: list[Rank], on_each: Callable[[Callable[[int], None]], None], settle: Callable[[], None]) -> None:
    # Under write_back, storage writes can hold the whole host, so the device may take several rounds.
    for _ in range(len(ranks[0].last.nodes) + 1):
        on_each(lambda number: ranks[number].drain_device())
        if not ranks[0].config.write_policy:
            return
        settle()
        on_each(lambda number: ranks[number].drain_host())
        if not ranks[0].cache.full_evictable_size():
            return


def eviction_params(amounts: dict[str, int]) -> Params:
    windows = {name: count for name, count in amounts.items() if name in (SWA, SHORT_SWA)}
    return release.adapted(EvictParams)(
        num_tokens=amounts[FULL], window_num_tokens=windows, mamba_num=amounts.get(MAMBA, 0)
    )


def eviction_amounts(params: Params) -> dict[str, int]:
    return {FULL: params.num_tokens, **params.window_num_tokens, MAMBA: params.mamba_num}


def eviction_counts(result: Result) -> dict[str, int]:
    counts = {FULL: result.num_tokens_evicted, MAMBA: result.mamba_num_evicted, **result.window_num_tokens_evicted}
    return {component: count for component, count in counts.items() if count}
