"""What is cached of a key, worked out by position and not by node, so that it does not follow the spec's tree."""

from collections.abc import Collection, Iterable

from radixspec.models.state import FULL, MAMBA, SHORT_SWA, SWA, Prefix, Settings

from .history import Step
from .observation import Snapshot, StoredPage
from .stamps import stamps_of

Held = dict[str, set[int]]  # by component. A state counts for its last position.


def _nothing() -> Held:
    return {FULL: set(), SWA: set(), SHORT_SWA: set(), MAMBA: set()}


def cached_positions(state: Snapshot, key: Prefix, tiers: Collection[str]) -> Held:
    held, start = _nothing(), 0
    for end, node in state.path(key):
        for tier, component in node.slots:
            if tier in tiers and component != MAMBA:
                held[component].update(range(start, end))
            elif tier in tiers and end == start + node.length:
                held[MAMBA].add(end - 1)
        start = end
    return held


def stored_positions(pages: Iterable[StoredPage], key: Prefix, page: int) -> Held:
    held = _nothing()
    ends = {stamp: position for position, stamp in enumerate(stamps_of(key)) if (position + 1) % page == 0}
    for stored in pages:
        for stamp in stored.stamps & ends.keys():
            last = ends[stamp]
            held[stored.component].update([last] if stored.component == MAMBA else range(last + 1 - page, last + 1))
    return held


def usable_length(held: Held, settings: Settings, limit: int) -> int:
    """The longest prefix that a request could run on."""
    windows = settings.windows.items() if settings.gated else ()
    for end in range(full_reach(held, limit) // settings.page * settings.page, 0, -settings.page):
        has_state = not settings.state_grid or end - 1 in held[MAMBA]
        if has_state and all(held[name].issuperset(range(max(end - size, 0), end)) for name, size in windows):
            return end
    return 0


def full_reach(held: Held, limit: int) -> int:
    return next((position for position in range(limit) if position not in held[FULL]), limit)


def after_a_hit(stored: Held, hit: int) -> Held:
    """A hit ends with a whole window and a state, so all that lies before it counts as held."""
    return {component: set(range(hit)) | own for component, own in stored.items()}


def restorable(step: Step, state: Snapshot, key: Prefix, hit: int) -> int:
    """The longest usable prefix of `key`, from a hit in the tree and what storage holds beyond it."""
    stored = stored_positions(state.stored.values(), key, step.serving.tree.page)
    return usable_length(after_a_hit(stored, hit), step.serving.tree, len(key.units))


def leads_to(prefix: Prefix, key: Prefix) -> bool:
    return key.cut(len(prefix.units)) == prefix
