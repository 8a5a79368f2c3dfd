"""The budgets of buffer_only, where the host pools only stage what goes to and comes from storage.

A request waits for a prefetch and nobody waits for a write, so writes make way.
"""

from typing import NamedTuple

from radixspec.models.state import FULL, MAMBA, SWA, Settings
from radixspec.models.tree.insert import whole_pages


class StagingPool(NamedTuple):
    component: str
    size: int
    free: int
    writing: int  # Full slots that writes hold
    fetching: int  # Full slots that prefetches hold


def pin_cap(device_tokens: int) -> int:
    """Prefetches may keep half of the device from being evicted under them."""
    return device_tokens // 2


def fetch_size(settings: Settings, component: str, hit: int) -> int:
    """The host slots of a prefetch of `hit` tokens: all of its Full KV, its last window, and its last state."""
    return {FULL: hit, SWA: min(hit, whole_pages(settings.window or 0, settings.page)), MAMBA: 1}[component]


def reserve(settings: Settings, component: str, size: int) -> int:
    """What writes leave for the next prefetch: a tenth of the pool, and of SWA enough for any one prefetch."""
    one_window = fetch_size(settings, SWA, hit=size + (settings.window or 0)) if component == SWA else 0
    return max(size // 10, one_window)


def write_may_start(settings: Settings, pool: StagingPool, slots: int) -> bool:
    kept_free = reserve(settings, pool.component, pool.size)
    if pool.component != FULL:
        return slots + kept_free <= pool.free
    # One Full write may eat into the reserve, and writes that hold under a fifth never starve.
    is_starved = pool.writing < pool.size // 5
    return slots <= pool.free and (is_starved or pool.writing + pool.fetching + kept_free < pool.size)
