"""The events around the tree core: what the scheduler, the controller and the storage workers did."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import TypeVar

from radixspec.models.events import Event
from radixspec.models.state import Namespace
from radixspec.models.tiers.staging import StagingPool

E = TypeVar("E", bound=Event)
# A stamp, or one stamp per lane where the layers of a slot disagree.
Content = int | tuple[int, ...]


@dataclass
class Stage(Event):
    """It takes a while, and holds the events of that time. Its fields with defaults are filled in as it ends."""

    inner: list[Event] = field(default_factory=list, kw_only=True)

    def within(self, kind: type[E]) -> list[E]:
        return [event for event in flatten(self.inner) if isinstance(event, kind)]


def flatten(events: Iterable[Event]) -> Iterator[Event]:
    for event in events:
        yield event
        if isinstance(event, Stage):
            yield from flatten(event.inner)


@dataclass
class Enqueue(Event):
    request: str
    namespace: Namespace
    tokens: tuple[int, ...]
    priority: int


@dataclass
class Lookup(Stage):
    request: str
    on_device: int = 0
    host_hit: int = 0


@dataclass
class Admission(Stage):
    request: str
    admitted: bool = False
    hit: int = 0
    storage_branch: int | None = None  # under buffer_only, storage can show a longer branch than the tree did
    fetches_again: bool = False
    fills_the_batch: bool = False  # it is refused for lack of memory


@dataclass
class NextChunk(Event):
    request: str
    room: int | None  # the most tokens that free memory allows it, if SGLang can say
    share: int | None = None  # in a mixed batch: what the decoding requests leave of the chunk


@dataclass
class Forward(Event):
    request: str
    start: int
    end: int
    tracked: int | None  # the length at which it saved a Mamba state
    output: tuple[int, ...]
    slots: dict[str, list[int]]  # what it read, by component
    seen: dict[str, list[Content]]


@dataclass
class Checkpoint(Stage):
    request: str
    finished: bool
    stop: int | None  # the length at the stop token, if drafts went past it
    states_left: int | None = None


@dataclass
class DecodeRoom(Stage):
    requests: list[str]
    fits: bool = False
    free: dict[str, int] = field(default_factory=dict)


@dataclass
class Decode(Event):
    requests: list[str]
    draft: bool


@dataclass
class Retract(Event):
    request: str
    kept: int | None = None  # of its tokens, if the last one had not been delivered


@dataclass
class Abort(Event):
    request: str


@dataclass
class Flush(Event):
    pass


@dataclass
class RevivalUnderLock(Event):
    pass


@dataclass
class Eviction(Stage):
    asked: dict[str, int]
    evictable_before: dict[str, int]
    evicted: dict[str, int] = field(default_factory=dict)
    evictable: dict[str, int] = field(default_factory=dict)
    has_ended: bool = False
    # In a unified pool there is no amount to meet, only an allocation that must fit.
    fits: bool | None = None
    went_on: bool = False  # after it fitted

    @property
    def shortfall(self) -> dict[str, int]:
        lacking = {name: count - self.evicted.get(name, 0) for name, count in self.asked.items()}
        return {name: count for name, count in lacking.items() if count > 0}


@dataclass
class HostEviction(Stage):
    component: str
    count: int
    evicted: int = 0


@dataclass
class Compaction(Event):
    moved: int


@dataclass
class QueueCopy(Stage):
    queued: bool = False
    short_of: list[str] = field(default_factory=list)  # the pools without room


@dataclass
class QueueWrite(QueueCopy):
    pass


@dataclass
class QueueLoad(QueueCopy):
    pass


@dataclass
class LoadPutOff(Event):
    is_shared: bool  # another request is loading the same node


@dataclass
class Landed(Event):
    pass


@dataclass
class Poll(Stage):
    acks_missed: int = 0


@dataclass
class StorageWork(Event):
    worker: str


@dataclass
class StorageFailure(Event):
    access: str
    stamps: frozenset[int] = frozenset()  # of the page, if it has any


@dataclass
class PageLost(Event):
    pass


@dataclass
class KeyChain(Event):
    """The hashes that a backend is given: those before the pages in question, and their own."""

    access: str
    before: list[str]
    own: list[str]


@dataclass
class WriteToStorage(Event):
    hashes: list[str]
    written: int | None  # None on a rank whose bytes another one stores


@dataclass
class Prefetch(Stage):
    request: str
    start: int
    trusted_end: int | None  # a retry reads up to here without asking storage again
    throttled: bool
    anchor: tuple[int, int] | None = None  # with prefix keys: where the node that it continues begins and ends


@dataclass
class PrefetchProgress(Stage):
    request: str
    done: bool = False
    was_fetching: bool = False
    is_fetching: bool = False


@dataclass
class StagePrefetch(Event):
    """A prefetch has its host slots, and starts to read."""

    request: str
    found: tuple[int, int]  # the positions that its query found
    start: int
    end: int
    slots: dict[str, int]
    pinned: int = 0
    all_pinned: int = 0


@dataclass
class PrefetchParked(Event):
    """A storage hit waits for host room."""

    request: str
    found: tuple[int, int] | None
    free: dict[str, int]
    is_busy: bool


@dataclass
class PrefetchDropped(Event):
    """A poll ended it before it had read anything."""

    request: str
    end: int
    is_retried: bool


@dataclass
class PrefetchStranded(Event):
    request: str


@dataclass
class LoadStaged(Stage):
    deferred: bool = False
    is_kept: bool = False


@dataclass
class StagedWrite(Event):
    pool: StagingPool
    size: int
    started: bool = False


@dataclass
class LinkedLoad(Event):
    request: str


@dataclass
class LinkedPrefetch(Stage):
    request: str
    was_fetching: bool
