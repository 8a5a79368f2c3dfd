"""Device eviction: victims, cascades, tombstones and demotion."""

from dataclasses import dataclass, field

from radixspec.models.state import DEVICE, FULL, HOST, MAMBA, SWA, Choose, Freed, Node, Tree, first
from radixspec.models.tiers.backup import lacks_host_parts, swa_to_back_up

from . import sessions
from .policies import cheapest_states, first_victims, state_value

# Losing a window makes the node's state useless, so the state goes with it.
CASCADE = {FULL: (MAMBA, SWA, FULL), SWA: (SWA, MAMBA), MAMBA: (MAMBA,)}


@dataclass
class Walk:
    """One pass over a component's candidates. No node is offered twice."""

    component: str
    quota: int
    began: int = 0
    offered: set[Node] = field(default_factory=set)


@dataclass
class Step:
    leaf: Node | None = None  # the controller is to evict this node whole
    back_up_first: Node | None = None
    backup_size: int = 0
    freed: Freed = field(default_factory=Freed)
    tied: bool = False


def is_device_leaf(node: Node, held: set[Node]) -> bool:
    """Unlocked, with nothing on the device below it. A node that awaits demotion counts as gone."""

    def resident(other: Node) -> bool:
        return FULL in other.device and not other.awaits_demotion

    return resident(node) and node not in held and not any(map(resident, node.children.values()))


def next_victim(tree: Tree, walk: Walk, evicted: int, choose: Choose = first) -> Step:
    """A leaf goes whole. An inner node loses only this component, and stays as a tombstone."""
    component, held = walk.component, tree.held(DEVICE)
    if component == FULL:
        candidates = [node for node in tree.nodes() if is_device_leaf(node, held)]
    else:
        locked = tree.held(DEVICE, component)
        candidates = [node for node in tree.nodes() if component in node.device and node not in locked]
    candidates = [node for node in candidates if node not in walk.offered]
    step = Step()
    if evicted >= walk.quota or not candidates:
        return step

    if component == MAMBA and tree.settings.policy == "state_cost":
        cheapest = cheapest_states(candidates)
        victim, step.tied = choose(cheapest), len(cheapest) > 1
        tree.cost_watermark = max(tree.cost_watermark, state_value(victim))
    else:
        victim = choose(first_victims(tree, candidates, DEVICE, component, walk.began))
    walk.offered.add(victim)

    is_leaf = is_device_leaf(victim, held)
    if is_leaf and sessions.goes_whole(tree, victim, component):
        step.leaf = victim
    elif size := _inner_backup_size(tree, victim, component):
        step.back_up_first, step.backup_size = victim, size
    else:
        step.freed = tombstone(tree, victim, component, is_leaf=is_leaf)
    return step


def next_joint_victim(tree: Tree) -> tuple[str, Node] | None:
    """Full leaves and SWA compete in one order of use. An SWA victim loses only its SWA, even if it is a leaf."""
    held, locked = tree.held(DEVICE), tree.held(DEVICE, SWA)
    nodes = list(tree.nodes())
    candidates = [(node.used, node.end, FULL, node) for node in nodes if is_device_leaf(node, held)]
    candidates += [
        (node.device_used[SWA], node.end, SWA, node) for node in nodes if SWA in node.device and node not in locked
    ]
    return min(candidates, key=lambda candidate: candidate[:2])[2:] if candidates else None


def _inner_backup_size(tree: Tree, node: Node, component: str) -> int:
    if not tree.settings.write_back or component in node.host:
        return 0
    if component == MAMBA:
        return 1
    return 0 if FULL in node.host else sum(len(part.units) for part in swa_to_back_up(tree, node))


def finish_inner_eviction(tree: Tree, walk: Walk, node: Node) -> Freed:
    """Go on after the backup, whether or not it found room. The wait may have changed the victim."""
    being_loaded = walk.component == MAMBA and node.load_anchor is not None
    if being_loaded or node in tree.held(DEVICE, walk.component):
        return Freed()
    is_leaf = is_device_leaf(node, tree.held(DEVICE))
    if is_leaf and sessions.goes_whole(tree, node, walk.component):
        walk.offered.discard(node)
        return Freed()
    return tombstone(tree, node, walk.component, is_leaf=is_leaf)


def tombstone(
    tree: Tree, node: Node, component: str, tier: str = DEVICE, freed: Freed | None = None, is_leaf: bool = False
) -> Freed:
    """A leaf that a session keeps alive loses its window too, unless that is claimed."""
    freed = freed or Freed()
    for dropped in CASCADE[SWA if is_leaf and not tree.claimed(node, SWA) else component]:
        tree.drop(node, tier, dropped, freed)
    return freed


def delete(tree: Tree, node: Node, freed: Freed) -> None:
    tree.remove(node, freed)
    sessions.recede(tree, node)


def demote(tree: Tree, node: Node) -> Freed:
    """Whatever is now on the host alone starts to age, even under a host lock."""
    node.awaits_demotion = False
    freed = tombstone(tree, node, FULL)
    for component in tree.settings.components:
        tree.queue_for_host_eviction(node, component)
    return freed


def evict_leaf(tree: Tree, node: Node) -> Freed | None:
    """None: write_back must copy the node to the host first."""
    if tree.settings.write_back and (FULL not in node.host or lacks_host_parts(tree, node)):
        return None
    if FULL in node.host:
        return demote(tree, node)
    freed = Freed()
    delete(tree, node, freed)
    return freed


def drop_subtree(tree: Tree, top: Node) -> Freed | None:
    """With no room on the host a leaf goes, and its host-only descendants too. None: one is in use."""
    doomed = [top, *top.below()]
    held = tree.held(DEVICE) | tree.held(HOST)
    if any(node in held or node.backup_ack or node.load_anchor for node in doomed):
        return None
    freed = Freed()
    for node in reversed(doomed):
        delete(tree, node, freed)
    return freed


def enforce_path_cap(tree: Tree, tail: Node) -> Freed:
    """Drop the shallowest states beyond the cap. The tail, forks, leaves and locked states stay."""
    freed = Freed()
    cap = tree.settings.states_per_path
    if cap is None:
        return freed
    holders = [node for node in tail.upward() if MAMBA in node.device or MAMBA in node.host]
    excess = len(holders) - cap
    held, locked, host_locked = tree.held(DEVICE), tree.held(DEVICE, MAMBA), tree.held(HOST, MAMBA)
    for node in reversed(holders):
        if excess <= 0 or node is tail:
            break
        if node in locked or len(node.children) != 1 or is_device_leaf(node, held):
            continue
        host_copy_busy = node in host_locked or node.backup_ack or node.load_anchor
        if host_copy_busy and MAMBA not in node.device:
            continue
        tree.drop(node, DEVICE, MAMBA, freed)
        if not host_copy_busy:
            tree.drop(node, HOST, MAMBA, freed)
        excess -= 1
    return freed
