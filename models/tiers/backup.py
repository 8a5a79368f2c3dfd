"""Copies between the device and the host: what a backup and a load-back carry."""

from collections.abc import Mapping, Sequence

from radixspec.models.state import DEVICE, FULL, HOST, MAMBA, SWA, Node, Plan, Slots, Tree
from radixspec.models.tree.match import swa_only_on_host


def swa_to_back_up(tree: Tree, node: Node) -> list[Node]:
    """The window's SWA that is only on the device, back to the first gap or unacknowledged copy."""
    settings = tree.settings
    if not settings.swa_host_pool:
        return []
    if settings.buffer_only:
        return [node] if SWA in node.device else []
    missing = []
    for part in node.trailing(settings.window or 0):
        # A copy made for the eviction in progress is awaited with it, so it is no obstacle.
        in_flight = part.backup_ack is not None and not part.backup_ack.awaits_demotion
        if in_flight or (SWA not in part.device and SWA not in part.host):
            break
        if SWA not in part.host:
            missing.append(part)
    return missing[::-1]


def backup_plan(tree: Tree, node: Node) -> Plan:
    plan: Plan = {part: [node] for part in (FULL, MAMBA) if part in node.device and part not in node.host}
    if window := swa_to_back_up(tree, node):
        plan[SWA] = window
    return plan


def lacks_host_parts(tree: Tree, node: Node) -> bool:
    return bool(backup_plan(tree, node).keys() - {FULL})


def load_plan(tree: Tree, anchor: Node) -> Plan:
    """Empty if another load-back is still reading one of the nodes."""
    plan = {
        FULL: [node for node in anchor.upward() if FULL not in node.device][::-1],
        SWA: swa_only_on_host(anchor, tree.settings.window or 0),
        MAMBA: [anchor] if MAMBA in anchor.host and MAMBA not in anchor.device else [],
    }
    if any(node.load_anchor not in (None, anchor) for nodes in _kept(tree, plan).values() for node in nodes):
        return {}
    return {component: nodes for component, nodes in plan.items() if nodes}


def _kept(tree: Tree, load: Plan) -> Plan:
    """A host-only state goes to the request's own slot, and the tree gains nothing."""
    return {part: nodes for part, nodes in load.items() if part != MAMBA or not tree.settings.host_only_states}


def sources(plan: Plan, tier: str) -> dict[str, Slots]:
    return {
        component: tuple(slot for node in nodes for slot in node.slots(tier)[component])
        for component, nodes in plan.items()
    }


def _deal(tree: Tree, plan: Plan, tier: str, allocated: Mapping[str, Slots]) -> None:
    for component, nodes in plan.items():
        remaining = allocated.get(component, ())
        for node in nodes:
            size = 1 if component == MAMBA else len(node.units)
            if tier == DEVICE and component != FULL:
                tree.place(node, component, remaining[:size])
            else:
                node.slots(tier)[component] = remaining[:size]
            remaining = remaining[size:]


def commit_backup(tree: Tree, plan: Plan, allocated: Mapping[str, Slots]) -> None:
    _deal(tree, plan, HOST, allocated)


def mark_pending(nodes: Sequence[Node], ack: Node) -> list[Node]:
    """Returns the nodes ancestors first, the order in which they are announced and stored."""
    for node in nodes:
        node.backup_ack = node.backup_ack or ack
    return sorted(nodes, key=lambda node: node.end)


def finish_backup(ack: Node) -> None:
    for node in ack.upward():
        if node.backup_ack is ack:
            node.backup_ack = None


def offload_sources(tree: Tree, node: Node) -> dict[str, Slots]:
    """A cached node is offloaded as the insert passes it, which is before it is given its state."""
    if node.is_offloaded or node.backup_ack:
        return {}
    return {part: slots for part, slots in node.device.items() if part != MAMBA or node is not tree.given_state}


def finish_offload(ack: Node, succeeded: bool) -> None:
    for node in ack.upward():
        node.is_offloaded |= succeeded and node.backup_ack is ack
    finish_backup(ack)


def note_fetched(node: Node, anchor: Node) -> None:
    """What came from the external store need not go back to it."""
    for part in node.trailing(node.end - anchor.end):
        part.is_offloaded = True


def commit_load_back(tree: Tree, anchor: Node, allocated: Mapping[str, Slots]) -> None:
    plan = load_plan(tree, anchor)
    _deal(tree, _kept(tree, plan), DEVICE, allocated)
    if tree.settings.write_back:
        for node in plan.get(FULL, ()):
            node.load_anchor = anchor


def finish_load_back(anchor: Node) -> None:
    for node in anchor.upward():
        if node.load_anchor is anchor:
            node.load_anchor = None
