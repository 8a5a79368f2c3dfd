"""The outermost calls that the controller makes on the core, as plain data for the spec."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable
from functools import cache, partial
from typing import Any

from sglang.srt.mem_cache.unified_cache import cache_action
from sglang.srt.mem_cache.unified_cache.unified_tree_core import UnifiedTreeCore

from radixspec.differential.errors import CannotCheck
from radixspec.differential.formats.repository import OVERRIDE
from radixspec.invariants.observation import Call
from radixspec.models.state import DEVICE, FULL, HOST, MAMBA, SWA, Prefix, Slots

from .directed.build import TYPES, Stack
from .record.log import CallLog
from .record.memory import COMPONENTS_BY_POOL, HOST_POOL_NAMES
from .record.names import Names

# These change nothing, so they are not recorded.
QUERIES = set(
    """
    backfill_missing_hash_values
    all_mamba_values_flatten all_values_flatten buffer_backup_pool_keys build_backup_kv_action build_hicache_transfers
    build_storage_backup_spec collect_full_device_indices collect_path_info component_evictable_size
    component_has_host_value_only component_of component_protected_size evictable_size full_evictable_size
    full_protected_size get_component_device_value get_hash_values get_last_hash_value get_parent_node_id
    get_prefix_hash_values has_ongoing_insert is_backuped is_full_device_evicted is_root mamba_evictable_size
    mamba_protected_size match_full_device_prefix needs_incremental_component_backup node_by_id prefetch_anchor_info
    pretty_print protected_size root_node_handle rotation_base_of rotation_phase_of sanity_check slot_id
    snapshot_buffer_backup swa_tombstone_ranges take_events total_size validate_buffer_backup walk_for_kv_canary
    """.split()  # noqa: SIM905
)
MATCH_FIELDS_IN_SPEC = """
    device_prefix_len last_device_node last_host_node best_match_node last_visited_node_id host_hit_length
    swa_branching_seqlen mamba_host_hit_length mamba_branching_seqlen full_kv_hit_length cache_actions
