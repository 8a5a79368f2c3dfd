"""A step as it is told and drawn: a few words on what it did, and each side's tree after it."""

from collections.abc import Iterator

from msgspec import Struct

from radixspec.invariants.activities import Admission, Retract, flatten
from radixspec.invariants.observation import Observation, Snapshot, describe, show_tokens
from radixspec.invariants.traffic import Sent
from radixspec.invariants.violation import LABELS, pool_label
from radixspec.models import events as on
from radixspec.models.state import Prefix

from .behaviour import facts
from .differences import show

MOST_REMARKS = 3
MOST_NODES_DRAWN = 60


class DrawnNode(Struct):
    name: str
    parent: str
    tokens: str  # its own stretch of the key
    slots: dict[str, str]  # by the label of the pool
    locks: int
    holders: list[str]
    recency: int | None = None  # by the spec: 1 is the node that was used last


class Frame(Struct):
    remark: str
    trees: dict[str, list[DrawnNode]]  # by side
    facts: dict[str, dict[str, dict[str, str]]]  # by core, aspect and subject


def frame(
    seen: dict[str, Observation], before: dict[str, Snapshot], spec: Snapshot | None, failing: str | None
) -> Frame:
    calls = flatten(seen.get(failing or "", next(iter(seen.values()))).calls)
    remark = "; ".join(list(dict.fromkeys(text for call in calls for text in _remarks(call)))[:MOST_REMARKS])
    states = ({"spec": spec} if spec else {}) | {core: each.snapshot for core, each in seen.items()}
    told: dict[str, dict[str, dict[str, str]]] = {core: {} for core in seen}
    for core, each in seen.items():
        for fact in facts(each, before[core]):
            told[core].setdefault(fact.aspect, {})[show(fact.subject)] = show(fact.value)
    return Frame(remark, {side: _drawn(state) for side, state in states.items()}, told)


def _drawn(state: Snapshot) -> list[DrawnNode]:
    nodes, ranks = [], {name: rank for rank, name in enumerate(state.by_recency, 1)}
    for prefix in sorted(state.nodes, key=lambda name: (len(name.units), repr(name)))[:MOST_NODES_DRAWN]:
        node = state.nodes[prefix]
        start = max(len(prefix.units) - node.length, 0)
        own = Prefix((None, None) if start else prefix.namespace, prefix.units[start:])
        slots = {pool_label(pool): show_tokens(held) for pool, held in node.slots.items()}
        holders = [f"{lock.holder} ({lock.tier})" for lock in state.locks if lock.node == prefix]
        parent = repr(prefix.cut(start)) if start else ""
        nodes.append(DrawnNode(repr(prefix), parent, describe(own), slots, node.full_locks, holders, ranks.get(prefix)))
    return nodes


def _remarks(call: on.Event) -> Iterator[str]:
    match call:
        case Admission(admitted=False):
            yield f"{call.request} is refused"
        case Admission() if call.hit:
            yield f"{call.request} hits {call.hit}"
        case Sent() if call.ending == "abort" and call.reason not in ("", "Aborted"):
            yield f"{call.request} is dropped"
        case Retract():
            yield f"{call.request} is retracted"
        case on.Insert() if call.key.units:
            yield f"inserts {len(call.key.units)}" + (f" with floor {call.floor}" if call.floor else "")
        case on.EvictLeaf() | on.Demote() | on.DropSubtree() if call.result.freed:
            yield f"evicts {describe(call.node)}"
        case on.NextVictim() | on.FinishInner() | on.PathCap() if call.result.freed:
            yield f"drops inner {' and '.join(LABELS[part] for part in LABELS if part in call.result.freed)}"
        case on.CommitBackup():
            yield "starts a backup"
        case on.FinishBackup():
            yield "sees a backup's ack"
        case on.CommitLoad():
            yield f"loads {describe(call.node)} back"
        case on.InsertHost():
            yield f"fetches {len(call.slots)} tokens from storage"
        case on.EvictHost() if call.result.freed_on_host:
            yield "frees host slots"
