"""The spec, stepped with the calls that the controller made on one core."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace

from radixspec.invariants.observation import NodeView, Snapshot
from radixspec.invariants.violation import Violation, policy
from radixspec.models.deviations import Deviation
from radixspec.models.events import Call, Event, EvictHost, Insert, NextVictim, Victim
from radixspec.models.state import DEVICE, FULL, HOST, MAMBA, Choices, Illegal, Node, Prefix, Settings, Tie, Tree
from radixspec.models.step import step

from .differences import call_difference, describe_call, tree_difference

SIDES = ("spec", "core")


class _AsTheCoreChose(Choices):
    """The only place where a core's answer reaches the spec, and only among victims that the spec holds equal."""

    def __init__(self) -> None:
        self.call: NextVictim | EvictHost
        self.picks: list[tuple[Tie, Prefix]] = []

    def _place(self, node: Node) -> float:
        """Where it comes in what the core freed."""
        result, component = self.call.result, self.call.component
        if isinstance(result, Victim):
            if node.name in (result.leaf, result.back_up_first):
                return -1
            freed, slot = result.freed.get(component, []), node.device[MAMBA if component == MAMBA else FULL][0]
        else:
            freed, slot = result.freed_on_host.get(component, []), node.host[component][0]
        return freed.index(slot) if slot in freed else float("inf")

    def pick(self, nodes: list[Node], tie: Tie) -> Node:
        chosen = min(nodes, key=self._place)
        self.picks.append((tie, chosen.name))
        return chosen

    def goes_on_to(self, nodes: list[Node]) -> bool:
        return min(map(self._place, nodes)) < float("inf")


class _Run:
    """The spec under one set of deviations."""

    def __init__(self, settings: Settings) -> None:
        self.tree, self.choices, self.followed = Tree(settings), _AsTheCoreChose(), 0

    def follow(self, calls: Sequence[Call[object]], state: Snapshot | None) -> Violation | None:
        for call in calls:
            if isinstance(call, NextVictim | EvictHost):
                self.choices.call = call
            try:
                answer = step(self.tree, call, self.choices)
            except Illegal as error:
                return policy("call", call.name, f"{describe_call(call)} {error}")
            if answer != call.result and (found := _difference(call, answer)):
                return found
            self.followed += 1
        return tree_difference("spec", SIDES, snapshot_of(self.tree), state) if state else None


def _difference(call: Call[object], answer: object) -> Violation | None:
    if isinstance(call, NextVictim) and isinstance(answer, Victim) and answer.back_up_first:
        # If only a state is to be copied, it does not matter how much host SWA is asked for.
        answer.swa_backup_size = answer.swa_backup_size or call.result.swa_backup_size
    return call_difference("spec", SIDES, replace(call, result=answer), call)


class Shadow:
    """It follows the intended behaviour. Where a core does not, one of the `allowed` deviations may explain that."""

    def __init__(self, settings: Settings, allowed: Collection[Deviation]) -> None:
        self.run, self.allowed = _Run(settings), allowed
        self.calls: list[Call[object]] = []
        self.forks: set[Deviation] = set()
        self.confirmed: object = None  # the latest state that was compared
        self.situations: set[str] = set()  # of the latest step

    def follow(self, events: Sequence[Event], state: Snapshot | None) -> Violation | None:
        """Without `state`, an exception has cut the step short."""
        calls: list[Call[object]] = []
        for event in events:
            if isinstance(event, Insert) and event.result.node is None:
                break
            if isinstance(event, Call):
                calls.append(event)
        if not calls and state and (state.nodes, state.sizes) == self.confirmed:
            self.situations = set()
            return None
        self.confirmed = state and (state.nodes, state.sizes)
        picked = len(self.run.choices.picks)
        mismatch = self.run.follow(calls, state)
        while mismatch and (better := self._with_a_further_deviation(calls, state)):
            self.run, mismatch = better
        self.calls += calls
        tree = self.run.tree
        self.situations = {f"deviation: {it}" for it in tree.forks & tree.settings.deviations}
        self.situations.update("tied victims" for tie, _ in self.run.choices.picks[picked:] if tie is Tie.STATE_COST)
        self.forks |= tree.forks
        tree.forks.clear()
        return mismatch

    def _with_a_further_deviation(
        self, calls: list[Call[object]], state: Snapshot | None
    ) -> tuple[_Run, Violation | None] | None:
        """It must fit the whole case so far, and get past the mismatch."""
        settings = self.run.tree.settings
        for deviation in sorted((self.forks | self.run.tree.forks) - settings.deviations):
            run = _Run(replace(settings, deviations=settings.deviations | {deviation}))
            if deviation in self.allowed and not run.follow(self.calls, None):
                run.tree.forks.clear()
                mismatch = run.follow(calls, state)
                if not mismatch or run.followed > self.run.followed:
                    return run, mismatch
        return None

    def picks(self, tie: Tie) -> list[Prefix]:
        return [name for kind, name in self.run.choices.picks if kind is tie]


def snapshot_of(tree: Tree) -> Snapshot:
    state, nodes = Snapshot(), list(tree.nodes())
    holds = (hold for hold in tree.holds if (hold.tier, hold.component) == (DEVICE, FULL))
    full_locks = Counter(node for hold in holds for node in hold.nodes())
    for node in nodes:
        slots = {(tier, name): own for tier in (DEVICE, HOST) for name, own in node.slots(tier).items()}
        state.nodes[node.name] = NodeView(len(node.units), slots, full_locks[node])
    for component in tree.settings.components:
        protected = sum(len(node.device.get(component, ())) for node in tree.held(DEVICE, component))
        state.sizes[component] = (sum(len(node.device.get(component, ())) for node in nodes) - protected, protected)
    return state
