"""The hard situations that a step was in. They show what the generator reaches, and narrow known findings."""

from collections.abc import Callable, Iterator
from itertools import pairwise

from radixspec.models import events as core
from radixspec.models.serving.scheduling import Scheduling
from radixspec.models.state import DEVICE, FULL, HOST, MAMBA, SHORT_SWA, SWA

from . import activities as around
from . import traffic
from .activities import E
from .history import Step
from .observation import NodeView, RequestView
from .policy.staging import WINDOW_GAP

Test = Callable[[core.Event], object]
_IN_EVENTS: dict[type[core.Event], dict[str, Test]] = {}


def _when(kind: type[E], name: str, test: Callable[[E], object] = bool) -> None:
    _IN_EVENTS.setdefault(kind, {})[name] = test  # type: ignore[assignment]


def _waits_with_room(write: around.StagedWrite) -> bool:
    return not write.started and write.size <= write.pool.free


def _refused_loads(admission: around.Admission) -> list[core.PlanLoad]:
    return [] if admission.within(core.CommitLoad) else admission.within(core.PlanLoad)


# fmt: off
_when(core.Match, "key shorter than a page", lambda it: not it.key.units)
_when(core.Match, "match cut short by SWA or Mamba", lambda it: len(it.result.best.units) < it.result.cached_length)
_when(core.Match, "hit lost to a missing state", lambda it: it.result.mamba_branch)
_when(core.Match, "host hit", lambda it: it.result.host_hit)
_when(core.Insert, "duplicates below the floor", lambda it: it.shared < min(it.floor, it.result.overlap))
_when(core.Unlock, "early window release", lambda it: it.tier == DEVICE and FULL not in it.components)
_when(core.Unlock, "one of several windows released", lambda it: it.components == (SHORT_SWA,))
_when(core.NextJointVictim, "joint eviction", lambda it: it.result.node)
_when(core.NextVictim, "inner node tombstoned", lambda it: it.result.freed)
_when(core.NextVictim, "inner state backed up", lambda it: it.result.back_up_first)
_when(core.FinishInner, "inner state stays after its backup", lambda it: not it.result.freed)
_when(core.PathCap, "state dropped by the path cap", lambda it: it.result.freed)
_when(core.CloseSession, "session closed")
_when(core.CommitLoad, "load-back")
_when(core.CommitLoad, "load-back of a state", lambda it: MAMBA in it.slots)
_when(core.CommitLoad, "load-back of a state alone", lambda it: it.slots.keys() == {MAMBA})
_when(core.EvictHost, "host pool ran out", lambda it: it.fell_short)
_when(core.QueueDemotion, "write-back")
_when(core.DropSubtree, "no host room for a victim")
_when(core.DropSubtree, "victim cannot be dropped", lambda it: not it.result.dropped)
_when(core.InsertHost, "nodes filled from storage", lambda it: it.slots)
_when(core.FillHost, "window filled from storage", lambda it: SWA in it.slots)
_when(core.NoteFetched, "prefetch from the linked store")
_when(core.FinishOffload, "offload failed", lambda it: not it.succeeded)
_when(around.RevivalUnderLock, "revival under a lock")
_when(around.Compaction, "arena compacted", lambda it: it.moved)
_when(around.Eviction, "pool ran out", lambda it: it.shortfall)
_when(around.Admission, "admission refused", lambda it: not it.admitted)
_when(around.Admission, "load-back refused", _refused_loads)
_when(around.Admission, "load-back of a state refused",
      lambda it: it.admitted and any(MAMBA in plan.result.sources for plan in _refused_loads(it)))
_when(around.Admission, "staged prefetch consumed", lambda it: it.within(core.Insert))
_when(around.Checkpoint, "no slot for a state", lambda it: it.states_left == 0 and not it.inner)
_when(around.Checkpoint, "finish past the stop token", lambda it: it.stop)
_when(around.Retract, "request retracted")
_when(around.LinkedLoad, "load from the linked store")
_when(around.StagedWrite, "Full write waits for its budget",
      lambda it: _waits_with_room(it) and it.pool.component == FULL)
_when(around.StagedWrite, "other write waits for its budget",
      lambda it: _waits_with_room(it) and it.pool.component != FULL)
_when(around.PrefetchParked, "prefetch waits for room")
_when(around.StagePrefetch, "partial prefetch", lambda it: it.end < it.found[1])
_when(around.PrefetchProgress, "admission waits for a prefetch", lambda it: not it.done)
_when(around.KeyChain, "prefix keys sent")
_when(around.PageLost, "stored page lost")
_when(around.StorageFailure, "storage access failed")
_when(traffic.Planned, "mixed batch", lambda it: it.prefilled and it.decoded)
_when(traffic.Planned, "several requests prefilled together", lambda it: len(it.prefilled) > 1)
_when(traffic.Paused, "pause that retracts", lambda it: it.retracts)
_when(traffic.Resumed, "later turn of a streaming session")
_when(traffic.StorageSwitched, "storage attached or detached")
_when(traffic.Asked, "request refused on arrival", lambda it: it.granted is None)
_when(traffic.Sent, "request ends at its stop token", lambda it: it.ending == "stop")
_when(traffic.Received, "decode server reuses its own prefix", lambda it: it.shared)
_when(traffic.Received, "decode server resumes a retracted request", lambda it: not it.output)
_when(traffic.TransferFailed, "transfer between servers failed")
# fmt: on


