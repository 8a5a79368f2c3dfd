"""The spec on its own: worked examples of its rules."""

import doctest
from dataclasses import replace

import pytest
from controller import Controller

from radixspec.models import events as on
from radixspec.models import step
from radixspec.models.deviations import Deviation
from radixspec.models.state import DEVICE, FULL, HOST, MAMBA, SHORT_SWA, SWA, Hold, Illegal
from radixspec.models.well_formed import flaws, well_formed


def claim(cache, node):
    cache.step(on.JoinSession("request", "session"))
    cache.step(on.MemberFinished("request", node))


def test_the_example_in_the_module_runs():
    assert doctest.testmod(step) == (0, 5)


def test_match_is_page_aligned_and_keeps_namespaces_apart():
    cache = Controller(page=2)
    cache.put([1, 2, 3, 4, 5])
    assert [cache.hit([1, 2, 3, 4, 5]), cache.hit([1, 2, 3, 9]), cache.hit([1, 2], salt="s")] == [4, 2, 0]


@pytest.mark.parametrize(("gated", "hit"), [(True, 0), (False, 4)])
def test_gate_refuses_a_match_without_its_window(gated, hit):
    cache = Controller(window=2, gated=gated)
    cache.put([1, 2, 3, 4], floor=4)
    assert cache.hit([1, 2, 3, 4]) == hit


@pytest.mark.parametrize(("deviations", "hit"), [((), 4), ((Deviation.SHORT_RUN_IS_REFUSED,), 3)])
def test_without_the_gate_more_swa_gives_no_shorter_hit_unless_the_deviation_is_on(deviations, hit):
    cache = Controller(window=2, gated=False, deviations=frozenset(deviations))
    cache.put([1, 2, 3, 4], floor=3)
    assert cache.hit([1, 2, 3, 4]) == hit


def test_a_match_needs_both_windows():
    cache = Controller(window=3, short_window=1, unified=True)
    cache.put([1, 2, 3, 4], short_floor=3)
    assert [cache.hit([1, 2, 3, 4]), cache.hit([1, 2, 3])] == [4, 0]
    cache.put([1, 2, 3], short_floor=2)
    assert cache.hit([1, 2, 3]) == 3
    assert sorted(node.end for node in cache.tree.nodes() if SHORT_SWA in node.device) == [3, 4]


def test_a_session_goes_last_until_it_closes():
    cache = Controller()
    claim(cache, cache.put([1]).node)
    second = cache.tree.node(cache.put([2]).node).device[FULL]
    cache.put([3])
    assert cache.evict_one(FULL) == {FULL: [*second]}
    cache.step(on.CloseSession("session"))
    assert cache.evict_one(FULL) == {FULL: [1]}


def test_a_claim_moves_up_when_its_node_goes():
    cache = Controller()
    parent = cache.put([1]).node
    claim(cache, cache.put([1, 2]).node)
    cache.evict_one(FULL)
    assert [each.anchor.name for each in cache.tree.claims] == [parent]


def test_joint_order_takes_an_old_window_before_a_newer_leaf():
    cache = Controller(window=1, policy="joint_lru", unified=True)
    cache.put([1, 2, 3, 4])
    cache.hit([1, 2, 3, 4])
    assert cache.step(on.NextJointVictim()) == on.JointVictim(SWA, cache.key([1, 2, 3]))


def test_duplicates_split_at_the_floor():
    cache = Controller(window=4)
    cache.put([1, 2, 3, 4])
    done = cache.put([1, 2, 3, 4], shared=1, floor=3)
    assert (done.free_full_only, done.free_both) == ([6, 7], [8])


@pytest.mark.parametrize(("locked", "kept", "freed"), [(False, (3, 4), [1, 2]), (True, (1, 2), [3, 4])])
def test_revival_keeps_locked_full_slots(locked, kept, freed):
    cache = Controller(window=2)
    node = cache.put([1, 2], floor=2).node
    if locked:
        cache.step(on.Pin(node))
    done = cache.put([1, 2])
    assert (cache.tree.node(node).device, done.free_full_only) == ({FULL: kept, SWA: (1003, 1004)}, freed)


