"""A tree core without its controller, filled through its public calls. Slot numbers mean nothing to it."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache

import torch
from sglang.srt.mem_cache.base_prefix_cache import InsertParams, MatchPrefixParams
from sglang.srt.mem_cache.hicache_storage import PoolTransfer
from sglang.srt.mem_cache.radix_cache import RadixKey

from radixspec.differential.adapter.directed.build import build
from radixspec.differential.adapter.directed.launch import configured
from radixspec.differential.adapter.record.memory import HOST_POOL_NAMES
from radixspec.differential.adapter.record.names import radix_key
from radixspec.differential.adapter.stack import TYPES, Stack
from radixspec.differential.adapter.theirs import Action, Core
from radixspec.differential.formats.config import RING_COMPRESSION, Config
from radixspec.models.state import MAMBA, SWA

from .apart import lasting

# A node's length, and where its Full KV, its SWA and its state are: "d" on the device, "h" on the host.
PathNode = tuple[int, str, str, str]


@cache
def stack_for(
    core: str, window: int | None, mamba: bool = False, gated: bool = True, hicache: bool = False, page: int = 1
) -> Stack:
    config = Config(
        page=page if gated else RING_COMPRESSION,
        window=window,
        ring=not gated,
        mamba="no_buffer" if mamba else None,
        checkpoint_level=3,
        write_policy="write_back" if hicache else None,
    )
    return build(config, core, "cpu", lasting.enter_context(configured(config, "cpu")), None, None)


def key_of_length(length: int) -> RadixKey:
    return radix_key([1] * length, (None, None))


def insert(core: Core, params: InsertParams) -> tuple[int, list[Action]]:
    """The last node, and the actions that the core asks for."""
    step = core.begin_insert(params)
    actions = list(step.actions)
    while step.result is None:
        step = core.resume_insert()
        actions += step.actions
    return step.result.last_device_node, actions + list(core.end_insert())


def grow(
    core: Core, key: RadixKey, slots: torch.Tensor, start: int, end: int, swa: bool = False, state: bool = False
) -> int:
    """Put positions [start, end) of the key on the device, as one node."""
    params = InsertParams(key=key[:end], value=slots[:end], prev_prefix_len=start)
    params.mamba_value, params.allow_missing_mamba = torch.tensor([end]) if state else None, not state
    params.set_evicted_seqlen(TYPES[SWA], end)
    node, _ = insert(core, params)
    if swa:
        core.set_component_device_value(node, TYPES[SWA], slots[start:end])
    return node


def plant(core: Core, nodes: Sequence[PathNode]) -> tuple[int, int]:
    """Make the tree one path, and match it whole. Gives the hit on the device, and the hit on either tier."""
    core.reset()
    total = sum(length for length, *_ in nodes)
    key, slots = key_of_length(total), torch.arange(1, total + 1)
    for tier in "hd":
        start, on_host = 0, []
        for length, full, swa, state in nodes:
            if tier in full:
                node = grow(core, key, slots, start, start + length, tier in swa, tier in state)
                if tier == "h":
                    parts = {SWA: slots[:length] if tier in swa else None, MAMBA: slots[:1] if tier in state else None}
                    _back_up(core, node, slots[:length], parts)
                    on_host.append(node)
            start += length
        for node in reversed(on_host):
            demoted = core.demote(node)
            demoted.device_frees.clear()  # SGLang complains of frees that nobody takes
    found = core.match_prefix(MatchPrefixParams(key=key))
    return found.device_prefix_len, found.device_prefix_len + found.host_hit_length


def _back_up(core: Core, node: int, full: torch.Tensor, parts: dict[str, torch.Tensor | None]) -> None:
    transfers = {
        TYPES[name]: [PoolTransfer(name=HOST_POOL_NAMES[name], host_indices=slots, nodes_to_load=[node])]
        for name, slots in parts.items()
        if slots is not None
    }
    core.commit_backup(node, full, transfers)
