"""The spec's state: cached segments, their slots per tier, who holds which lock, and recency."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from functools import cached_property
from itertools import islice, pairwise, takewhile
from typing import Final, NamedTuple

from .deviations import Deviation

FULL: Final = "full"
SWA: Final = "swa"
SHORT_SWA: Final = "short_swa"  # a second, shorter window
MAMBA: Final = "mamba"
DEVICE: Final = "device"
HOST: Final = "host"

Slots = tuple[int, ...]
Unit = int | tuple[int, int]  # a token, or a pair of tokens under EAGLE
Namespace = tuple[str | None, str | None]  # extra key, cache salt


class Prefix(NamedTuple):
    """A path from the root. It names a node, and a split does not change that name."""

    namespace: Namespace
    units: tuple[Unit, ...]

    def cut(self, length: int) -> Prefix:
        return Prefix(self.namespace, self.units[:length]) if length else ROOT


ROOT: Final = Prefix((None, None), ())


def key_of(tokens: Sequence[int], namespace: Namespace, page: int, bigram: bool) -> Prefix:
    """Only whole pages are cached. Under EAGLE a position also depends on the next token."""
    units: tuple[Unit, ...] = tuple(pairwise(tokens) if bigram else tokens)
    return Prefix(namespace, units).cut(len(units) // page * page)


@dataclass(frozen=True)
class Settings:
    page: int = 1
    window: int | None = None  # None: no SWA component
    short_window: int | None = None
    gated: bool = True
    state_grid: int | None = None  # where a Mamba checkpoint can land; None: no Mamba component
    states_per_path: int | None = None
    policy: str = "lru"
    protected_hits: int = 2  # slru
    tail_budget: int = 0  # tlru: how many tokens at a conversation's end go first
    write_policy: str | None = None  # None: no host tier
    buffer_only: bool = False
    swa_host_pool: bool = False
    host_only_states: bool = False
    unified: bool = False  # one arena, in which a window's slot has the id of its Full slot
    linked: bool = False  # an external store takes every node that is hit
    deviations: frozenset[Deviation] = frozenset()

    @cached_property
    def windows(self) -> dict[str, int]:
        return {name: size for name, size in ((SWA, self.window), (SHORT_SWA, self.short_window)) if size}

    @cached_property
    def components(self) -> tuple[str, ...]:
        return (FULL, *self.windows) + (MAMBA,) * bool(self.state_grid)

    @property
    def stored_components(self) -> tuple[str, ...]:
        """A window that does not gate a match is computed again, so it is not worth storing."""
        return tuple(name for name in self.components if self.gated or name != SWA)

    @property
    def evicts_jointly(self) -> bool:
        return self.policy == "joint_lru" and self.unified and self.components == (FULL, SWA)

    @property
    def write_back(self) -> bool:
        return self.write_policy == "write_back"


@dataclass(eq=False, slots=True)
class Node:
    parent: Node | None
    name: Prefix
    units: tuple[Unit, ...]  # its own stretch of the name
    end: int
    children: dict[Prefix, Node] = field(default_factory=dict)
    device: dict[str, Slots] = field(default_factory=dict)
    host: dict[str, Slots] = field(default_factory=dict)
    created: int = 0
    used: int = 0
    hits: int = 0
    priority: int = 0
    reach: int = 0  # the deepest position ever cached at or below this node
    # SWA and Mamba keep recency of their own, per tier.
    device_used: dict[str, int] = field(default_factory=dict)
    host_used: dict[str, int] = field(default_factory=dict)
    cost_stamp: float = 0.0
    backup_ack: Node | None = None  # the node whose ack ends the copy that covers this one
    load_anchor: Node | None = None  # likewise for a load-back, under write_back
    awaits_demotion: bool = False
    is_offloaded: bool = False

    @property
    def start(self) -> int:
        return self.end - len(self.units)

    def slots(self, tier: str) -> dict[str, Slots]:
        return self.device if tier == DEVICE else self.host

    def upward(self) -> Iterator[Node]:
        """This node and its ancestors, without the root."""
        node = self
        while node.parent is not None:
            yield node
            node = node.parent

    def trailing(self, span: int) -> Iterator[Node]:
        """The nodes that overlap the last `span` positions, deepest first."""
        for node in self.upward():
            if node.end <= self.end - span:
                return
            yield node

    def below(self) -> Iterator[Node]:
        pending = list(self.children.values())
        while pending:
            node = pending.pop()
            yield node
            pending.extend(node.children.values())


class Hold(NamedTuple):
    """One holder's claim on positions [start, anchor.end) of a component. Splits leave it valid."""

    anchor: Node
    tier: str
    component: str
    start: int

    def nodes(self) -> Iterator[Node]:
        return self.anchor.trailing(self.anchor.end - self.start)


