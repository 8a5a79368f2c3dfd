"""By known finding: a different fault with the same symptom."""

from deployed_faults import DEPLOYED_FAULTS
from faults import (
    ADMISSION,
    BASE,
    BATCH,
    CACHE,
    CORE,
    DOUBLE_FREE_AT_THE_FLOOR,
    FAULTS,
    FULL,
    MAMBA,
    SCHEDULER,
    SERVED_FAULTS,
    SWA,
)
from scratch import Edit

RUST_ADAPTER = "mem_cache/rust_tree_core/adapter.py"

_TAKE_A_TURN = "if 'turn' not in vars(self):\n    self.turn = type(self).turn = getattr(self, 'turn', 0) + 1"
_AND_BACK_UP = "checkpoint_kv_cache(req, self.tree_cache); self.tree_cache.flush_pending_backups()"
NO_FULL_VICTIM = [Edit(FULL, "_evict_device_next_node", "", "return None")]

NO_HIT_IS_ADMITTED = [Edit(ADMISSION, "add_one_req", "", "if req.prefix_len:\n    return AddReqResult.NO_TOKEN")]
NO_LONG_PROMPT_IS_ADMITTED = [
    Edit(ADMISSION, "add_one_req", "", "if len(req.origin_input_ids) > 9:\n    return AddReqResult.NO_TOKEN")
]
NO_ROOM_TO_DECODE = [Edit(BATCH, "check_decode_mem", "", "return False")]
KEY_IS_ONE_SHORT = [Edit("managers/req.py", "owned_kv_len", "", "return self.kv.kv_committed_len - 1")]
WINDOW_GOES_EARLY = [Edit(BATCH, "_evict_swa", "", "pre_len += 4")]
NOTHING_IS_RESTORED = [Edit("managers/req.py", "load_kv_cache", "", "self.kv.retraction_backup = None\nreturn")]
_ONE_MORE = "self.sampling_params.max_new_tokens += not hasattr(self, 'granted')\nself.granted = True"
_BY_RANK = "req.priority = req.priority or int(req.rid[-1]) * get_parallel().tp_rank"
LOOKALIKES = {
    "state-cost-tie": [Edit(MAMBA, "_cost_priority", "", "return -float(node.last_access_time)")],
    "short-key-window-hits": [Edit(RUST_ADAPTER, "_match_result_from_binding", "window is None", "window is not None")],
    "ungated-live-tail": [Edit(SWA, "create_match_validator", "if not gates_prefix_match", "if False")],
    "sanity-check-during-load-back": [Edit(CORE, "_update_duplicate_tracking", "", "return")],
    "write-back-drops-inner-state": [Edit(SWA, "_evict_device_next_node", "if needed:", "if False:")],
    "extra-key-shares-event-hash": [
        Edit("mem_cache/events.py", "record_store", "", "if node.key.extra_key:\n    return")
    ],
    "write-back-out-of-memory": NO_FULL_VICTIM,
    "buffer-only-skips-added-state": [Edit(MAMBA, "build_hicache_transfers", "", "return None")],
    "prefetch-drops-fetched-window": [Edit(CORE, "insert_host", "= new_node.id", "= None")],
    "prefetch-starts-before-its-anchor": [Edit(CACHE, "prefetch_from_storage", "", "return None")],
    "covered-prefetch-is-not-reissued": [Edit(CACHE, "prefetch_from_storage", "", "return None")],
    "prefix-keys-skip-the-anchor": [Edit(CORE, "UnifiedTreeCore.get_prefix_hash_values", "", "return []")],
    "host-only-state-out-of-memory": [Edit(MAMBA, "drive_host_eviction", "", "return")],
    "session-close-order-differs-by-rank": [
        Edit(BASE, "reset_session_state", "", _TAKE_A_TURN),
        Edit(FULL, "_session_ref_eviction_strategy", "", "if self.turn % 2:\n    return (-node.last_access_time,)"),
    ],
    "session-close-order-trips-rank-digest": [
        Edit(
            CACHE, "release_radix_session", "", "self.tree_core.write_back_duplicate_reclaim_digest += id(self) % 99991"
        )
    ],
    "state-of-a-later-position": [
        Edit(ADMISSION, "_add_chunked_req", "", "if self.rem_chunk_tokens:\n    self.rem_chunk_tokens += 1")
    ],
    "state-load-back-out-of-memory": NO_FULL_VICTIM,
    "backed-up-state-is-not-evicted": [Edit(MAMBA, "_evict_device_next_node", "", "return None")],
    "backed-up-state-fails-a-match": [Edit(MAMBA, "finalize_match_result_in_cache", "state_slots=1", "state_slots=0")],
    "short-window-takes-a-locked-state": [Edit(SWA, "_evict_device_next_node", "", "assert not self._independent")],
    "session-eviction-stops-short": [Edit(SWA, "_evict_device_next_node", "", "if any(tracker.values()):\n    return")],
    "overlapped-step-overwrites-a-kept-state": [
        Edit("mem_cache/memory_pool.py", "get_mamba_ping_pong_other_idx", "", "return 0")
    ],
    "mixed-batch-puts-the-track-slots-out-of-turn": SERVED_FAULTS["mixed_batch_loses_its_tracking"].edits,
    "stripped-thinking-keeps-a-later-state": KEY_IS_ONE_SHORT,
    "torch-native-reads-windows-at-full-slots": WINDOW_GOES_EARLY,
    "host-only-checkpoint-races-its-forward": [
        Edit("managers/cache_controller.py", "start_writing", "self.write_fence_stream is not None", "False"),
        Edit(SCHEDULER, "stash_chunked_request", "checkpoint_kv_cache(req, self.tree_cache)", _AND_BACK_UP),
    ],
    "stripped-thinking-after-a-retraction": [
        Edit(CACHE, "checkpoint_into_tree", "", "assert not req.retracted_stain or req.finished()")
    ],
    "stripped-thinking-frees-cached-slots": [
        Edit("mem_cache/common.py", "release_kv_cache", "[(req.kv.cache_protected_len,", "[(0,")
    ],
    "stripped-thinking-frees-a-gone-window": [DOUBLE_FREE_AT_THE_FLOOR],
    "streaming-turn-kills-dfs-weight": [Edit(CORE, "dfs_weight_order", "", "self.node_by_id(-5)")],
    "aborted-turn-keeps-a-later-state": [
        Edit(MAMBA, "prepare_for_caching_req", "", "req.kv.mamba_last_track_seqlen = 2")
    ],
    "streaming-turn-kills-the-prefetch": [Edit(SCHEDULER, "_prefetch_kvcache", "", "self.tree_cache.is_backuped(-5)")],
    "aborted-streaming-turn-kills-the-scheduler": [Edit(CACHE, "checkpoint", "", "self.tree_core.node_by_id(-5)")],
    "ignore-eos-request-is-never-admitted": [
        Edit(ADMISSION, "add_one_req", "", "if req.sampling_params.ignore_eos:\n    return AddReqResult.NO_TOKEN")
    ],
    "last-decode-is-dropped-beside-a-chunk": NO_ROOM_TO_DECODE,
    "prompt-near-the-pool-is-never-admitted": NO_LONG_PROMPT_IS_ADMITTED,
    "prompt-beyond-the-swa-pool-is-never-admitted": NO_LONG_PROMPT_IS_ADMITTED,
    "swa-device-hit-is-never-admitted": NO_HIT_IS_ADMITTED,
    "swa-host-hit-is-never-admitted": NO_HIT_IS_ADMITTED,
    "aborted-request-gets-drafts-past-its-end": [Edit("managers/req.py", "update_finish_state", "", _ONE_MORE)],
    "drafts-pass-two-boundaries": [Edit("mem_cache/memory_pool.py", "get_mamba_ping_pong_other_idx", "", "return 0")],
    "long-prompt-outgrows-the-eager-buffers": [
        Edit("model_executor/cuda_graph_buffer_registry.py", "fill_from", "", "raise RuntimeError")
    ],
    "mixed-batch-with-drafts-keeps-a-later-state": KEY_IS_ONE_SHORT,
    "last-of-a-micro-batch-is-dropped": NO_ROOM_TO_DECODE,
    "only-request-has-no-room-for-its-drafts": NO_ROOM_TO_DECODE,
    "optimistic-prefill-asserts-on-a-state": [
        Edit(CACHE, "checkpoint", "", "type(self).advance_unpublished_req(self, req)")
    ],
    "decode-retraction-keeps-a-later-state": KEY_IS_ONE_SHORT,
    "decode-retraction-loses-the-drafts-kv": NOTHING_IS_RESTORED,
    "decode-caches-a-window-that-was-never-sent": WINDOW_GOES_EARLY,
    "decode-drops-a-request-for-lack-of-swa": NO_ROOM_TO_DECODE,
    "decode-never-admits-a-prompt-near-its-swa-pool": NO_LONG_PROMPT_IS_ADMITTED,
    "decode-charges-a-whole-answer-to-its-swa-pool": NO_LONG_PROMPT_IS_ADMITTED,
    "decode-drops-its-last-request-beside-arriving-ones": NO_ROOM_TO_DECODE,
    "decode-drops-a-request-whose-prefetch-falls-short": NO_ROOM_TO_DECODE,
    "decode-loads-a-state-over-the-one-it-is-sent": DEPLOYED_FAULTS["disaggregation"][
        "prefix_is_sent_while_it_loads"
    ].edits,
    "preempted-requests-return-in-set-order": [Edit(SCHEDULER, "_add_request_to_queue", "", _BY_RANK)],
    "last-stage-copies-a-state-before-its-forward": [
        Edit(
            "managers/scheduler_pp_mixin.py",
            "_pp_send_dict_to_next_stage",
            "self.device_module.current_stream().wait_event(ready_event)",
            "pass",
        )
    ],
    "int8-checkpoint-out-of-memory": [Edit(MAMBA, "_alloc_int8_ckpt_slot", "", "assert False")],
    "mla-host-pool-takes-pages-for-layers": [
        Edit("mem_cache/pool_host/mla.py", "_initialize_transfer_views", "", "[][0]")
    ],
    "stages-part-when-one-stages-copies-are-late": DEPLOYED_FAULTS["stages"][
        "stages_do_not_agree_on_a_storage_hit"
    ].edits,
    "short-query-forgets-the-stored-drafts": FAULTS["stored_pages_are_written_again"].edits,
}
