"""The spec as a state machine: `step` applies one event to a tree, and gives the core's answer.

>>> from radixspec.models.events import Insert, Match
>>> from radixspec.models.state import Prefix, Settings, Tree
>>> tree = Tree(Settings())
>>> step(tree, Insert(Prefix((None, None), (1, 2, 3)), full=(7, 8, 9))).overlap
0
>>> step(tree, Match(Prefix((None, None), (1, 2, 5)))).device_length
2
"""

from typing import cast

from . import events as on
from .events import Answer, Call
from .state import DEVICE, FULL, HOST, Choices, Freed, Illegal, Node, Prefix, Tree, Walk
from .tiers import backup, host_eviction, storage
from .tree import eviction, locks, sessions
from .tree.insert import insert
from .tree.match import match

_FIRST_OF_A_TIE = Choices()


def step(tree: Tree, event: Call[Answer], choices: Choices = _FIRST_OF_A_TIE) -> Answer:
    """Raises Illegal if the state does not allow the event. `choices` settles what the rules leave open."""
    # Each group answers its own events, and passes over the others.
    answer = _on_the_tree(tree, event) or _in_an_eviction(tree, event, choices) or _between_tiers(tree, event)
    return cast(Answer, answer)


def _on_the_tree(tree: Tree, event: on.Event) -> object:
    match event:
        case on.Match():
            return match(tree, event.key)
        case on.Insert():
            return insert(tree, event)
        case on.Lock():
            node = tree.node(event.node)
            protected = locks.newly_protected(tree, node) if event.tier == DEVICE else 0
            tree.receipts[event.receipt] = locks.lock(tree, node, event.tier, event.skip)
            return on.Locked(protected)
        case on.Unlock():
            if event.receipt is None or event.receipt not in tree.receipts:
                raise Illegal("shows a receipt that no lock gave")
            locks.unlock(tree, tree.receipts[event.receipt], event.components)
            return on.Released()
        case on.Pin():
            locks.pin(tree, tree.node(event.node))
        case on.Unpin():
            locks.unpin(tree, tree.node(event.node))
        case on.JoinSession():
            sessions.join(tree, event.member, event.session)
        case on.MemberFinished():
            sessions.claim(tree, event.member, tree.node(event.node))
        case on.CloseSession():
            sessions.close(tree, event.session)
        case on.Reset():
            tree.clear()
    return None


def _in_an_eviction(tree: Tree, event: on.Event, choices: Choices) -> object:
    match event:
        case on.StartEviction():
            tree.walk = Walk(event.component, event.quota, tree.clock)
        case on.NextVictim():
            return _victim(eviction.next_victim(tree, event.evicted, choices))
        case on.FinishInner():
            return on.Victim(*_evicted(eviction.finish_inner_eviction(tree, tree.node(event.node))), progress=True)
        case on.NextJointVictim():
            component, tree.joint_victim = eviction.next_joint_victim(tree) or (None, None)
            return on.JointVictim(component, _name(tree.joint_victim))
        case on.EndJointEviction():
            tree.joint_victim = None
        case on.EvictLeaf():
            leaf = tree.node(event.node, on=DEVICE)
            lost = 0 if FULL in leaf.host else len(leaf.units)
            freed = eviction.evict_leaf(tree, leaf)
            return on.EvictedLeaf(*_evicted(freed), lost_tokens=lost) if freed else on.EvictedLeaf(backups=[event.node])
        case on.QueueDemotion():
            leaf = tree.node(event.node, on=DEVICE)
            leaf.awaits_demotion = True
            return on.Queued(len(leaf.units))
        case on.Demote():
            return on.Evicted(*_evicted(eviction.demote(tree, tree.node(event.node, on=HOST))))
        case on.DropSubtree():
            freed = eviction.drop_subtree(tree, tree.node(event.node, on=DEVICE))
            return on.Dropped(*_evicted(freed), dropped=True) if freed else on.Dropped()
        case on.PathCap():
            freed = eviction.enforce_path_cap(tree, tree.node(event.node))
            return on.Released(freed.device, freed.host)
        case on.EvictHost():
            return on.Evicted(*_evicted(host_eviction.evict_host(tree, event.component, event.quota, choices), HOST))
    return None


def _between_tiers(tree: Tree, event: on.Event) -> object:
    match event:
        case on.PlanBackup():
            # Making room comes between the plan and its commit, and must not change what is copied.
            node = tree.node(event.node, on=DEVICE)
            tree.plans[node] = backup.backup_plan(tree, node)
            return on.Planned(backup.sources(tree.plans[node], DEVICE))
        case on.CommitBackup():
            backup.commit_backup(tree, tree.plans.pop(tree.node(event.node), {}), event.slots)
        case on.MarkPending():
            nodes = backup.mark_pending([tree.node(each) for each in event.nodes], tree.node(event.node))
            return on.Ordered([node.name for node in nodes])
        case on.FinishBackup():
            backup.finish_backup(tree.node(event.node))
        case on.PlanLoad():
            return on.Planned(backup.sources(backup.load_plan(tree, tree.node(event.node)), HOST))
        case on.CommitLoad():
            backup.commit_load_back(tree, tree.node(event.node), event.slots)
        case on.FinishLoad():
            backup.finish_load_back(tree.node(event.node))
        case on.PlanOffload():
            return on.Planned(backup.offload_sources(tree, tree.node(event.node, on=DEVICE)))
        case on.StartOffload():
            backup.mark_pending([tree.node(event.node)], tree.node(event.node))
        case on.FinishOffload():
            backup.finish_offload(tree.node(event.node), event.succeeded)
        case on.NoteFetched():
            backup.note_fetched(tree.node(event.node), tree.node(event.anchor))
        case on.InsertHost():
            return storage.insert_host(tree, tree.node(event.node), event.key, event.slots)
        case on.FillHost():
            tail = None if event.tail is None else tree.node(event.tail)
            return on.Released(freed_on_host=storage.fill_host(tree, tree.node(event.node), tail, event.slots))
        case on.FillWindow():
            storage.fill_device_window(tree, event.key, event.start, event.slots)
    return None


def _name(node: Node | None) -> Prefix | None:
    return node.name if node else None


def _evicted(freed: Freed, tier: str = DEVICE) -> tuple[dict[str, list[int]], dict[str, list[int]], dict[str, int]]:
    counted = freed.device if tier == DEVICE else freed.host
    return freed.device, freed.host, {component: len(slots) for component, slots in counted.items()}


def _victim(found: eviction.Step) -> on.Victim:
    progress = bool(found.leaf or found.back_up_first or found.freed.device)
    return on.Victim(*_evicted(found.freed), _name(found.leaf), _name(found.back_up_first), found.window_size, progress)
