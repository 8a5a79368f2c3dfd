"""The calls, results and receipts of older tree cores."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

from sglang.srt.disaggregation import kv_events
from sglang.srt.mem_cache import base_prefix_cache as base
from sglang.srt.mem_cache.unified_cache import unified_tree_core_interface as interface
from sglang.srt.mem_cache.unified_cache.unified_tree_core import UnifiedTreeCore

from radixspec.differential.adapter import recorder
from radixspec.differential.adapter.directed.build import TYPES
from radixspec.differential.adapter.record import snapshot
from radixspec.differential.adapter.record.names import Names
from radixspec.invariants.observation import LockView
from radixspec.models import events as on
from radixspec.models.state import DEVICE, FULL, MAMBA, SWA, Prefix

from .lending import Derived, lend, replace

_INDENTED_NODE = re.compile(r"^( *)\[(\d+)\] (\d+) full_lock", re.MULTILINE)


class ListedNames(Names):
    """These cores do not say which nodes a call made, so each new node in the listing is on the latest key."""

    def learn_path(self, node_id: int | None) -> None:
        for listed, end in self._ends():
            self.known.setdefault(listed, self.latest_key.cut(end))

    def learn_key(self, key: Prefix) -> None:
        self.learn_path(None)

    def _ends(self) -> Iterator[tuple[int, int]]:
        path: list[tuple[int, int]] = []
        for indent, node_id, length in _INDENTED_NODE.findall(snapshot.printed_by(self.core.pretty_print)):
            path = [above for above in path if above[0] < len(indent)]
            path.append((len(indent), int(length)))
            yield int(node_id), sum(length for _, length in path)


class OlderRecorder(recorder.Recorder):
    """No spec follows these calls, so receipts need no numbers."""

    def on_unknown_call(self, method: str) -> None:
        pass

    def on_inc_lock_ref(self, result: Any, node: int, skip: Any = (), tier: str = DEVICE) -> None:
        self.note(on.Lock(self.name(node), tier, 0, result=on.Locked()))

    def _unlock(self, node: int, receipt: Any, tier: str, components: Iterable[str]) -> on.Unlock:
        return self.note(on.Unlock(self.name(node), tier, None, tuple(components), result=on.Released()))

    def on_dec_swa_lock_only(self, result: Any, node: int, receipt: Any, *_: Any) -> None:
        super().on_dec_swa_lock_only(result, node, receipt)

    def on_evict_excess_path_states(self, _: None, tail: int, device: Any, host: Any, actions: Any = ()) -> None:
        super().on_evict_excess_path_states(_, tail, device, host, actions)

    def on_mark_write_through_pending(self, result: Any, nodes: Any, ack: int = 0) -> None:
        pass


def _lock_view(
    stack: Any, name: Names, holder: str, node: int, receipt: Any, tier: str, released: bool = False
) -> LockView:
    """The first receipts list the nodes on which a component was passed over, and later ones the components."""
    skipped = getattr(receipt, "skip_lock_node_ids", None) or getattr(receipt, "skipped_lock_components", ())
    held = {component for component in stack.config.settings().components if TYPES[component] not in skipped}
    if SWA in stack.config.settings().components and isinstance(skipped, dict):
        held.add(SWA)
    return LockView(holder, name(node), tier, frozenset(held - {SWA, MAMBA} if released else held | {FULL}))


def adapt() -> None:
    lend(
        base.MatchResult,
        device_prefix_len=Derived(lambda result: len(result.device_indices)),
        window_host_hit_lengths=Derived(lambda result: {TYPES[SWA]: result.swa_host_hit_length}),
        last_visited_node_id=None,
        swa_branching_seqlen=None,
    )
    lend(
        base.InsertParams,
        get_evicted_seqlen=lambda params, kind: params.swa_evicted_seqlen,
        set_evicted_seqlen=lambda params, kind, floor: setattr(params, "swa_evicted_seqlen", floor),
        inserted_len=Derived(lambda params: params.prev_prefix_len),
    )
    lend(
        kv_events.BlockStored,
        cache_salt=Derived(lambda it: it.metadata.cache_salt if hasattr(it, "metadata") else None),
    )
    lend(base.EvictParams, window_num_tokens=Derived(lambda params: {SWA: params.swa_num_tokens}))
    lend(base.EvictResult, window_num_tokens_evicted=Derived(lambda result: {SWA: result.swa_num_tokens_evicted}))
    lend(
        interface.EvictDeviceNextNodeResult, swa_backup_node_id=None, mamba_backup_node_id=None, swa_backup_num_tokens=0
    )
    lend(interface.EvictDeviceLeafResult, unbacked_tokens=0)
    replace(Names=ListedNames, Recorder=OlderRecorder, lock_view=_lock_view)
    recorder.MATCH_FIELDS_IN_SPEC.append("device_indices")
    recorder.QUERIES.update(("swa_evictable_size", "swa_protected_size"))
    if not hasattr(UnifiedTreeCore, "match_full_device_prefix"):
        replace(misplaced=lambda *_: [])
