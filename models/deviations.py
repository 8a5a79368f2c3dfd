"""Where SGLang 1.0.1 departs from the intended behaviour. A mended SGLang has none, and then they can be deleted."""

from enum import StrEnum


class Deviation(StrEnum):
    SHORT_RUN_IS_REFUSED = "live SWA shorter than a window ends no ungated match"
    WINDOW_BESIDE_HOST_KV_IS_LOST = "inner SWA is not backed up if the node's Full KV is on the host"
    STATE_BESIDE_HOST_WINDOW_IS_LOST = "an inner Mamba state is not backed up if the node's SWA is on the host"
    STATE_ABOVE_A_LOAD_STAYS = "a backed-up Mamba state stays while a load-back passes its node"
    FETCHED_WINDOW_IS_DROPPED = "a fetched window or state is dropped if the Full KV is only on the device"
    MOVED_VICTIMS_ARE_SKIPPED = "an eviction ends before the nodes that it took out of a session"
    CLOSE_ORDER_VARIES = "each rank releases a closed session's leaves in an order of its own"


# By deviation: its known finding. Once that is struck, the deviation is no longer allowed.
FINDINGS = {
    Deviation.SHORT_RUN_IS_REFUSED: "ungated-live-tail",
    Deviation.WINDOW_BESIDE_HOST_KV_IS_LOST: "write-back-drops-inner-state",
    Deviation.STATE_BESIDE_HOST_WINDOW_IS_LOST: "write-back-drops-inner-state",
    Deviation.STATE_ABOVE_A_LOAD_STAYS: "backed-up-state-is-not-evicted",
    Deviation.FETCHED_WINDOW_IS_DROPPED: "prefetch-drops-fetched-window",
    Deviation.MOVED_VICTIMS_ARE_SKIPPED: "session-eviction-stops-short",
    Deviation.CLOSE_ORDER_VARIES: "session-close-order-differs-by-rank",
}