class Claim(NamedTuple):
    """A session's interest in positions [start, anchor.end) of a component. It delays eviction, and prevents none."""

    session: str
    component: str
    anchor: Node
    start: int


class Illegal(Exception):
    """The state does not allow this event."""


class Tie(StrEnum):
    """Where the rules leave the order of victims open."""

    STATE_COST = "states of equal cost"
    SESSION = "nodes that left a session together"
    DUPLICATE = "host copies of what the device has"


class Choices:
    """Settles what the rules leave open. Every rank must settle it alike, which CLOSE_ORDER_VARIES breaks."""

    def pick(self, nodes: list[Node], tie: Tie) -> Node:
        return nodes[0]

    def goes_on_to(self, nodes: list[Node]) -> bool:
        """Whether an eviction that may stop takes one of these."""
        return True

    def among(self, nodes: list[Node], tie: Tie) -> Node:
        return nodes[0] if len(nodes) == 1 else self.pick(nodes, tie)


@dataclass
class Walk:
    """One pass over a component's candidates. No node is offered twice."""

    component: str
    quota: int
    began: int = 0
    offered: set[Node] = field(default_factory=set)


# The nodes that one copy covers, per component, shallowest first.
Plan = dict[str, list[Node]]


@dataclass
class Freed:
    """Slots given back, per component. Device SWA is named by its Full slots, as allocators expect."""

    device: dict[str, list[int]] = field(default_factory=dict)
    host: dict[str, list[int]] = field(default_factory=dict)


