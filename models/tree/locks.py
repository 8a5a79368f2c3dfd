"""Locks: Full holds the path, SWA the last window, Mamba one state."""

from collections.abc import Collection

from radixspec.models.state import DEVICE, FULL, HOST, MAMBA, Hold, Illegal, Node, Tree


def hold_start(tree: Tree, node: Node, tier: str, component: str) -> int:
    if window := tree.settings.windows.get(component):
        # Whole nodes are held, so the lock can reach back further than the window.
        return min((part.start for part in node.trailing(window)), default=0)
    if component == MAMBA:
        return node.end - 1
    return 0 if tier == DEVICE else node.start


def lock(tree: Tree, node: Node, tier: str = DEVICE, skip: Collection[str] = ()) -> dict[str, Hold]:
    """Returns the receipt, which describes the skipped components too."""
    # Under write_back a host copy may appear later, so the lock is taken in advance.
    nothing_to_hold = tier == HOST and FULL not in node.host and not tree.settings.write_back
    receipt = {
        component: Hold(node, tier, component, hold_start(tree, node, tier, component))
        for component in tree.settings.components
        if not (component == FULL and nothing_to_hold)
    }
    for component, hold in receipt.items():
        if component in skip:
            continue
        if tier == HOST:
            for part in set(hold.nodes()) - tree.held(HOST, component):
                part.host_used.pop(component, None)
        tree.holds.append(hold)
    return receipt


def unlock(tree: Tree, receipt: dict[str, Hold], components: Collection[str]) -> None:
    for component, hold in receipt.items():
        if component in components:
            _release(tree, hold)


def pin(tree: Tree, node: Node) -> None:
    tree.holds.append(Hold(node, DEVICE, FULL, 0))


def unpin(tree: Tree, node: Node) -> None:
    _release(tree, Hold(node, DEVICE, FULL, 0))


def _release(tree: Tree, hold: Hold) -> None:
    """The last holder to leave a host copy or a state counts as its latest use."""
    if hold not in tree.holds:
        raise Illegal("releases a lock that is not held")
    tree.holds.remove(hold)
    if hold.tier == DEVICE and hold.component != MAMBA:
        return
    still_held = tree.held(hold.tier, hold.component)
    for node in hold.nodes():
        if node in still_held:
            continue
        if hold.tier == HOST:
            tree.queue_for_host_eviction(node, hold.component)
        else:
            node.cost_stamp = tree.cost_watermark


def newly_protected(tree: Tree, node: Node) -> int:
    """How many Full tokens a lock on `node` would take out of eviction's reach."""
    held = tree.held(DEVICE, FULL)
    return sum(len(part.device.get(FULL, ())) for part in node.upward() if part not in held)
