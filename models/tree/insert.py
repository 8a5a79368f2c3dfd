"""Inserting a request's slots: what the tree adopts, and what it hands back as duplicates."""

from collections.abc import Callable
from typing import NamedTuple

from radixspec.models.events import Insert, Inserted
from radixspec.models.state import DEVICE, FULL, MAMBA, SHORT_SWA, SWA, Node, Slots, Tree
from radixspec.models.tiers.backup import lacks_host_parts


class Overlap(NamedTuple):
    """Where a span's four parts begin. It is untouched before the first, and revived from the last."""

    full_only: int
    both: int
    revived: int


def divide_overlap(start: int, end: int, floor: int, shared: int, tombstone: bool) -> Overlap:
    """Below the floor the request's SWA is already gone. From there up it is a duplicate, or revives."""
    own = min(max(shared, start), end)
    live = min(max(floor, own), end)
    return Overlap(full_only=own, both=live, revived=live if tombstone else end)


def whole_pages(length: int, page: int) -> int:
    return (length + page - 1) // page * page


def insert(tree: Tree, request: Insert) -> Inserted:
    done, last = Inserted(request.key), tree.root
    tree.root.priority = max(tree.root.priority, request.priority)
    tree.given_state = None
    if not request.key.units:
        done.state_existed = True
        return done
    for last in tree.descend(request.key):
        last.used = tree.tick()
        last.priority = max(last.priority, request.priority)
        if FULL not in last.device:
            _adopt(tree, last, request, cap=False)
        elif tree.settings.short_window:
            _overlap_windows(tree, last, request, done)
        else:
            _overlap(tree, last, request, done)
        _count_hit(tree, last, request, done)
    done.overlap = last.end

    is_new = done.overlap < len(request.key.units)
    if is_new:
        last = tree.add_leaf(last, request.key, request.priority)
        _adopt(tree, last, request, cap=True)
    if tree.settings.state_grid:
        _attach_state(tree, last, request.state, done)
    tree.use_window(last)
    if is_new:
        _count_hit(tree, last, request, done)
        return done
    tree.given_state = None if done.state_existed else last
    if _gained_parts_to_back_up(tree, last):
        _back_up(last, done)
    return done


def _floors(tree: Tree, request: Insert) -> dict[str, int]:
    floors = {SWA: request.floor, SHORT_SWA: request.short_floor}
    return {window: floors[window] for window in tree.settings.windows}


def _parts_from(tree: Tree, node: Node, position: int, window: str) -> list[Node]:
    """The nodes that lack `window` from there to the end of `node`, shallowest first. One that straddles is split."""
    parts = [part for part in node.trailing(node.end - position) if window not in part.device][::-1]
    if parts and parts[0].start < position:
        tree.split(parts[0], position)
    return parts


def _overlap_windows(tree: Tree, node: Node, request: Insert, done: Inserted) -> None:
    """With two windows the tree keeps its Full KV, and each window revives its own tombstones from its own floor."""
    own = max(request.shared, node.start)
    done.free_full_only += request.full[own : node.end]
    for window, floor in _floors(tree, request).items():
        for part in _parts_from(tree, node, max(floor, own), window):
            tree.place(part, window, part.device[FULL])


def _overlap(tree: Tree, node: Node, request: Insert, done: Inserted) -> None:
    tombstone = bool(tree.settings.window) and SWA not in node.device
    parts = divide_overlap(node.start, node.end, request.floor, request.shared, tombstone)
    done.free_full_only += request.full[parts.full_only : parts.both]
    done.free_both += request.full[parts.both : parts.revived]
    if parts.revived == node.end:
        return
    if parts.revived > node.start:
        tree.split(node, parts.revived)
    incoming = request.full[node.start : node.end]
    if node in tree.held(DEVICE, FULL):
        # Someone reads the tree's Full slots, so only the request's SWA moves in.
        done.free_full_only += incoming
    else:
        done.free_full_only += node.device[FULL]
        node.device[FULL] = incoming
    tree.place(node, SWA, node.device[FULL] if tree.settings.unified else request.swa[node.start : node.end])


def _adopt(tree: Tree, node: Node, request: Insert, cap: bool) -> None:
    """Give `node` the request's slots. A new leaf is capped, so that locking it pins one window only."""
    node.device[FULL] = request.full[node.start : node.end]
    start = node.start
    for window, floor in _floors(tree, request).items():
        length = whole_pages(tree.settings.windows[window], tree.settings.page)
        for part in _parts_from(tree, node, max(floor, start), window):
            for piece in [tree.split(part, part.end - length), part] if cap and len(part.units) > length else [part]:
                slots = request.full if tree.settings.unified else request.swa
                tree.place(piece, window, slots[piece.start : piece.end])


def _attach_state(tree: Tree, node: Node, state: Slots, done: Inserted) -> None:
    host_only = tree.settings.host_only_states
    done.state_existed = not state or MAMBA in (node.host if host_only else node.device)
    if not state or (host_only and done.state_existed):
        return
    node.used = tree.tick()
    if done.state_existed:
        tree.use(node, MAMBA)
        return
    if host_only:
        node.host[MAMBA] = state
        tree.queue_for_host_eviction(node, MAMBA)
    else:
        tree.place(node, MAMBA, state)
    done.checks_path_cap = tree.settings.states_per_path is not None


def _count_hit(tree: Tree, node: Node, request: Insert, done: Inserted) -> None:
    """A request counts once per node. Write-through backs a node up at its first or second hit."""
    if node.end <= request.counted or tree.settings.write_back:
        return
    node.hits += 1
    threshold = {"write_through": 1, "write_through_selective": 2}.get(tree.settings.write_policy or "")
    if tree.settings.linked:
        if not _is_offloaded(node):
            _back_up(node, done, _is_offloaded)
    elif threshold and node.hits >= threshold and FULL not in node.host:
        _back_up(node, done)


def _gained_parts_to_back_up(tree: Tree, node: Node) -> bool:
    settled = FULL in node.host and node.backup_ack is None
    return settled and not tree.settings.write_back and lacks_host_parts(tree, node)


def _is_on_host(node: Node) -> bool:
    return FULL in node.host


def _is_offloaded(node: Node) -> bool:
    return node.is_offloaded or node.backup_ack is not None


def _back_up(node: Node, done: Inserted, is_done: Callable[[Node], bool] = _is_on_host) -> None:
    """Ancestors go first, so that what is on the host is always a prefix."""
    chain = [node]
    for ancestor in list(node.upward())[1:]:
        if is_done(ancestor) or ancestor.name in done.backups[-1:]:
            break
        chain.append(ancestor)
    done.backups += [each.name for each in reversed(chain)]