def _saves_off_the_page_grid(step: Step) -> bool:
    page = step.serving.tree.page
    return any(it.tracked and it.tracked % page == it.start % page > 0 for it in step.of(around.Forward))


def _is_cancelled(step: Step, test: Callable[[RequestView], object]) -> bool:
    views = (step.before.requests.get(it.request) for it in step.of(traffic.Cancel))
    return any(test(view) for view in views if view)


_SPLITS: dict[str, Callable[[Step, NodeView], object]] = {
    "split under a lock": lambda step, node: node.full_locks,
    "split under a pending backup": lambda step, node: (
        (HOST, FULL) in node.slots and node.slots[HOST, FULL][0] in step.before.pools[HOST, FULL].arriving
    ),
    "split of a host-only node": lambda step, node: (DEVICE, FULL) not in node.slots,
}
_IN_STEPS: dict[str, Callable[[Step], object]] = {
    "state saved after a chunk that ends inside a page": _saves_off_the_page_grid,
    "retraction for lack of memory": lambda step: step.has(around.Retract) and step.has(around.DecodeRoom),
    "preemption": lambda step: (
        step.has(around.Retract)
        and step.has(traffic.Planned)
        and step.has(around.Admission)
        and not step.has(around.DecodeRoom)
    ),
    "state saved in a mixed batch": lambda step: (
        any(it.prefilled and it.decoded for it in step.of(traffic.Planned))
        and any(it.tracked for it in step.of(around.Forward))
    ),
    "running request aborted": lambda step: _is_cancelled(step, lambda view: view.row),
    "waiting request aborted": lambda step: _is_cancelled(step, lambda view: not view.row),
    "request aborted during its prefetch": lambda step: (
        "prefetches" in step.before.pending and _is_cancelled(step, lambda view: not view.row)
    ),
    "load-back beside a running batch": lambda step: (
        step.has(traffic.Planned) and step.has(core.CommitLoad) and any(it.row for it in step.before.requests.values())
    ),
    "load-back pending": lambda step: "loads" in step.after.pending,
    "abort in mid-transfer": lambda step: step.operation == "abort" and step.calls and step.before.pending,
}


def _shares_a_loading_prefix(step: Step) -> bool:
    admitted = [it for it in step.of(around.Admission) if it.admitted and it.hit]
    return any(one.within(core.CommitLoad) and not other.within(core.CommitLoad) for one, other in pairwise(admitted))


def _verifies(step: Step) -> list[around.Forward]:
    return [it for it in step.of(around.Forward) if it.start >= step.history.requests[it.request].prompt_length]


_IN_DEPLOYMENTS: dict[str, Callable[[Step, Scheduling], object]] = {
    "load-back on several ranks": lambda step, its: its.ranks > 1 and step.has(core.CommitLoad),
    "storage hit on several ranks": lambda step, its: its.ranks > 1 and step.has(core.InsertHost),
    "one rank's storage fails": lambda step, its: its.ranks > 1 and step.has(around.StorageFailure, around.PageLost),
    "load-back on a later stage": lambda step, its: its.stage and step.has(core.CommitLoad),
    "storage hit on a later stage": lambda step, its: its.stage and step.has(core.InsertHost),
    "one stage's storage fails": lambda step, its: its.stages > 1 and step.has(around.StorageFailure, around.PageLost),
    "load-back with a widened page": lambda step, its: its.share_of_the_pool and step.has(core.CommitLoad),
    "state saved with a widened page": lambda step, its: (
        its.share_of_the_pool and any(it.tracked for it in step.of(around.Forward))
    ),
    "load-back on a decode server": lambda step, its: its.role == "decode" and step.has(core.CommitLoad),
    "prefill server hits a prefix that is loading": lambda step, its: (
        its.role == "prefill" and _shares_a_loading_prefix(step)
    ),
    "drafts rejected": lambda step, its: its.drafts and any(len(it.output) <= its.drafts for it in _verifies(step)),
    "request ends among its drafts": lambda step, its: its.drafts and any(it.stop for it in step.of(around.Checkpoint)),
    "state saved among drafts": lambda step, its: its.drafts and any(it.tracked for it in _verifies(step)),
}
OF_DEPLOYMENTS = (
    *_IN_DEPLOYMENTS,
    *(name for it in (traffic.Received, traffic.TransferFailed) for name in _IN_EVENTS[it]),
)
_OF_EVENTS = (name for group in _IN_EVENTS.values() for name in group)
SITUATIONS = (*_OF_EVENTS, *_SPLITS, *_IN_STEPS, *_IN_DEPLOYMENTS, WINDOW_GAP)


def situations(step: Step) -> Iterator[str]:
    for kind, events in step.by_kind.items():
        yield from (name for name, test in _IN_EVENTS.get(kind, {}).items() if any(map(test, events)))
    yield from step.marks
    for prefix, node in step.before.nodes.items():
        if step.after.nodes.get(prefix, node).length < node.length:
            yield from (name for name, test in _SPLITS.items() if test(step, node))
    yield from (name for name, holds in _IN_STEPS.items() if holds(step))
    if (its := step.serving.scheduling) and (its.ranks > 1 or not its.is_plain):
        yield from (name for name, holds in _IN_DEPLOYMENTS.items() if holds(step, its))
