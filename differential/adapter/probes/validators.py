"""The Python core's match validators, run on one symbolic node."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from sglang.srt.mem_cache.unified_cache.unified_tree_core import UnifiedTreeNode

from radixspec.differential.adapter.directed.build import TYPES
from radixspec.invariants.proofs.symbols import Outputs, Unliftable, Variables
from radixspec.models.state import FULL, MAMBA, SWA

from .bare import key_of_length, stack_for
from .spans import Span, is_symbolic, lift_core

Validator = Callable[[Any], Any]
Cell = tuple[Callable[[], Any], Callable[[Any], None]]  # how to read and to write a variable
_BUILT_WINDOW = 4


def lift_validator(component: str, variables: Variables, unliftable: str = "") -> dict[str, Any]:
    return lift_core(_step_window if component == SWA else partial(_judge_node, component), variables, unliftable)


def _node(cache: Any, length: Any, places: dict[str, tuple[Any, Any]], locks: Any = 0) -> Any:
    """`places` says whether each component is on the device, and whether on the host."""
    node = UnifiedTreeNode(cache.tree_components)
    node.parent = UnifiedTreeNode(cache.tree_components)
    node.key = Span(0, length) if is_symbolic(length) else key_of_length(length)
    for component, (on_device, on_host) in places.items():
        size = 1 if component == MAMBA else length
        slots, data = Span(0, size) if is_symbolic(size) else torch.arange(size), node.component(TYPES[component])
        data.value, data.host_value, data.lock_ref = slots if on_device else None, slots if on_host else None, locks
    return node


def _given_node(cache: Any, component: str, given: Any) -> Any:
    places = {component: (given.on_device, given.on_host), FULL: (given.full_on_device, given.full_on_host)}
    return _node(cache, given.length, places, given.locks)


def _judge_node(component: str, given: Any) -> Outputs:
    cache = stack_for("python", None, mamba=True, hicache=bool(given.hicache)).cache
    validator = cache.components[TYPES[component]].create_match_validator(match_device_only=bool(given.device_only))
    return {"accepts": bool(validator(_given_node(cache, component, given)))}


def _step_window(given: Any) -> Outputs:
    cache = stack_for("python", _BUILT_WINDOW, gated=bool(given.gated), hicache=bool(given.hicache)).cache
    swa, device_only = cache.components[TYPES[SWA]], bool(given.device_only)

    def plain(length: int, has_swa: bool = True) -> Any:
        return _node(cache, length, {FULL: (True, False), SWA: (has_swa, False)})

    with patch.object(swa, "sliding_window_size", given.window):
        validator = swa.create_match_validator(match_device_only=device_only)
        node = _given_node(cache, SWA, given)
        if is_symbolic(given.run):
            twin = swa.create_match_validator(match_device_only=device_only)
            read, write = list(_cells(validator))[_running_length(twin, plain(1, has_swa=False))]
            if not given.at_root:
                write(given.run)
            return {"accepts": bool(validator(node)), "run": min(read(), given.window)}
        # With no way into its state, the run is set by the nodes before, and measured by the nodes after.
        for before in [] if given.at_root else [plain(1, has_swa=False), plain(given.run)]:
            validator(before)
        accepts = bool(validator(node))
        lacking = next((n for n in range(given.window + 1) if validator(plain(min(n, 1)))), given.window + 1)
        return {"accepts": accepts, "run": given.window - lacking}


def _cells(validator: Validator) -> Iterator[Cell]:
    """What a closure keeps, directly or in a container. It is found by position, so names do not matter."""
    for cell in getattr(validator, "__closure__", None) or ():
        held = cell.cell_contents
        if isinstance(held, dict | list):
            for key in held if isinstance(held, dict) else range(len(held)):
                yield partial(held.__getitem__, key), partial(held.__setitem__, key)
        else:
            yield partial(getattr, cell, "cell_contents"), partial(setattr, cell, "cell_contents")


def _running_length(validator: Validator, tombstone: Any) -> int:
    """Which cell it is: the only one that a tombstone changes."""
    before = [read() for read, _ in _cells(validator)]
    validator(tombstone)
    changed = [index for index, (read, _) in enumerate(_cells(validator)) if read() is not before[index]]
    if len(changed) != 1 or not (is_symbolic(start := before[changed[0]]) or start == math.inf):
        raise Unliftable("the validator's state is not one running length in its closure")
    return changed[0]