""".split()  # noqa: SIM905


def slots_of(tensor: Any) -> Slots:
    return tuple(tensor.tolist()) if tensor is not None and len(tensor) else ()


def _joined(tensors: Iterable[Any]) -> list[int]:
    return [slot for tensor in tensors for slot in tensor.tolist()]


@cache
def _public_methods(core_class: type) -> list[str]:
    return [name for name, _ in inspect.getmembers(core_class, inspect.isfunction) if not name.startswith("_")]


@cache
def _parameters(method: str) -> list[tuple[str, Any]]:
    parameters = inspect.signature(getattr(UnifiedTreeCore, method)).parameters
    return [(name, parameter.default) for name, parameter in parameters.items()][1:]


class Recorder:
    """`on_<method>` turns one finished call into data. It takes the result, then the arguments in order."""

    def __init__(self, stack: Stack, log: CallLog, read_tree: Callable[[Names], Any]) -> None:
        self.stack, self.core, self.log, self.read_tree = stack, stack.cache.tree_core, log, read_tree
        self.name = Names(self.core, stack.config.page, stack.config.eagle)
        self.components = {kind: component for component, kind in (TYPES | stack.kinds).items()}
        self.window = stack.kinds.get(SWA, TYPES[SWA])
        self.fits: Callable[[], bool] | None = None  # set while an eviction makes room in a unified pool
        self.inside = False
        self.insert: Call | None = None
        self.receipts: dict[Any, int] = {}
        self.locks_taken = 0
        for method in _public_methods(self.core.__class__):
            if method not in QUERIES:
                setattr(self.core, method, partial(self._call, method, getattr(self.core, method)))

    def _call(self, method: str, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self.inside:
            return call(*args, **kwargs)
        record = getattr(self, f"on_{method}", None)
        before = None if record else self.read_tree(self.name)
        self.inside = True
        try:
            result = call(*args, **kwargs)
        finally:
            self.inside = False
        if record:
            named = (kwargs.get(name, default) for name, default in _parameters(method)[len(args) :])
            record(result, *args, *named)
            if self.fits and self.log.open[-1]:
                # The controller frees what a call returns only afterwards.
                self.log.open[-1][-1].extra["fitted_before"] = self.fits()
        elif self.read_tree(self.name) != before:
            self.on_unknown_call(method)
        return result

    def _by_component(self, values: dict[Any, Any], convert: Callable[[Any], Any] = int) -> dict[str, Any]:
        return {self.components[kind]: converted for kind, value in values.items() if (converted := convert(value))}

    def _freed(self, device: dict[Any, Any], host: dict[Any, Any]) -> dict[str, Any]:
        return {"freed": self._by_component(device, _joined), "freed_on_host": self._by_component(host, _joined)}

    def _evicted(self, result: Any) -> dict[str, Any]:
        return self._freed(result.device_frees, result.host_frees) | {"counted": self._by_component(result.tracker)}

    def on_unknown_call(self, method: str) -> None:
        raise CannotCheck(
            f"SGLang changed its tree through {method}(), a call that radixspec does not know. "
            f"Record it by giving recorder.Recorder an on_{method} in {OVERRIDE}; see docs/pull-requests.md."
        )

    def on_reset(self, _: None) -> None:
        self.name.reset()
        self.log.note("reset")

    def on_match_prefix(self, result: Any, params: Any) -> None:
        name = self.name
        name.latest_key = name.key(params.key)
        name.learn_path(result.last_visited_node_id)
        call = self.log.note("match", key=name.latest_key)
        call.result = {
            "device_length": result.device_prefix_len,
            "cached_length": result.full_kv_hit_length,
            "on_device": name(result.last_device_node),
            "best": name(result.best_match_node),
            "host_anchor": name(result.last_host_node),
            "last_visited": name(result.last_visited_node_id),
            "host_hit": result.host_hit_length,
            "swa_host_hit": result.window_host_hit_lengths.get(self.window, 0),
            "mamba_host_hit": result.mamba_host_hit_length,
            "swa_branch": result.swa_branching_seqlen,
            "mamba_branch": result.mamba_branching_seqlen,
        }
        call.extra = {field: value for field, value in result._asdict().items() if field not in MATCH_FIELDS_IN_SPEC}
        call.extra["window_host_hit_lengths"] = self._by_component(result.window_host_hit_lengths, str)

    def on_begin_insert(self, step: Any, params: Any) -> None:
        key = self.name.latest_key = self.name.key(params.key)
        full = params.value[: len(key.units)]
        self.insert = self.log.note(
            "insert",
            key=key,
            full=slots_of(full),
            swa=self._window_slots(full),
            state=slots_of(params.mamba_host_value if self.stack.config.host_only_states else params.mamba_value),
            floor=params.get_evicted_seqlen(self.window),
            shared=params.prev_prefix_len,
            counted=params.inserted_len,
            priority=params.priority or 0,
        )
        self.insert.result = {"free_full_only": [], "free_both": [], "backups": [], "checks_path_cap": False}
        self.on_resume_insert(step)

    def _window_slots(self, full: Any) -> Slots:
        stack = self.stack
        if stack.config.window and stack.config.unified:
            return slots_of(full * (stack.cache.kv_storage().window_ids(stack.sub_pools[SWA], full) > 0))
        return slots_of(stack.allocator.full_to_swa_index_mapping[full]) if stack.config.window else ()

    def on_resume_insert(self, step: Any) -> None:
        """An insert is one call, however often the core pauses it."""
        assert self.insert is not None
        self.on_end_insert(step.actions)
        if (result := step.result) is not None:
            self.name.learn_path(result.last_device_node)
            self.insert.result |= {
                "node": self.name(result.last_device_node),
                "overlap": result.prefix_len,
                "state_existed": result.mamba_exist,
            }
            self.insert.extra = {
                field: value
                for field, value in vars(result).items()
                if field not in ("last_device_node", "cache_actions")
            }

    def on_end_insert(self, actions: list[Any]) -> None:
        if self.insert is None:
            return
        result = self.insert.result
        for action in actions:
            if isinstance(action, cache_action.FreeDeviceKV):
                result["free_both"] += _joined(action.indices)
            elif isinstance(action, cache_action.FreeDeviceKVFullOnly):
                result["free_full_only"] += _joined(action.indices)
            elif isinstance(action, cache_action.RecoverSWAWithLockedFull):
                result["free_full_only"] += action.incoming_full.tolist()
                self.log.note("revival_under_lock")
            elif isinstance(action, cache_action.BackupKV):
                result["backups"] += self.name.all(action.node_ids)
            elif isinstance(action, cache_action.MambaEvictExcessPathStates):
                result["checks_path_cap"] = True

    def on_set_component_device_value(self, *_: Any) -> None:
        """The controller's half of an insert. The snapshot shows whether it went right."""

    def on_evict_excess_path_states(self, _: None, tail: int, device: Any, host: Any, actions: Any) -> None:
        self.log.note("path_cap", node=self.name(tail)).result = self._freed(device, host)

    def on_inc_lock_ref(self, result: Any, node: int, skip: Any = (), tier: str = DEVICE) -> None:
        self.locks_taken += 1
        self.receipts[self._receipt_key(result, tier)] = self.locks_taken
        skipped = [self.components[kind] for kind in skip]
        call = self.log.note("lock", node=self.name(node), tier=tier, skip=skipped, receipt=self.locks_taken)
        if tier == DEVICE:
            call.result = {"newly_protected": result.delta or 0}

    def on_inc_host_lock_ref(self, result: Any, node: int) -> None:
        self.on_inc_lock_ref(result, node, tier=HOST)

    def _receipt_key(self, receipt: Any, tier: str) -> Any:
        """Receipts with the same anchor and boundaries stand for the same claim."""
        boundaries = receipt.component_lock_uuids if tier == DEVICE else receipt.component_host_lock_uuids
        return tier, receipt.node_id, frozenset(receipt.skipped_lock_components), frozenset(boundaries.items())

    def _unlock(self, node: int, receipt: Any, tier: str, components: tuple[str, ...]) -> Call:
        number = self.receipts.get(self._receipt_key(receipt, tier))
        return self.log.note("unlock", node=self.name(node), tier=tier, receipt=number, components=components)

    def on_dec_lock_ref(self, _: Any, node: int, receipt: Any, window_released: bool) -> None:
        self._unlock(node, receipt, DEVICE, (FULL,) if window_released else (FULL, SWA, MAMBA))

    def on_dec_swa_lock_only(self, result: Any, node: int, receipt: Any) -> None:
        self._unlock(node, receipt, DEVICE, (SWA, MAMBA)).result = self._freed(result.device_frees, result.host_frees)

    def on_dec_window_lock_only(self, result: Any, node: int, kind: Any, receipt: Any) -> None:
        self._unlock(node, receipt, DEVICE, (self.components[kind],))

    def on_dec_locks_below_windows(self, result: Any, node: int, receipt: Any) -> None:
        self._unlock(node, receipt, DEVICE, (MAMBA,))

    def on_dec_host_lock_ref(self, _: Any, node: int, receipt: Any) -> None:
        self._unlock(node, receipt, HOST, (FULL, SWA, MAMBA))

    def on_inc_full_pin(self, _: None, node: int) -> None:
        self.log.note("pin", node=self.name(node))

    def on_dec_full_pin(self, _: None, node: int) -> None:
        self.log.note("unpin", node=self.name(node))

    def on_evict_device_start(self, _: None, kind: Any, quota: int) -> None:
        self.log.note("start_eviction", component=self.components[kind], quota=quota)

    def on_evict_device_next_node(self, result: Any, kind: Any, tracker: Any) -> None:
        inner = result.swa_backup_node_id if kind == self.window else result.mamba_backup_node_id
        call = self.log.note("next_victim", evicted=tracker[kind])
        if inner is not None:
            call.extra["room"] = self._host_room(self.components[kind])
        call.result = self._evicted(result) | {
            "leaf": None if result.node_id is None else self.name(result.node_id),
            "back_up_first": None if inner is None else self.name(inner),
            "swa_backup_size": result.swa_backup_num_tokens,
            "progress": result.made_progress,
        }

    def on_finish_swa_state_eviction(self, result: Any, node: int) -> None:
        self.log.note("finish_inner", node=self.name(node)).result = self._evicted(result) | {
            "progress": result.made_progress
        }

    on_finish_mamba_state_eviction = on_finish_swa_state_eviction

    def on_evict_device_end(self, _: None, kind: Any) -> None:
        self.log.note("end_eviction")

    def on_start_joint_eviction(self, _: None) -> None:
        self.log.note("start_joint_eviction")

    def on_next_joint_eviction_victim(self, victim: Any) -> None:
        component, node = (self.components[victim[0]], self.name(victim[1])) if victim else (None, None)
        self.log.note("next_joint_victim").result = {"component": component, "node": node}

    def on_end_joint_eviction(self, _: None) -> None:
        self.log.note("end_joint_eviction")

    def on_evict_device_leaf(self, result: Any, node: int, write_back: bool) -> None:
        self.log.note("evict_leaf", node=self.name(node)).result = self._evicted(result) | {
            "backups": self.name.all(result.backup_kv and result.backup_kv.node_ids),
            "lost_tokens": result.unbacked_tokens,
        }

    def on_mark_write_back_queued(self, tokens: int, node: int, copied: Any) -> None:
        self.log.note("queue_demotion", node=self.name(node)).result = {"tokens": tokens}

    def on_demote(self, result: Any, node: int) -> None:
        self.log.note("demote", node=self.name(node)).result = self._evicted(result)

    def on_drop_subtree_no_host(self, result: Any, node: int) -> None:
        self.log.note("drop_subtree", node=self.name(node)).result = self._evicted(result) | {
            "dropped": result.is_dropped
        }

    def on_drive_host_eviction(self, result: Any, kind: Any, quota: int) -> None:
        component = self.components[kind]
        call = self.log.note("evict_host", component=component, quota=quota)
        call.result = self._evicted(result)
        call.extra["room"] = self._host_room(component)

    def _host_room(self, component: str) -> int:
        if component == SWA and self.stack.config.ring:
            return 0
        return int(self.stack.cache.host_pool_group.get_pool(HOST_POOL_NAMES[component]).available_size())

    def _carried(self, full: Any, transfers: dict[Any, list[Any]], side: str) -> dict[str, Slots]:
        """Each component's first transfer is the tree's. A second one fills the request's own state."""
        carried = {FULL: slots_of(full)} | self._by_component(
            transfers, lambda parts: slots_of(getattr(parts[0], side))
        )
        return {component: slots for component, slots in carried.items() if slots}

    def on_build_backup_spec(self, result: Any, node: int) -> None:
        sources = self._carried(result[0], result[1], "device_indices")
        self.log.note("plan_backup", node=self.name(node)).result = {"sources": sources}

    def on_commit_backup(self, _: None, node: int, full: Any, transfers: Any) -> None:
        self.log.note("commit_backup", node=self.name(node), slots=self._carried(full, transfers, "host_indices"))

    def on_mark_write_through_pending(self, result: Any, nodes: Any, ack: int) -> None:
        call = self.log.note("mark_pending", nodes=self.name.all(nodes), node=self.name(ack))
        call.result = {"order": self.name.all(result)}

    def on_finish_write_through(self, _: None, nodes: Any, ack: int) -> None:
        self.log.note("finish_backup", nodes=self.name.all(nodes), node=self.name(ack))

    def on_build_external_linker_offload_transfers(self, transfers: Any, node: int) -> None:
        sources = {COMPONENTS_BY_POOL[each.name]: slots_of(each.device_indices) for each in transfers or ()}
        self.log.note("plan_offload", node=self.name(node)).result = {"sources": sources}

    def on_mark_external_linker_offload_pending(self, _: None, node: int) -> None:
        self.log.note("start_offload", node=self.name(node))

    def on_finish_external_linker_offload(self, _: None, nodes: Any, ack: int, succeeded: bool) -> None:
        self.log.note("finish_offload", node=self.name(ack), succeeded=succeeded)

    def on_mark_external_cache_stored_path(self, _: None, node: int, anchor: int) -> None:
        self.log.note("note_fetched", node=self.name(node), anchor=self.name(anchor))

    def on_build_load_back_spec(self, result: Any, node: int, request: Any) -> None:
        sources = self._carried(result[0].host_indices, result[1], "host_indices")
        self.log.note("plan_load", node=self.name(node)).result = {"sources": sources}

    def on_commit_load_back(self, _: Any, node: int, full: Any, full_transfer: Any, transfers: Any) -> None:
        self.log.note("commit_load", node=self.name(node), slots=self._carried(full, transfers, "device_indices"))

    def on_finish_load_back(self, _: None, node: int) -> None:
        self.log.note("finish_load", node=self.name(node))

    def on_insert_host(self, result: Any, anchor: int, key: Any, slots: Any, *_: Any) -> None:
        name = self.name
        name.latest_key = Prefix((key.extra_key, key.cache_salt), name(anchor).units + name.key(key).units)
        self.log.note("insert_host", node=name(anchor), key=name.latest_key, slots=slots_of(slots)).result = {
            "already_cached": result.prefix_len,
            "length": result.total_len,
            "filled": None if result.inserted_host_node is None else name(result.inserted_host_node),
            "dropped": result.host_insert_dropped,
        }
        name.learn_path(result.inserted_host_node)
        name.learn_key(name.latest_key)

    def on_commit_hicache_transfers(
        self, _: None, anchor: int, phase: Any, transfers: Any, actions: Any, inserted: Any, fetched: Any
    ) -> None:
        tail = inserted.inserted_host_node
        self.name.learn_path(tail)
        unused: dict[Any, list[Any]] = {}
        for action in actions:
            if isinstance(action, cache_action.FreeComponentHostSlot):
                unused.setdefault(action.component_type, []).extend(action.host_indices)
        slots = self._carried(None, transfers, "host_indices")
        call = self.log.note(
            "fill_host", node=self.name(anchor), tail=None if tail is None else self.name(tail), slots=slots
        )
        call.result = {"freed_on_host": self._by_component(unused, _joined)}

    def on_attach_swa_window(self, _: Any, key: Any, start: int, end: int, slots: Any, kind: Any) -> None:
        self.name.latest_key = self.name.key(key)
        self.name.learn_key(self.name.latest_key)
        self.log.note("fill_window", key=self.name.latest_key, start=start, slots=slots_of(slots))
