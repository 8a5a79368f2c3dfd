"""Kinds of fault that SGLang's cache has had, each as an edit to a scratch copy, with the checks that may report it."""

from typing import NamedTuple

from scratch import Edit

CORE = "mem_cache/unified_cache/unified_tree_core.py"
BASE = "mem_cache/unified_cache/components/base.py"
SWA = "mem_cache/unified_cache/components/swa.py"
MAMBA = "mem_cache/unified_cache/components/mamba.py"
CONTROLLER = "mem_cache/hybrid_cache/hybrid_cache_controller.py"
CACHE = "mem_cache/unified_radix_cache.py"
FULL = "mem_cache/unified_cache/components/full.py"
LINKER = "mem_cache/unified_cache/unified_cache_linker.py"
SCHEDULER = "managers/scheduler.py"
BATCH = "managers/schedule_batch.py"
ADMISSION = "managers/scheduler_components/prefill_admission.py"
RESULTS = "managers/scheduler_components/batch_result_processor.py"
RETIRER = "managers/scheduler_components/request_retirer.py"
PIPELINE = "mem_cache/buffer_mode/pipeline.py"


class Fault(NamedTuple):
    tiers: str
    checks: str
    edits: tuple[Edit, ...]


def fault(tiers, checks, *edit_fields):
    return Fault(tiers, checks, tuple(Edit(*edit_fields[at : at + 4]) for at in range(0, len(edit_fields), 4)))


DOUBLE_FREE_AT_THE_FLOOR = Edit(CORE, "_insert_overlap_step", "FreeDeviceKVFullOnly", "FreeDeviceKV")

