"""The spec on its own: worked examples of its rules, and properties that hold for any workload."""

import ast
import itertools
import sys
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from radixspec import models
from radixspec.models.state import DEVICE, FULL, HOST, MAMBA, SWA, Settings, Tree, key_of
from radixspec.models.tiers import backup, host_eviction
from radixspec.models.tree import eviction, locks, sessions
from radixspec.models.tree.insert import Insert, insert
from radixspec.models.tree.match import match


class Cache:
    """The spec with a counter for an allocator. SWA slot n + 1000 belongs to Full slot n."""

    def __init__(self, **options):
        self.tree = Tree(Settings(**options))
        self.slots = itertools.count(1)

    def key(self, tokens, salt=None):
        return key_of(tokens, (None, salt), self.tree.settings.page, bigram=False)

    def put(self, tokens, salt=None, **fields):
        key = self.key(tokens, salt)
        full = tuple(itertools.islice(self.slots, len(key.units)))
        state = (next(self.slots),) if self.tree.settings.state_grid else ()
        return insert(self.tree, Insert(key, full, tuple(slot + 1000 for slot in full), state, **fields))

    def hit(self, tokens, salt=None):
        return match(self.tree, self.key(tokens, salt)).best.end

    def evict_one(self, component):
        step = eviction.next_victim(self.tree, eviction.Walk(component, 1), 0)
        return eviction.evict_leaf(self.tree, step.leaf) if step.leaf else step.freed


def test_match_is_page_aligned_and_keeps_namespaces_apart():
    cache = Cache(page=2)
    cache.put([1, 2, 3, 4, 5])
    assert [cache.hit([1, 2, 3, 4, 5]), cache.hit([1, 2, 3, 9]), cache.hit([1, 2], salt="s")] == [4, 2, 0]


@pytest.mark.parametrize(("gated", "hit"), [(True, 0), (False, 4)])
def test_gate_refuses_a_match_without_its_window(gated, hit):
    cache = Cache(window=2, gated=gated)
    cache.put([1, 2, 3, 4], floor=4)
    assert cache.hit([1, 2, 3, 4]) == hit


def test_a_session_goes_last_until_it_closes():
    cache = Cache()
    sessions.join(cache.tree, "request", "session")
    sessions.claim(cache.tree, "request", cache.put([1]).node)
    cache.put([2])
    cache.put([3])
    assert cache.evict_one(FULL).device == {FULL: [2]}
    sessions.close(cache.tree, "session")
    assert cache.evict_one(FULL).device == {FULL: [1]}


def test_a_claim_moves_up_when_its_node_goes():
    cache = Cache()
    parent = cache.put([1]).node
    sessions.join(cache.tree, "request", "session")
    sessions.claim(cache.tree, "request", cache.put([1, 2]).node)
    cache.evict_one(FULL)
    assert [claim.anchor for claim in cache.tree.claims] == [parent]


def test_joint_order_takes_an_old_window_before_a_newer_leaf():
    cache = Cache(window=1, policy="joint_lru", unified=True)
    inner = cache.put([1, 2, 3, 4]).node.parent
    cache.hit([1, 2, 3, 4])
    assert eviction.next_joint_victim(cache.tree) == (SWA, inner)


def test_duplicates_split_at_the_floor():
    cache = Cache(window=4)
    cache.put([1, 2, 3, 4])
    done = cache.put([1, 2, 3, 4], shared=1, floor=3)
    assert (done.free_full_only, done.free_both) == ([6, 7], [8])


@pytest.mark.parametrize(("locked", "kept", "freed"), [(False, (3, 4), [1, 2]), (True, (1, 2), [3, 4])])
def test_revival_keeps_locked_full_slots(locked, kept, freed):
    cache = Cache(window=2)
    node = cache.put([1, 2], floor=2).node
    if locked:
        locks.lock(cache.tree, node)
    done = cache.put([1, 2])
    assert (node.device, done.free_full_only) == ({FULL: kept, SWA: (1003, 1004)}, freed)


def test_window_lock_survives_a_split_and_holds_one_window():
    cache = Cache(window=2)
    locks.lock(cache.tree, cache.put([1, 2, 3, 4, 5]).node)
    cache.hit([1, 2, 3, 4])
    assert sorted(node.end for node in cache.tree.held(DEVICE, SWA)) == [4, 5]


@pytest.mark.parametrize(("policy", "survivor"), [("lru", 1), ("mru", 2), ("fifo", 2), ("filo", 1)])
def test_policy_picks_the_victim(policy, survivor):
    cache = Cache(policy=policy)
    cache.put([1])
    cache.put([2])
    cache.hit([1])
    cache.evict_one(FULL)
    assert [node.units for node in cache.tree.nodes()] == [(survivor,)]


def test_inner_window_takes_its_state_with_it():
    cache = Cache(window=1, state_grid=1)
    inner = cache.put([1]).node
    cache.put([1, 2], shared=1)
    assert cache.evict_one(SWA).device.keys() == {SWA, MAMBA}
    assert inner.device.keys() == {FULL}


def test_write_back_reclaims_duplicates_before_only_copies():
    cache = Cache(write_policy="write_back")
    both, host_only = cache.put([1]).node, cache.put([2]).node
    for slot, node in enumerate([host_only, both]):
        backup.commit_backup(cache.tree, backup.backup_plan(cache.tree, node), {FULL: (slot,)})
    eviction.demote(cache.tree, host_only)
    assert host_eviction.evict_host(cache.tree, FULL, 1).host == {FULL: [1]}
    assert match(cache.tree, cache.key([2])).host_hit == 1
    assert not both.slots(HOST)


@settings(derandomize=True, max_examples=60, deadline=None)
@given(
    window=st.none() | st.integers(1, 4),
    texts=st.lists(st.tuples(st.lists(st.integers(1, 2), min_size=1, max_size=6), st.integers(0, 6)), max_size=8),
)
def test_every_full_slot_is_freed_exactly_once(window, texts):
    cache, freed = Cache(window=window), []
    for tokens, floor in texts:
        done = cache.put(tokens, floor=floor if window else 0)
        freed += done.free_full_only + done.free_both
    while step := cache.evict_one(FULL).device:
        freed += step[FULL]
    assert sorted(freed) == list(range(1, next(cache.slots)))


def test_half_a_million_tokens():
    cache = Cache(window=4096, state_grid=1)
    chains = [[chain, *range(100_000 - 1)] for chain in range(5)]
    for chain in chains:
        for end in range(20_000, 100_001, 20_000):
            cache.put(chain[:end], shared=end - 20_000)
    assert [cache.hit(chain[:50_000]) for chain in chains] == [40_000] * 5


def test_spec_imports_only_the_standard_library():
    for path in Path(models.__file__).parent.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                assert {alias.name.split(".")[0] for alias in node.names} <= sys.stdlib_module_names, path
            elif isinstance(node, ast.ImportFrom) and not node.level:
                assert node.module.split(".")[0] in sys.stdlib_module_names or "models" in node.module, path
