"""The canonical state, read through the cores' public methods only."""

from __future__ import annotations

import contextlib
import io
import os
import re
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import torch
from sglang.srt.disaggregation import kv_events
from sglang.srt.mem_cache.unified_cache.components import CacheTransferPhase
from sglang.srt.mem_cache.unified_cache.unified_tree_core import UnifiedTreeCore

from radixspec.differential.adapter import release
from radixspec.differential.adapter.directed import unified
from radixspec.differential.adapter.recorder import slots_of
from radixspec.differential.adapter.stack import Stack
from radixspec.differential.adapter.theirs import Allocator, Core, Kind, Receipt, RequestKv
from radixspec.differential.errors import CannotCheck
from radixspec.invariants.observation import CHECKPOINTS, KvEvent, LockView, NodeView, Pool, PoolView, RequestView
from radixspec.models.state import DEVICE, FULL, HOST, MAMBA, SWA, Prefix, Slots

from . import memory
from .names import Names, key_for

_NODE_LINE = re.compile(r"^ *\[(\d+)\] (\d+) full_lock=(-?\d+)", re.MULTILINE)
MOST_NODES_CONFIRMED = 32  # at one look, since each costs a walk from the root


@cache
def _capture_file(process: int) -> int:
    return os.memfd_create("core-output")


def printed_by(action: Callable[[], object]) -> str:
    """The Python core prints through sys.stdout, and the Rust core to descriptor 1."""
    file, original = _capture_file(os.getpid()), os.dup(1)
    os.lseek(file, 0, os.SEEK_SET)
    os.dup2(file, 1)
    try:
        with contextlib.redirect_stdout(io.StringIO()) as text:
            action()
    finally:
        os.dup2(original, 1)
        os.close(original)
    return text.getvalue() + os.pread(file, os.lseek(file, 0, os.SEEK_CUR), 0).decode()


def read_tree(stack: Stack, name: Names) -> dict[Prefix, NodeView]:
    core = stack.cache.tree_core
    listed = _NODE_LINE.findall(printed_by(core.pretty_print))
    if not listed:
        raise CannotCheck(
            "the core's pretty_print() no longer lists nodes as '[id] length full_lock=N'. "
            "Teach differential/adapter/record/snapshot.py its new form."
        )
    kinds = list(stack.kinds.items())
    nodes = {}
    for node_id, length, locks in (map(int, line) for line in listed):
        if not length:
            continue
        slots: dict[Pool, Slots] = {}
        for component, kind in kinds:
            if (value := core.get_component_device_value(node_id, kind)) is not None:
                # A unified window's value is where its bytes lay when it was set, and compaction moves them.
                is_stale = stack.config.unified and component in stack.sub_pools
                slots[DEVICE, component] = slots.get((DEVICE, FULL), ())[: len(value)] if is_stale else slots_of(value)
        if stack.config.write_policy:
            slots |= _host_slots(core, node_id, kinds)
        nodes[name(node_id)] = NodeView(length, slots, locks)
    return nodes


def _host_slots(core: Core, node_id: int, kinds: list[tuple[str, Kind]]) -> dict[Pool, Slots]:
    slots = {}
    if core.is_backuped(node_id):
        slots[HOST, FULL] = slots_of(core.build_storage_backup_spec(node_id, False).host_value)
    for component, kind in kinds[1:]:
        if isinstance(core, UnifiedTreeCore):
            if own := slots_of(core.node_by_id(node_id).component_data[kind].host_value):
                slots[HOST, component] = own
        elif transfers := core.build_hicache_transfers(kind, node_id, CacheTransferPhase.BACKUP_STORAGE):
            slots[HOST, component] = slots_of(transfers[0].host_indices)
    return slots


