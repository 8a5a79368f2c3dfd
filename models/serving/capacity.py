"""Whether Mamba states survive a pool sizing, on the device tier.

The workload is unrelated chains, each prefilled in chunks and finished before the next begins. That makes the tree
a set of plain paths, so each eviction is a step on a heap and not a search. The policies are the tree's own.
"""

import heapq
from bisect import bisect_left
from dataclasses import dataclass, replace
from typing import NamedTuple

from radixspec.models.state import MAMBA, ROOT, Node, Settings
from radixspec.models.tree.policies import FULL_RANKS, state_value

FEWEST_SLOTS = 4
CHUNK_STEPS = 8  # how many sizes are tried between a chunk size and its double, at least


@dataclass(frozen=True)
class Sizing:
    pool_tokens: int
    chunk: int
    slots: int
    level: int
    policy: str
    chains: int
    chain_tokens: int

    @property
    def branch_point(self) -> int:
        return self.chain_tokens // 2

    @property
    def chunk_ends(self) -> list[int]:
        return [*range(self.chunk, self.chain_tokens, self.chunk), self.chain_tokens]

    @property
    def settings(self) -> Settings:
        return Settings(state_grid=1, policy=self.policy)


class Survivors(NamedTuple):
    resident: list[int]  # each chain's KV tokens, oldest chain first
    repeat_hits: list[int]  # the hit of a request that repeats a chain and goes on from there
    branch_hit: int  # of a request that leaves the oldest chain in its middle

    @property
    def lost_tokens(self) -> int:
        """Resident KV that no request can hit, since no state lies at or after it."""
        return sum(self.resident) - sum(self.repeat_hits)


class _Cache:
    def __init__(self, sizing: Sizing) -> None:
        self.sizing, self.settings = sizing, sizing.settings
        self.free_tokens, self.free_slots = sizing.pool_tokens, sizing.slots
        self.chains: list[list[Node]] = []
        self.leaves: list[tuple[tuple[int, ...], int]] = []  # the finished chains, by the rank of their last node
        self.states: list[tuple[float, int, Node]] = []  # the unlocked ones, by worth and then by age
        self.clock, self.watermark = 0, 0.0

    def serve_chain(self) -> None:
        sizing, number = self.sizing, len(self.chains)
        path: list[Node] = []
        self.chains.append(path)
        self._take_slot()  # the running state, which becomes the last node's
        computed = 0
        for end in sizing.chunk_ends:
            self._take_tokens(end - computed)
            computed = end
            if end == sizing.chain_tokens or sizing.level >= 3:
                self._checkpoint(path, end, number)
        self._unlock(path[-1])
        self._offer_leaf(number)

    def _checkpoint(self, path: list[Node], end: int, chain: int) -> None:
        if end < self.sizing.chain_tokens:
            self._take_slot()
        parent = path[-1] if path else Node(None, ROOT, (), 0)
        self.clock += 1
        # Only the length of a node's tokens matters here. Each insert uses the whole path, so chains age as one.
        node = Node(parent, ROOT, range(end - parent.end), end, device={MAMBA: ()})  # type: ignore[arg-type]
        node.created, node.used, node.hits, node.reach = self.clock, chain, 1, self.sizing.chain_tokens
        if path:
            self._unlock(parent)
        path.append(node)

    def _unlock(self, node: Node) -> None:
        node.cost_stamp = self.watermark
        heapq.heappush(self.states, (self._worth(node), node.created, node))

    def _worth(self, node: Node) -> float:
        return state_value(node) if self.sizing.policy == "state_cost" else 0.0

    def _offer_leaf(self, chain: int) -> None:
        if path := self.chains[chain]:
            heapq.heappush(self.leaves, (self._rank(path[-1]), chain))

    def _rank(self, node: Node) -> tuple[int, ...]:
        return FULL_RANKS[self.sizing.policy](node, self.settings)

    def _take_tokens(self, count: int) -> None:
        while self.free_tokens < count:
            rank, chain = heapq.heappop(self.leaves)
            if self.chains[chain] and self._rank(self.chains[chain][-1]) == rank:
                self._evict_leaf(chain)
        self.free_tokens -= count

    def _take_slot(self) -> None:
        while not self.free_slots:
            worth, age, node = heapq.heappop(self.states)
            if MAMBA not in node.device:
                continue
            if self._worth(node) > worth:  # the state above it has gone
                heapq.heappush(self.states, (self._worth(node), age, node))
                continue
            self.watermark = max(self.watermark, worth)
            if node is self.chains[node.used][-1]:
                self._evict_leaf(node.used)
            self._drop_state(node)
        self.free_slots -= 1

    def _evict_leaf(self, chain: int) -> None:
        leaf = self.chains[chain].pop()
        self.free_tokens += len(leaf.units)
        self._drop_state(leaf)
        self._offer_leaf(chain)

    def _drop_state(self, node: Node) -> None:
        self.free_slots += node.device.pop(MAMBA, None) is not None


def simulate(sizing: Sizing) -> Survivors:
    cache = _Cache(sizing)
    for _ in range(sizing.chains):
        cache.serve_chain()

    def hit(path: list[Node], limit: int) -> int:
        return max((node.end for node in path if MAMBA in node.device and node.end <= limit), default=0)

    return Survivors(
        resident=[path[-1].end if path else 0 for path in cache.chains],
        repeat_hits=[hit(path, sizing.chain_tokens) for path in cache.chains],
        branch_hit=hit(cache.chains[0], sizing.branch_point),
    )


def with_every_state(sizing: Sizing) -> Sizing:
    return replace(sizing, slots=max(sizing.chains * len(sizing.chunk_ends) + 1, FEWEST_SLOTS))


def falls_short(found: Survivors, best: Survivors) -> bool:
    """Whether a lack of slots costs the branch or a repeat some of its hit."""
    return found.branch_hit < best.branch_hit or found.lost_tokens > 0 or sum(found.repeat_hits) < sum(best.repeat_hits)


def fewest_slots(sizing: Sizing) -> int:
    """By bisection: these suffice, and one fewer does not."""
    ample = with_every_state(sizing)
    best = simulate(ample)
    counts = range(FEWEST_SLOTS, ample.slots + 1)
    return counts[
        bisect_left(counts, True, key=lambda slots: not falls_short(simulate(replace(sizing, slots=slots)), best))
    ]


def smallest_chunk(sizing: Sizing) -> int | None:
    """The first larger chunk for which the slots suffice, and which still leaves a state before the branch."""
    chunk = sizing.chunk
    while True:
        step = max((1 << chunk.bit_length()) // (2 * CHUNK_STEPS), 1)
        chunk = (chunk // step + 1) * step
        if chunk > sizing.branch_point:
            return None
        larger = replace(sizing, chunk=chunk)
        found = simulate(larger)
        if not found.lost_tokens and not falls_short(found, simulate(with_every_state(larger))):
            return chunk
