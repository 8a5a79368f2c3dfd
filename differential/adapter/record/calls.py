"""Intercepts the outermost calls on a tree core, whatever arguments they have gained."""

from __future__ import annotations

import difflib
import inspect
from collections.abc import Callable
from functools import cache, partial
from typing import TypeVar

from sglang.srt.mem_cache.unified_cache.unified_tree_core import UnifiedTreeCore

from radixspec.differential.adapter.binding import renames
from radixspec.differential.adapter.theirs import Core
from radixspec.differential.errors import CannotCheck
from radixspec.differential.formats import names
from radixspec.differential.formats.repository import OVERRIDE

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
    supports_fast_match_prefix snapshot_buffer_backup swa_tombstone_ranges take_events total_size
    validate_buffer_backup walk_for_kv_canary dfs_weight_order is_write_through_compatible rotation_base_below
    """.split()  # noqa: SIM905
)
_OPTIONAL_ARGUMENTS = ("skip_lock_components", "skip_swa", "copied", "req", "insert_result")
T = TypeVar("T")


@cache
def _public_methods(core_class: type) -> list[str]:
    return [name for name, _ in inspect.getmembers(core_class, inspect.isfunction) if not name.startswith("_")]


@cache
def _parameters(method: str) -> dict[str, object]:
    """With their defaults."""
    parameters = inspect.signature(getattr(UnifiedTreeCore, method)).parameters
    return {name: parameter.default for name, parameter in list(parameters.items())[1:]}


@cache
def _recorded_parameters(method: str, record: Callable[..., None]) -> list[str]:
    """Of more than `record` takes, the new ones are left out: the last that have a default, and then the last."""
    taken = sum(it.kind is it.POSITIONAL_OR_KEYWORD for it in inspect.signature(record).parameters.values()) - 2
    theirs = _parameters(method)
    optional = [it for it in theirs if theirs[it] is not inspect.Parameter.empty and it not in _OPTIONAL_ARGUMENTS]
    new = optional[::-1][: max(len(theirs) - taken, 0)]
    return [name for name in theirs if name not in new][:taken]


class Interceptor:
    """A subclass's `on_<method>` is told of each finished call. It takes the result, then the arguments in order."""

    queries = QUERIES

    def __init__(self, core: Core, read_tree: Callable[[], object]) -> None:
        self.core, self.read_tree = core, read_tree
        self.after_each: Callable[[], None] | None = None  # runs before the controller acts on a call's result
        self.inside = False
        self.recorded = 0
        renamed = renames.members_of(renames.CORE)
        renames.alias(type(core), {old: new for old, new in renamed.items() if hasattr(core, new)})
        former = {new: old for old, new in renamed.items()}
        for method in _public_methods(core.__class__):
            if (known_as := former.get(method, method)) not in self.queries:
                setattr(core, method, partial(self._call, known_as, getattr(core, method)))

    def _call(self, method: str, call: Callable[..., T], /, *args: object, **kwargs: object) -> T:
        if self.inside:
            return call(*args, **kwargs)
        if (record := getattr(self, f"on_{method}", None)) is None:
            return self.unknown_call(method, partial(call, *args, **kwargs))
        self.inside = True
        try:
            result = call(*args, **kwargs)
        finally:
            self.inside = False
        given = _parameters(method) | dict(zip(_parameters(method), args, strict=False)) | kwargs
        record(result, *(given[name] for name in _recorded_parameters(method, record.__func__)))
        self.recorded += 1
        if self.after_each:
            self.after_each()
        return result

    def unknown_call(self, method: str, call: Callable[[], T]) -> T:
        """It may change the tree through the calls that are known, which are then recorded one by one."""
        before, recorded = self.read_tree(), self.recorded
        result = call()
        gone = [name[3:] for name in dir(self) if name.startswith("on_") and not hasattr(UnifiedTreeCore, name[3:])]
        if old := next(iter(difflib.get_close_matches(method, gone, 1, 0)), None):
            advice = names.advice(f"{renames.CORE}.{old}", method)
            raise CannotCheck(f"the core has {method}() and no {old}(). {advice}")
        if recorded == self.recorded and self.read_tree() != before:
            raise CannotCheck(
                f"SGLang changed its tree through {method}(), a call that radixspec does not know. "
                f"Record it by giving recorder.Recorder an on_{method} in {OVERRIDE}; see docs/pull-requests.md."
            )
        return result
