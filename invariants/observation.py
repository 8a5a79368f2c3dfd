"""What one step showed: the calls that were made, and the state that they left."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from radixspec.models.events import Event
from radixspec.models.state import DEVICE, MAMBA, SWA, Namespace, Prefix, Slots, Unit

from .activities import Content

Pool = tuple[str, str]  # tier, component
CHECKPOINTS: Pool = ("int8", MAMBA)  # quantised states, in a pool of their own
HASH_DIGITS = 64  # with which a stored page's name starts


class NodeView(NamedTuple):
    length: int
    slots: dict[Pool, Slots]
    full_locks: int


class RequestView(NamedTuple):
    row: Slots  # the Full slot of each computed position
    shared: int
    floors: dict[str, int]  # by window
    states: Slots  # the live Mamba state first

    @property
    def floor(self) -> int:
        return self.floors.get(SWA, 0)


class LockView(NamedTuple):
    holder: str
    node: Prefix
    tier: str
    components: frozenset[str]


class PoolView(NamedTuple):
    page: int
    pages: range
    free: list[int]  # page numbers
    available: int  # what the allocator tells its callers
    grain: int  # how many positions share one row of content
    phase: int  # which of them it holds
    lanes: tuple[str, ...]
    content: list[Content]
    arriving: frozenset[int]  # targets of copies that are not acknowledged yet


class StoredPage(NamedTuple):
    component: str
    stamps: frozenset[int]


@dataclass(slots=True)
class Snapshot:
    nodes: dict[Prefix, NodeView] = field(default_factory=dict)
    sizes: dict[str, tuple[int, int]] = field(default_factory=dict)  # evictable, protected
    requests: dict[str, RequestView] = field(default_factory=dict)
    locks: list[LockView] = field(default_factory=list)
    pools: dict[Pool, PoolView] = field(default_factory=dict)
    mappings: dict[str, list[int]] = field(default_factory=dict)  # by window: Full slot to SWA slot
    staged: dict[Pool, Slots] = field(default_factory=dict)  # the targets of the linker's prefetches
    # What the storage pipelines refer to, and so may own. None: they are busy, and cannot be read.
    in_pipeline: dict[Pool, set[int]] | None = field(default_factory=dict)
    pending: dict[str, int] = field(default_factory=dict)  # transfers under way, by kind
    stored: dict[str, StoredPage] = field(default_factory=dict)
    tallies: dict[str, object] = field(default_factory=dict)  # the core's own summaries, read now and then
    by_recency: list[Prefix] = field(default_factory=list)  # only the spec shows it: the node used last is first
    misplaced: list[Prefix] = field(default_factory=list)  # nodes that their own key does not reach

    def home(self, pool: Pool) -> Pool:
        """Where a node's slots of this kind lie."""
        return CHECKPOINTS if pool == (DEVICE, MAMBA) and CHECKPOINTS in self.pools else pool

    def mapped(self, window: str, slots: Slots) -> Slots:
        mapping = self.mappings[window]
        return tuple([mapping[slot] if 0 <= slot < len(mapping) else -1 for slot in slots])

    def path(self, key: Prefix) -> list[tuple[int, NodeView]]:
        """The cached stretches along `key`, each with its end. The last may stop inside its node."""
        stretches: dict[int, tuple[int, NodeView]] = {}
        for name, node in self.nodes.items():
            start = len(name.units) - node.length
            if name.namespace == key.namespace and name.units[:start] == key.units[:start]:
                pairs = zip(name.units[start:], key.units[start:], strict=False)
                shared = next((i for i, (a, b) in enumerate(pairs) if a != b), None)
                end = min(len(name.units), len(key.units)) if shared is None else start + shared
                if end > stretches.get(start, (start, node))[0]:
                    stretches[start] = (end, node)
        return [stretches[start] for start in sorted(stretches)]


class KvEvent(NamedTuple):
    """One page of SGLang's KV event stream."""

    action: str  # stored, removed or cleared
    tier: str = ""
    block: int = 0
    parent: int | None = None
    units: tuple[Unit, ...] = ()
    salt: str | None = None


class Access(NamedTuple):
    actor: str
    writes: bool


class Race(NamedTuple):
    """Two accesses to one slot, in the order in which they were launched, that no wait or event orders."""

    first: Access
    second: Access
    tier: str
    slot: int
    component: str | None = None  # of a device slot


@dataclass(slots=True)
class Observation:
    calls: list[Event]
    snapshot: Snapshot
    events: list[KvEvent] = field(default_factory=list)
    complaints: list[str] = field(default_factory=list)  # the lines of SGLang's own sanity check
    kernels: frozenset[str] = field(default=frozenset(), compare=False)
    races: list[Race] = field(default_factory=list)


class Look(NamedTuple):
    """One operation may take many steps. This is one of them."""

    operation: str
    ranks: dict[int, Observation]  # ranks that are processes each take their own steps


def describe(prefix: Prefix) -> str:
    if not prefix.units:
        return "the root"
    tokens = [unit if isinstance(unit, int) else unit[0] for unit in prefix.units]
    return show_tokens(tokens) + show_namespace(prefix.namespace)


def show_tokens(tokens: Iterable[int]) -> str:
    words = [str(token) for token in tokens]
    if len(words) > 20:
        words = [*words[:8], f"..{len(words) - 12} more..", *words[-4:]]
    return f"[{' '.join(words)}]"


def show_namespace(namespace: Namespace) -> str:
    return "".join(f" {label} {value!r}" for label, value in zip(("key", "salt"), namespace, strict=True) if value)
