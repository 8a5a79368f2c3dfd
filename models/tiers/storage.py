"""Nodes filled from storage: into the host tier, or straight onto the device under buffer_only."""

from radixspec.models.deviations import Deviation
from radixspec.models.events import Carried, Filled
from radixspec.models.state import FULL, MAMBA, SWA, Node, Prefix, Slots, Tree


def insert_host(tree: Tree, anchor: Node, key: Prefix, slots: Slots) -> Filled:
    """`slots` hold the part of `key` below `anchor`."""
    anchor.used = tree.tick()
    if not slots:
        return Filled(0, 0, None)
    last, already_cached = anchor, 0
    for last in tree.descend(key, anchor):
        last.used = tree.tick()
        # Write-through wants every prefix of a host node on the host too; write_back does not.
        if FULL in last.host or tree.settings.write_back:
            already_cached += len(last.units)
        else:
            last.host[FULL] = slots[last.start - anchor.end : last.end - anchor.end]
    if last.end == len(key.units):
        is_dropped = FULL not in last.host and tree.deviates(Deviation.FETCHED_WINDOW_IS_DROPPED)
        return Filled(already_cached, len(slots), None if is_dropped else last.name)
    leaf = tree.add_leaf(last, key, last.priority)
    leaf.host[FULL] = slots[last.end - anchor.end :]
    return Filled(already_cached, len(slots), key)


def fill_host(tree: Tree, anchor: Node, tail: Node | None, fetched: Carried) -> dict[str, list[int]]:
    """Returns the slots that were not needed."""
    unused = {component: list(slots) for component, slots in fetched.items()}
    if tail and SWA in fetched:
        unused[SWA] = _fill_host_window(tree, anchor, tail, fetched[SWA])
    if tail and MAMBA in fetched and MAMBA not in tail.host:
        tail.host[MAMBA], unused[MAMBA] = fetched[MAMBA], []
        tree.queue_for_host_eviction(tail, MAMBA)
    return {component: slots for component, slots in unused.items() if slots}


def _fill_host_window(tree: Tree, anchor: Node, tail: Node, slots: Slots) -> list[int]:
    start = tail.end - len(slots)
    unused = list(slots[: max(anchor.end - start, 0)])
    for node in list(tail.trailing(tail.end - max(start, anchor.end))):
        part = slots[max(node.start - start, 0) : node.end - start]
        if SWA in node.host:
            unused += part
            continue
        if node.start < start:
            tree.split(node, start)
        node.host[SWA] = part
        tree.queue_for_host_eviction(node, SWA)
    return unused


def fill_device_window(tree: Tree, key: Prefix, start: int, slots: Slots) -> None:
    """Revive the tombstones over `key` from `start` with SWA that was loaded for them."""
    for node in list(tree.descend(key.cut(start + len(slots)))):
        if node.end <= start:
            continue
        if node.start < start:
            tree.split(node, start)
        tree.place(node, SWA, slots[node.start - start : node.end - start])
