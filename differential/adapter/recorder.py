"""The outermost calls that the controller makes on the core, as events for the spec."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import TypeVar

from sglang.srt.mem_cache.unified_cache import cache_action
from sglang.srt.mem_cache.unified_cache.unified_tree_core import UnifiedTreeCore

from radixspec.invariants.activities import RevivalUnderLock
from radixspec.models import events as on
from radixspec.models.state import DEVICE, FULL, HOST, MAMBA, SHORT_SWA, SWA, Prefix, Slots

from . import release
from .record.calls import Interceptor
from .record.log import CallLog
from .record.memory import COMPONENTS_BY_POOL, HOST_POOL_NAMES
from .record.names import Names
from .stack import TYPES, Stack
from .theirs import Key, Kind, Params, Receipt, Result, Tensor, Transfer

# Of results: what the spec leaves open, and the cores must agree on. A newer field is judged by what it brings about.
_OPEN_IN_A_MATCH = ("cache_protected_len", "full_device_match_len")
_OPEN_IN_AN_INSERT = """
    prefix_len total_len mamba_exist swa_branch_inserted rotation_tail_declined inserted_host_node host_insert_dropped
    adopted_ranges
""".split()  # noqa: SIM905
T = TypeVar("T")
Frees = dict[Kind, list[Tensor]]
Transfers = dict[Kind, list[Transfer]]


def slots_of(tensor: Tensor) -> Slots:
    return () if tensor is None else tuple(tensor.tolist())


def _joined(tensors: Iterable[Tensor]) -> list[int]:
    return [slot for tensor in tensors for slot in tensor.tolist()]


class Recorder(Interceptor):
    def __init__(self, stack: Stack, log: CallLog, read_tree: Callable[[Names], object]) -> None:
        super().__init__(stack.cache.tree_core, lambda: read_tree(self.name))
        self.stack, self.log = stack, log
        self.name, self.note = release.driver(Names)(self.core, stack.config.page, stack.config.eagle), log.note
        self.components = {kind: component for component, kind in (TYPES | stack.kinds).items()}
        self.window = stack.kinds.get(SWA, TYPES[SWA])
        self.inserted: on.Inserted | None = None
        self.receipts: dict[object, int] = {}
        self.locks_taken = 0

    def _by_component(self, values: dict[Kind, Result], convert: Callable[[Result], T]) -> dict[str, T]:
        return {self.components[kind]: converted for kind, value in values.items() if (converted := convert(value))}

    def _released(self, device: Frees, host: Frees) -> on.Released:
        return on.Released(self._by_component(device, _joined), self._by_component(host, _joined))

    def _evicted(self, result: Result) -> tuple[dict[str, list[int]], dict[str, list[int]], dict[str, int]]:
        released = self._released(result.device_frees, result.host_frees)
        return released.freed, released.freed_on_host, self._by_component(result.tracker, int)

    def _named(self, node: int | None) -> Prefix | None:
        return None if node is None else self.name(node)

    def on_reset(self, _: None) -> None:
        self.name.reset()
        self.note(on.Reset())

    def on_match_prefix(self, result: Result, params: Params) -> None:
        name = self.name
        name.latest_key = name.key(params.key)
        name.learn_path(result.last_visited_node_id)
        others = {field: getattr(result, field, None) for field in _OPEN_IN_A_MATCH}
        matched = on.Matched(
            cached_length=result.full_kv_hit_length,
            device_length=result.device_prefix_len,
            best=name(result.best_match_node),
            on_device=name(result.last_device_node),
            host_anchor=name(result.last_host_node),
            last_visited=name(result.last_visited_node_id),
            host_hit=result.host_hit_length,
            swa_host_hit=result.window_host_hit_lengths.get(self.window, 0),
            mamba_host_hit=result.mamba_host_hit_length,
            swa_branch=result.swa_branching_seqlen,
            mamba_branch=result.mamba_branching_seqlen,
            unspecified=others | {"window_host_hit_lengths": self._by_component(result.window_host_hit_lengths, str)},
        )
        self.note(on.Match(name.latest_key, result=matched))

    def on_begin_insert(self, step: Result, params: Params) -> None:
        key = self.name.latest_key = self.name.key(params.key)
        full, short_window = params.value[: len(key.units)], self.stack.kinds.get(SHORT_SWA)
        self.inserted = on.Inserted()
        insert = on.Insert(
            key,
            slots_of(full),
            swa=self._window_slots(full),
            state=slots_of(params.mamba_host_value if self.stack.config.host_only_states else params.mamba_value),
            floor=params.get_evicted_seqlen(self.window),
            shared=params.prev_prefix_len,
            counted=params.inserted_len,
            priority=params.priority or 0,
            short_floor=0 if short_window is None else params.get_evicted_seqlen(short_window),
            result=self.inserted,
        )
        self.note(insert)
        self.on_resume_insert(step)

    def _window_slots(self, full: Tensor) -> Slots:
        stack = self.stack
        if stack.config.window and stack.config.unified:
            return slots_of(full * (stack.cache.kv_storage().window_ids(stack.sub_pools[SWA], full) > 0))
        return slots_of(stack.allocator.full_to_swa_index_mapping[full]) if stack.config.window else ()

    def on_resume_insert(self, step: Result) -> None:
        """An insert is one event, however often the core pauses it."""
        self.on_end_insert(step.actions)
        if (result := step.result) is not None and (done := self.inserted):
            self.name.learn_path(result.last_device_node)
            done.node, done.overlap = self.name(result.last_device_node), result.prefix_len
            done.state_existed = result.mamba_exist
            done.unspecified = {field: getattr(result, field, None) for field in _OPEN_IN_AN_INSERT}
            if shows_host_slots_only_if_hashed(self.stack):
                self.core.backfill_missing_hash_values()

    def on_end_insert(self, actions: list[Result]) -> None:
        if (done := self.inserted) is None:
            return
        for action in actions:
            if isinstance(action, cache_action.FreeDeviceKV):
                done.free_both += _joined(action.indices)
            elif isinstance(action, cache_action.FreeDeviceKVFullOnly):
                done.free_full_only += _joined(action.indices)
            elif isinstance(action, cache_action.RecoverSWAWithLockedFull):
                done.free_full_only += action.incoming_full.tolist()
                self.note(RevivalUnderLock())
            elif isinstance(action, cache_action.BackupKV):
                done.backups += self.name.all(action.node_ids)
            elif isinstance(action, cache_action.MambaEvictExcessPathStates):
                done.checks_path_cap = True

    def on_set_component_device_value(self, _: None) -> None:
        """The controller's half of an insert. The snapshot shows whether it went right."""

    def on_evict_excess_path_states(self, _: None, tail: int, device: Frees, host: Frees, actions: object) -> None:
        self.note(on.PathCap(self.name(tail), result=self._released(device, host)))

    def on_inc_lock_ref(self, result: Result, node: int, skip: Iterable[Kind] = (), *, tier: str = DEVICE) -> None:
        self.locks_taken += 1
        self.receipts[self._receipt_key(result, tier)] = self.locks_taken
        locked = on.Locked(result.delta or 0) if tier == DEVICE else on.Locked()
        self.note(
            on.Lock(
                self.name(node), tier, self.locks_taken, tuple(map(self.components.__getitem__, skip)), result=locked
            )
        )

    def on_inc_host_lock_ref(self, result: Result, node: int) -> None:
        self.on_inc_lock_ref(result, node, tier=HOST)

    def _receipt_key(self, receipt: Receipt, tier: str) -> object:
        """Receipts with the same anchor and boundaries cover the same positions."""
        boundaries = receipt.component_lock_uuids if tier == DEVICE else receipt.component_host_lock_uuids
        return tier, receipt.node_id, frozenset(boundaries.items())

    def _unlock(self, node: int, receipt: Receipt, tier: str, components: Iterable[str]) -> on.Unlock:
        number = self.receipts.get(self._receipt_key(receipt, tier))
        skipped = {self.components[kind] for kind in receipt.skipped_lock_components}
        held = tuple(component for component in components if component not in skipped)
        return self.note(on.Unlock(self.name(node), tier, number, held, result=on.Released()))

    def on_dec_lock_ref(self, _: Result, node: int, receipt: Receipt, window_released: bool) -> None:
        self._unlock(node, receipt, DEVICE, [FULL] if window_released else self.stack.kinds)

    def on_dec_swa_lock_only(self, result: Result, node: int, receipt: Receipt) -> None:
        self._unlock(node, receipt, DEVICE, [SWA, MAMBA]).result = self._released(
            result.device_frees, result.host_frees
        )

    def on_dec_window_lock_only(self, result: Result, node: int, kind: Kind, receipt: Receipt) -> None:
        unlock = self._unlock(node, receipt, DEVICE, [self.components[kind]])
        unlock.result = self._released(result.device_frees, result.host_frees)

    def on_dec_locks_below_windows(self, result: Result, node: int, receipt: Receipt) -> None:
        """On the root it releases nothing, and says so."""
        self._unlock(node, receipt, DEVICE, [MAMBA] if result[1] or self.name(node).units else [])

    def on_dec_host_lock_ref(self, _: Result, node: int, receipt: Receipt) -> None:
        self._unlock(node, receipt, HOST, self.stack.kinds)

    def on_inc_full_pin(self, _: None, node: int) -> None:
        self.note(on.Pin(self.name(node)))

    def on_dec_full_pin(self, _: None, node: int) -> None:
        self.note(on.Unpin(self.name(node)))

    def on_evict_device_start(self, _: None, kind: Kind, quota: int) -> None:
        self.note(on.StartEviction(self.components[kind], quota))

    def on_evict_device_next_node(self, result: Result, kind: Kind, tracker: dict[Kind, int]) -> None:
        inner = self._named(result.swa_backup_node_id if kind == self.window else result.mamba_backup_node_id)
        leaf, component = self._named(result.node_id), self.components[kind]
        victim = on.Victim(*self._evicted(result), leaf, inner, result.swa_backup_num_tokens, result.made_progress)
        self.note(on.NextVictim(component, tracker[kind], self._host_room(component) if inner else 0, result=victim))

    def on_finish_swa_state_eviction(self, result: Result, node: int) -> None:
        victim = on.Victim(*self._evicted(result), progress=result.made_progress)
        self.note(on.FinishInner(self.name(node), result=victim))

    on_finish_mamba_state_eviction = on_finish_swa_state_eviction

    def on_evict_device_end(self, _: None, kind: Kind) -> None:
        self.note(on.EndEviction())

    def on_start_joint_eviction(self, _: None) -> None:
        self.note(on.StartJointEviction())

    def on_next_joint_eviction_victim(self, victim: tuple[Kind, int] | None) -> None:
        found = on.JointVictim(self.components[victim[0]], self.name(victim[1])) if victim else on.JointVictim()
        self.note(on.NextJointVictim(result=found))

    def on_end_joint_eviction(self, _: None) -> None:
        self.note(on.EndJointEviction())

    def on_evict_device_leaf(self, result: Result, node: int, write_back: bool) -> None:
        backups = self.name.all(result.backup_kv and result.backup_kv.node_ids)
        self.note(
            on.EvictLeaf(
                self.name(node), result=on.EvictedLeaf(*self._evicted(result), backups, result.unbacked_tokens)
            )
        )

    def on_mark_write_back_queued(self, tokens: int, node: int, copied: object) -> None:
        self.note(on.QueueDemotion(self.name(node), result=on.Queued(tokens)))

    def on_demote(self, result: Result, node: int) -> None:
        self.note(on.Demote(self.name(node), result=on.Evicted(*self._evicted(result))))

    def on_drop_subtree_no_host(self, result: Result, node: int) -> None:
        # The Rust core walks siblings in an order that differs in each process. That decides only which host slots
        # are handed out next, so one order is imposed.
        for frees in result.host_frees.values():
            frees.sort(key=slots_of)
        self.note(on.DropSubtree(self.name(node), result=on.Dropped(*self._evicted(result), result.is_dropped)))

    def on_drive_host_eviction(self, result: Result, kind: Kind, quota: int) -> None:
        component, evicted = self.components[kind], on.Evicted(*self._evicted(result))
        self.note(on.EvictHost(component, quota, self._host_room(component), result=evicted))

    def _host_room(self, component: str) -> int:
        if component == SWA and self.stack.config.ring:
            return 0
        return int(self.stack.cache.host_pool_group.get_pool(HOST_POOL_NAMES[component]).available_size())

    def _carried(self, full: Tensor, transfers: Transfers, side: str) -> on.Carried:
        """Each component's first transfer is the tree's. A second one fills the request's own state."""
        others = self._by_component(transfers, lambda parts: slots_of(getattr(parts[0], side)))
        return {component: slots for component, slots in ({FULL: slots_of(full)} | others).items() if slots}

    def on_build_backup_spec(self, result: Result, node: int) -> None:
        sources = self._carried(result[0], result[1], "device_indices")
        self.note(on.PlanBackup(self.name(node), result=on.Planned(sources)))

    def on_commit_backup(self, _: None, node: int, full: Tensor, transfers: Transfers) -> None:
        self.note(on.CommitBackup(self.name(node), self._carried(full, transfers, "host_indices")))

    def on_mark_write_through_pending(self, result: list[int], nodes: list[int], ack: int) -> None:
        self.note(on.MarkPending(self.name.all(nodes), self.name(ack), result=on.Ordered(self.name.all(result))))

    def on_finish_write_through(self, _: None, nodes: list[int], ack: int) -> None:
        self.note(on.FinishBackup(self.name.all(nodes), self.name(ack)))

    def on_build_external_linker_offload_transfers(self, transfers: list[Transfer] | None, node: int) -> None:
        sources = {COMPONENTS_BY_POOL[each.name]: slots_of(each.device_indices) for each in transfers or ()}
        self.note(on.PlanOffload(self.name(node), result=on.Planned(sources)))

    def on_mark_external_linker_offload_pending(self, _: None, node: int) -> None:
        self.note(on.StartOffload(self.name(node)))

    def on_finish_external_linker_offload(self, _: None, nodes: list[int], ack: int, succeeded: bool) -> None:
        self.note(on.FinishOffload(self.name(ack), succeeded))

    def on_mark_external_cache_stored_path(self, _: None, node: int, anchor: int) -> None:
        self.note(on.NoteFetched(self.name(node), self.name(anchor)))

    def on_build_load_back_spec(self, result: Result, node: int, request: object) -> None:
        sources = self._carried(result[0].host_indices, result[1], "host_indices")
        self.note(on.PlanLoad(self.name(node), result=on.Planned(sources)))

    def on_commit_load_back(self, _: Result, node: int, full: Tensor, own: Transfer, transfers: Transfers) -> None:
        self.note(on.CommitLoad(self.name(node), self._carried(full, transfers, "device_indices")))

    def on_finish_load_back(self, _: None, node: int) -> None:
        self.note(on.FinishLoad(self.name(node)))

    def on_insert_host(self, result: Result, anchor: int, key: Key, slots: Tensor) -> None:
        name = self.name
        name.latest_key = Prefix((key.extra_key, key.cache_salt), name(anchor).units + name.key(key).units)
        tail = self._named(result.inserted_host_node)
        filled = on.Filled(result.prefix_len, result.total_len, tail, result.host_insert_dropped)
        self.note(on.InsertHost(name(anchor), name.latest_key, slots_of(slots), result=filled))
        name.learn_path(result.inserted_host_node)
        name.learn_key(name.latest_key)

    def on_commit_hicache_transfers(
        self,
        _: None,
        anchor: int,
        phase: object,
        transfers: Transfers,
        actions: list[Result],
        inserted: Result,
    ) -> None:
        self.name.learn_path(inserted.inserted_host_node)
        unused: Frees = {}
        for action in actions:
            if isinstance(action, cache_action.FreeComponentHostSlot):
                unused.setdefault(action.component_type, []).extend(action.host_indices)
        tail, slots = self._named(inserted.inserted_host_node), self._carried(None, transfers, "host_indices")
        self.note(on.FillHost(self.name(anchor), tail, slots, result=self._released({}, unused)))

    def on_attach_swa_window(self, _: Result, key: Key, start: int, end: int, slots: Tensor, kind: Kind = None) -> None:
        self.name.latest_key = self.name.key(key)
        self.name.learn_key(self.name.latest_key)
        self.note(on.FillWindow(self.name.latest_key, start, slots_of(slots)))


def shows_host_slots_only_if_hashed(stack: Stack) -> bool:
    """That holds of the Rust core's SWA and Mamba slots. With storage it must hash its nodes by itself."""
    has_such_slots = stack.config.write_policy and len(stack.kinds) > 1 and not stack.config.storage
    return bool(has_such_slots) and not isinstance(stack.cache.tree_core, UnifiedTreeCore)
