"""Eviction policies: which candidate goes first."""

import math
from collections.abc import Callable

from radixspec.models.deviations import Deviation
from radixspec.models.state import DEVICE, FULL, MAMBA, Choices, Node, Settings, Tree

Rank = Callable[[Node, Settings], tuple[int, ...]]


def _by_recency(node: Node, settings: Settings) -> tuple[int, ...]:
    return (node.used,)


# The lowest rank goes first.
FULL_RANKS: dict[str, Rank] = {
    "lru": _by_recency,
    "mru": lambda node, _: (-node.used,),
    "fifo": lambda node, _: (node.created,),
    "filo": lambda node, _: (-node.created,),
    "lfu": lambda node, _: (node.hits, node.used),
    "slru": lambda node, settings: (node.hits >= settings.protected_hits, node.used),
    "priority": lambda node, _: (node.priority, node.used),
    "tlru": lambda node, settings: (node.start < node.reach - settings.tail_budget, node.used),
    "state_cost": _by_recency,  # ranks Mamba states only
    "joint_lru": _by_recency,  # differs only on a unified memory pool
}

# SGLang's default fit of prefill seconds: a cost per token, and one per pair of tokens.
SECONDS_PER_TOKEN = 1.862e-5
SECONDS_PER_PAIR = 3.33e-11


def first_victims(tree: Tree, nodes: list[Node], tier: str, component: str, since: int) -> list[Node]:
    """The candidates that may go first. A pass that began before claims moved them promises no order."""
    if tree.reordered.get(component, 0) > since:
        return nodes
    if component == FULL:
        rank = FULL_RANKS[tree.settings.policy]
        return [min(nodes, key=lambda node: (tree.claimed(node, FULL), rank(node, tree.settings)))]

    def used(node: Node) -> int:
        return (node.device_used if tier == DEVICE else node.host_used)[component]

    nodes = [node for node in nodes if not tree.claimed(node, component)] or nodes
    # Among nodes that were used together, the shallowest is the oldest.
    oldest = min(nodes, key=lambda node: (used(node), node.end))
    tied = next((ticks for ticks in tree.unordered if used(oldest) in ticks), ())
    return [node for node in nodes if node is oldest or used(node) in tied]


def stops_early(tree: Tree, nodes: list[Node], tier: str, component: str, since: int, choices: Choices) -> bool:
    """A pass is meant to reach every candidate, also those that left a session while it ran."""
    if component == FULL or tree.reordered.get(component, 0) <= since:
        return False
    all_moved = all((node.device_used if tier == DEVICE else node.host_used)[component] > since for node in nodes)
    return all_moved and not choices.goes_on_to(nodes) and tree.deviates(Deviation.MOVED_VICTIMS_ARE_SKIPPED)


def state_value(node: Node) -> float:
    """The watermark at the state's last use, plus the prefill that would rebuild it."""
    nearest = next((above.end for above in node.upward() if above is not node and MAMBA in above.device), 0)
    rebuild = SECONDS_PER_TOKEN * (node.end - nearest) + SECONDS_PER_PAIR * (node.end**2 - nearest**2) / 2
    return node.cost_stamp + rebuild


def cheapest_states(nodes: list[Node]) -> list[Node]:
    values = [state_value(node) for node in nodes]
    lowest = min(values)
    return [node for node, value in zip(nodes, values, strict=True) if math.isclose(value, lowest, rel_tol=1e-12)]
