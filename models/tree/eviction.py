"""Device eviction: victims, cascades, tombstones and demotion."""

from dataclasses import dataclass, field

from radixspec.models.deviations import Deviation
from radixspec.models.state import DEVICE, FULL, HOST, MAMBA, SWA, Choices, Freed, Node, Tie, Tree
from radixspec.models.tiers.backup import lacks_host_parts, swa_to_back_up

from . import sessions
from .policies import cheapest_states, first_victims, state_value, stops_early


@dataclass
class Step:
    leaf: Node | None = None  # the controller is to evict this node whole
    back_up_first: Node | None = None
    window_size: int = 0  # the host SWA slots that this backup takes
    freed: Freed = field(default_factory=Freed)


def is_device_leaf(node: Node, held: set[Node]) -> bool:
    """Unlocked, with nothing on the device below it. A node that awaits demotion counts as gone."""

    def resident(other: Node) -> bool:
        return FULL in other.device and not other.awaits_demotion

    return resident(node) and node not in held and not any(map(resident, node.children.values()))


def next_victim(tree: Tree, evicted: int, choices: Choices) -> Step:
    """A leaf goes whole. An inner node loses only this component, and stays as a tombstone."""
    if tree.joint_victim:
        return Step(freed=tombstone(tree, tree.joint_victim, SWA))
    walk, component, held = tree.walk, tree.walk.component, tree.held(DEVICE)
    if evicted >= walk.quota:
        return Step()
    if component == FULL:
        candidates = [node for node in tree.nodes() if is_device_leaf(node, held)]
    else:
        locked = tree.held(DEVICE, component)
        candidates = [node for node in tree.nodes() if component in node.device and node not in locked]
    candidates = [node for node in candidates if node not in walk.offered]
    if not candidates or stops_early(tree, candidates, DEVICE, component, walk.began, choices):
        return Step()

    if component == MAMBA and tree.settings.policy == "state_cost":
        victim = choices.among(cheapest_states(candidates), Tie.STATE_COST)
        tree.cost_watermark = max(tree.cost_watermark, state_value(victim))
    else:
        victim = choices.among(first_victims(tree, candidates, DEVICE, component, walk.began), Tie.SESSION)
    walk.offered.add(victim)

    is_leaf = is_device_leaf(victim, held)
    if is_leaf and sessions.goes_whole(tree, victim, component):
        return Step(leaf=victim)
    if _needs_backup(tree, victim, component):
        window = swa_to_back_up(tree, victim) if component == SWA else []
        return Step(back_up_first=victim, window_size=sum(len(part.units) for part in window))
    return Step(freed=tombstone(tree, victim, component, is_leaf=is_leaf))


def next_joint_victim(tree: Tree) -> tuple[str, Node] | None:
    """Full leaves and SWA compete in one order of use. An SWA victim loses only its SWA, even if it is a leaf."""
    held, locked = tree.held(DEVICE), tree.held(DEVICE, SWA)
    nodes = list(tree.nodes())
    candidates = [(node.used, node.end, FULL, node) for node in nodes if is_device_leaf(node, held)]
    candidates += [
        (node.device_used[SWA], node.end, SWA, node) for node in nodes if SWA in node.device and node not in locked
    ]
    return min(candidates, key=lambda candidate: candidate[:2])[2:] if candidates else None


def _needs_backup(tree: Tree, node: Node, component: str) -> bool:
    """Under write_back, whatever a tombstone takes off the device is copied first, unless the host has it."""
    if not tree.settings.write_back:
        return False
    state_is_lost = MAMBA in node.device and MAMBA not in node.host
    if component == MAMBA or not tree.settings.swa_host_pool:
        return state_is_lost
    if SWA in node.host:
        return state_is_lost and not tree.deviates(Deviation.STATE_BESIDE_HOST_WINDOW_IS_LOST)
    if not swa_to_back_up(tree, node):
        return False
    return not (FULL in node.host and tree.deviates(Deviation.WINDOW_BESIDE_HOST_KV_IS_LOST))


def finish_inner_eviction(tree: Tree, node: Node) -> Freed:
    """Go on after the backup, whether or not it found room. The wait may have changed the victim."""
    component = tree.walk.component
    if node in tree.held(DEVICE, component):
        return Freed()
    if component == MAMBA and node.load_anchor and tree.deviates(Deviation.STATE_ABOVE_A_LOAD_STAYS):
        return Freed()
    is_leaf = is_device_leaf(node, tree.held(DEVICE))
    if is_leaf and sessions.goes_whole(tree, node, component):
        tree.walk.offered.discard(node)
        return Freed()
    return tombstone(tree, node, component, is_leaf=is_leaf)


def tombstone(
    tree: Tree, node: Node, component: str, tier: str = DEVICE, freed: Freed | None = None, is_leaf: bool = False
) -> Freed:
    """No match ends where a window is missing, so the state and the other window go with it, unless that is in use.

    A leaf that a session keeps alive loses its windows with its state too.
    """
    freed = freed or Freed()
    tree.drop(node, tier, component, freed)
    if component == MAMBA and not is_leaf:
        return freed
    for window in tree.settings.windows:
        is_spared = tree.claimed(node, window) and not tree.claimed(node, component)
        if window in node.slots(tier) and not (is_spared or node in tree.held(tier, window)):
            tree.drop(node, tier, window, freed)
    tree.drop(node, tier, MAMBA, freed)
    return freed


def delete(tree: Tree, node: Node, freed: Freed) -> None:
    tree.remove(node, freed)
    sessions.recede(tree, node)


def demote(tree: Tree, node: Node) -> Freed:
    """Whatever is now on the host alone starts to age, even under a host lock."""
    node.awaits_demotion, freed = False, Freed()
    for component in reversed(tree.settings.components):
        tree.drop(node, DEVICE, component, freed)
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
    """A path keeps so many states. Those nearest the root save the least prefill, so they are given up first."""
    states = [node for node in tail.upward() if MAMBA in node.device or MAMBA in node.host]
    beyond_the_cap = max(len(states) - (tree.settings.states_per_path or len(states)), 0)
    held, read, copied = tree.held(DEVICE), tree.held(DEVICE, MAMBA), tree.held(HOST, MAMBA)

    def is_a_waypoint(node: Node) -> bool:
        """No request ends or branches there."""
        return node is not tail and len(node.children) == 1 and not is_device_leaf(node, held)

    def idle_copies(node: Node) -> list[str]:
        in_transit = node in copied or node.backup_ack or node.load_anchor
        tiers = [] if node in read else [DEVICE] if in_transit else [DEVICE, HOST]
        return [tier for tier in tiers if MAMBA in node.slots(tier)]

    spare = [node for node in reversed(states) if is_a_waypoint(node) and idle_copies(node)]
    freed = Freed()
    for node in spare[:beyond_the_cap]:
        for tier in idle_copies(node):
            tree.drop(node, tier, MAMBA, freed)
    return freed
