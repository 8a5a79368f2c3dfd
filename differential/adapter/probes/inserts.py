"""An insert over one cached node, and what the core asks to be done with each of the request's slots."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.mem_cache.base_prefix_cache import InsertParams
from sglang.srt.mem_cache.unified_cache import cache_action

from radixspec.differential.adapter.directed.build import TYPES
from radixspec.invariants.proofs.symbols import Outputs, Variables, choose
from radixspec.models.state import SWA

from .bare import grow, insert, key_of_length, stack_for
from .spans import Span, is_symbolic, lift_core

_WINDOW = 4  # an overlap is divided alike under any window


def _actions(
    core: Any, key: Any, slots: Any, start: Any, end: Any, floor: Any, prev_prefix_len: Any, tombstone: Any, locked: Any
) -> list[Any]:
    """The tree's slot and the request's have the same number at each position, since only positions are counted."""
    core.reset()
    if start:
        grow(core, key, slots, 0, start, swa=True)
    node = grow(core, key, slots, start, end, swa=not tombstone)
    if locked:
        core.inc_full_pin(node)
    params = InsertParams(key=key, value=slots, prev_prefix_len=prev_prefix_len)
    params.set_evicted_seqlen(TYPES[SWA], floor)
    return insert(core, params)[1]


def _fates(actions: list[Any], count: Callable[[Any], Any]) -> tuple[Any, Any, Any]:
    """How often a position's Full slot is freed, its SWA slot freed, and its SWA slot adopted."""
    full_only, both, adopted = [], [], []
    for action in actions:
        if isinstance(action, cache_action.FreeDeviceKV):
            both += action.indices
        elif isinstance(action, cache_action.FreeDeviceKVFullOnly):
            full_only += action.indices
        elif isinstance(action, cache_action.RecoverSWAWithLockedFull):
            full_only.append(action.incoming_full)
            adopted.append(action.incoming_full)
        elif isinstance(action, cache_action.SWARebuild):
            adopted.append(action.source_value)
    return sum(map(count, full_only + both)), sum(map(count, both)), sum(map(count, adopted))


def overlap(core: str, page: int, **span: Any) -> dict[str, Any]:
    tree = stack_for(core, _WINDOW, page=page).cache.tree_core
    actions = _actions(tree, key_of_length(span["end"]), torch.arange(span["end"]), **span)

    def fates_at(position: int) -> tuple[int, int, int]:
        return _fates(actions, lambda slots: slots.tolist().count(position))

    return {"fates": [fates_at(position) for position in range(span["start"], span["end"])]}


def lift_insert(variables: Variables, unliftable: str = "") -> dict[str, Any]:
    def run(given: Any) -> Outputs:
        span = {name: value for name, value in vars(given).items() if name != "position"}
        # The obligation assumes as much, and no such node can be built otherwise.
        if not (0 <= given.start < given.end and given.floor >= 0 and given.prev_prefix_len >= 0):
            return {}
        if is_symbolic(given.end):
            whole = Span(0, given.end)
            actions = _actions(stack_for("python", _WINDOW).cache.tree_core, whole, whole, **span)
            fates = _fates(actions, lambda slots: choose(slots.holds(given.position), 1, 0))
        elif not given.start <= given.position < given.end:
            return {}
        else:
            fates = overlap("python", 1, **span)["fates"][given.position - given.start]
        return dict(zip(("Full frees", "SWA frees", "SWA adoptions"), fates, strict=True))

    return lift_core(run, variables, unliftable)
