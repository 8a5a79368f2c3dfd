"""One rank's cache with its pools, whichever driver built them."""

from __future__ import annotations

from dataclasses import dataclass

from sglang.srt.mem_cache.unified_cache.component_type import ComponentType

from radixspec.differential.formats.config import Config
from radixspec.models.state import FULL, MAMBA, SWA

from .theirs import Allocator, Cache, Kind, KvPool, Params, Rows

TYPES = {FULL: ComponentType.FULL, SWA: ComponentType.SWA, MAMBA: ComponentType.MAMBA}
Layers = dict[str, list[int]]  # by component: its layers of the model


@dataclass
class Stack:
    config: Config
    device: str
    rows: Rows
    pool: KvPool
    allocator: Allocator
    cache: Cache
    kinds: dict[str, Kind]  # by component: its ComponentType
    sub_pools: dict[str, str]  # by window: SGLang's name for it
    layers: Layers
    params: Params = None

    def band(self, component: str) -> Allocator:
        """The component's own allocator in a unified pool."""
        if component in self.sub_pools:
            return self.allocator.window_allocators[self.sub_pools[component]]
        return self.allocator.mamba_allocator if component == MAMBA else self.allocator.full_attn_allocator
