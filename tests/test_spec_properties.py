"""What holds of the spec after any sequence of events, with locks, sessions and every tier."""

import pytest
from controller import Controller
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from radixspec.models import events as on
from radixspec.models.state import DEVICE, FULL, HOST, MAMBA, SWA, Illegal, Tree
from radixspec.models.tree import eviction
from radixspec.models.well_formed import flaws

TEXTS = st.lists(st.integers(1, 2), min_size=2, max_size=6)
ONE_WINDOW = st.fixed_dictionaries(
    {
        "page": st.sampled_from([1, 2]),
        "window": st.sampled_from([2, 4, None]),
        "state_grid": st.sampled_from([None, 2]),
        "states_per_path": st.sampled_from([None, 1]),
        "policy": st.sampled_from(["lru", "lfu", "mru", "state_cost"]),
    }
)
TWO_WINDOWS = st.fixed_dictionaries(
    {"window": st.just(4), "short_window": st.sampled_from([1, 2]), "unified": st.just(True)}
)


def has_a_host(machine):
    return machine.write_policy


class Spec(RuleBasedStateMachine):
    def __init__(self, write_policy):
        super().__init__()
        self.write_policy = write_policy

    @initialize(one=ONE_WINDOW, two=st.none() | TWO_WINDOWS)
    def start(self, one, two):
        has_host_window = bool(self.write_policy and one["window"])
        chosen = one if self.write_policy else two or one
        self.cache = Controller(**chosen, write_policy=self.write_policy, swa_host_pool=has_host_window)
        self.tree = self.cache.tree
        self.readers = []  # each with its unlock, and the slots that it reads

    def read_by(self, node, tier):
        node, parts = self.tree.node(node), self.tree.settings
        reach = {FULL: node.end if tier == DEVICE else 1, MAMBA: 1, **parts.windows}
        return {
            (tier, part, slot)
            for part in parts.components
            for above in node.trailing(reach[part])
            for slot in above.slots(tier).get(part, ())[-(reach[part] - node.end + above.end) :]
        }

    @rule(tokens=TEXTS, has_slid=st.booleans(), session=st.sampled_from([None, None, "a", "b"]))
    def finish_a_request(self, tokens, has_slid, session):
        parts, length = self.tree.settings, len(self.cache.key(tokens).units)
        floors = [max(length - (size or length), 0) * has_slid for size in (parts.window, parts.short_window)]
        done = self.cache.put(tokens, floor=floors[0], short_floor=floors[1])
        assert self.cache.match(tokens).device_length == length
        if session:
            self.cache.step(on.JoinSession("request", session))
            self.cache.step(on.MemberFinished("request", done.node))

    @rule(session=st.sampled_from(["a", "b"]))
    def close(self, session):
        self.cache.step(on.CloseSession(session))

    @rule(tokens=TEXTS, tier=st.sampled_from([DEVICE, DEVICE, HOST]))
    def lock(self, tokens, tier):
        found = self.cache.match(tokens)
        node = found.on_device if tier == DEVICE else found.best
        if tier == DEVICE or FULL in self.tree.node(node).host:
            self.readers.append((self.cache.lock(node, tier), self.read_by(node, tier)))

    @precondition(lambda self: self.readers)
    @rule(oldest=st.booleans())
    def unlock(self, oldest):
        self.cache.step(self.readers.pop(0 if oldest else -1)[0])

    @rule(which=st.integers(0, 2), victims=st.integers(1, 3))
    def evict(self, which, victims):
        components = self.tree.settings.components
        for _ in range(victims):
            reach = {node.name: self.usable(node) for node in self.tree.nodes()}
            self.cache.evict_one(components[which % len(components)])
            if self.tree.settings.write_back:
                assert all(self.usable(self.tree.node(name)) >= before for name, before in reach.items())

    def usable(self, node):
        return node.device.keys() | node.host.keys()

    @precondition(has_a_host)
    @rule(which=st.integers(0, 2), quota=st.integers(1, 3))
    def evict_host(self, which, quota):
        components = self.tree.settings.components
        self.cache.step(on.EvictHost(components[which % len(components)], quota))

    @precondition(has_a_host)
    @rule(tokens=TEXTS)
    def load_back(self, tokens):
        self.cache.acknowledge()
        best = self.cache.match(tokens).best
        self.cache.load(best)
        assert self.cache.match(best.units).on_device == best

    @precondition(has_a_host)
    @rule(tokens=TEXTS)
    def prefetch(self, tokens):
        anchor = self.tree.node(self.cache.match(tokens).best)
        if anchor is self.tree.root or FULL in anchor.host:
            self.cache.fetch(tokens)
            assert self.cache.match(tokens).best == self.cache.key(tokens)

    @precondition(has_a_host)
    @rule()
    def acknowledge(self):
        self.cache.acknowledge()

    @invariant()
    def is_well_formed(self):
        assert not list(flaws(self.tree))

    @invariant()
    def has_just_the_allocated_slots(self):
        for tier, part in [(DEVICE, FULL), (DEVICE, MAMBA), (HOST, FULL), (HOST, SWA), (HOST, MAMBA)]:
            assert self.cache.on(tier, part) == self.cache.out[tier, part]

    @invariant()
    def keeps_what_is_locked(self):
        for _, read in self.readers:
            assert all(slot in self.cache.on(tier, part) for tier, part, slot in read)

    def teardown(self):
        """With no lock left, eviction empties every tier."""
        if hasattr(self, "cache"):
            self.cache.acknowledge()
            for unlock, _ in self.readers:
                self.cache.step(unlock)
            while self.cache.evict_one(FULL):
                pass
            self.cache.step(on.EvictHost(FULL, 1 << 20))
            assert [*self.tree.nodes(), *self.tree.holds, *set().union(*self.cache.out.values())] == []


def explore(write_policy, **options):
    quick = settings(derandomize=True, deadline=None, max_examples=60, stateful_step_count=30, **options)
    run_state_machine_as_test(lambda: Spec(write_policy), settings=quick)


@pytest.mark.parametrize("write_policy", [None, "write_through", "write_through_selective", "write_back"])
def test_properties_hold(write_policy):
    explore(write_policy)


@pytest.mark.parametrize(
    ("owner", "name", "fault"),
    [
        (Tree, "held", lambda *_: set()),
        (Tree, "remove", lambda tree, node, freed: tree.by_name.pop(node.name)),
        (eviction, "_needs_backup", lambda *_: False),
    ],
    ids=["locks hold nothing", "a deleted node keeps its slots", "write-back drops a window"],
)
def test_properties_catch_a_faulty_rule(monkeypatch, owner, name, fault):
    monkeypatch.setattr(owner, name, fault)
    with pytest.raises((AssertionError, Illegal)):
        explore("write_back", phases=[Phase.generate], report_multiple_bugs=False)