class Tree:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.forks: set[Deviation] = set()  # those that would have changed, or did change, an answer so far
        self.clear()

    def clear(self) -> None:
        self.root = Node(None, ROOT, (), 0, priority=-sys.maxsize)
        self.by_name = {ROOT: self.root}
        self.holds: list[Hold] = []
        self.clock = 0
        self.cost_watermark = 0.0
        self.claims: list[Claim] = []
        self.members: dict[str, str] = {}  # by request: its session
        self.reordered: dict[str, int] = {}  # by component: when a change of claims last moved a candidate
        self.unordered: list[range] = []  # ticks among which no order is promised
        self.receipts: dict[int, dict[str, Hold]] = {}
        self.walk = Walk(FULL, 0)
        self.joint_victim: Node | None = None
        self.plans: dict[Node, Plan] = {}  # backups that are planned and not committed
        self.given_state: Node | None = None  # by the latest insert, which found the node cached

    def deviates(self, deviation: Deviation) -> bool:
        """Asked only where the intended answer and the deviant one differ."""
        self.forks.add(deviation)
        return deviation in self.settings.deviations

    def tick(self) -> int:
        self.clock += 1
        return self.clock

    def nodes(self) -> Iterator[Node]:
        return islice(self.by_name.values(), 1, None)

    def held(self, tier: str, component: str | None = None) -> set[Node]:
        nodes: set[Node] = set()
        holds = [hold for hold in self.holds if hold.tier == tier and component in (None, hold.component)]
        # Holds that reach the root come first, and each stops where it meets an earlier one.
        for hold in sorted(holds, key=lambda hold: hold.start):
            nodes.update(hold.nodes() if hold.start else takewhile(lambda node: node not in nodes, hold.nodes()))
        return nodes

    def claimed(self, node: Node, component: str) -> int:
        claims = (claim for claim in self.claims if claim.component == component)
        return sum(node in claim.anchor.trailing(claim.anchor.end - claim.start) for claim in claims)

    def forget_order_since(self, tick: int) -> None:
        self.unordered.append(range(tick + 1, self.clock + 1))

    def child(self, node: Node, key: Prefix) -> Node | None:
        return node.children.get(Prefix(key.namespace, key.units[node.end : node.end + self.settings.page]))

    def node(self, prefix: Prefix, on: str | None = None) -> Node:
        node = self.by_name.get(prefix)
        if node is None or (on and FULL not in node.slots(on)):
            raise Illegal(f"names a node that the spec does not have{f' on the {on}' if on else ''}")
        return node

    def descend(self, key: Prefix, start: Node | None = None) -> Iterator[Node]:
        """The cached nodes along `key`. The last is split where the key leaves it."""
        page = self.settings.page
        node = start or self.root
        while (child := self.child(node, key)) is not None:
            if child.units != key.units[child.start : child.end]:
                pairs = zip(child.units, key.units[child.start :], strict=False)
                shared = next((i for i, (a, b) in enumerate(pairs) if a != b), len(key.units) - child.start)
                yield self.split(child, child.start + shared // page * page)
                return
            yield child
            node = child

    def add_leaf(self, parent: Node, key: Prefix, priority: int) -> Node:
        now = self.tick()
        leaf = Node(parent, key, key.units[parent.end :], len(key.units))
        leaf.created, leaf.used, leaf.priority = now, now, priority
        parent.children[self._edge(leaf)] = self.by_name[key] = leaf
        for node in leaf.upward():
            node.reach = max(node.reach, leaf.end)
        return leaf

    def remove(self, node: Node, freed: Freed) -> None:
        for component in reversed(self.settings.components):
            self.drop(node, DEVICE, component, freed)
            self.drop(node, HOST, component, freed)
        assert node.parent is not None
        del node.parent.children[self._edge(node)], self.by_name[node.name]

    def split(self, node: Node, position: int) -> Node:
        """Cut `node` at `position` and return the upper half. A Mamba state stays with the lower."""
        assert node.parent is not None
        length = position - node.start
        upper = Node(node.parent, node.name.cut(position), node.units[:length], position)
        upper.created, upper.hits, upper.priority = node.created, node.hits, node.priority
        upper.reach, upper.backup_ack, upper.load_anchor = node.reach, node.backup_ack, node.load_anchor
        upper.is_offloaded = node.is_offloaded
        for lower_slots, upper_slots in ((node.device, upper.device), (node.host, upper.host)):
            for component in lower_slots.keys() - {MAMBA}:
                slots = lower_slots[component]
                upper_slots[component], lower_slots[component] = slots[:length], slots[length:]
        # A split is no use of the window, but both halves count as used for Full, except in a joint order.
        upper.device_used = {component: at for component, at in node.device_used.items() if component != MAMBA}
        if SWA in node.host_used and node not in self.held(HOST, SWA):
            upper.host_used[SWA] = node.host_used[SWA]
        upper.used = self.tick()
        if not self.settings.evicts_jointly:
            node.used = upper.used
        node.parent.children[self._edge(upper)] = self.by_name[upper.name] = upper
        node.parent, node.units = upper, node.units[length:]
        upper.children[self._edge(node)] = node
        return upper

    def place(self, node: Node, component: str, slots: Slots) -> None:
        """Put SWA or Mamba slots on the device, as the most recently used."""
        node.device[component] = slots
        node.host_used.pop(component, None)
        self.use(node, component)

    def use(self, node: Node, component: str) -> None:
        node.device_used[component] = self.tick()
        if component == MAMBA:
            node.cost_stamp = self.cost_watermark

    def use_window(self, node: Node) -> None:
        """Only the last window and one page more count as used; older SWA stays first to go."""
        for component, window in self.settings.windows.items():
            now = self.tick()
            for part in node.trailing(window + self.settings.page):
                if component in part.device:
                    part.device_used[component] = now

    def drop(self, node: Node, tier: str, component: str, freed: Freed) -> None:
        full = node.device.get(FULL, ())
        slots = node.slots(tier).pop(component, None)
        if slots is None:
            return
        if tier == HOST:
            freed.host.setdefault(component, []).extend(slots)
            node.host_used.pop(component, None)
        else:
            freed.device.setdefault(component, []).extend(slots if component == MAMBA else full)
            node.device_used.pop(component, None)
            self.queue_for_host_eviction(node, component)

    def queue_for_host_eviction(self, node: Node, component: str) -> None:
        """SWA and Mamba host copies age only while they are the only copy."""
        only_copy = component in node.host and component not in node.device
        if component != FULL and only_copy and component not in node.host_used:
            node.host_used[component] = self.tick()

    def _edge(self, node: Node) -> Prefix:
        return Prefix(node.name.namespace, node.units[: self.settings.page])
