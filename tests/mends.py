"""By known finding: a change to SGLang that mends it."""

from faults import BASE, CORE, SCHEDULER, SWA
from scratch import Edit

_SOME_PART_IS_UNBACKED = "any(it.value is not None and it.host_value is None for it in x.component_data[ct:])"

MENDS = {
    "ungated-live-tail": [
        Edit(SWA, "create_match_validator", ">= sliding_window_size", ">= sliding_window_size * gates_prefix_match")
    ],
    "write-back-drops-inner-state": [
        Edit(SWA, "_evict_device_next_node", "and not x.backuped", ""),
        Edit(SWA, "_evict_device_next_node", "and cd.host_value is None", ""),
        Edit(
            SWA,
            "_evict_device_next_node",
            "if needed:",
            f"if {_SOME_PART_IS_UNBACKED}:",
        ),
    ],
    "backed-up-state-is-not-evicted": [
        Edit(CORE, "_finish_internal_component_eviction", "node.load_back_pending_id is not None", "False")
    ],
    "prefetch-drops-fetched-window": [Edit(CORE, "insert_host", "refilled_host_node is not None", "True")],
    "prefix-keys-skip-the-anchor": [
        Edit(
            SCHEDULER,
            "_prefetch_kvcache",
            "get_prefix_hash_values(last_host_node)",
            "get_prefix_hash_values(last_host_node) + tree_cache.tree_core.get_hash_values(last_host_node)",
        )
    ],
    "session-close-order-differs-by-rank": [
        Edit(BASE, "release_session", "in leaves:", "in sorted(leaves, key=lambda it: it.id):")
    ],
}
# Other symptoms of the same faults.
ALSO_MENDED = {
    "backed-up-state-is-not-evicted": ["backed-up-state-fails-a-match"],
    "session-close-order-differs-by-rank": ["session-close-order-trips-rank-digest"],
}
