"""One rank's cache with its pools, whichever driver built them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from sglang.srt.mem_cache.unified_cache.component_type import ComponentType

from radixspec.differential.formats.config import Config
from radixspec.models.state import FULL, MAMBA, SWA

from .theirs import Allocator, Cache, Kind, KvPool, Params, Rows

TYPES = {FULL: ComponentType.FULL, SWA: ComponentType.SWA, MAMBA: ComponentType.MAMBA}
Layers = dict[str, list[int]]  # by component: its layers of the model


def kinds_of(config: Config, cache: Cache, sub_pools: dict[str, str]) -> dict[str, Kind]:
    return {
        name: cache.window_slot_of(sub_pools[name]) if config.unified and name in sub_pools else TYPES[name]
        for name in config.settings().components
    }


class Share(NamedTuple):
    """A rank's place in its server."""

    rank: int = 0  # within its stage
    ranks: int = 1
    stages: int = 1
    stride: int = 1  # under context parallelism it holds one position in so many

    def writers(self, config: Config, component: str) -> int:
        """How many ranks hold different bytes of one page. MLA's are alike on every rank that has the position."""
        return self.stages * (self.stride if (component, config.attention) == (FULL, "mla") else self.ranks)

    def is_alone(self) -> bool:
        return self.ranks * self.stages == 1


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
    share: Share = Share()  # noqa: RUF009
    draft_pool: KvPool = None

    @property
    def checkpoints(self) -> KvPool:
        """The pool of int8 states, if the tree keeps them so."""
        return getattr(self.allocator.state, "ckpt_pool", None) if self.config.mamba else None

    def band(self, component: str) -> Allocator:
        """The component's own allocator in a unified pool."""
        if component in self.sub_pools:
            return self.allocator.window_allocators[self.sub_pools[component]]
        return self.allocator.mamba_allocator if component == MAMBA else self.allocator.full_attn_allocator
