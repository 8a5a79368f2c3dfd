"""The spec, stepped with the calls that the controller made on one core."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from typing import Any

from radixspec.invariants.history import Step
from radixspec.invariants.observation import Call, NodeView, Snapshot
from radixspec.invariants.violation import Violation
from radixspec.models.state import (
    DEVICE,
    FULL,
    HOST,
    MAMBA,
    SWA,
    Choose,
    Freed,
    Hold,
    Node,
    Prefix,
    Settings,
    Slots,
    Tree,
)
from radixspec.models.tiers import backup, host_eviction, storage
from radixspec.models.tree import eviction, locks, sessions
from radixspec.models.tree.insert import Insert, insert
from radixspec.models.tree.match import match

from .differences import call_difference, describe_call, tree_difference

Result = dict[str, Any]
TIED_VICTIMS = "tied victims"
STOPPED_AFTER_MOVE = "eviction stopped after claims moved"


class Unexpected(Exception):
    """The controller made a call that the spec's state does not allow."""


def _freed(freed: Freed) -> Result:
    return {"freed": freed.device, "freed_on_host": freed.host}


def _evicted(freed: Freed, tier: str = DEVICE) -> Result:
    counted = freed.device if tier == DEVICE else freed.host
    return _freed(freed) | {"counted": {component: len(slots) for component, slots in counted.items()}}


def _name(node: Node | None) -> Prefix | None:
    return node.name if node else None


