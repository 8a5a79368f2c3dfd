"""The budgets of buffer_only, where the host pools only stage what goes to and comes from storage."""

from radixspec.models.state import FULL, MAMBA, SWA, Settings
from radixspec.models.tree.insert import whole_pages


def pin_cap(device_tokens: int) -> int:
    """How many device tokens prefetches may pin between them, so that what they extend is not evicted."""
    return device_tokens // 2


def fetch_size(settings: Settings, component: str, hit: int) -> int:
    """The host slots of a prefetch of `hit` tokens: all of its Full KV, its last window, and its last state."""
    return {FULL: hit, SWA: min(hit, whole_pages(settings.window or 0, settings.page)), MAMBA: 1}[component]


def write_must_wait(
    settings: Settings, component: str, size: int, pool: int, free: int, writing: int, fetching: int
) -> bool:
    """Writes leave a tenth of each pool to prefetches, and a window of the SWA pool. They may always have a fifth."""
    if component == FULL:
        return size > free or writing >= max(pool // 5, pool - fetching - pool // 10)
    window = whole_pages(settings.window or 0, settings.page) if component == SWA else 0
    return size > free - max(window, pool // 10)
