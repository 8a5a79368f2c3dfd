"""SGLang's gate, run on a symbolic layout, and its builder, run on real ones."""

from __future__ import annotations

import inspect
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any
from unittest.mock import patch

from sglang.srt.mem_cache import kv_cache_builder
from sglang.srt.mem_cache.hicache_storage import PoolName
from sglang.srt.runtime_context import get_context, get_parallel

from radixspec.differential.adapter.directed.build import TYPES
from radixspec.invariants.proofs.symbols import Outputs, Variables
from radixspec.models.launch.layouts import Layout, is_coherent
from radixspec.models.state import SWA

from . import servers
from .bare import plant
from .spans import lift_core

# Attributes that only tell which kind of pool this is, which the model knows.
_KIND_OF_ALLOCATOR = ("swa_req_ring", "has_window_pool", "alloc_extend_swa_tail")
_KIND_OF_POOL = ("request_window", "needs_paged_swa_allocator", "swa_req_ring_size", "swa_kv_pool")
_DEEPSEEK_V4_PAGE = 256


def _watched(real: Any, label: str, known: dict[str, Any], kinds: tuple[str, ...], unknown: set[str]) -> Any:
    """`real`, with the `known` attributes replaced. Reading one that the model lacks is noted in `unknown`."""

    class Watched:
        def __getattribute__(self, name: str) -> Any:
            if name in known:
                return known[name]
            if name not in (*kinds, "__class__"):
                unknown.add(f"{label}.{name}")
            return getattr(real, name)

    return Watched()


@contextmanager
def _settings_watched(given: Any, unknown: set[str]) -> Iterator[None]:
    known = {
        "disaggregation_mode": given.role,
        "disaggregation_decode_enable_radix_cache": bool(given.decode_radix),
        "enable_hierarchical_cache": bool(given.hicache),
        "hicache_host_memory_mode": "buffer_only" if given.buffer_only else "cache",
        "page_size": given.page,
    }
    context, environment = type(get_context()), type(os.environ)
    bag, variable = context.config_bag, environment.__getitem__

    def watched_bag(self: Any, name: str) -> Any:
        return _watched(bag(self, name), name, known, (), unknown)

    def watched_variable(self: Any, name: str) -> Any:
        unknown.add(f"the environment variable {name}")
        return variable(self, name)

    parallel = _watched(get_parallel(), "parallel", {}, (), unknown)
    with ExitStack() as undo:
        undo.enter_context(patch.object(context, "config_bag", watched_bag))
        undo.enter_context(patch.object(environment, "__getitem__", watched_variable))
        undo.enter_context(patch.object(kv_cache_builder, "get_parallel", lambda: parallel))
        yield


@cache
def _pools_of_kind(kind: Layout) -> servers.Pools:
    with servers.launched(kind, "python"):
        return servers.pools_of(kind)


def lift_gate(variables: Variables, unliftable: str = "") -> dict[str, Any]:
    gate = kv_cache_builder.swa_gates_tree_prefix_match
    unknown = {f"the argument {name}" for name in list(inspect.signature(gate).parameters)[2:]}

    def run(given: Any) -> Outputs:
        if not is_coherent(given):
            return {}
        flags = {name: bool(getattr(given, name)) for name in ("ring", "request_window", "draft_swa", "deepseek_v4")}
        pools = _pools_of_kind(Layout(**flags, page=_DEEPSEEK_V4_PAGE))  # type: ignore[arg-type]
        page = {"page_size": given.page}
        allocator = _watched(pools.allocator, "allocator", page, _KIND_OF_ALLOCATOR, unknown)
        pool = _watched(pools.kv, "pool", page, _KIND_OF_POOL, unknown)
        with _settings_watched(given, unknown):
            return {"gated": bool(gate(allocator, pool))}

    return lift_core(run, variables, unliftable) | {"unknown_inputs": sorted(unknown)}


def build_layout(core: str, **fields: Any) -> dict[str, Any]:
    layout = Layout(**fields)
    with servers.launched(layout, core) as server_args:
        pools = servers.pools_of(layout)
        try:
            cache = servers.build_cache(server_args, layout, pools, core)
        except (ValueError, NotImplementedError) as refusal:
            return {"built": False, "refusal": str(refusal)}
        length = 2 * layout.page
        swa_host_pool = layout.hicache and PoolName.SWA in cache.host_pool_group.entry_map
        seen: dict[str, Any] = {
            "built": True,
            "swa_component": TYPES[SWA] in cache.components,
            "swa_host_pool": swa_host_pool,
        }
        seen["gated"] = plant(cache.tree_core, [(length, "d", "", "")]) != (length, length)
        if layout.hicache and not layout.buffer_only:
            _, hit = plant(cache.tree_core, [(length, "h", "h" * swa_host_pool, "")])
            seen |= {"backed_up": length, "host_hit": hit}
        return seen
