"""Nodes filled from storage: into the host tier, or straight onto the device under buffer_only."""

from dataclasses import dataclass

from radixspec.models.state import FULL, MAMBA, SWA, Node, Prefix, Slots, Tree


@dataclass
class Filled:
    already_cached: int  # this many of the fetched slots are not needed
    node: Node | None


def insert_host(tree: Tree, anchor: Node, key: Prefix, slots: Slots) -> Filled:
    """`slots` hold the part of `key` below `anchor`."""
    anchor.used = tree.tick()
    if not slots:
        return Filled(0, None)
    last, already_cached = anchor, 0
    for last in tree.descend(key, anchor):
        last.used = tree.tick()
        # Write-through wants every prefix of a host node on the host too; write_back does not.
        if FULL in last.host or tree.settings.write_back:
            already_cached += len(last.units)
        else:
            last.host[FULL] = slots[last.start - anchor.end : last.end - anchor.end]
    if last.end == len(key.units):
        return Filled(already_cached, last if FULL in last.host else None)
    leaf = tree.add_leaf(last, key, last.priority)
    leaf.host[FULL] = slots[last.end - anchor.end :]
    return Filled(already_cached, leaf)


def fill_host_window(tree: Tree, anchor: Node, tail: Node, slots: Slots) -> list[int]:
    """Attach a fetched window that ends at `tail`, and return the slots that were not needed."""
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


def fill_host_state(tree: Tree, tail: Node, slots: Slots) -> list[int]:
    if MAMBA in tail.host:
        return list(slots)
    tail.host[MAMBA] = slots
    tree.queue_for_host_eviction(tail, MAMBA)
    return []


def fill_device_window(tree: Tree, key: Prefix, start: int, slots: Slots) -> None:
    """Revive the tombstones over `key` from `start` with SWA that was loaded for them."""
    for node in list(tree.descend(key.cut(start + len(slots)))):
        if node.end <= start:
            continue
        if node.start < start:
            tree.split(node, start)
        tree.place(node, SWA, slots[node.start - start : node.end - start])
