"""Each invariant fails when its own fault is planted, whatever the other checks make of that fault."""

import errno
from random import Random
from unittest.mock import patch

import pytest
from hypothesis import Phase, settings
from hypothesis.stateful import run_state_machine_as_test
from sglang.srt.mem_cache.allocator.token import TokenToKVPoolAllocator
from sglang.srt.mem_cache.kv.alloc.band import Band
from sglang.srt.mem_cache.unified_cache.components.full import FullComponent
from sglang.srt.mem_cache.unified_cache.unified_cache_linker import UnifiedCacheLinkerWrapper
from sglang.srt.mem_cache.unified_cache.unified_tree_core import UnifiedTreeCore
from sglang.srt.mem_cache.unified_radix_cache import UnifiedRadixCache

from radixspec.differential.adapter.directed.deployment import deployed
from radixspec.differential.compare.lockstep import Watch, run_case
from radixspec.differential.errors import CannotCheck
from radixspec.differential.formats import operations as ops
from radixspec.differential.formats.case import make_case
from radixspec.differential.formats.config import Config
from radixspec.differential.generate.generator import draw_operations
from radixspec.invariants.activities import flatten
from radixspec.machine import CacheMachine
from radixspec.models.events import Call

HOST = Config(write_policy="write_through", kv_events=True)
# Rows this wide are read through torch, as on a GPU.
UNIFIED = Config(unified=True, window=3, short_window=1, head_bytes=32)
STORAGE = Config(write_policy="write_through", storage=True)


def admit(name, *tokens, finish=False):
    return ops.Admit((ops.Prompt(name, ops.Key(tokens), ends_at_prefill=finish),))


TWO_REQUESTS = (admit("a", 1, 2, 3, finish=True), admit("b", 1, 2, 4, 5), ops.Evict(full=1), ops.Finish("b"))
STORED = (ops.Arrive(ops.Prompt("a", ops.Key((1, 2, 3)))), ops.Settle(), admit("a", 1, 2, 3), ops.Settle())


def nothing(original, *args, **kwargs):
    return None


def twice(original, *args, **kwargs):
    original(*args, **kwargs)
    return original(*args, **kwargs)


def evicting_more(original, cache, params, **kwargs):
    params.num_tokens *= 9
    return original(cache, params, **kwargs)


def matching_less(original, core, key, params):
    return original(core, key[:1], params)


def reversing_slots(original, core, parent, key, value, **kwargs):
    return original(core, parent, key, value.flip(0), **kwargs)


def keeping_a_short_row(original, cache, request, *, up_to):
    return original(cache, request, up_to=up_to - 1)


def losing_the_key(original, core, key):
    return 0, core.root_node_handle(), 0


def forgetting_leaves(original, core, node):
    original(core, node)
    core.evictable_device_leaves.clear()


def failing(original, *args, **kwargs):
    raise KeyError("planted")


def binding_one_page(original, band, *args, **kwargs):
    taken, table = original(band, *args, **kwargs), band.ids.virtual_to_physical
    table[table > 0] = table.max()
    return taken


