"""Host eviction: duplicates first under write_back, then leaves, then inner SWA and states."""

from radixspec.models.state import DEVICE, FULL, HOST, Choices, Freed, Node, Tie, Tree
from radixspec.models.tree.eviction import delete, is_device_leaf, tombstone
from radixspec.models.tree.policies import first_victims, stops_early
from radixspec.models.tree.sessions import goes_whole


def is_host_leaf(node: Node, held: set[Node]) -> bool:
    return FULL not in node.device and not node.children and node not in held


def reclaimable_duplicates(tree: Tree) -> list[Node]:
    """Full copies that the device has too. Those about to be demoted are spared while others remain."""
    locked, held = tree.held(HOST, FULL), tree.held(DEVICE)
    duplicates = [
        node
        for node in tree.nodes()
        if FULL in node.device
        and FULL in node.host
        and not (node in locked or node.awaits_demotion or node.load_anchor)
        and (node.backup_ack is None or node.backup_ack.awaits_demotion)
    ]
    return [node for node in duplicates if not is_device_leaf(node, held)] or duplicates


def evict_host(tree: Tree, component: str, quota: int, choices: Choices) -> Freed:
    freed, began = Freed(), tree.clock
    held, locked = tree.held(DEVICE) | tree.held(HOST), tree.held(HOST, component)
    while len(freed.host.get(component, ())) < quota:
        if component != FULL:
            candidates = [node for node in tree.nodes() if component in node.host_used and node not in locked]
            if not candidates or stops_early(tree, candidates, HOST, component, began, choices):
                break
            victim = choices.among(first_victims(tree, candidates, HOST, component, began), Tie.SESSION)
            is_leaf = is_host_leaf(victim, held)
            if is_leaf and goes_whole(tree, victim, component):
                delete(tree, victim, freed)
            else:
                tombstone(tree, victim, component, HOST, freed, is_leaf)
        elif tree.settings.write_back and (duplicates := reclaimable_duplicates(tree)):
            tree.drop(choices.among(duplicates, Tie.DUPLICATE), HOST, FULL, freed)
        elif leaves := [node for node in tree.nodes() if is_host_leaf(node, held)]:
            delete(tree, choices.among(first_victims(tree, leaves, HOST, FULL, began), Tie.SESSION), freed)
        else:
            break
    return freed
