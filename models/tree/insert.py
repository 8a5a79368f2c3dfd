"""Inserting a request's slots: what the tree adopts, and what it hands back as duplicates."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from radixspec.models.state import DEVICE, FULL, MAMBA, SWA, Node, Prefix, Slots, Tree
from radixspec.models.tiers.backup import lacks_host_parts


@dataclass(frozen=True)
class Insert:
    key: Prefix
    full: Slots
    swa: Slots = ()  # the SWA slot that each Full slot maps to
    state: Slots = ()
    floor: int = 0  # the request has freed its SWA below this position
    shared: int = 0  # below this position its slots are the tree's own (prev_prefix_len)
    counted: int = 0  # it has counted a hit on the nodes up to here (inserted_len)
    priority: int = 0


@dataclass
class Inserted:
    node: Node
    overlap: int = 0
    state_existed: bool = False
    free_full_only: list[int] = field(default_factory=list)
    free_both: list[int] = field(default_factory=list)
    backups: list[Node] = field(default_factory=list)
    checks_path_cap: bool = False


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
    done = Inserted(tree.root)
    tree.root.priority = max(tree.root.priority, request.priority)
    if not request.key.units:
        done.state_existed = True
        return done
    for node in tree.descend(request.key):
        node.used = tree.tick()
        node.priority = max(node.priority, request.priority)
        if FULL in node.device:
            _overlap(tree, node, request, done)
        else:
            _adopt(tree, node, request, cap=False)
        _count_hit(tree, node, request, done)
        done.node = node
    done.overlap = done.node.end

    is_new = done.overlap < len(request.key.units)
    if is_new:
        done.node = tree.add_leaf(done.node, request.key, request.priority)
        _adopt(tree, done.node, request, cap=True)
    if tree.settings.state_grid:
        _attach_state(tree, request.state, done)
    tree.use_window(done.node)
    if is_new:
        _count_hit(tree, done.node, request, done)
    elif _gained_parts_to_back_up(tree, done.node):
        _back_up(done.node, done)
    return done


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
    window = tree.settings.window
    if not window or request.floor >= node.end:
        return
    if request.floor > node.start:
        tree.split(node, request.floor)
    last_window = node.end - whole_pages(window, tree.settings.page)
    parts = [tree.split(node, last_window), node] if cap and last_window > node.start else [node]
    for part in parts:
        tree.place(part, SWA, request.swa[part.start : part.end])


def _attach_state(tree: Tree, state: Slots, done: Inserted) -> None:
    node, host_only = done.node, tree.settings.host_only_states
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
        if is_done(ancestor) or ancestor in done.backups[-1:]:
            break
        chain.append(ancestor)
    done.backups += reversed(chain)
