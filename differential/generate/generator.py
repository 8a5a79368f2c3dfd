"""Random cases: a configuration, and operations that suit it."""

from random import Random

from msgspec import convert

from radixspec.differential.formats import operations as ops
from radixspec.differential.formats.case import Case, make_case
from radixspec.differential.formats.config import RING_COMPRESSION, TIERS, Config
from radixspec.models.tree.policies import FULL_RANKS

from .workload import Workload

LARGE_PAGE = 16


def draw_config(rng: Random, tiers: tuple[str, ...] = TIERS) -> Config:
    def chance(probability: float) -> bool:
        return rng.random() < probability

    has_window, has_state = chance(0.55), chance(0.45)
    ring = has_window and not has_state and chance(0.2)
    page = rng.choice([RING_COMPRESSION] * 5 + [LARGE_PAGE] if ring else [1] * 6 + [2] * 4 + [4] * 2 + [LARGE_PAGE])
    options: dict[str, object] = {
        "page": page,
        "ring": ring,
        "eagle": not has_state and chance(0.25),
        "policy": rng.choice(["lru"] * 3 + ["state_cost"] * 4 * has_state + list(FULL_RANKS)),
        "full_pages": rng.choice([10, 14, 20, 32, 48]),
        "rows": rng.choice([2, 4, 4, 6]),
        "sorted_free_lists": chance(0.25),
        "drain_first": rng.choice(["full"] + ["swa"] * has_window + ["mamba"] * has_state),
    }
    if options["policy"] in ("slru", "tlru"):
        options["policy_threshold"] = rng.choice(
            [1, 2, 3] if options["policy"] == "slru" else [page, 2 * page, 4 * page]
        )
    if has_window:
        options |= {
            "window": max(1, rng.choice([page - 1, page, page + 1, 2 * page - 1, 2 * page, 2 * page + 1, 3 * page])),
            "swa_pages": rng.choice([10, 14, 20, 32]),
            "window_interval": rng.choice([1, 1, 1, 2, 3]),
            "early_window_release": chance(0.5),
            "prefill_frees_window": chance(0.8),
        }
    if has_state:
        options |= {
            "mamba": "no_buffer" if page == 1 and chance(0.55) else "extra_buffer",
            "states": rng.choice([6, 8, 10, 14, 20]),
            "state_chunk": rng.choice([1, 1, 2, page]),
            "checkpoint_level": rng.choice([2, 3, 3]),
            "states_per_path": rng.choice([None, None, 1, 2, 3]),
            "decode_unlocks_state": chance(0.3),
        }
        if options["mamba"] == "extra_buffer":
            options |= {"track_interval": rng.choice([1, 1, 2 * page]), "two_track_slots": chance(0.5)}
    options["sessions"] = options["policy"] not in ("joint_lru", "state_cost") and chance(0.12)
    tier = rng.choice([tier for tier in ("device",) * 4 + ("host",) * 3 + ("storage",) * 2 if tier in tiers])
    if tier == "storage" and not options["sessions"] and chance(0.22):
        options |= _draw_linker(rng)
    elif tier != "device":
        options |= _draw_lower_tiers(rng, tier, convert(options, Config))
    elif not ring and chance(0.2):
        options |= _draw_unified_pool(rng, convert(options, Config))
    options["media"] = not (options["eagle"] or options.get("kv_events")) and chance(0.12)
    return convert(options, Config)


def _draw_linker(rng: Random) -> dict[str, object]:
    return {
        "linker": rng.choice(["layer_wise", "layer_wise", "prefetch", "async_prefetch"]),
        "prefetch_policy": rng.choice(["wait_complete", "wait_complete", "best_effort", "timeout"]),
        "kv_events": rng.random() < 0.2,
    }


def _draw_unified_pool(rng: Random, device: Config) -> dict[str, object]:
    """Room that one component leaves is the others', so the pools are smaller."""
    options: dict[str, object] = {
        "unified": True,
        "head_bytes": 16,
        "full_pages": rng.choice([10, 14, 20]),
        "swa_pages": 10,
    }
    window = device.window or 0
    if window > 1 and rng.random() < 0.45:
        options["short_window"] = rng.randint(1, window - 1)
    elif window and not device.mamba and not device.sessions and rng.random() < 0.7:
        options |= {"policy": "joint_lru", "policy_threshold": 2}
    return options


def _draw_lower_tiers(rng: Random, tier: str, device: Config) -> dict[str, object]:
    options: dict[str, object] = {
        "write_policy": rng.choice(["write_through"] * 2 + ["write_through_selective"] + ["write_back"] * 2),
        "host_ratio": rng.choice([0.3, 0.6, 1.0, 2.0, 3.0]),
        "load_back_threshold": rng.choice([1, 1, 1, 2 * device.page + 1]),
        "kv_events": rng.random() < 0.5,
        "ranks": rng.choice([1] * 6 + [2]),
    }
    if tier == "storage":
        options |= {
            "storage": True,
            "host_ratio": rng.choice([0.8, 1.0, 2.0, 3.0]),
            "prefetch_policy": rng.choice(["wait_complete", "wait_complete", "best_effort", "timeout"]),
            "buffer_only": options["write_policy"] != "write_back" and not device.ring and rng.random() < 0.6,
            "prefix_keys": rng.random() < 0.3,
            "ranks": rng.choice([1] * 4 + [2]),
        }
    if device.mamba and not options.get("buffer_only"):
        options["host_only_states"] = rng.random() < 0.15
    return options


def draw_operations(rng: Random, config: Config, count: int) -> list[ops.Op]:
    workload = Workload(rng, config)
    return [workload.draw() for _ in range(count)]


def generate(seed: int, tiers: tuple[str, ...] = TIERS) -> Case:
    rng = Random(seed)
    config = draw_config(rng, tiers)
    return make_case(config, *draw_operations(rng, config, rng.choice([25, 45, 70])))
