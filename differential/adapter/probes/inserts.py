"""An insert over one cached node, and what the core asks to be done with each of the request's slots."""

from __future__ import annotations

from collections.abc import Callable

import torch
from sglang.srt.mem_cache.base_prefix_cache import InsertParams
from sglang.srt.mem_cache.unified_cache import cache_action

from radixspec.differential.adapter.stack import TYPES
from radixspec.differential.adapter.theirs import Action, Core
from radixspec.invariants.proofs.evidence import Inputs
from radixspec.invariants.proofs.spans import holds
from radixspec.invariants.proofs.symbols import Outputs, Value, choose, is_symbolic
from radixspec.models.state import FULL, SWA

from .bare import grow, insert, stack_for
from .lifted import key_of, slots_of

_WINDOW = 4


def _actions(
    core: Core, start: Value, end: Value, floor: Value, prev_prefix_len: Value, tombstone: bool, locked: bool
) -> list[Action]:
    """The tree's slot and the request's have the same number at each position, since only positions are counted."""
    core.reset()
    key, slots = key_of(end), slots_of(end)
    if start:
        grow(core, key, slots, 0, start, swa=True)
    node = grow(core, key, slots, start, end, swa=not tombstone)
    if locked:
        core.inc_full_pin(node)
    params = InsertParams(key=key, value=slots, prev_prefix_len=prev_prefix_len)
    params.set_evicted_seqlen(TYPES[SWA], floor)
    return insert(core, params)[1]


def _fates(actions: list[Action], count: Callable[[torch.Tensor], Value]) -> tuple[Value, Value, Value]:
    """How often a position's Full slot is freed, its SWA slot freed, and its SWA slot adopted."""
    freed: dict[object, list[torch.Tensor]] = {TYPES[FULL]: [], TYPES[SWA]: []}
    adopted = []
    for action in actions:
        if isinstance(action, cache_action.FreeDeviceKV):
            freed[TYPES[FULL]] += action.indices
            freed[TYPES[SWA]] += action.indices
        elif isinstance(action, cache_action.FreeDeviceKVFullOnly):
            freed[TYPES[FULL]] += action.indices
        elif isinstance(action, cache_action.FreeComponentDeviceSlot):
            freed[action.component_type] += action.indices
        elif isinstance(action, cache_action.RecoverSWAWithLockedFull):
            freed[TYPES[FULL]].append(action.incoming_full)
            adopted.append(action.incoming_full)
        elif isinstance(action, cache_action.SWARebuild):
            adopted.append(action.source_value)
    return sum(map(count, freed[TYPES[FULL]])), sum(map(count, freed[TYPES[SWA]])), sum(map(count, adopted))


def _count_of(position: Value) -> Callable[[torch.Tensor], Value]:
    if is_symbolic(position):
        return lambda slots: choose(holds(slots, position), 1, 0)
    return lambda slots: int((slots == position).sum())


def overlap(core: str, page: int, **span: Value) -> Inputs:
    actions = _actions(stack_for(core, _WINDOW, page=page).cache.tree_core, **span)
    return {"fates": [_fates(actions, _count_of(position)) for position in range(span["start"], span["end"])]}


def fate_of_position(position: Value, **span: Value) -> Outputs:
    # The obligation assumes as much, and no such node can be built otherwise.
    if not (0 <= span["start"] < span["end"] and span["floor"] >= 0 and span["prev_prefix_len"] >= 0):
        return {}
    fates = _fates(_actions(stack_for("python", _WINDOW).cache.tree_core, **span), _count_of(position))
    return dict(zip(("full_frees", "swa_frees", "swa_adoptions"), fates, strict=True))
