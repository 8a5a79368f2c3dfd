"""The hard situations that a step was in. They show what the generator reaches, and narrow known findings."""

from collections.abc import Callable, Iterable, Iterator

from radixspec.models.state import DEVICE, FULL, HOST, MAMBA, SHORT_SWA, SWA

from .history import Step
from .hits import fell_short
from .observation import Call, NodeView, flatten
from .storage import WINDOW_GAP
from .transfers import host_fell_short


def _inside(call: Call, name: str) -> list[Call]:
    return [inner for inner in flatten(call.inner) if inner.name == name]


def _below_floor(call: Call) -> bool:
    return bool(call.args["shared"] < min(call.args["floor"], call.result.get("overlap", 0)))


def _waits_with_room(write: Call) -> bool:
    return not write.result["started"] and write.args["size"] <= write.args["free"]


def _saves_off_the_page_grid(step: Step) -> bool:
    page = step.serving.tree.page
    saves = [(call.args["start"], call.args["tracked"]) for call in step.named("forward") if call.args["tracked"]]
    return any(tracked % page == start % page > 0 for start, tracked in saves)


# By the name of a call: the situations that it can show.
_IN_CALLS: dict[str, dict[str, Callable[[Call], object]]] = {
    "match": {
        "key shorter than a page": lambda call: not call.args["key"].units,
        "match cut short by SWA or Mamba": lambda call: len(call.result["best"].units) < call.result["cached_length"],
        "hit lost to a missing state": lambda call: call.result["mamba_branch"],
        "host hit": lambda call: call.result["host_hit"],
    },
    "insert": {"duplicates below the floor": _below_floor},
    "revival_under_lock": {"revival under a lock": bool},
    "unlock": {
        "early window release": lambda call: FULL not in call.args["components"],
        "one of several windows released": lambda call: call.args["components"] == (SHORT_SWA,),
    },
    "next_joint_victim": {"joint eviction": lambda call: call.result["node"]},
    "compaction": {"arena compacted": lambda call: call.result["moved"]},
    "linked_load": {"load from the linked store": bool},
    "note_fetched": {"prefetch from the linked store": bool},
    "finish_offload": {"offload failed": lambda call: not call.args["succeeded"]},
    "staged_write": {
        "Full write waits for its budget": lambda call: _waits_with_room(call) and call.args["component"] == FULL,
        "other write waits for its budget": lambda call: _waits_with_room(call) and call.args["component"] != FULL,
    },
    "prefetch_parked": {"prefetch waits for room": bool},
    "stage_prefetch": {"partial prefetch": lambda call: call.args["end"] < call.args["found"][1]},
    "path_cap": {"state dropped by the path cap": lambda call: call.result["freed"]},
    "next_victim": {
        "inner node tombstoned": lambda call: call.result["freed"],
        "inner state backed up": lambda call: call.result["back_up_first"],
    },
    "finish_inner": {"inner state stays after its backup": lambda call: not call.result["freed"]},
    "eviction": {"pool ran out": fell_short},
    "admission": {
        "admission refused": lambda call: not call.result["admitted"],
        "load-back refused": lambda call: _inside(call, "plan_load") and not _inside(call, "commit_load"),
        "load-back of a state refused": lambda call: (
            any(MAMBA in plan.result["sources"] for plan in _inside(call, "plan_load"))
            and call.result["admitted"]
            and not _inside(call, "commit_load")
        ),
        "load-back of a state alone": lambda call: any(
            load.args["slots"].keys() == {MAMBA} for load in _inside(call, "commit_load")
        ),
        "staged prefetch consumed": lambda call: _inside(call, "insert"),
    },
    "checkpoint": {
        "no slot for a state": lambda call: call.result["states_left"] == 0 and not call.inner,
        "finish past the stop token": lambda call: call.args["stop"],
    },
    "close_session": {"session closed": bool},
    "key_chain": {"prefix keys sent": bool},
    "retract": {"request retracted": bool},
    "commit_load": {"load-back": bool, "load-back of a state": lambda call: MAMBA in call.args["slots"]},
    "evict_host": {"host pool ran out": host_fell_short},
    "queue_demotion": {"write-back": bool},
    "drop_subtree": {
        "no host room for a victim": bool,
        "victim cannot be dropped": lambda call: not call.result["dropped"],
    },
    "insert_host": {"nodes filled from storage": lambda call: call.args["slots"]},
    "fill_host": {"window filled from storage": lambda call: SWA in call.args["slots"]},
    "prefetch_progress": {"admission waits for a prefetch": lambda call: not call.result["done"]},
    "page_lost": {"stored page lost": bool},
    "storage_failure": {"storage access failed": bool},
}
_SPLITS: dict[str, Callable[[Step, NodeView], object]] = {
    "split under a lock": lambda step, node: node.full_locks,
    "split under a pending backup": lambda step, node: (
        (HOST, FULL) in node.slots and node.slots[HOST, FULL][0] in step.before.pools[HOST, FULL].arriving
    ),
    "split of a host-only node": lambda step, node: (DEVICE, FULL) not in node.slots,
}
_IN_STEPS: dict[str, Callable[[Step], object]] = {
    "state saved after a chunk that ends inside a page": _saves_off_the_page_grid,
    "load-back pending": lambda step: "loads" in step.after.pending,
    "abort in mid-transfer": lambda step: step.operation == "abort" and step.calls and step.before.pending,
}
SITUATIONS = (*(name for group in _IN_CALLS.values() for name in group), *_SPLITS, *_IN_STEPS, WINDOW_GAP)


def situations_in(calls: Iterable[Call]) -> Iterator[str]:
    for call in calls:
        for name, test in _IN_CALLS.get(call.name, {}).items():
            if test(call):
                yield name


def situations(step: Step) -> Iterator[str]:
    yield from situations_in(step.calls)
    yield from step.marks
    for prefix, node in step.before.nodes.items():
        if step.after.nodes.get(prefix, node).length < node.length:
            yield from (name for name, test in _SPLITS.items() if test(step, node))
    yield from (name for name, holds in _IN_STEPS.items() if holds(step))