# fmt: off
FAULTS = {
    "full_only_free_leaks_live_swa": fault(
        "device", "no-exception slot-ownership result",
        CORE, "_insert_overlap_step", "FreeDeviceKV(", "FreeDeviceKVFullOnly("),
    "gate_left_on_for_the_ring": fault(
        "device", "hits-kept result",
        "mem_cache/kv_cache_builder.py", "swa_gates_tree_prefix_match", "", "return True"),
    "split_makes_the_tail_fresh": fault(
        "device", "result",
        CORE, "_split_node", "", "self._for_each_component_lru(child, UnifiedLRUList.reset_node_mru)"),
    "floor_not_rounded_to_pages": fault(
        "device", "hits-kept checkpoint",
        "mem_cache/kv/alloc/demand.py", "retained_window_tokens", "", "return sliding_window_size"),
    "waiting_request_keeps_stale_state_source": fault(
        "device", "content",
        MAMBA, "finalize_match_result_in_cache", "req is not None and", "False and"),
    "revival_frees_locked_full": fault(
        "device", "lock-holders slot-ownership content",
        SWA, "_recover_from_incoming", "lock_ref > 0", "lock_ref < 0"),
    "partial_page_free_leaves_mappings": fault(
        "device", "slot-ownership no-exception",
        "mem_cache/allocator/swa.py", "_expand_to_full_pages", "", "return indices"),
    "key_cut_at_branch_keeps_later_state": fault(
        "device", "content checkpoint no-exception",
        SWA, "prepare_for_caching_req", "self.cache.is_mamba_enabled", "False"),
    "result_field_left_at_default": fault(
        "device", "result",
        SWA, "finalize_match_result_in_tree_core", "=branching_seqlen", "=None"),
    "optional_checkpoint_raises": fault(
        "device,host", "no-exception",
        MAMBA, "prepare_for_caching_req", "_try_alloc_mamba_slot", "_alloc_mamba_slot"),
    "images_share_a_key": fault(
        "device", "content result hits-kept lock-holders",
        "multimodal/cache/prefix_identity.py", "common_prefix", "", "return length"),
    "drafts_past_the_stop_are_published": fault(
        "device", "checkpoint",
        "managers/req.py", "owned_kv_len", "", "return self.kv.kv_committed_len"),
    "closed_session_keeps_its_references": fault(
        "device", "sanity-check no-exception result",
        BASE, "release_session", "self._dec_session_coverage(session_id, leaf)", "pass"),
    "decode_retracts_with_room": fault(
        "device", "eviction",
        "mem_cache/allocator/base.py", "check_decode_capacity", ">= num_tokens", "> num_tokens"),
    "checkpoint_evicts_two_states": fault(
        "device", "eviction",
        MAMBA, "_try_alloc_mamba_slot", "state_slots=1", "state_slots=2"),
    "total_size_skips_children": fault(
        "device", "tree-structure",
        CORE, "total_size", "stack.append(child)", "pass"),
    "session_protects_nothing": fault(
        "device", "result",
        FULL, "_session_ref_eviction_strategy", "self.session_ref(node)", "0"),
    "compaction_moves_no_bytes": fault(
        "device", "content",
        "mem_cache/kv/alloc/band.py", "_move_pages", "", "return"),
    "joint_order_forgets_window_use": fault(
        "device", "result",
        CORE, "window_stamper", "", "return lambda node: None"),
    "joint_eviction_counts_full_alone": fault(
        "device", "eviction",
        CACHE, "_evict_by_joint_lru", "tracker[window]", "0"),
    "arena_is_emptied_for_one_allocation": fault(
        "device", "eviction",
        CACHE, "evict_until", "satisfied=satisfied", "satisfied=None"),
    "short_window_stays_locked": fault(
        "device", "lock-holders sanity-check",
        CORE, "dec_window_lock_only", "", "return DecSwaLockOnlyResult()"),

    "host_only_states_pass_the_cap": fault(
        "host", "result",
        MAMBA, "_commit_host_only_checkpoint", "self._emit_excess_path_states_eviction", "slice"),
    "host_only_state_is_copied_again": fault(
        "host", "host-room",
        MAMBA, "_destination_has_mamba", "", "return False"),
    "host_pool_ignores_its_ratio": fault(
        "host", "host-room",
        "mem_cache/pool_host/base.py", "HostKVCache.__init__", "* host_to_device_ratio", "* 4"),
    "host_is_evicted_with_room": fault(
        "host", "host-room",
        CACHE, "_execute_kv_backup", "kv_tokens - host_avail", "kv_tokens - host_avail + 1"),
    "backups_are_not_tried_singly": fault(
        "host", "host-room",
        CACHE, "_backup_queued_batch", "and self._backup_specs([retry]) is None", ""),
    "each_victim_waits_for_its_own_copy": fault(
        "host", "host-room",
        CACHE, "_write_back_batch_tokens", "", "return 0"),
    "host_hit_waits_for_ever": fault(
        "host", "hits-kept",
        CACHE, "init_load_back", "", "return None"),
    "backup_refused_with_room": fault(
        "host", "write-policy",
        "mem_cache/hybrid_cache/hybrid_cache_controller.py", "HybridCacheController.write", "", "return None"),
    "backup_gets_no_slots_for_a_window": fault(
        "host", "no-exception",
        "mem_cache/pool_host/group.py", "resolve_host_transfers", "entry is None", "True"),
    "added_state_is_not_backed_up": fault(
        "host", "write-policy",
        CACHE, "_build_node_backup_spec", " and not comp_xfers", ""),
    "host_only_state_is_never_copied": fault(
        "host", "content",
        MAMBA, "_backup_mamba_slot", "", "return"),
    "host_tier_fills_and_is_never_read": fault(
        "host", "hits-kept result",
        SWA, "create_match_validator", "self.gates_prefix_match",
        "self.gates_prefix_match or self.tree_core.enable_hicache"),
    "no_wait_for_a_loading_layer": fault(
        "host", "race",
        "managers/cache_controller.py", "wait_until", "", "return"),
    "no_wait_for_a_loading_state": fault(
        "host", "race",
        "mem_cache/kv/router.py", "wait_for_part", "", "return"),
    "no_wait_in_writing_check": fault(
        "host,storage", "content",
        CACHE, "writing_check", "ack.finish_event.synchronize()", "pass"),
    "no_write_back_fence": fault(
        "host", "content",
        CACHE, "_fence_write_back_on_streams", "current_stream.wait_event", "id"),
    "split_loses_swa_host_lock": fault(
        "host", "lock-holders no-exception",
        SWA, "redistribute_on_node_split", "if parent_cd.host_value is None:",
        "parent_cd.host_lock_ref = 0\n        if parent_cd.host_value is None:"),
    "write_back_drops_inner_state": fault(
        "host", "write-policy result",
        MAMBA, "_evict_internal_state", "self.tree_core.is_write_back", "False"),
    "chunks_start_no_backup": fault(
        "host", "write-policy checkpoint",
        CACHE, "_checkpoint_into_tree", "req.kv.cache_inserted_len",
        "req.kv.cache_inserted_len if up_to >= len(req.origin_input_ids) else up_to"),
    "leaf_split_at_floor_not_backed_up": fault(
        "host", "write-policy result",
        CORE, "_should_backup_after_insert", "",
        "if state.is_new_leaf and state.target_node.parent is not state.node:\n    return False"),
    "split_under_backup_loses_event": fault(
        "host", "event-mirror no-exception",
        CACHE, "_replace_pending_write_through_node", "", "return"),
    "demotion_without_a_backup": fault(
        "host", "no-exception",
        CACHE, "_evict_device_walk", "elif self.tree_core.is_backuped(node_id)", "elif True"),
    "refused_load_back_leaves_unfilled_state": fault(
        "host", "content",
        MAMBA, "finalize_load_back", "", "if not success:\n    return"),
    "ranks_take_acks_at_their_own_pace": fault(
        "host", "rank-agreement",
        CACHE, "_all_reduce_attn_groups", "", "return"),

    "nodes_from_storage_not_announced": fault(
        "storage", "event-mirror",
        CORE, "insert_host", "self.kv_events.record_store", "(lambda *a, **k: None)"),
    "storage_keys_ignore_namespace": fault(
        "storage", "content storage",
        "mem_cache/utils.py", "storage_namespace_seed", "", "return None"),
    "write_lacks_its_prefix_keys": fault(
        "storage", "storage",
        CORE, "UnifiedTreeNode.get_prefix_hash_values", "", "return []"),
    "window_gap_is_not_mended": fault(
        "storage", "storage",
        CACHE, "_record_storage_swa_gap", "", "return"),
    "deadline_never_ends_a_wait": fault(
        "storage", "storage",
        CACHE, "_prefetch_deadline_expired", "", "return False"),
    "storage_is_never_read": fault(
        "storage", "storage",
        CACHE, "prefetch_from_storage", "", "return None"),
    "storage_is_never_written": fault(
        "storage", "storage",
        CACHE, "write_backup_storage", "", "return None"),
    "staged_load_targets_slots_that_its_insert_frees": fault(
        "storage", "no-exception content slot-ownership",
        PIPELINE, "prepare_staged_prefetch", "joint_len >= staged_end", "False",
        PIPELINE, "prepare_staged_prefetch", "_anchor(key)", "_anchor(key[: f.matched_len])"),
    "prefetch_pins_nothing": fault(
        "storage", "staging",
        PIPELINE, "try_lock_anchor", "anchor_tokens == 0", "True"),
    "prefetch_waits_for_nothing": fault(
        "storage", "staging",
        PIPELINE, "try_lock_anchor", "> self.anchor_lock_cap_tokens:", "> 0:"),
    "prefetch_stages_too_much": fault(
        "storage", "staging",
        CACHE, "_alloc_prefetch_aux_staging", "min(", "max("),
    "prefetch_reads_what_the_device_has": fault(
        "storage", "staging",
        CACHE, "_trim_buffer_prefetch_full_head", "trim_tokens == 0", "True"),
    "admission_never_waits": fault(
        "storage", "staging storage",
        CACHE, "_can_terminate_prefetch", "", "return True"),
    "missed_prefetch_is_not_retried": fault(
        "storage", "staging",
        CACHE, "_drain_and_alloc_storage_hit", "self.storage_prefetch_retries.poll_miss", "str"),
    "finished_read_is_ignored": fault(
        "storage", "staging",
        CACHE, "_drain_ack_prefetch", "info.operation is operation", "False"),
    "waiting_hit_is_forgotten": fault(
        "storage", "staging",
        CACHE, "_drain_and_alloc_storage_hit", "self.buffer_pipeline.pending_hit_allocs.append", "id"),
    "staged_prefetch_is_fetched_again": fault(
        "storage", "staging storage",
        PIPELINE, "prepare_staged_prefetch", "< f.matched_len", "<= f.matched_len"),
    "staged_prefetch_is_never_loaded": fault(
        "storage", "progress",
        PIPELINE, "_ensure_full_capacity", "", "return False"),
    "writes_crowd_out_prefetches": fault(
        "storage", "staging",
        PIPELINE, "_aux_loads_margin", "", "return 0"),
    "stored_pages_are_written_again": fault(
        "storage", "staging",
        PIPELINE, "finish_storage_write_ack", "pool_beliefs.add(", "str("),
    "worker_logs_an_error_and_goes_on": fault(
        "storage", "no-exception",
        CONTROLLER, "_page_backup_kv_with_trace", "prefix_keys is not None", "True"),
    "linker_offloads_nothing": fault(
        "storage", "linker",
        LINKER, "offload_nodes", "", "return"),
    "linker_offloads_no_window": fault(
        "storage", "linker",
        LINKER, "offload_nodes", "(node_id, transfers)", "(node_id, transfers[:1])"),
    "linker_offers_a_page_less": fault(
        "storage", "linker",
        LINKER, "_apply_prepared_match", "", "hit_pages = max(hit_pages - 1, 0)"),
    "linker_never_loads": fault(
        "storage", "hits-kept",
        LINKER, "load_back", "", "return 0, req.last_node"),
    "linker_never_prefetches": fault(
        "storage", "linker",
        LINKER, "UnifiedCacheLinkerWrapper.prefetch", "", "return"),
    "aborted_prefetch_is_cached": fault(
        "storage", "linker",
        LINKER, "_cancel_prefetch", "", "return"),
    "hit_too_large_for_the_host_is_dropped": fault(
        "storage", "staging",
        CONTROLLER, "allocate_storage_hit", "", "allow_partial = False"),
    "linker_drops_what_it_fetched": fault(
        "storage", "linker",
        LINKER, "_finish_prefetch", "", "publish = False"),
    "failed_load_is_cached": fault(
        "storage", "content",
        CACHE, "mark_failed_linker_loads", "insert = True", "insert = False"),
    "rank_with_failed_backup_skips_a_collective": fault(
        "storage", "rank-agreement",
        CACHE, "_drain_backup", "n_backup is not None", "n_backup is not None and written == requested"),
    "rank_a_page_short_decides_alone": fault(
        "storage", "rank-agreement",
        CONTROLLER, "_sync_prefetch_hit_query",
        "self._all_reduce", "(lambda *arguments: None)"),
    "ancestors_hashes_are_gathered_by_recursion": fault(
        "storage", "no-exception",
        CORE, "UnifiedTreeNode.get_prefix_hash_values", "",
        "return [*self.get_prefix_hash_values(node.parent), *node.hash_value] if node and node.hash_value else []"),
}
# Only SGLang's own scheduler runs into these.
SERVED_FAULTS = {
    "acks_wait_while_the_server_only_decodes": fault(
        "host,storage", "transfers-drain",
        SCHEDULER, "_process_hicache_events", "", "if self.running_reqs and not self.waiting_queue:\n    return"),
    "mixed_batch_loses_its_tracking": fault(
        "device", "content",
        BATCH, "mix_with_running", "prefill_track is not None", "False"),
    "copy_to_the_host_does_not_wait_for_the_forward": fault(
        "host", "race",
        "managers/cache_controller.py", "start_writing", "self.write_fence_stream is not None", "False"),
    "load_back_does_not_wait_for_the_forward": fault(
        "host", "race",
        "managers/cache_controller.py", "start_loading", "self.load_fence_stream is not None", "False"),
    "queued_abort_skips_the_retirer": fault(
        "storage", "nothing-left transfers-drain",
        SCHEDULER, "_abort_waiting", "", """from sglang.srt.managers.scheduler_components import request_retirer
for quitter in [it for it in self.waiting_queue if recv_req.matches(it.rid) and not it.kv.holds_mamba]:
    self.waiting_queue._leave([quitter])
    self.send_abort_output(request_retirer.make_abort_req(quitter), quitter)"""),
    "ended_requests_pile_up": fault(
        "device", "nothing-left",
        RETIRER, "release", "", "vars(self).setdefault('seen', set()).add(req.rid)"),
    "result_is_read_without_a_wait": fault(
        "device", "race",
        RESULTS, "process_batch_result_prefill", "result.copy_done is not None", "False"),
    "token_of_a_retracted_request_is_kept": fault(
        "device", "output no-exception hits-kept",
        SCHEDULER, "still_in_batch", "", "return not req.finished()"),
    "cached_tokens_count_every_chunk": fault(
        "device", "output",
        BATCH, "prepare_for_extend", "pre_len - req.already_computed", "pre_len"),
    "lora_id_is_no_part_of_the_key": fault(
        "device", "output",
        "managers/req.py", "Req.__init__", ") + lora_id", ") + ''"),
    "last_token_is_dropped": fault(
        "device", "output",
        RESULTS, "process_batch_result_decode", "req.update_finish_state(new_accept_len)",
        "req.sampling_params.max_new_tokens -= len(req.output_ids) == 3; req.update_finish_state(new_accept_len)"),
    "batch_stays_full": fault(
        "device", "progress",
        SCHEDULER, "_get_new_batch_prefill_raw", "", """self.was_full = getattr(self, "was_full", False)
self.was_full |= running_batch.batch_is_full
if self.was_full and self.chunked_req is None:
    return None, running_batch"""),
    "abort_of_a_running_request_is_lost": fault(
        "device", "scheduling",
        SCHEDULER, "abort_request", "self.collect_inflight_reqs()", "()"),
    "longest_answer_is_retracted": fault(
        "device", "scheduling",
        BATCH, "decode_retraction_order", "reverse=True", "reverse=False"),
    "one_request_a_batch": fault(
        "device", "admission",
        ADMISSION, "add_one_req", "", "if self.can_run_list:\n    return AddReqResult.OTHER"),
    "idle_server_refuses_a_flush": fault(
        "storage", "scheduling",
        SCHEDULER, "flush_cache", "self.is_fully_idle(ignore_waiting=self.pause_state.paused)", "False"),
    "abort_in_mid_prefill_is_put_off": fault(
        "device,host,storage", "scheduling",
        SCHEDULER, "process_pending_chunked_abort", "", "return"),
    "nobody_is_preempted": fault(
        "device,host", "admission",
        ADMISSION, "preempt_to_schedule", "", "return False"),
    "queue_is_read_although_memory_ran_out": fault(
        "device,host", "admission",
        ADMISSION, "batch_is_full_after_rejection", "", "return False"),
    "lazy_tracking_saves_nothing_while_decoding": fault(
        "device,host", "checkpoint",
        BATCH, "mamba_lazy_prealloc_at_boundary", "", "return track_mask_cpu & False"),
    "retracted_request_asks_no_storage": fault(
        "storage", "storage",
        SCHEDULER, "_prefetch_kvcache", "", "if req.retracted_stain:\n    return"),
}
# fmt: on
