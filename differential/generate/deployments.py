"""Random launches beyond one plain rank. Each is an ordinary one, widened in one way, and now and then in another."""

from __future__ import annotations

import math
import re
from collections.abc import Callable
from contextlib import suppress
from random import Random

from msgspec import convert, to_builtins
from msgspec.structs import replace

from radixspec.differential.formats.case import Case, make_case
from radixspec.differential.formats.config import TIERS
from radixspec.differential.formats.launch import OWN_BACKEND, Launch
from radixspec.differential.formats.operations import Attach, Detach

from .launches import Dice, Given, draw_launch

Parts = dict[str, Given]
_ON_DECODE_TOO = ("page_size", "tp_size", "dcp_size", "speculative_", "mamba_", "swa_", "int8_", "enable_priority")
_INDEXER_PAGE = 64  # SGLang sets it


def _drop(parts: Parts, *words: str) -> None:
    for own in parts.values():
        for name in [
            name for name in own if any(word in name.lower().replace("hierarchical", "hicache") for word in words)
        ]:
            del own[name]


def _ranks(dice: Dice, parts: Parts) -> None:
    parts["flags"]["tp_size"] = dice.choice([2] * 7 + [3])
    if dice.chance(0.25):
        _latent(parts)
    if parts["flags"].get("schedule_policy") == "random":  # each rank shuffles for itself
        del parts["flags"]["schedule_policy"]


def _stages(dice: Dice, parts: Parts) -> None:
    flags = parts["flags"]
    _drop(parts, "mixed", "session")
    flags |= {"pp_size": dice.choice([2] * 5 + [3]), "max_running_requests": dice.choice([2, 4, 6])}
    flags |= dice.sometimes(0.2, pp_async_batch_depth=[1], pp_max_micro_batch_size=[1, 2])
    if flags.get("chunked_prefill_size", -1) != -1:
        flags |= dice.sometimes(0.4, enable_dynamic_chunking=[True])
    if flags.get("mamba_radix_cache_strategy") == "extra_buffer_lazy":
        del flags["mamba_radix_cache_strategy"]


def _disaggregation(dice: Dice, parts: Parts) -> None:
    flags = parts["flags"]
    _drop(parts, "mixed", "session", "queued", "strip", "host_only")
    if flags.get("mamba_radix_cache_strategy") == "extra_buffer_lazy":
        del flags["mamba_radix_cache_strategy"]
    decode = {name: it for name, it in flags.items() if any(word in name for word in _ON_DECODE_TOO)}
    decode |= {"max_total_tokens": flags["max_total_tokens"], "max_running_requests": dice.choice([2, 3, 4])}
    decode |= {"num_reserved_decode_tokens": dice.choice([0, 1, 2, 4]), "disaggregation_mode": "decode"}
    if decode.get("mamba_radix_cache_strategy") == "no_buffer" or dice.chance(0.3):
        decode["disable_overlap_schedule"] = True
    if dice.chance(0.7):
        decode["disaggregation_decode_enable_radix_cache"] = True
        decode |= (
            {name: it for name, it in flags.items() if "hicache" in name or "hierarchical" in name}
            if dice.chance(0.5) and "hicache_host_memory_mode" not in flags and "window" not in parts["model"]
            else {}
        )
    decode |= dice.sometimes(0.2, disaggregation_decode_retraction_backup=["cpu_tensor"])
    if flags.pop("enable_unified_memory", False):  # SGLang takes it only with a GPU's transfer backend
        parts["model"].pop("heads")
    flags |= {"disaggregation_mode": "prefill"} | dice.sometimes(0.2, optimistic_prefill_attempts=[1, 2])
    parts["decode"] = decode


def _speculation(dice: Dice, parts: Parts) -> None:
    _drop(parts, "side_states", "strip")
    flags, steps = parts["flags"], dice.choice([1, 2, 2, 3])
    flags |= {"speculative_algorithm": "EAGLE", "speculative_num_steps": steps}
    parts["model"] |= dice.sometimes(0.5 * ("window" not in parts["model"]), mtp=[True])
    if isinstance(interval := flags.get("mamba_track_interval"), int):  # as in use, two steps pass one boundary at most
        flags["mamba_track_interval"] = interval * math.ceil(2 * (steps + 1) / interval)


def _latent(parts: Parts, attention: str = "mla") -> None:
    _drop(parts, "window", "swa", "side_states")
    parts["model"]["attention"] = attention


