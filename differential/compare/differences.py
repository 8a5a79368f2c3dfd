"""The first difference between two accounts of a step: the spec and a core, two cores, or two ranks."""

from collections import Counter
from collections.abc import Iterator
from itertools import zip_longest
from typing import Any

from radixspec.invariants.observation import Call, NodeView, Observation, Snapshot, describe, flatten, show_tokens
from radixspec.invariants.violation import LABELS, Kind, Violation, pool_label
from radixspec.models.state import Prefix

Sides = tuple[str, str]
# Frees are sets: their order and their grouping are each core's own business.
_UNORDERED = ("freed", "freed_on_host", "free_full_only", "free_both")


def show(value: Any) -> str:
    if isinstance(value, Prefix):
        return describe(value)
    if isinstance(value, dict) and value:
        return ", ".join(f"{LABELS.get(key, key)} {show(item)}" for key, item in value.items())
    if isinstance(value, list | tuple) and value:
        return show_tokens(value) if isinstance(value[0], int) else " ".join(map(show, value))
    return "none" if value is None or value in ({}, [], ()) else str(value)


def describe_call(call: Call) -> str:
    subject = call.args.get("key") or call.args.get("node") or call.args.get("request")
    return call.name.replace("_", " ") + (f" {show(subject)}" if subject else "")


def _canonical(field: str, value: Any) -> Any:
    if field not in _UNORDERED or value is None:
        return value
    return {key: sorted(slots) for key, slots in value.items()} if isinstance(value, dict) else sorted(value)


def _violation(kind: Kind, sides: Sides, check: str, field: str, subject: str, values: tuple[str, str]) -> Violation:
    details = (f"{sides[0]}: {values[0]}    {sides[1]}: {values[1]}",)
    return Violation(check, field, f"{sides[0]} and {sides[1]} differ on {subject}", details, kind)


def call_difference(
    kind: Kind, sides: Sides, call: Call, left: dict[str, Any], right: dict[str, Any]
) -> Violation | None:
    if left == right:
        return None
    for field in left | right:
        if _canonical(field, left.get(field)) != _canonical(field, right.get(field)):
            values = show(left.get(field)), show(right.get(field))
            if field.startswith("free_") and call.name == "insert":
                values = _frees_by_position(call, left), _frees_by_position(call, right)
            subject = f"{field} in {describe_call(call)}"
            return _violation(kind, sides, "result", f"{call.name}.{field}", subject, values)
    return None


def _frees_by_position(insert: Call, result: dict[str, Any]) -> str:
    positions = {slot: position for position, slot in enumerate(insert.args["full"])}

    def where(slots: list[int]) -> str:
        own = sorted(positions[slot] for slot in slots if slot in positions)
        return " ".join([show(own), *(["and the tree's old slots"] if len(own) < len(slots) else [])])

    return f"Full only at positions {where(result['free_full_only'])}, Full and SWA at {where(result['free_both'])}"


def _show_node(node: NodeView | None) -> str:
    if node is None:
        return "no such node"
    slots = ", ".join(f"{pool_label(pool)} {show(own)}" for pool, own in sorted(node.slots.items()))
    return f"length {node.length}, {slots}" + (f", {node.full_locks} Full locks" if node.full_locks else "")


def tree_difference(kind: Kind, sides: Sides, left: Snapshot, right: Snapshot) -> Violation | None:
    if left.nodes != right.nodes:
        differing = [name for name in left.nodes | right.nodes if left.nodes.get(name) != right.nodes.get(name)]
        name = min(differing, key=lambda prefix: (len(prefix.units), repr(prefix)))
        one, other = left.nodes.get(name), right.nodes.get(name)
        if one is None or other is None or one.length != other.length:
            field = "nodes"
        else:
            pools = [pool for pool in sorted(one.slots | other.slots) if one.slots.get(pool) != other.slots.get(pool)]
            field = f"{pool_label(pools[0])} slots" if pools else "Full locks"
        return _violation(kind, sides, "state", field, f"node {describe(name)}", (_show_node(one), _show_node(other)))
    for component, sizes in left.sizes.items():
        if sizes != right.sizes[component]:
            one_size, other_size = (f"{e} evictable, {p} protected" for e, p in (sizes, right.sizes[component]))
            field = f"{LABELS[component]} sizes"
            return _violation(kind, sides, "state", field, f"the {field}", (one_size, other_size))
    return None


def step_differences(kind: Kind, sides: Sides, left: Observation, right: Observation) -> Iterator[Violation]:
    """Differences in fields that nothing acts on, then at most one real divergence."""
    pairs = list(zip_longest(flatten(left.calls), flatten(right.calls), fillvalue=Call("nothing", {})))
    stages_differ = None
    for one, other in pairs:
        if one.name != other.name:
            yield _violation(
                kind, sides, "calls", one.name, "the next call", (describe_call(one), describe_call(other))
            )
            return
        found = call_difference(kind, sides, one, one.args, other.args)
        found = found or call_difference(kind, sides, one, one.result, other.result)
        if found and one.inner:
            stages_differ = stages_differ or found  # the cause is likely among its inner calls
        elif found:
            yield found
            return
        elif cosmetic := call_difference(kind, sides, one, one.extra, other.extra):
            yield cosmetic
    if found := stages_differ or tree_difference(kind, sides, left.snapshot, right.snapshot):
        yield found
    elif left.events != right.events and Counter(left.events) != Counter(right.events):
        counts = f"{len(left.events)} pages", f"{len(right.events)} pages"
        yield _violation(kind, sides, "state", "events", "the KV events", counts)