CASES = [
    ("slot-ownership", Config(), TWO_REQUESTS, TokenToKVPoolAllocator, "free", nothing),
    ("slot-ownership", Config(), TWO_REQUESTS, TokenToKVPoolAllocator, "free", twice),
    ("content", Config(), TWO_REQUESTS, UnifiedTreeCore, "_add_new_node", reversing_slots),
    ("lock-holders", Config(), TWO_REQUESTS, FullComponent, "release_component_lock", nothing),
    ("checkpoint", Config(), TWO_REQUESTS, UnifiedRadixCache, "checkpoint", keeping_a_short_row),
    ("hits-kept", Config(), TWO_REQUESTS, UnifiedTreeCore, "_match_prefix_helper", matching_less),
    ("eviction", Config(), (admit("a", 1, finish=True), admit("b", 2, finish=True), ops.Evict(full=1)),
     UnifiedRadixCache, "_evict", evicting_more),
    ("eviction", Config(), (admit("a", 1, finish=True), ops.Evict(full=1)),
     UnifiedRadixCache, "_evict_components", nothing),
    ("tree-structure", Config(), TWO_REQUESTS, UnifiedTreeCore, "match_full_device_prefix", losing_the_key),
    ("sanity-check", Config(), TWO_REQUESTS, UnifiedTreeCore, "_update_evictable_leaf_sets", forgetting_leaves),
    ("no-exception", Config(), TWO_REQUESTS, UnifiedTreeCore, "_split_node", failing),
    ("write-policy", HOST, TWO_REQUESTS, UnifiedRadixCache, "_queue_write_through_backup", nothing),
    ("transfers-drain", HOST, TWO_REQUESTS, UnifiedRadixCache, "writing_check", nothing),
    ("event-mirror", HOST, TWO_REQUESTS, UnifiedTreeCore, "finish_write_through", nothing),
    ("storage", STORAGE, STORED, UnifiedRadixCache, "write_backup_storage", nothing),
    ("linker", Config(linker="layer_wise"), TWO_REQUESTS, UnifiedCacheLinkerWrapper, "offload_nodes", nothing),
    ("staging", STORAGE, (admit("a", 1, 2),), UnifiedRadixCache, "check_prefetch_progress", lambda *_: True),
    ("sanity-check", UNIFIED, TWO_REQUESTS, Band, "acquire", binding_one_page),
    ("rank-agreement", Config(write_policy="write_through", ranks=2),
     (admit("a", 1, 2), ops.Land(rank=0), ops.Poll()), UnifiedRadixCache, "_all_reduce", nothing),
]  # fmt: skip


def planted(owner, method, fault):
    original = getattr(owner, method)
    return patch.object(owner, method, lambda *args, **kwargs: fault(original, *args, **kwargs))


@pytest.mark.parametrize(
    ("check", "config", "operations", "owner", "method", "fault"), CASES, ids=[f"{c[0]}-{c[4]}" for c in CASES]
)
def test_invariant_catches_its_fault(check, config, operations, owner, method, fault):
    case = make_case(config, *operations)
    assert run_case(case, Watch(["python"])).failures == []
    with planted(owner, method, fault):
        failures = run_case(case, Watch(["python"])).failures
    kind = "spec" if fault in (evicting_more, keeping_a_short_row) else "contract"
    assert (kind, check) in [(failure.violation.kind, failure.violation.check) for failure in failures]


@pytest.mark.parametrize("error", [MemoryError(), OSError(errno.EMFILE, "Too many open files")])
def test_a_limit_of_the_machine_is_not_blamed_on_sglang(error):
    with patch.object(UnifiedTreeCore, "_split_node", side_effect=error), pytest.raises(CannotCheck, match="machine"):
        run_case(make_case(Config(), *TWO_REQUESTS), Watch(["python"]))


@pytest.mark.parametrize("core", ["python", "rust"])
@pytest.mark.parametrize("seed", range(4))
def test_reading_the_state_changes_nothing(core, seed):
    """A run that is read after every operation makes the same calls as one that is read at the end."""
    config = Config(window=2, mamba="no_buffer", write_policy="write_back", host_ratio=0.6, kv_events=True)
    operations = draw_operations(Random(seed), config, 40)

    def run(is_watched):
        with deployed(config, "cpu") as start:
            deployment, seen = start(core), []
            for operation in operations:
                deployment.step(operation)
                seen += deployment.observe() if is_watched else []
            seen += deployment.observe()
        return [call for each in seen for call in flatten(each.calls) if isinstance(call, Call)], seen[
            -1
        ].snapshot.nodes

    assert run(is_watched=True) == run(is_watched=False)


QUICK = settings(CacheMachine.TestCase.settings, derandomize=True, max_examples=12, stateful_step_count=20)
TestCacheMachine = CacheMachine.TestCase
TestCacheMachine.settings = QUICK


def test_state_machine_reports_a_fault_with_its_case():
    with planted(FullComponent, "release_component_lock", nothing), pytest.raises(AssertionError, match="replay"):
        run_state_machine_as_test(
            CacheMachine, settings=settings(QUICK, phases=[Phase.generate], report_multiple_bugs=False)
        )