def misplaced(stack: Stack, name: Names, nodes: list[Prefix]) -> list[Prefix]:
    """Names are inferred from keys, so each is confirmed by the core's read-only match."""
    if not release.matches_read_only:
        return []
    nodes = nodes[:: -1 - len(nodes) // MOST_NODES_CONFIRMED]
    reached = (stack.cache.tree_core.match_full_device_prefix(key_for(prefix)) for prefix in nodes)
    return [
        prefix
        for prefix, (length, node_id, pinned) in zip(nodes, reached, strict=True)
        if (length, pinned, name(node_id)) != (len(prefix.units), len(prefix.units), prefix)
    ]


def read_sizes(stack: Stack) -> dict[str, tuple[int, int]]:
    """As admission asks for them."""
    cache = stack.cache
    sizes = {FULL: (cache.full_evictable_size(), cache.full_protected_size())}
    for window, sub_pool in stack.sub_pools.items():
        sizes[window] = (cache.window_evictable_size(sub_pool), cache.window_protected_size(sub_pool))
    if stack.config.mamba:
        sizes[MAMBA] = (cache.mamba_evictable_size(), cache.mamba_protected_size())
    return sizes


def read_tallies(stack: Stack) -> dict[str, object]:
    """The summaries that the scheduler's leak checks and the KV canary ask for."""
    core = stack.cache.tree_core

    def walked(unlocked_only: bool, with_swa_only: bool) -> list[tuple[int, int]]:
        walk = core.walk_for_kv_canary(unlocked_only, with_swa_only)
        return sorted(zip(walk.slot_indices.tolist(), walk.positions.tolist(), strict=True))

    ring = {"swa_available_size of a ring": stack.allocator.swa_available_size()} if stack.config.ring else {}
    return ring | {
        "total_size": tuple(core.total_size()),
        "all_values_flatten": sorted(core.all_values_flatten().tolist()),
        "all_mamba_values_flatten": sorted(core.all_mamba_values_flatten().tolist()) if stack.config.mamba else [],
        "walk_for_kv_canary of unlocked nodes": walked(True, False),
        "walk_for_kv_canary of nodes with SWA": walked(False, True),
    }


class Holder(NamedTuple):
    """A request, or a streaming session between its turns."""

    kv: RequestKv
    lock: Receipt


def read_request(stack: Stack, kv: RequestKv) -> RequestView:
    row = stack.rows.req_to_token[kv.req_pool_idx, : kv.kv_allocated_len] if kv.holds_kv else None
    states: tuple[int, ...] = (int(kv.mamba_pool_idx),) if kv.holds_mamba else ()
    states += tuple(slot for slot in slots_of(kv.mamba_ping_pong_track_buffer) if slot >= 0)
    floors = {SWA: release.window_floor(kv)}
    if stack.config.unified:
        floors = {window: int(kv.get_evicted_seqlen(sub_pool)) for window, sub_pool in stack.sub_pools.items()}
    return RequestView(slots_of(row), kv.cache_protected_len if kv.holds_kv else 0, floors, states)


def lock_view(
    stack: Stack, name: Names, holder: str, node: int, receipt: Receipt, tier: str, released: bool = False
) -> LockView:
    return LockView(holder, name(node), tier, frozenset(release.components_held(stack, receipt, tier, released)))


def transfer_locks(stack: Stack, name: Names) -> list[LockView]:
    cache = stack.cache
    # With host-only states, several loads can share an anchor.
    loads = [it for some in cache.ongoing_load_back.values() for it in (some if isinstance(some, list) else [some])]
    receipts: list[tuple[str, int, Receipt, str]] = [
        *(("a backup", node, receipt, DEVICE) for node, receipt in cache.queued_backups.items()),
        *(("a backup", it.node_id, it.lock_params, DEVICE) for it in cache.ongoing_write_through.values()),
        *(("a load-back", it.node_id, it.lock_params, DEVICE) for it in loads),
        *(("a load-back", it.node_id, it.host_lock_params, HOST) for it in loads),
        *(("a storage write", node, receipt, HOST) for node, receipt in cache.ongoing_backup.values()),
        *(("a prefetch", it.anchor_node_id, it.anchor_lock_params, HOST) for it in cache.ongoing_prefetch.values()),
    ]
    if stack.config.linker:
        receipts += [("a backup", it.lock_node_id, it.lock_params, DEVICE) for it in cache.linker.pending_offloads]
        receipts += [
            ("a prefetch", it.anchor_node_id, it.anchor_lock, DEVICE) for it in cache.linker.prefetches.values()
        ]
    pins = []
    if (pipeline := cache.buffer_pipeline) and release.shows_staging_locks:
        writes = pipeline.ongoing_write_through.values()
        receipts += [("a staged write", it.intent.snapshot.node_id, it.lock_params, DEVICE) for it in writes]
        anchors = (name(pin.node_id) for pin in pipeline.anchor_locks.values())
        pins = [LockView("a prefetch", anchor, DEVICE, frozenset([FULL])) for anchor in anchors]
    return pins + [lock_view(stack, name, *entry) for entry in receipts if entry[2] is not None]


def device_allocators(stack: Stack) -> dict[str, Allocator]:
    """None in a unified pool, where no component has room of its own."""
    allocator = stack.allocator
    if stack.config.unified:
        return {}
    allocators = {FULL: allocator.full_attn_allocator if stack.config.window else allocator}
    if stack.config.window and not stack.config.ring:
        allocators[SWA] = allocator.swa_attn_allocator
    if stack.config.mamba:
        allocators[MAMBA] = allocator.state_slots
    return allocators


def free_tokens(stack: Stack) -> dict[str, int]:
    return {name: it.available_size() for name, it in device_allocators(stack).items() if name != MAMBA}


def states_within_reach(stack: Stack) -> int | None:
    if not stack.config.mamba:
        return None
    slots = stack.checkpoints or stack.allocator.state_slots
    free = slots.schedulable_available_size() if stack.config.unified else slots.available_size()
    return int(free + stack.cache.mamba_evictable_size())


def free_pages(stack: Stack, pool: Pool) -> tuple[int, range, list[int], int]:
    """The pool's page size, its pages, those on its free list, and the room that it reports."""
    config, (tier, component) = stack.config, pool
    page = 1 if component == MAMBA else config.page
    if tier == HOST:
        host = stack.cache.host_pool_group.get_pool(memory.HOST_POOL_NAMES[component])
        slots = torch.cat([host.free_slots, *host.release_slots]).tolist()
        pages = [slot // page for slot in slots if slot % page == 0]
        return page, range(getattr(host, "logical_size", host.size) // page), pages, host.available_size()
    if pool == CHECKPOINTS:
        slots = stack.checkpoints.allocator
        return 1, range(1, slots.size + 1), slots.free_slots.tolist(), slots.available_size()
    if config.unified:
        virtual, unused = unified.free_pages(stack, component)
        return page, virtual, unused, len(unused) * page
    allocator = device_allocators(stack)[component]
    count = {FULL: config.full_pages, SWA: config.swa_pages, MAMBA: config.states}[component]
    free = allocator.free_slots if component == MAMBA else allocator.get_all_free_pages()
    return page, range(1, count + 1), free.tolist(), allocator.available_size()


def read_mappings(stack: Stack) -> dict[str, list[int]]:
    if stack.config.unified:
        return {window: unified.mapping(stack, window) for window in stack.sub_pools}
    has_mapping = stack.config.window and not stack.config.ring
    return {SWA: stack.allocator.full_to_swa_index_mapping[:-1].tolist()} if has_mapping else {}


def read_pools(stack: Stack, lanes: dict[Pool, memory.Lanes], arriving: dict[Pool, set[int]]) -> dict[Pool, PoolView]:
    views = {}
    # The device goes first: fetching its result is what makes the fenced copies to the host complete.
    for tier in dict.fromkeys(tier for tier, _ in lanes):
        pools = [pool for pool in lanes if pool[0] == tier]
        for pool, content in zip(pools, memory.read([lanes[pool].decode() for pool in pools]), strict=True):
            own, targets = lanes[pool], frozenset(arriving.get(pool, ()))
            views[pool] = PoolView(*free_pages(stack, pool), own.grain, own.phase, own.names, content, targets)
    return views


def take_events(stack: Stack) -> list[KvEvent]:
    """One entry per page, since the cores batch them differently."""
    pages = []
    for event in type(stack.cache).take_events(stack.cache):
        if isinstance(event, kv_events.AllBlocksCleared):
            pages.append(KvEvent("cleared"))
            continue
        tier = DEVICE if event.medium == kv_events.StorageMedium.GPU else HOST
        if isinstance(event, kv_events.BlockRemoved):
            pages += [KvEvent("removed", tier, block) for block in event.block_hashes]
            continue
        units = [unit if isinstance(unit, int) else tuple(unit) for unit in event.token_ids]
        parents = [event.parent_block_hash, *event.block_hashes]
        for index, block in enumerate(event.block_hashes):
            page = tuple(units[index * event.block_size : (index + 1) * event.block_size])
            pages.append(KvEvent("stored", tier, block, parents[index], page, event.cache_salt))
    return pages