def _context(dice: Dice, parts: Parts) -> None:
    flags = parts["flags"]
    _latent(parts)
    flags |= {"tp_size": 2, "dcp_size": 2}
    if flags.get("schedule_policy") == "random":
        del flags["schedule_policy"]
    if (
        isinstance(page := flags["page_size"], int)
        and isinstance(tokens := flags["max_total_tokens"], int)
        and page > 1
    ):
        flags |= {"page_size": page // 2, "max_total_tokens": tokens // 2}
    if "mamba_chunk_size" in parts["model"] and flags.get("mamba_radix_cache_strategy") != "extra_buffer_lazy":
        flags["mamba_radix_cache_strategy"] = "extra_buffer"
    _drop(parts, "host_memory_mode")


def _pools(dice: Dice, parts: Parts) -> None:
    flags, model = parts["flags"], parts["model"]
    # With a host tier the unified pool needs a GPU's kernels, so `for_a_gpu` draws that.
    if model.keys() & {"mamba_chunk_size", "window"} and "enable_hierarchical_cache" not in flags and dice.chance(0.4):
        flags["enable_unified_memory"], model["heads"] = True, 2
    elif "mamba_chunk_size" not in model:
        _latent(parts, dice.choice(["mla", "dsa"]))
    elif "enable_hierarchical_cache" not in flags and dice.chance(0.7):
        flags |= {"enable_int8_mamba_checkpoint": True, "int8_mamba_ckpt_size": dice.choice([2, 4, 8])}
    elif dice.chance(0.35):
        _latent(parts)
    else:
        _drop(parts, "window", "swa")
        model["side_states"] = True
    if model.get("attention") == "dsa":
        _drop(parts, "chunked", "mixed", "max_prefill")
        flags |= {"page_size": _INDEXER_PAGE, "max_total_tokens": _INDEXER_PAGE * dice.choice([6, 8, 10])}
        flags |= dice.sometimes(0.5, chunked_prefill_size=[_INDEXER_PAGE, 2 * _INDEXER_PAGE])


def _backends(dice: Dice, parts: Parts) -> None:
    if "hicache_storage_backend" in parts["flags"]:
        parts["flags"]["hicache_storage_backend"] = "fast_file"


# In the order in which they are applied. With each: the tiers that suit it best, and what it may also have.
WIDENINGS: dict[str, tuple[Callable[[Dice, Parts], None], tuple[str, ...], tuple[str, ...]]] = {
    "pools": (_pools, ("device", "host", "host", "storage"), ("ranks",)),
    "backends": (_backends, ("storage",), ("pools", "ranks")),
    "speculation": (_speculation, ("device", "device", "host", "storage"), ("ranks",)),
    "ranks": (_ranks, ("device", "host", "storage", "storage"), ("pools", "backends")),
    "context": (_context, TIERS, ()),
    "stages": (_stages, ("device", "host", "storage", "storage"), ("ranks", "pools")),
    "disaggregation": (_disaggregation, ("device", "host", "host", "storage"), ("ranks", "pools", "speculation")),
}
DEPLOYMENTS = tuple(WIDENINGS)
_WORDS = {
    "pools": r"mla|dsa|indexer|index_k|int8|ckpt_pool|slot_state|unified_memory|memory_pool|pool_host|pool_assembler",
    "backends": r"mem_cache/storage/|hicache_storage\.py|storage_backend|page_buffer_meta|batch_[gs]et_v",
    "speculation": r"specul|spec_|_spec\b|eagle|draft|bigram|verify",
    "ranks": r"tp_|all_reduce|all_gather|barrier|sync_group|consensus|\branks?\b",
    "context": r"dcp|logical_page",
    "stages": r"(?<![a-z])pp(?![a-z])|start_layer|end_layer|layer_mapping|dynamic_chunk|micro_batch",
    "disaggregation": r"disagg|kv_sender|kv_receiver|send_kv|send_cached|prealloc|buf_infos|offload_kv",
}


def named_in(code: str) -> set[str]:
    """The deployments that a piece of SGLang speaks of."""
    return {kind for kind, words in _WORDS.items() if re.search(words, code, re.IGNORECASE)}


def draw_deployment(rng: Random, kind: str, tiers: tuple[str, ...] = TIERS) -> Launch:
    dice, (_, suiting, others) = Dice(rng.getrandbits(32)), WIDENINGS[kind]
    while True:
        tier = dice.choice([it for it in suiting if it in tiers] or tiers)
        parts: Parts = {"model": {}, "env": {}} | to_builtins(draw_launch(dice, (tier,)))
        kinds = {kind, *(it for it in others if dice.chance(0.12))}
        for name in (it for it in WIDENINGS if it in kinds):
            WIDENINGS[name][0](dice, parts)
        with suppress(ValueError):  # not all go together
            launch = convert(parts, Launch)
            launch.require_a_pair()
            launch.config()
            return launch


def with_own_backend(case: Case) -> Case | None:
    """The same case on the backend that the command line names, if it has storage and one rank."""
    if not (case.launch and case.config.storage and case.processes == 1) or case.launch.model.side_states:
        return None
    launch = replace(case.launch, flags=replace(case.launch.flags, hicache_storage_backend=OWN_BACKEND))
    return make_case(launch, *(op for op in case.ops if not isinstance(op, Attach | Detach)))
