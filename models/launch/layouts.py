"""Where a model's SWA lives, which such layouts can be built, and on which the tree's SWA gates a match."""

from collections.abc import Callable
from typing import NamedTuple


class Layout(NamedTuple):
    paged_swa: bool = False  # the tree holds the window
    ring: bool = False  # each request keeps it in a ring
    request_window: bool = False  # each request rebuilds it by replay
    draft_swa: bool = False  # beside a request window, a draft model has paged SWA
    deepseek_v4: bool = False
    role: str = "null"
    decode_radix: bool = False  # the flag, which only a decode server acts on
    page: int = 1
    hicache: bool = False
    buffer_only: bool = False
    swa_host_pool: bool = False


def has_swa_component(layout: Layout) -> bool:
    return layout.draft_swa or not layout.request_window


def caches_on_decode(layout: Layout) -> bool:
    return layout.role == "decode" and layout.decode_radix


def gets_swa_host_pool(layout: Layout) -> bool:
    """The host mirrors the target model's paged SWA, and no other."""
    return layout.hicache and layout.paged_swa


def is_coherent(layout: Layout) -> bool:
    """Whether the fields describe one pool at all."""
    return (
        layout.paged_swa + layout.ring + layout.request_window == 1
        and (layout.paged_swa or layout.deepseek_v4)
        and (layout.request_window or not layout.draft_swa)
        and layout.page >= (2 if layout.deepseek_v4 else 1)
        and (layout.hicache or not layout.buffer_only)
        and layout.swa_host_pool == gets_swa_host_pool(layout)
    )


def is_buildable(layout: Layout) -> bool:
    if not is_coherent(layout):
        return False
    if not has_swa_component(layout):
        return True
    if caches_on_decode(layout):
        return not layout.hicache and (layout.ring or not layout.deepseek_v4)
    return layout.swa_host_pool or not layout.buffer_only


class GateRule(NamedTuple):
    reason: str
    applies: Callable[[Layout], bool]
    gated: bool


GATE_RULES = (
    GateRule(
        "a request reads its window from the tree",
        lambda layout: layout.paged_swa and (layout.page == 1 or not caches_on_decode(layout)),
        gated=True,
    ),
    GateRule(
        "a decode server is sent the last window, and matches only below it",
        lambda layout: layout.paged_swa and layout.page > 1 and caches_on_decode(layout),
        gated=False,
    ),
    GateRule("a request refills its ring", lambda layout: layout.ring, gated=False),
    GateRule("a request replays its window", lambda layout: layout.request_window, gated=False),
)


def is_gated(layout: Layout) -> bool:
    return any(rule.gated and rule.applies(layout) for rule in GATE_RULES)
