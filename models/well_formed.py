"""What holds of the spec's state after every legal sequence of events."""

from collections import Counter
from collections.abc import Iterator

from .state import DEVICE, FULL, HOST, MAMBA, Node, Tree


def well_formed(tree: Tree) -> bool:
    return not any(flaws(tree))


def flaws(tree: Tree) -> Iterator[str]:
    nodes = set(tree.nodes())
    if nodes != set(tree.root.below()):
        yield "the nodes that have a name are not those below the root"
    for node in nodes:
        yield from _flaws_of(node, tree)
    owners = Counter(
        (tier, component, slot)
        for node in nodes
        for tier in (DEVICE, HOST)
        for component, slots in node.slots(tier).items()
        for slot in slots
    )
    if any(count > 1 for count in owners.values()):
        yield "a slot has two owners"
    if {hold.anchor for hold in tree.holds}.union(claim.anchor for claim in tree.claims) - nodes - {tree.root}:
        yield "a lock or a session refers to a node that is gone"


def _flaws_of(node: Node, tree: Tree) -> Iterator[str]:
    settings, parent = tree.settings, node.parent or tree.root
    if not node.units or len(node.units) % settings.page:
        yield "a node is not a whole number of pages"
    if node.name.units != parent.name.units + node.units or node.end != len(node.name.units):
        yield "a node's name is not its path"
    if FULL not in node.device and (node.device or FULL not in node.host):
        yield "a node holds something without its Full KV"
    for tier in (DEVICE, HOST):
        if any(len(slots) != (1 if part == MAMBA else len(node.units)) for part, slots in node.slots(tier).items()):
            yield "a node has the wrong number of slots"
        is_a_prefix = tier == DEVICE or not settings.write_back
        if is_a_prefix and FULL in node.slots(tier) and parent is not tree.root and FULL not in parent.slots(tier):
            yield f"a node is on the {tier} while its parent is not"
    if node.device_used.keys() != node.device.keys() - {FULL}:
        yield "SWA or a state on the device has no place in the eviction order"
