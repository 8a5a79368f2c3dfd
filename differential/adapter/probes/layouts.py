"""SGLang's gate, run on a symbolic layout, and its builder, run on real ones."""

from __future__ import annotations

import inspect
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from unittest.mock import patch

from sglang.srt.mem_cache import kv_cache_builder
from sglang.srt.mem_cache.hicache_storage import PoolName
from sglang.srt.runtime_context import get_context, get_parallel

from radixspec.differential.adapter.directed.pools import Pools
from radixspec.differential.adapter.stack import TYPES
from radixspec.invariants.proofs.evidence import Inputs
from radixspec.invariants.proofs.symbols import Value
from radixspec.models.launch.layouts import Layout
from radixspec.models.state import SWA

from . import servers
from .bare import plant

# Attributes that only tell which kind of pool this is, which the model knows.
_KIND_OF_ALLOCATOR = ("swa_req_ring", "has_window_pool", "alloc_extend_swa_tail")
_KIND_OF_POOL = ("request_window", "needs_paged_swa_allocator", "swa_req_ring_size", "swa_kv_pool")
_DEEPSEEK_V4_PAGE = 256


def _watched(real: object, label: str, known: Inputs, kinds: tuple[str, ...], unknown: set[str]) -> object:
    """`real`, with the `known` attributes replaced. Reading one that the model lacks is noted in `unknown`."""

    class Watched:
        def __getattribute__(self, name: str) -> object:
            if name in known:
                return known[name]
            if name not in (*kinds, "__class__"):
                unknown.add(f"{label}.{name}")
            return getattr(real, name)

    return Watched()


@contextmanager
def _settings_watched(given: Layout, unknown: set[str]) -> Iterator[None]:
    known = {
        "disaggregation_mode": given.role,
        "disaggregation_decode_enable_radix_cache": given.decode_radix,
        "enable_hierarchical_cache": given.hicache,
        "hicache_host_memory_mode": "buffer_only" if given.buffer_only else "cache",
        "page_size": given.page,
    }
    context, environment = type(get_context()), type(os.environ)
    bag, variable = context.config_bag, environment.__getitem__

    def watched_bag(self: object, name: str) -> object:
        return _watched(bag(self, name), name, known, (), unknown)

    def watched_variable(self: os._Environ[str], name: str) -> object:
        unknown.add(f"the environment variable {name}")
        return variable(self, name)

    parallel = _watched(get_parallel(), "parallel", {}, (), unknown)
    with ExitStack() as undo:
        undo.enter_context(patch.object(context, "config_bag", watched_bag))
        undo.enter_context(patch.object(environment, "__getitem__", watched_variable))
        undo.enter_context(patch.object(kv_cache_builder, "get_parallel", lambda: parallel))
        yield


@cache
def _pools_of_kind(kind: Layout) -> Pools:
    with servers.launched(kind, "python"):
        return servers.pools_of(kind)


def gate(**fields: Value) -> Inputs:
    given, its_gate = Layout(**fields), kv_cache_builder.swa_gates_tree_prefix_match
    kind = Layout(False, given.ring, given.request_window, given.draft_swa, given.deepseek_v4, page=_DEEPSEEK_V4_PAGE)
    pools, page = _pools_of_kind(kind), {"page_size": given.page}
    unknown = {f"the argument {name}" for name in list(inspect.signature(its_gate).parameters)[2:]}
    allocator = _watched(pools.allocator, "allocator", page, _KIND_OF_ALLOCATOR, unknown)
    pool = _watched(pools.kv, "pool", page, _KIND_OF_POOL, unknown)
    with _settings_watched(given, unknown):
        return {"gated": bool(its_gate(allocator, pool)), "unknown_inputs": sorted(unknown)}


def build_layout(core: str, **fields: Value) -> Inputs:
    layout = Layout(**fields)
    with servers.launched(layout, core) as server_args:
        pools = servers.pools_of(layout)
        try:
            cache = servers.build_cache(server_args, layout, servers.config_of(layout), pools, core)
        except (ValueError, NotImplementedError) as refusal:
            return {"built": False, "refusal": str(refusal)}
        length = 2 * layout.page
        swa_host_pool = layout.hicache and PoolName.SWA in cache.host_pool_group.entry_map
        seen: Inputs = {
            "built": True,
            "swa_component": TYPES[SWA] in cache.components,
            "swa_host_pool": swa_host_pool,
        }
        seen["gated"] = plant(cache.tree_core, [(length, "d", "", "")]) != (length, length)
        if layout.hicache and not layout.buffer_only:
            _, hit = plant(cache.tree_core, [(length, "h", "h" * swa_host_pool, "")])
            seen |= {"backed_up": length, "host_hit": hit}
        return seen
