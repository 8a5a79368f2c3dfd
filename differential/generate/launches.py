"""Random launches, with pools so small that they run out."""

from __future__ import annotations

import math
from random import Random

from msgspec import convert

from radixspec.differential.formats.config import TIERS
from radixspec.differential.formats.launch import CHOICES, Launch

Given = dict[str, object]


class Dice(Random):
    def chance(self, probability: float) -> bool:
        return self.random() < probability

    def sometimes(self, probability: float, **choices: list[object] | tuple[object, ...]) -> Given:
        """Each of these is given, or left to SGLang's default, on its own."""
        return {name: self.choice(values) for name, values in choices.items() if self.chance(probability)}


def draw_launch(rng: Random, tiers: tuple[str, ...] = TIERS) -> Launch:
    dice = Dice(rng.getrandbits(32))
    has_window, has_state = dice.chance(0.45), dice.chance(0.45)
    page = dice.choice([1, 1, 1, 2, 2, 4, 4, 8])
    model: Given = {}
    flags: Given = {"max_total_tokens": page * dice.choice([20, 28, 40, 64] if page > 2 else [32, 48, 64, 96])}
    flags |= {"page_size": page, "max_running_requests": dice.choice([2, 3, 4, 6])}
    env = dice.sometimes(0.7, SGLANG_RETRACT_DECODE_STEPS=[1, 2])
    grid = page
    if has_window:
        model["window"] = max(1, dice.choice([page - 1, page, page + 1, 2 * page, 2 * page + 1, 3 * page, 5]))
        flags["swa_full_tokens_ratio"] = dice.choice([0.4, 0.6, 0.8, 1.0])
        env |= dice.sometimes(0.85, SGLANG_SWA_EVICTION_INTERVAL=[1, 1, 2, 3])
        env |= dice.sometimes(0.4, SGLANG_OPT_RELEASE_PREFILL_SWA=[True, False])
        env |= dice.sometimes(0.15, SGLANG_OPT_UNIFIED_CACHE_FREE_OUT_OF_WINDOW_SLOTS=[False])
    if has_state:
        chunk = model["mamba_chunk_size"] = dice.choice([2, 2, 4, max(page, 2)])
        grid = math.lcm(chunk, page)
        flags |= _states(dice, page, grid)
        env |= dice.sometimes(0.2, SGLANG_OPT_MAMBA_SKIP_DECODE_LOCK=[True])
    flags = _scheduling(dice, grid, has_state) | flags
    if flags.get("mamba_radix_cache_strategy") == "extra_buffer_lazy":
        flags.pop("disable_overlap_schedule", None)
    tier = dice.choice([tier for tier in ("device",) * 4 + ("host",) * 3 + ("storage",) * 3 if tier in tiers])
    if tier != "device":
        flags |= _lower_tiers(dice, tier)
    if has_state and tier != "device" and "hicache_host_memory_mode" not in flags:
        env |= dice.sometimes(0.12, SGLANG_OPT_MAMBA_HOST_ONLY_CHECKPOINT=[True])
    env |= dice.sometimes(0.05, SGLANG_DISABLE_OVERLAP_AFTER_PREFILL=[True])
    return convert({"flags": flags, "model": model, "env": env}, Launch)


def _states(dice: Dice, page: int, grid: int) -> Given:
    flags: Given = {
        "max_mamba_cache_size": dice.choice([10, 15, 15, 20, 30]),
        "mamba_track_interval": grid * dice.choice([1, 1, 2]),
    }
    flags |= dice.sometimes(0.5, hybrid_cache_checkpoints_level=[3]) | dice.sometimes(
        0.3, mamba_max_states_per_path=[1, 2, 3]
    )
    if page == 1 and dice.chance(0.35):
        return flags | {"mamba_radix_cache_strategy": "no_buffer", "disable_overlap_schedule": True}
    return flags | dice.sometimes(0.25, mamba_radix_cache_strategy=["extra_buffer_lazy"])


def _scheduling(dice: Dice, grid: int, has_state: bool) -> Given:
    flags = dice.sometimes(0.65, chunked_prefill_size=[grid, 2 * grid, 2 * grid, 4 * grid, 4 * grid, -1])
    if flags.get("chunked_prefill_size", -1) != -1:
        flags |= dice.sometimes(0.6 if has_state else 0.4, enable_mixed_chunk=[True])
    flags |= dice.sometimes(0.25, disable_overlap_schedule=[True])
    flags |= dice.sometimes(0.6, schedule_conservativeness=[0.01, 0.01, 0.01, 0.2, 2.0])
    flags |= dice.sometimes(
        0.1, max_prefill_tokens=[4 * grid, 16], prefill_max_requests=[1, 2], max_queued_requests=[1, 2]
    )
    flags |= dice.sometimes(0.15, strip_thinking_cache=[True])
    if dice.chance(0.3):
        flags |= {"enable_priority_scheduling": True, "priority_scheduling_preemption_threshold": dice.choice([0, 1])}
        flags |= dice.sometimes(
            0.3, schedule_low_priority_values_first=[True], schedule_policy=["lof"], retraction_policy=["priority"]
        )
        flags |= dice.sometimes(0.1, disable_priority_preemption=[True])
        flags |= dice.sometimes(0.2, max_queued_requests=[2, 3])
    else:
        flags |= dice.sometimes(0.45, schedule_policy=CHOICES["schedule_policy"])
    policies = ["lfu", "slru", "priority", *["state_cost"] * has_state]
    if dice.chance(0.12):
        return flags | {"enable_session_radix_cache": True}
    return flags | dice.sometimes(0.25, radix_eviction_policy=list(policies))


def _lower_tiers(dice: Dice, tier: str) -> Given:
    policy = dice.choice(["write_through", "write_through", "write_through_selective", "write_back", "write_back"])
    flags: Given = {"enable_hierarchical_cache": True, "hicache_write_policy": policy}
    flags |= {"hicache_ratio": dice.choice([0.3, 0.6, 1.2, 2.0, 3.0])} | dice.sometimes(
        0.3, kv_events_config=[{"publisher": "null"}]
    )
    if tier == "storage":
        options = {"prefetch_threshold": 1, "hicache_storage_pass_prefix_keys": dice.chance(0.3)}
        flags |= {"hicache_storage_backend": "file", "hicache_storage_backend_extra_config": options}
        flags |= {"hicache_ratio": dice.choice([0.8, 1.2, 2.0])}
        flags |= dice.sometimes(0.7, hicache_storage_prefetch_policy=["wait_complete", "wait_complete", "best_effort"])
        flags |= dice.sometimes(
            0.5, hicache_storage_prefetch_retry_poll_interval=[1, 2], hicache_storage_prefetch_retry_max_attempts=[1, 2]
        )
        if policy != "write_back":
            flags |= dice.sometimes(0.4, hicache_host_memory_mode=["buffer_only"])
    return flags
