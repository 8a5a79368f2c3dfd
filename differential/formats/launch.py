"""A served case's launch: the model's shape, and the server's flags and variables under SGLang's own names."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Annotated, Final, Literal, cast, get_args

import msgspec
from msgspec import Meta

from radixspec.models.tree.policies import FULL_RANKS

from .config import EVICTION, MOST_RANKS, TIERS, Choice, Config, Record, Size, Small, WritePolicy

Ratio = Annotated[float, Meta(ge=0.01, le=16)]
Few = Annotated[int, Meta(ge=0, le=4096)]
Width = Annotated[int, Meta(ge=1, le=4)]
OWN_BACKEND: Final = "dynamic"  # the one that the command line names
# By flag: the values that the spec and the checks know. A case may name any other that its target offers.
CHOICES: dict[str, tuple[str, ...]] = {
    "schedule_policy": (
        "fcfs", "lpm", "random", "dfs-weight", "lof", "routing-key", "hrrn", "shortest-prefill-first", "uniboost",
    ),
    "retraction_policy": ("length", "priority"),
    EVICTION: tuple(FULL_RANKS),
    "mamba_radix_cache_strategy": ("no_buffer", "extra_buffer", "extra_buffer_lazy"),
    "hicache_write_policy": get_args(WritePolicy),
    "hicache_storage_prefetch_policy": ("wait_complete", "best_effort", "timeout"),
}  # fmt: skip
NOT_DRAWN = ("auto",)  # SGLang resolves it to another


class Model(Record, frozen=True):
    window: Size | None = None
    # With Mamba layers: their kernel's chunk. SGLang asks for an inner state by adding 1 to a length, so 1 cannot be.
    mamba_chunk_size: Annotated[int, Meta(ge=2, le=4096)] | None = None
    heads: Annotated[int, Meta(ge=1, le=128)] = 1  # of 8 bytes each
    torch_native: bool = False  # window layers are read by that backend, and not as the CUDA backends read them
    attention: Literal["mha", "mla", "dsa"] = "mha"  # dsa: MLA with a sparse-attention indexer's keys beside it
    side_states: bool = False  # a Mamba slot also has a short convolution's window and an n-gram history
    mtp: bool = False  # its draft is a layer of its own kind, which HiCache packs in with the target's

    def __post_init__(self) -> None:
        if self.attention != "mha" and (self.window or self.side_states):
            raise ValueError("mla and dsa take no window and no side_states")
        if self.side_states and (self.window or not self.mamba_chunk_size):
            raise ValueError("side_states needs mamba_chunk_size, and takes no window")
        if self.mtp and self.window:
            raise ValueError("mtp takes no window")
        if self.attention == "dsa" and self.mamba_chunk_size:
            raise ValueError("dsa takes no mamba_chunk_size")


class StorageOptions(Record, frozen=True):
    prefetch_threshold: Small
    hicache_storage_pass_prefix_keys: bool = False
    enable_metadata_cache: bool = False


class EventOptions(Record, frozen=True):
    publisher: Literal["null"]


class Flags(Record, frozen=True):
    """None: the flag is not given. A case file may come from anyone, so no flag here names a path, a host or code."""

    max_total_tokens: Size
    max_running_requests: Small
    page_size: Small | None = None
    chunked_prefill_size: Annotated[int, Meta(ge=-1, le=1 << 20)] | None = None
    max_prefill_tokens: Size | None = None
    prefill_max_requests: Small | None = None
    max_queued_requests: Small | None = None
    disable_overlap_schedule: bool = False
    enable_mixed_chunk: bool = False
    schedule_policy: Choice | None = None
    schedule_conservativeness: Ratio | None = None
    retraction_policy: Choice | None = None
    enable_priority_scheduling: bool = False
    disable_priority_preemption: bool = False
    schedule_low_priority_values_first: bool = False
    priority_scheduling_preemption_threshold: Few | None = None
    strip_thinking_cache: bool = False
    enable_session_radix_cache: bool = False
    enable_streaming_session: bool = False
    radix_eviction_policy: Choice | None = None
    kv_events_config: EventOptions | None = None
    swa_full_tokens_ratio: Ratio | None = None
    max_mamba_cache_size: Small | None = None
    mamba_radix_cache_strategy: Choice | None = None
    mamba_track_interval: Small | None = None
    hybrid_cache_checkpoints_level: Literal[2, 3] | None = None
    mamba_max_states_per_path: Small | None = None
    enable_hierarchical_cache: bool = False
    hicache_ratio: Ratio | None = None
    hicache_write_policy: Choice | None = None
    hicache_host_memory_mode: Literal["cache", "buffer_only"] | None = None
    hicache_io_backend: Literal["direct", "kernel"] | None = None
    hicache_mem_layout: Literal["page_first_direct", "layer_first", "page_first"] | None = None
    hicache_storage_backend: Literal["file", "fast_file", "dynamic"] | None = None
    hicache_storage_backend_extra_config: StorageOptions | None = None
    hicache_storage_prefetch_policy: Choice | None = None
    hicache_storage_prefetch_retry_poll_interval: Few | None = None
    hicache_storage_prefetch_retry_max_attempts: Few | None = None
    enable_unified_memory: bool = False
    enable_int8_mamba_checkpoint: bool = False
    int8_mamba_ckpt_size: Small | None = None
    tp_size: Width | None = None
    dcp_size: Width | None = None
    pp_size: Width | None = None
    pp_async_batch_depth: Width | None = None
    pp_max_micro_batch_size: Small | None = None
    enable_dynamic_chunking: bool = False
    speculative_algorithm: Literal["EAGLE"] | None = None
    speculative_num_steps: Annotated[int, Meta(ge=1, le=16)] | None = None
    disaggregation_mode: Literal["prefill", "decode"] | None = None
    optimistic_prefill_attempts: Few | None = None
    num_reserved_decode_tokens: Few | None = None
    disaggregation_decode_enable_radix_cache: bool = False
    disaggregation_decode_retraction_backup: Literal["cpu_tensor", "host_pool"] | None = None

    @property
    def ranks(self) -> int:
        return (self.tp_size or 1) * (self.pp_size or 1)


class Variables(Record, frozen=True):
    SGLANG_SWA_EVICTION_INTERVAL: Small | None = None
    SGLANG_OPT_RELEASE_PREFILL_SWA: bool | None = None
    SGLANG_OPT_UNIFIED_CACHE_FREE_OUT_OF_WINDOW_SLOTS: bool | None = None
    SGLANG_OPT_MAMBA_SKIP_DECODE_LOCK: bool | None = None
    SGLANG_OPT_MAMBA_HOST_ONLY_CHECKPOINT: bool | None = None
    SGLANG_RETRACT_DECODE_STEPS: Small | None = None
    SGLANG_DISABLE_OVERLAP_AFTER_PREFILL: bool | None = None


# By field of a configuration: the flag or variable that it is.
_SAME = {
    "page": "page_size",
    "rows": "max_running_requests",
    "policy": "radix_eviction_policy",
    "sessions": "enable_session_radix_cache",
    "states": "max_mamba_cache_size",
    "track_interval": "mamba_track_interval",
    "checkpoint_level": "hybrid_cache_checkpoints_level",
    "host_ratio": "hicache_ratio",
    "io_backend": "hicache_io_backend",
    "host_layout": "hicache_mem_layout",
    "prefetch_policy": "hicache_storage_prefetch_policy",
    "window_interval": "SGLANG_SWA_EVICTION_INTERVAL",
    "early_window_release": "SGLANG_OPT_RELEASE_PREFILL_SWA",
    "prefill_frees_window": "SGLANG_OPT_UNIFIED_CACHE_FREE_OUT_OF_WINDOW_SLOTS",
    "decode_unlocks_state": "SGLANG_OPT_MAMBA_SKIP_DECODE_LOCK",
    "unified": "enable_unified_memory",
    "host_only_states": "SGLANG_OPT_MAMBA_HOST_ONLY_CHECKPOINT",
}


def given_in(record: Record) -> dict[str, object]:
    given: dict[str, object] = msgspec.to_builtins(record)
    return given


class Launch(Record, frozen=True):
    flags: Flags
    model: Model = Model()
    env: Variables = Variables()
    decode: Flags | None = None  # a second server, which the first one prefills for

    def __post_init__(self) -> None:
        # Without these SGLang would size a pool by the machine's free memory.
        if self.flags.enable_hierarchical_cache and not self.flags.hicache_ratio:
            raise ValueError("enable_hierarchical_cache needs hicache_ratio")
        if self.model.mamba_chunk_size and not self.flags.max_mamba_cache_size:
            raise ValueError("a model with Mamba layers needs max_mamba_cache_size")
        flags, model = self.flags, self.model
        conflicts = {
            f"a launch has at most {MOST_RANKS} ranks": self.processes > MOST_RANKS,
            "dcp_size needs the model's attention to be mla": (flags.dcp_size or 1) > 1 and model.attention != "mla",
            "speculative_algorithm and speculative_num_steps go together": bool(flags.speculative_algorithm)
            != bool(flags.speculative_num_steps),
            "speculation is not run with pp_size or side_states": flags.speculative_algorithm
            and ((flags.pp_size or 1) > 1 or model.side_states),
            "enable_unified_memory with a window is run without a host tier": flags.enable_unified_memory
            and model.window
            and flags.enable_hierarchical_cache,
            # SGLang takes the launch, and says so at the first write.
            "side_states are stored only by the file backend": model.side_states
            and flags.hicache_storage_backend not in (None, "file"),
            "a backend of your own is run on one rank": flags.hicache_storage_backend == OWN_BACKEND
            and self.processes > 1,
        }
        for rule in (rule for rule, is_broken in conflicts.items() if is_broken):
            raise ValueError(rule)

    def require_a_pair(self) -> None:
        """One half of a pair is a launch too, but no case."""
        modes = [server.flags.disaggregation_mode for server in self.servers]
        if modes not in ([None], ["prefill", "decode"]):
            raise ValueError("disaggregation_mode must be prefill in `flags` and decode in `decode`")
        shared = ("page_size", "tp_size", "dcp_size", "speculative_num_steps", "enable_int8_mamba_checkpoint")
        for name in shared if self.decode else ():
            if getattr(self.flags, name) != getattr(self.decode, name):
                raise ValueError(f"the prefill and the decode server need the same {name}")
        if self.decode and (self.flags.pp_size or self.decode.pp_size):
            raise ValueError("disaggregation is not run with pp_size")
        if TIERS.index(self.servers[-1].config().tier) > TIERS.index(self.config().tier):
            raise ValueError("the decode server has a tier that the prefill server lacks")

    @property
    def servers(self) -> list[Launch]:
        return [Launch(flags, self.model, self.env) for flags in (self.flags, self.decode) if flags]

    @property
    def processes(self) -> int:
        return self.flags.ranks + (self.decode.ranks if self.decode else 0)

    @property
    def deployments(self) -> set[str]:
        """What it has beyond one plain rank."""
        flags, model = self.flags, self.model
        has_other_pools = flags.enable_int8_mamba_checkpoint or flags.enable_unified_memory or model.side_states
        present = {
            "ranks": (flags.tp_size or 1) > 1,
            "stages": (flags.pp_size or 1) > 1,
            "disaggregation": self.decode,
            "speculation": flags.speculative_algorithm,
            "context": (flags.dcp_size or 1) > 1,
            "pools": has_other_pools or model.attention != "mha",
            "backends": flags.hicache_storage_backend not in (None, "file"),
        }
        return {name for name, is_there in present.items() if is_there}

    @property
    def arguments(self) -> list[str]:
        words = []
        for name, value in given_in(self.flags).items():
            text = json.dumps(value, separators=(",", ":")) if isinstance(value, dict) else str(value)
            words += [f"--{name.replace('_', '-')}", *([] if value is True else [text])]
        if steps := self.flags.speculative_num_steps:  # one chain of drafts
            words += ["--speculative-eagle-topk", "1", "--speculative-num-draft-tokens", str(steps + 1)]
        return words

    @property
    def new_choices(self) -> set[str]:
        """The flags whose value the spec does not know."""
        return {flag for flag, known in CHOICES.items() if getattr(self.flags, flag) not in (None, *known, *NOT_DRAWN)}

    @property
    def variables(self) -> dict[str, str]:
        return {name: str(int(value)) for name, value in msgspec.to_builtins(self.env).items()}

    def config(self, resolved: Mapping[str, object] | None = None, **pools: int) -> Config:
        """The cache that it asks for. Only a running SGLang can add its `resolved` values, and its pools' sizes."""
        flags, model = self.flags, self.model
        values = given_in(flags) | given_in(self.env) | dict(resolved or {})
        values = {name: it for name, it in values.items() if name == EVICTION or name not in self.new_choices}
        own = {field: values[name] for field, name in _SAME.items() if values.get(name) is not None}
        own |= dict.fromkeys(("full_pages", "swa_pages"), flags.max_total_tokens // (flags.page_size or 1))
        own |= {"window": model.window, "kv_events": bool(flags.kv_events_config), "served": True}
        own |= {"eagle": bool(flags.speculative_algorithm and not model.mamba_chunk_size)}
        own |= (
            {"heads": model.heads} if model.attention == "mha" else {"attention": "mla", "head_bytes": 8 * model.heads}
        )
        own["page"] = cast(int, own.get("page", 1)) * (flags.dcp_size or 1)
        caches_on_decode = flags.disaggregation_decode_enable_radix_cache
        own["is_sent_windows"] = bool(caches_on_decode and model.window and own["page"] != 1)
        if model.mamba_chunk_size:
            cap, strategy = values.get("mamba_max_states_per_path"), values.get("mamba_radix_cache_strategy")
            own |= {
                "mamba": "no_buffer" if strategy == "no_buffer" else "extra_buffer",
                "state_chunk": model.mamba_chunk_size,
                "two_track_slots": strategy != "extra_buffer_lazy" and not values.get("disable_overlap_schedule"),
                "states_per_path": cap if isinstance(cap, int) and cap > 0 else None,
            }
        if flags.enable_hierarchical_cache:
            options = flags.hicache_storage_backend_extra_config
            own |= {
                "write_policy": values.get("hicache_write_policy", "write_through"),
                "storage": bool(flags.hicache_storage_backend),
                "buffer_only": values.get("hicache_host_memory_mode") == "buffer_only",
                "prefix_keys": bool(options and options.hicache_storage_pass_prefix_keys),
            }
        if flags.enable_hierarchical_cache and flags.enable_unified_memory:  # SGLang allows no other
            own |= {"io_backend": "kernel", "host_layout": "page_first"}
        if own.get("buffer_only") and own["write_policy"] == "write_back":
            own["write_policy"] = "write_through"
        return msgspec.convert(own | pools, Config)
