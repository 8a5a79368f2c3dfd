"""The first difference between two accounts of a step: the spec and a core, two cores, or two ranks."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from itertools import zip_longest
from typing import cast

from radixspec.invariants.activities import Stage, flatten
from radixspec.invariants.observation import NodeView, Observation, Snapshot, describe, show_tokens
from radixspec.invariants.violation import LABELS, Kind, Violation, pool_label
from radixspec.models.events import Call, Event, Insert, Match
from radixspec.models.state import Prefix

Sides = tuple[str, str]
Fields = dict[str, object]
# Frees are sets: their order and their grouping are each core's own business.
_UNORDERED = ("freed", "freed_on_host", "free_full_only", "free_both")


def show(value: object) -> str:
    if isinstance(value, Prefix):
        return describe(value)
    if isinstance(value, dict) and value:
        return ", ".join(f"{LABELS.get(key, key)} {show(item)}" for key, item in value.items())
    if isinstance(value, list | tuple) and value:
        return show_tokens(value) if isinstance(value[0], int) else " ".join(map(show, value))
    return "none" if value is None or value in ({}, [], ()) else str(value)


def describe_call(call: Event | None) -> str:
    if call is None:
        return "nothing"
    subject = next(filter(None, (getattr(call, name, None) for name in ("key", "node", "request"))), None)
    return call.name.replace("_", " ") + (f" {show(subject)}" if subject else "")


def fields_of(record: object) -> Fields:
    """Of an event, without its result, or of a result, without what the spec leaves open."""
    return (
        {name: it for name, it in vars(record).items() if name not in ("result", "inner", "unspecified")}
        if record
        else {}
    )


def _canonical(field: str, value: object) -> object:
    if field in _UNORDERED and isinstance(value, dict):
        return {key: sorted(slots) for key, slots in value.items()}
    return sorted(value) if field in _UNORDERED and isinstance(value, list) else value


def _violation(kind: Kind, sides: Sides, check: str, field: str, subject: str, values: tuple[str, str]) -> Violation:
    details = (f"{sides[0]}: {values[0]}    {sides[1]}: {values[1]}",)
    return Violation(check, field, f"{sides[0]} and {sides[1]} differ on {subject}", details, kind)


def field_differences(kind: Kind, sides: Sides, call: Event, left: Fields, right: Fields) -> Iterator[Violation]:
    for field in left | right:
        if _canonical(field, left.get(field)) != _canonical(field, right.get(field)):
            values = show(left.get(field)), show(right.get(field))
            if field.startswith("free_") and isinstance(call, Insert):
                values = _frees_by_position(call, left), _frees_by_position(call, right)
            found = _violation(
                kind, sides, "result", f"{call.name}.{field}", f"{field} in {describe_call(call)}", values
            )
            yield replace(found, facts=frozenset([f"{describe_call(call)}: {values[0]} against {values[1]}"]))


def call_difference(kind: Kind, sides: Sides, one: Event, other: Event) -> Violation | None:
    """Of two events of one type."""
    if one == other:
        return None
    left, right = (fields_of(it) | (fields_of(it.result) if isinstance(it, Call) else {}) for it in (one, other))
    return next(field_differences(kind, sides, one, left, right), None)


def _frees_by_position(insert: Insert, result: Fields) -> str:
    positions = {slot: position for position, slot in enumerate(insert.full)}

    def where(field: str) -> str:
        slots = cast(list[int], result[field])
        own = sorted(positions[slot] for slot in slots if slot in positions)
        return " ".join([show(own), *(["and the tree's old slots"] if len(own) < len(slots) else [])])

    return f"Full only at positions {where('free_full_only')}, Full and SWA at {where('free_both')}"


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
    stages_differ = None
    for one, other in zip_longest(flatten(left.calls), flatten(right.calls)):
        if type(one) is not type(other):
            calls = describe_call(one), describe_call(other)
            yield _violation(kind, sides, "calls", one.name if one else "nothing", "the next call", calls)
            return
        found = call_difference(kind, sides, one, other)
        if found and isinstance(one, Stage) and one.inner:
            stages_differ = stages_differ or found  # the cause is likely among its inner calls
        elif found:
            yield found
            return
        elif (
            isinstance(one, Insert | Match)
            and isinstance(other, Insert | Match)
            and one.result.unspecified != other.result.unspecified
        ):
            yield from field_differences(kind, sides, one, one.result.unspecified, other.result.unspecified)
    if found := stages_differ or tree_difference(kind, sides, left.snapshot, right.snapshot):
        yield found
    elif left.events != right.events and Counter(left.events) != Counter(right.events):
        counts = f"{len(left.events)} pages", f"{len(right.events)} pages"
        yield _violation(kind, sides, "state", "events", "the KV events", counts)