def test_window_lock_survives_a_split_and_holds_one_window():
    cache = Controller(window=2)
    cache.lock(cache.put([1, 2, 3, 4, 5]).node)
    cache.hit([1, 2, 3, 4])
    assert sorted(node.end for node in cache.tree.held(DEVICE, SWA)) == [4, 5]


@pytest.mark.parametrize(("policy", "survivor"), [("lru", 1), ("mru", 2), ("fifo", 2), ("filo", 1)])
def test_policy_picks_the_victim(policy, survivor):
    cache = Controller(policy=policy)
    cache.put([1])
    cache.put([2])
    cache.hit([1])
    cache.evict_one(FULL)
    assert [node.units for node in cache.tree.nodes()] == [(survivor,)]


def test_inner_window_takes_its_state_with_it():
    cache = Controller(window=1, state_grid=1)
    inner = cache.put([1]).node
    cache.put([1, 2], shared=1)
    assert cache.evict_one(SWA).keys() == {SWA, MAMBA}
    assert cache.tree.node(inner).device.keys() == {FULL}


def test_write_back_reclaims_duplicates_before_only_copies():
    cache = Controller(write_policy="write_back")
    cache.put([2])
    cache.evict_one(FULL)
    cache.back_up(both := cache.put([1]).node)
    duplicate = cache.tree.node(both).host[FULL]
    assert cache.step(on.EvictHost(FULL, 1)).freed_on_host == {FULL: [*duplicate]}
    assert cache.match([2]).host_hit == 1


def test_an_event_that_the_state_does_not_allow_is_refused():
    cache = Controller()
    unlock = cache.lock(cache.put([1]).node)
    cache.step(unlock)
    for event in (unlock, replace(unlock, receipt=None), on.Pin(cache.key([2])), on.Demote(cache.key([1]))):
        with pytest.raises(Illegal):
            cache.step(event)


FLAWS = {
    "not those below the root": lambda tree, upper, lower: upper.children.clear(),
    "two owners": lambda tree, upper, lower: lower.device.update({FULL: upper.device[FULL]}),
    "node that is gone": lambda tree, upper, lower: tree.holds.append(Hold(replace(lower), DEVICE, FULL, 0)),
    "whole number of pages": lambda tree, upper, lower: setattr(lower, "units", (3,)),
    "not its path": lambda tree, upper, lower: setattr(lower, "end", 6),
    "without its Full KV": lambda tree, upper, lower: lower.device.pop(FULL),
    "wrong number of slots": lambda tree, upper, lower: lower.device.update({SWA: (99,)}),
    "on the host while its parent is not": lambda tree, upper, lower: lower.slots(HOST).update({FULL: (8, 9)}),
    "no place in the eviction order": lambda tree, upper, lower: lower.device_used.clear(),
}


@pytest.mark.parametrize("flaw", FLAWS)
def test_well_formed_sees_each_flaw(flaw):
    cache = Controller(page=2, window=2)
    lower = cache.tree.node(cache.put([1, 2, 3, 4]).node)
    assert well_formed(cache.tree)
    FLAWS[flaw](cache.tree, lower.parent, lower)
    assert not well_formed(cache.tree)
    assert any(flaw in found for found in flaws(cache.tree))


def test_half_a_million_tokens():
    cache = Controller(window=4096, state_grid=1)
    chains = [[chain, *range(100_000 - 1)] for chain in range(5)]
    for chain in chains:
        for end in range(20_000, 100_001, 20_000):
            cache.put(chain[:end], shared=end - 20_000)
    assert [cache.hit(chain[:50_000]) for chain in chains] == [40_000] * 5