class Shadow:
    """`on_<call>` takes a call's arguments and predicts its result."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.actual: Result = {}  # consulted only to learn which way a tie went
        self.situations: set[str] = set()
        self.on_reset()

    def follow(self, step: Step) -> Violation | None:
        self.situations = set()
        for call in step.calls:
            rule: Callable[..., Result | None] | None = getattr(self, f"on_{call.name}", None)
            if rule and (violation := self._follow_call(call, rule)):
                return violation
        return tree_difference("spec", ("spec", "core"), self.snapshot(), step.after)

    def _follow_call(self, call: Call, rule: Callable[..., Result | None]) -> Violation | None:
        self.actual = call.result
        try:
            predicted = rule(**call.args) or {}
        except Unexpected as error:
            return Violation("call", call.name, f"{describe_call(call)} {error}", kind="spec")
        return call_difference("spec", ("spec", "core"), call, predicted, call.result)

    def snapshot(self) -> Snapshot:
        tree, state = self.tree, Snapshot()
        holds = (hold for hold in tree.holds if (hold.tier, hold.component) == (DEVICE, FULL))
        full_locks = Counter(node for hold in holds for node in hold.nodes())
        nodes = list(tree.nodes())
        for node in nodes:
            slots = {(tier, name): own for tier in (DEVICE, HOST) for name, own in node.slots(tier).items()}
            state.nodes[node.name] = NodeView(len(node.units), slots, full_locks[node])
        for component in self.settings.components:
            protected = sum(len(node.device.get(component, ())) for node in tree.held(DEVICE, component))
            state.sizes[component] = (sum(len(node.device.get(component, ())) for node in nodes) - protected, protected)
        return state

    def _node(self, prefix: Prefix, on: str | None = None) -> Node:
        node = self.tree.find(prefix)
        if node is None or (on and FULL not in node.slots(on)):
            raise Unexpected(f"names a node that the spec does not have{f' on the {on}' if on else ''}")
        return node

    def _tie_breaker(self, tier: str, component: str) -> Choose:
        freed = self.actual["freed" if tier == DEVICE else "freed_on_host"].get(component, [])
        named = (self.actual.get("leaf"), self.actual.get("back_up_first"))

        def taken_at(node: Node) -> int:
            slot = node.slots(tier)[FULL if (tier, component) == (DEVICE, SWA) else component][0]
            return -1 if node.name in named else freed.index(slot) if slot in freed else len(freed)

        return lambda nodes: min(nodes, key=taken_at)

    def _note_early_stop(self, component: str, began: int, has_stopped: bool) -> None:
        if has_stopped and self.tree.reordered.get(component, 0) > began:
            self.situations.add(STOPPED_AFTER_MOVE)

    def on_reset(self) -> None:
        self.tree = Tree(self.settings)
        self.receipts: dict[int, dict[str, Hold]] = {}
        self.walk = eviction.Walk(FULL, 0)
        self.plans: dict[Node, backup.Plan] = {}
        self.given_state: Node | None = None  # by the latest insert, which found the node cached
        self.joint_victim: Node | None = None
        self.published = self.tree.root  # the deepest node of the latest checkpoint

    def on_match(self, key: Prefix) -> Result:
        found = match(self.tree, key)
        return {
            "cached_length": found.last_visited.end,
            "device_length": found.on_device.end,
            "best": found.best.name,
            "on_device": found.on_device.name,
            "host_anchor": found.best.name,
            "last_visited": found.last_visited.name,
            "host_hit": found.host_hit,
            "swa_host_hit": found.swa_host_hit,
            "mamba_host_hit": found.mamba_host_hit,
            "swa_branch": found.swa_branch,
            "mamba_branch": found.mamba_branch,
        }

    def on_insert(self, **arguments: Any) -> Result:
        done = insert(self.tree, Insert(**arguments))
        self.given_state = done.node if done.overlap == done.node.end and not done.state_existed else None
        self.published = max(self.published, done.node, key=lambda node: node.end)
        return vars(done) | {"node": done.node.name, "backups": [node.name for node in done.backups]}

    def on_checkpoint(self, **_: Any) -> Result:
        self.published = self.tree.root
        return self.actual  # the checkpoint duty judges it

    def on_join_session(self, member: str, session: str) -> None:
        sessions.join(self.tree, member, session)

    def on_member_finished(self, member: str) -> None:
        sessions.claim(self.tree, member, self.published)

    def on_close_session(self, session: str) -> None:
        sessions.close(self.tree, session)

    def on_path_cap(self, node: Prefix) -> Result:
        return _freed(eviction.enforce_path_cap(self.tree, self._node(node)))

    def on_lock(self, node: Prefix, tier: str, skip: list[str], receipt: int) -> Result:
        anchor = self._node(node)
        result = {"newly_protected": locks.newly_protected(self.tree, anchor)} if tier == DEVICE else {}
        self.receipts[receipt] = locks.lock(self.tree, anchor, tier, skip)
        return result

    def on_unlock(self, node: Prefix, tier: str, receipt: int, components: tuple[str, ...]) -> Result:
        if receipt not in self.receipts:
            raise Unexpected("shows a receipt that no lock gave")
        for component, hold in self.receipts[receipt].items():
            if component in components:
                self._release(hold)
        return {} if FULL in components else _freed(Freed())

    def _release(self, hold: Hold) -> None:
        if hold not in self.tree.holds:
            raise Unexpected("releases a lock that is not held")
        locks.release(self.tree, hold)

    def on_pin(self, node: Prefix) -> None:
        locks.lock(self.tree, self._node(node), skip=(SWA, MAMBA))

    def on_unpin(self, node: Prefix) -> None:
        self._release(Hold(self._node(node), DEVICE, FULL, 0))

    def on_start_eviction(self, component: str, quota: int) -> None:
        self.walk = eviction.Walk(component, quota, self.tree.clock)

    def on_next_joint_victim(self) -> Result:
        component, self.joint_victim = eviction.next_joint_victim(self.tree) or (None, None)
        return {"component": component, "node": _name(self.joint_victim)}

    def on_end_joint_eviction(self) -> None:
        self.joint_victim = None

    def on_next_victim(self, evicted: int) -> Result:
        if self.joint_victim:
            step = eviction.Step(freed=eviction.tombstone(self.tree, self.joint_victim, SWA))
        else:
            step = eviction.next_victim(self.tree, self.walk, evicted, self._tie_breaker(DEVICE, self.walk.component))
        has_stopped = evicted < self.walk.quota and not self.actual["progress"]
        self._note_early_stop(self.walk.component, self.walk.began, has_stopped)
        if step.tied:
            self.situations.add(TIED_VICTIMS)
        return {
            "leaf": _name(step.leaf),
            "back_up_first": _name(step.back_up_first),
            "swa_backup_size": step.backup_size if self.walk.component == SWA else 0,
            **_evicted(step.freed),
            "progress": bool(step.leaf or step.back_up_first or step.freed.device),
        }

    def on_finish_inner(self, node: Prefix) -> Result:
        return _evicted(eviction.finish_inner_eviction(self.tree, self.walk, self._node(node))) | {"progress": True}

    def on_evict_leaf(self, node: Prefix) -> Result:
        leaf = self._node(node, on=DEVICE)
        lost = 0 if FULL in leaf.host else len(leaf.units)
        freed = eviction.evict_leaf(self.tree, leaf)
        return _evicted(freed or Freed()) | {"backups": [] if freed else [node], "lost_tokens": lost if freed else 0}

    def on_queue_demotion(self, node: Prefix) -> Result:
        victim = self._node(node, on=DEVICE)
        victim.awaits_demotion = True
        return {"tokens": len(victim.units)}

    def on_demote(self, node: Prefix) -> Result:
        return _evicted(eviction.demote(self.tree, self._node(node, on=HOST)))

    def on_drop_subtree(self, node: Prefix) -> Result:
        freed = eviction.drop_subtree(self.tree, self._node(node, on=DEVICE))
        return {"dropped": freed is not None} | _evicted(freed or Freed())

    def on_evict_host(self, component: str, quota: int) -> Result:
        began = self.tree.clock
        freed = host_eviction.evict_host(self.tree, component, quota, self._tie_breaker(HOST, component))
        self._note_early_stop(component, began, self.actual["counted"].get(component, 0) < quota)
        return _evicted(freed, HOST)

    def on_plan_backup(self, node: Prefix) -> Result:
        target = self._node(node, on=DEVICE)
        # Making room comes between the plan and its commit, and must not change what is copied.
        self.plans[target] = backup.backup_plan(self.tree, target)
        return {"sources": backup.sources(self.plans[target], DEVICE)}

    def on_commit_backup(self, node: Prefix, slots: dict[str, Slots]) -> None:
        backup.commit_backup(self.tree, self.plans.pop(self._node(node), {}), slots)

    def on_mark_pending(self, nodes: list[Prefix], node: Prefix) -> Result:
        ordered = backup.mark_pending([self._node(each) for each in nodes], self._node(node))
        return {"order": [each.name for each in ordered]}

    def on_finish_backup(self, nodes: list[Prefix], node: Prefix) -> None:
        backup.finish_backup(self._node(node))

    def on_plan_offload(self, node: Prefix) -> Result:
        target = self._node(node, on=DEVICE)
        if target.is_offloaded or target.backup_ack:
            return {"sources": {}}
        # A cached node is offloaded as the insert passes it, which is before it is given its state.
        late = (MAMBA,) if target is self.given_state else ()
        return {"sources": {component: slots for component, slots in target.device.items() if component not in late}}

    def on_start_offload(self, node: Prefix) -> None:
        backup.mark_pending([self._node(node)], self._node(node))

    def on_finish_offload(self, node: Prefix, succeeded: bool) -> None:
        backup.finish_offload(self._node(node), succeeded)

    def on_note_fetched(self, node: Prefix, anchor: Prefix) -> None:
        backup.note_fetched(self._node(node), self._node(anchor))

    def on_plan_load(self, node: Prefix) -> Result:
        return {"sources": backup.sources(backup.load_plan(self.tree, self._node(node)), HOST)}

    def on_commit_load(self, node: Prefix, slots: dict[str, Slots]) -> None:
        backup.commit_load_back(self.tree, self._node(node), slots)

    def on_finish_load(self, node: Prefix) -> None:
        backup.finish_load_back(self._node(node))

    def on_insert_host(self, node: Prefix, key: Prefix, slots: Slots) -> Result:
        filled = storage.insert_host(self.tree, self._node(node), key, slots)
        return {
            "already_cached": filled.already_cached,
            "length": len(slots),
            "filled": _name(filled.node),
            "dropped": False,
        }

    def on_fill_host(self, node: Prefix, tail: Prefix | None, slots: dict[str, Slots]) -> Result:
        unused = {component: list(fetched) for component, fetched in slots.items()}
        if tail is not None and SWA in slots:
            unused[SWA] = storage.fill_host_window(self.tree, self._node(node), self._node(tail), slots[SWA])
        if tail is not None and MAMBA in slots:
            unused[MAMBA] = storage.fill_host_state(self.tree, self._node(tail), slots[MAMBA])
        return {"freed_on_host": {component: left for component, left in unused.items() if left}}

    def on_fill_window(self, key: Prefix, start: int, slots: Slots) -> None:
        storage.fill_device_window(self.tree, key, start, slots)
