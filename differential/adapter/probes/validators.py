"""The Python core's match validators, run on nodes whose numbers may be symbols."""

from __future__ import annotations

import dataclasses

from msgspec import structs
from sglang.srt.mem_cache.unified_cache.components.base import TreeComponent
from sglang.srt.mem_cache.unified_cache.unified_tree_core import UnifiedTreeNode

from radixspec.differential.adapter.stack import TYPES, Stack
from radixspec.invariants.proofs.symbols import Outputs, Value, is_symbolic
from radixspec.models.state import FULL, MAMBA, SWA

from .bare import stack_for
from .lifted import key_of, slots_of

Places = dict[str, tuple[bool, bool]]  # whether each component is on the device, and whether on the host
_BUILT_WINDOW = 4


def _node(stack: Stack, parent: UnifiedTreeNode, length: Value, places: Places, locks: Value = 0) -> UnifiedTreeNode:
    node = UnifiedTreeNode(stack.cache.tree_components)
    node.parent, node.key = parent, key_of(length)
    for component, (on_device, on_host) in places.items():
        slots, data = slots_of(1 if component == MAMBA else length), node.component(TYPES[component])
        data.value, data.host_value, data.lock_ref = slots if on_device else None, slots if on_host else None, locks
    return node


def _places(component: str, full_on_device: bool, full_on_host: bool, on_device: bool, on_host: bool) -> Places:
    return {component: (on_device, on_host), FULL: (full_on_device, full_on_host)}


def judge_node(component: str, hicache: bool, device_only: bool, length: Value, locks: Value, **at: bool) -> Outputs:
    stack = stack_for("python", None, mamba=True, hicache=hicache)
    validator = stack.cache.components[TYPES[component]].create_match_validator(match_device_only=device_only)
    node = _node(stack, stack.cache.tree_core.root_node, length, _places(component, **at), locks)
    return {"accepts": bool(validator(node))}


def judge_path(
    gated: bool, hicache: bool, device_only: bool, at_root: bool,
    window: Value, run: Value, length: Value, next_length: Value, locks: Value, **at: bool,
) -> Outputs:  # fmt: skip
    """A node without SWA unless `at_root`, one of `run` tokens with SWA, the node to judge, and a next one with SWA."""
    stack = stack_for("python", _BUILT_WINDOW if is_symbolic(window) else window, gated=gated, hicache=hicache)
    swa = _with_window(stack, window) if is_symbolic(window) else stack.cache.components[TYPES[SWA]]
    validator = swa.create_match_validator(match_device_only=device_only)
    live = {FULL: (True, False), SWA: (True, False)}
    node = stack.cache.tree_core.root_node
    if not at_root:
        validator(node := _node(stack, node, window, {FULL: (True, False)}))
    if run > 0:
        validator(node := _node(stack, node, run, live))
    node = _node(stack, node, length, _places(SWA, **at), locks)
    return {"accepts": bool(validator(node)), "accepts_next": bool(validator(_node(stack, node, next_length, live)))}


def _with_window(stack: Stack, window: Value) -> TreeComponent:
    """The component from its own constructor, so that what that derives from the window is symbolic too."""
    built = stack.cache.components[TYPES[SWA]]
    slot = type(built.slot)(**structs.asdict(built.slot) | {"window": window})
    slots = [slot if each.component == slot.component else each for each in stack.params.tree_slots]
    params = dataclasses.replace(stack.params, sliding_window_size=window, tree_slots=tuple(slots))
    component = type(built)(stack.cache, params, slot)
    for name, value in vars(built).items():  # what the cache attaches afterwards
        if getattr(component, name, None) is None:
            setattr(component, name, value)
    return component
