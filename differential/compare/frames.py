"""A step as it is told and drawn: a few words on what it did, and each side's tree after it."""

from collections.abc import Iterator

from msgspec import Struct

from radixspec.invariants.observation import Call, Observation, Snapshot, describe, flatten, show_tokens
from radixspec.invariants.violation import LABELS, pool_label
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


class Frame(Struct):
    remark: str
    trees: dict[str, list[DrawnNode]]  # by side
    facts: dict[str, dict[str, dict[str, str]]]  # by core, aspect and subject


def frame(seen: dict[str, Observation], spec: Snapshot | None, failing: str | None) -> Frame:
    calls = flatten(seen.get(failing or "", next(iter(seen.values()))).calls)
    remark = "; ".join(list(dict.fromkeys(text for call in calls for text in _remarks(call)))[:MOST_REMARKS])
    states = ({"spec": spec} if spec else {}) | {core: each.snapshot for core, each in seen.items()}
    told: dict[str, dict[str, dict[str, str]]] = {core: {} for core in seen}
    for core, each in seen.items():
        for fact in facts(each):
            told[core].setdefault(fact.aspect, {})[show(fact.subject)] = show(fact.value)
    return Frame(remark, {side: _drawn(state) for side, state in states.items()}, told)


def _drawn(state: Snapshot) -> list[DrawnNode]:
    nodes = []
    for prefix in sorted(state.nodes, key=lambda name: (len(name.units), repr(name)))[:MOST_NODES_DRAWN]:
        node = state.nodes[prefix]
        start = max(len(prefix.units) - node.length, 0)
        own = Prefix((None, None) if start else prefix.namespace, prefix.units[start:])
        slots = {pool_label(pool): show_tokens(held) for pool, held in node.slots.items()}
        holders = [f"{lock.holder} ({lock.tier})" for lock in state.locks if lock.node == prefix]
        parent = repr(prefix.cut(start)) if start else ""
        nodes.append(DrawnNode(repr(prefix), parent, describe(own), slots, node.full_locks, holders))
    return nodes


def _remarks(call: Call) -> Iterator[str]:
    args, result = call.args, call.result
    match call.name:
        case "admission" if not result["admitted"]:
            yield f"{args['request']} is refused"
        case "admission" if result["hit"]:
            yield f"{args['request']} hits {result['hit']}"
        case "retract":
            yield f"{args['request']} is retracted"
        case "insert" if args["key"].units:
            yield f"inserts {len(args['key'].units)}" + (f" with floor {args['floor']}" if args["floor"] else "")
        case "evict_leaf" | "demote" | "drop_subtree" if result["freed"]:
            yield f"evicts {describe(args['node'])}"
        case "next_victim" | "finish_inner" | "path_cap" if result["freed"]:
            yield f"drops inner {' and '.join(LABELS[component] for component in result['freed'])}"
        case "commit_backup":
            yield "starts a backup"
        case "finish_backup":
            yield "sees a backup's ack"
        case "commit_load":
            yield f"loads {describe(args['node'])} back"
        case "insert_host":
            yield f"fetches {len(args['slots'])} tokens from storage"
        case "evict_host" if result["freed_on_host"]:
            yield "frees host slots"
