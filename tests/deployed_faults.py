"""Faults that one plain rank cannot show, by the deployment that they need."""

from faults import BATCH, CACHE, RESULTS, SCHEDULER, fault

CONTROLLER = "managers/cache_controller.py"
HYBRID_CONTROLLER = "mem_cache/hybrid_cache/hybrid_cache_controller.py"
ASSEMBLER = "mem_cache/hybrid_cache/hybrid_pool_assembler.py"
PREFILL = "disaggregation/prefill.py"
FAST_FILE = "mem_cache/storage/fast_file/fast_file_store.py"
ANY_TIER, APART = "device,host,storage", "rank-agreement no-exception"

# fmt: off
DEPLOYED_FAULTS = {
    "ranks": {
        "each_rank_takes_its_own_acks": fault(
            "host,storage", APART,
            CACHE, "_all_reduce", "self.pp_rank == 0", "self.pp_size > 1 and self.pp_rank == 0"),
        "an_idle_rank_skips_a_collective": fault(
            "storage", APART,
            HYBRID_CONTROLLER, "_sync_prefetch_hit_query", "", "if not storage_hit_count:\n    return 0"),
        "ranks_store_under_one_name": fault(
            "storage", "content storage",
            CONTROLLER, "_generate_storage_config", " tp_rank=tp_rank", " tp_rank=tp_rank * (dcp_size > 1)"),
    },
    "stages": {
        "stages_do_not_agree_on_a_storage_hit": fault(
            "storage", APART,
            CONTROLLER, "_create_sync_groups", "self.pp_group is not None", "False"),
        "later_stages_count_layers_from_the_models_first": fault(
            "host,storage", "content no-exception race",
            ASSEMBLER, "_stage_local_layer_mapping", "", "start_layer = 0"),
        "profiling_keeps_its_slots": fault(
            ANY_TIER, "slot-ownership no-exception",
            "managers/scheduler_components/dynamic_chunk_sizer.py", "_profile_prefill_latency",
            "release_kv_cache(req, self.tree_cache, checkpoint=False)",
            "seq_lens[1:] and release_kv_cache(req, self.tree_cache, checkpoint=False)"),
    },
    "disaggregation": {
        "prefix_is_sent_while_it_loads": fault(
            "host,storage", "race content",
            SCHEDULER, "run_batch", "allow_send=not load_pending", "allow_send=True"),
        "failed_transfer_keeps_its_slots": fault(
            ANY_TIER, "slot-ownership lock-holders nothing-left",
            PREFILL, "_release_failed_transfer_req", "", "return"),
        "prefill_skips_a_page_too_many": fault(
            ANY_TIER, "content progress",
            PREFILL, "init_sender", "req.start_send_idx = decode_prefix_len",
            "req.start_send_idx = decode_prefix_len + self.token_to_kv_pool.page_size * bool(decode_prefix_len)"),
    },
    "speculation": {
        "live_state_is_cached_past_the_stop_token": fault(
            ANY_TIER, "content",
            RESULTS, "_mamba_can_cache_finished_req", "", "return True"),
        "boundary_among_drafts_is_missed": fault(
            ANY_TIER, "content checkpoint",
            RESULTS, "_mamba_check_track_boundary", "cur - num_committed", "cur - 1"),
        "drafts_kv_is_not_backed_up": fault(
            "host,storage", "content",
            "mem_cache/kv_cache_builder.py", "maybe_register_hicache_draft", "", "return"),
    },
    "context": {
        "state_is_saved_on_the_schedulers_page": fault(
            ANY_TIER, "content checkpoint",
            BATCH, "_mamba_radix_cache_v2_req_prepare_for_extend", "get_parallel().dcp_enabled", "False"),
        "a_later_rank_loads_its_share_a_page_off": fault(
            "host,storage", "content no-exception",
            "mem_cache/pool_host/mla.py", "load_to_device_per_layer", "",
            "if self.dcp_rank:\n    host_indices = host_indices.roll(self.dcp_size * self.page_size)"),
    },
    "pools": {
        "side_states_are_not_backed_up": fault(
            "host,storage", "content",
            "mem_cache/pool_host/mamba.py", "_transfer_slot_states", "", "return"),
        "indexers_keys_are_not_loaded": fault(
            "host,storage", "content",
            "mem_cache/pool_host/dsa.py", "load_to_device_per_layer", "", "return"),
        "int8_checkpoint_comes_from_the_next_slot": fault(
            "device", "content",
            "mem_cache/mamba_checkpoint_pool.py", "load_to_active", "", "ckpt_slots = ckpt_slots - 1"),
    },
    "backends": {
        "pages_are_read_in_reverse": fault(
            "storage", "content",
            FAST_FILE, "batch_get_v1", "", "keys = keys[::-1]"),
        "side_pools_share_the_kv_pages_name": fault(
            "storage", "content storage",
            FAST_FILE, "_transfer_pages", "self._log_key(pool_name, key) for key in keys",
            "self._log_key(pool_name, key if pool_name == PoolName.KV else key[:1]) for key in keys"),
    },
}
# fmt: on
