"""What a controller can ask of the tree core, and what each request answers. Nodes are named by their prefix."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from typing import ClassVar, Generic, TypeVar

from .state import ROOT, Prefix, Slots

Answer = TypeVar("Answer")
Carried = dict[str, Slots]  # by component


@dataclass
class Event:
    name: ClassVar[str]  # as reports and known-findings files spell it

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        cls.name = re.sub("(?<=.)(?=[A-Z])", "_", cls.__name__).lower()


@dataclass
class Call(Event, Generic[Answer]):
    """A call on the core. A recorded one carries that core's answer, which the spec never reads."""

    result: Answer = field(default=None, kw_only=True)  # type: ignore[assignment]


@dataclass
class Reset(Call[None]):
    pass


@dataclass
class Matched:
    cached_length: int
    device_length: int
    best: Prefix
    on_device: Prefix
    host_anchor: Prefix
    last_visited: Prefix
    host_hit: int
    swa_host_hit: int
    mamba_host_hit: int
    swa_branch: int | None
    mamba_branch: int | None
    unspecified: dict[str, object] = field(default_factory=dict, compare=False)  # only the cores are compared on these


@dataclass
class Match(Call[Matched]):
    key: Prefix


@dataclass
class Inserted:
    node: Prefix | None = None  # None: the insert did not get to its end
    overlap: int = 0
    state_existed: bool = False
    free_full_only: list[int] = field(default_factory=list)
    free_both: list[int] = field(default_factory=list)
    backups: list[Prefix] = field(default_factory=list)
    checks_path_cap: bool = False
    unspecified: dict[str, object] = field(default_factory=dict, compare=False)


@dataclass
class Insert(Call[Inserted]):
    key: Prefix
    full: Slots
    swa: Slots = ()  # the SWA slot that each Full slot maps to
    state: Slots = ()
    floor: int = 0  # the request has freed its SWA below this position
    shared: int = 0  # below this position its slots are the tree's own (prev_prefix_len)
    counted: int = 0  # it has counted a hit on the nodes up to here (inserted_len)
    priority: int = 0
    short_floor: int = 0  # the floor of a second window


@dataclass
class Released:
    """Slots to give back, by component. Device SWA is named by its Full slots, as allocators expect."""

    freed: dict[str, list[int]] = field(default_factory=dict)
    freed_on_host: dict[str, list[int]] = field(default_factory=dict)


@dataclass
class PathCap(Call[Released]):
    node: Prefix


@dataclass
class Locked:
    newly_protected: int = 0


@dataclass
class Lock(Call[Locked]):
    node: Prefix
    tier: str
    receipt: int  # any number, by which the unlock names this lock
    skip: tuple[str, ...] = ()


@dataclass
class Unlock(Call[Released]):
    node: Prefix
    tier: str
    receipt: int | None
    components: tuple[str, ...]


@dataclass
class Pin(Call[None]):
    """A lock on the Full KV alone."""

    node: Prefix


@dataclass
class Unpin(Call[None]):
    node: Prefix


@dataclass
class Evicted(Released):
    counted: dict[str, int] = field(default_factory=dict)


@dataclass
class StartEviction(Call[None]):
    component: str
    quota: int


@dataclass
class Victim(Evicted):
    leaf: Prefix | None = None  # the controller is to evict this node whole
    back_up_first: Prefix | None = None
    swa_backup_size: int = 0
    progress: bool = False


@dataclass
class NextVictim(Call[Victim]):
    component: str
    evicted: int = 0  # so far, of this component
    host_room: int = 0  # no rule reads it: it is for judging what the controller does next


@dataclass
class FinishInner(Call[Victim]):
    """Go on with a victim that had to be backed up first."""

    node: Prefix


@dataclass
class EndEviction(Call[None]):
    pass


@dataclass
class StartJointEviction(Call[None]):
    pass


@dataclass
class JointVictim:
    component: str | None = None
    node: Prefix | None = None


@dataclass
class NextJointVictim(Call[JointVictim]):
    pass


@dataclass
class EndJointEviction(Call[None]):
    pass


@dataclass
class EvictedLeaf(Evicted):
    backups: list[Prefix] = field(default_factory=list)  # if any, the leaf stays until they are made
    lost_tokens: int = 0


@dataclass
class EvictLeaf(Call[EvictedLeaf]):
    node: Prefix


@dataclass
class Queued:
    tokens: int


@dataclass
class QueueDemotion(Call[Queued]):
    node: Prefix


@dataclass
class Demote(Call[Evicted]):
    node: Prefix


@dataclass
class Dropped(Evicted):
    dropped: bool = False


@dataclass
class DropSubtree(Call[Dropped]):
    node: Prefix


@dataclass
class EvictHost(Call[Evicted]):
    component: str
    quota: int
    host_room: int = 0  # as in NextVictim

    @property
    def fell_short(self) -> bool:
        return len(self.result.freed_on_host.get(self.component, ())) < self.quota


@dataclass
class Planned:
    sources: Carried


@dataclass
class PlanBackup(Call[Planned]):
    node: Prefix


@dataclass
class CommitBackup(Call[None]):
    node: Prefix
    slots: Carried


@dataclass
class Ordered:
    order: list[Prefix]


@dataclass
class MarkPending(Call[Ordered]):
    """These nodes' copies end with the ack of `node`."""

    nodes: list[Prefix]
    node: Prefix


@dataclass
class FinishBackup(Call[None]):
    nodes: list[Prefix]
    node: Prefix


@dataclass
class PlanLoad(Call[Planned]):
    node: Prefix


@dataclass
class CommitLoad(Call[None]):
    node: Prefix
    slots: Carried


@dataclass
class FinishLoad(Call[None]):
    node: Prefix


@dataclass
class PlanOffload(Call[Planned]):
    node: Prefix


@dataclass
class StartOffload(Call[None]):
    node: Prefix


@dataclass
class FinishOffload(Call[None]):
    node: Prefix
    succeeded: bool


@dataclass
class NoteFetched(Call[None]):
    """What lies between `anchor` and `node` came from the linked store."""

    node: Prefix
    anchor: Prefix


@dataclass
class Filled:
    already_cached: int  # this many of the fetched slots are not needed
    length: int
    filled: Prefix | None  # where a fetched window or state is to go
    dropped: bool = False


@dataclass
class InsertHost(Call[Filled]):
    """`slots` hold the Full KV of the part of `key` below `node`."""

    node: Prefix
    key: Prefix
    slots: Slots


@dataclass
class FillHost(Call[Released]):
    """The window and the state that were fetched with a prefix which ends at `tail`."""

    node: Prefix
    tail: Prefix | None
    slots: Carried


@dataclass
class FillWindow(Call[None]):
    key: Prefix
    start: int
    slots: Slots


@dataclass
class JoinSession(Call[None]):
    member: str
    session: str


@dataclass
class MemberFinished(Call[None]):
    member: str
    node: Prefix = ROOT  # the deepest that its last checkpoint inserted


@dataclass
class CloseSession(Call[None]):
    session: str


FREES_ON_DEVICE = (NextVictim, EvictLeaf, FinishInner, Demote, DropSubtree)
