"""A case's configuration: which cache is built, and with which options."""

import json
import math
from typing import Annotated, Literal

from msgspec import Meta, Struct

from radixspec.models.serving.requests import Serving
from radixspec.models.state import Settings
from radixspec.models.tree.policies import FULL_RANKS

MAX_POOL_TOKENS = 1 << 20
Small = Annotated[int, Meta(ge=1, le=4096)]
Size = Annotated[int, Meta(ge=1, le=MAX_POOL_TOKENS)]
Component = Literal["full", "swa", "short_swa", "mamba"]
WORD = r"^[A-Za-z0-9][\w-]{0,39}\Z"
Choice = Annotated[str, Meta(pattern=WORD)]  # any that the target offers
EVICTION = "radix_eviction_policy"
WritePolicy = Literal["write_through", "write_through_selective", "write_back"]
TIERS = ("device", "host", "storage")
DRIVERS = ("directed", "served")
MOST_RANKS = 8  # each is a process
RING_COMPRESSION = 4  # DeepSeek-V4 keeps one row for this many tokens


class Record(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """A misspelt field is an error, never a silent default."""


class Config(Record, frozen=True):
    page: Small = 1
    window: Size | None = None
    short_window: Size | None = None
    ring: bool = False
    unified: bool = False
    mamba: Literal["no_buffer", "extra_buffer"] | None = None
    eagle: bool = False
    media: bool = False
    sessions: bool = False
    policy: Choice = "lru"
    policy_threshold: Annotated[int, Meta(ge=0, le=MAX_POOL_TOKENS)] = 2

    full_pages: Size = 32
    swa_pages: Size = 32
    states: Small = 16
    rows: Small = 4
    sorted_free_lists: bool = False

    window_interval: Small = 1
    early_window_release: bool = False
    prefill_frees_window: bool = True
    state_chunk: Small = 1
    track_interval: Small = 1
    two_track_slots: bool = False
    checkpoint_level: Literal[2, 3] = 2
    states_per_path: Small | None = None
    decode_unlocks_state: bool = False

    write_policy: WritePolicy | None = None
    host_ratio: Annotated[float, Meta(ge=0.1, le=16)] = 2.0
    load_back_threshold: Small = 1
    host_only_states: bool = False
    kv_events: bool = False
    storage: bool = False
    buffer_only: bool = False
    prefix_keys: bool = False
    prefetch_policy: Literal["wait_complete", "best_effort", "timeout"] = "wait_complete"
    linker: Literal["layer_wise", "prefetch", "async_prefetch"] | None = None
    ranks: Literal[1, 2] = 1
    is_sent_windows: bool = False  # by a prefill server, so that a match needs none

    attention: Literal["mha", "mla"] = "mha"
    dtype: Literal["float16", "bfloat16", "float8_e4m3fn"] = "bfloat16"
    heads: Annotated[int, Meta(ge=1, le=128)] = 1
    head_bytes: Annotated[int, Meta(ge=8, le=2048, multiple_of=8)] = 8
    first_layer: Annotated[int, Meta(ge=0, le=256)] = 0
    io_backend: Literal["direct", "kernel"] = "direct"
    host_layout: Literal["page_first_direct", "layer_first", "page_first"] = "page_first_direct"

    drain_first: Component = "full"
    served: bool = False  # it follows from a launch, and SGLang decides what goes together

    def __post_init__(self) -> None:
        layouts = ("layer_first", "page_first" if self.io_backend == "kernel" else "page_first_direct")
        pool_tokens = max(self.full_pages, self.swa_pages) * self.page
        conflicts = {
            f"a pool holds at most {MAX_POOL_TOKENS} tokens": pool_tokens > MAX_POOL_TOKENS,
            "a layer holds at most 1 GiB": pool_tokens * self.heads * self.head_bytes > 1 << 30,
            "a pool needs at least 2 pages": min(self.full_pages, self.swa_pages) < 2,
            "mamba 'no_buffer' needs page 1": self.mamba == "no_buffer" and self.page > 1,
            "one of state_chunk and page must divide the other": self.mamba
            and max(self.state_chunk, self.page) % min(self.state_chunk, self.page),
            "is_sent_windows is for a served case": self.is_sent_windows and not self.served,
            "mamba needs at least 4 states": self.mamba and self.states < 4,
            "eagle keys are not used with mamba": self.eagle and self.mamba,
            "ring needs a window, no mamba, and a page that is a multiple of 4": self.ring
            and (not self.window or self.mamba or self.page % RING_COMPRESSION),
            "sessions take neither joint_lru nor state_cost": self.sessions
            and self.policy in ("joint_lru", "state_cost"),
            "host_only_states needs mamba and a host cache": self.host_only_states
            and not (self.mamba and self.write_policy and not self.buffer_only),
            "media is not used with eagle or kv_events": self.media and (self.eagle or self.kv_events),
            "unified is not used with ring, mla, a write_policy or a linker": self.unified
            and not self.served
            and (self.ring or self.attention == "mla" or self.write_policy or self.linker),
            "unified needs a row of a multiple of 16 bytes; set head_bytes": self.unified
            and self.heads * self.head_bytes % 16,
            "short_window needs unified and a longer window": self.short_window
            and not (self.unified and self.short_window < (self.window or 0)),
            "a linker is not used with a write_policy or sessions": self.linker
            and (self.write_policy or self.sessions),
            "prefix_keys needs storage": self.prefix_keys and not self.storage,
            "ring has one pool shape": self.ring
            and (self.attention, self.dtype, self.heads, self.first_layer, self.io_backend, self.host_layout)
            != ("mha", "bfloat16", 1, 0, "direct", "page_first_direct"),
            "mla has no window, no mamba and one head": self.attention == "mla"
            and not self.served
            and (self.window or self.mamba or self.heads > 1),
            "storage and two ranks need a write_policy": (self.storage or self.ranks > 1) and not self.write_policy,
            "buffer_only needs storage, a paged layout and a write-through policy": self.buffer_only
            and (not self.storage or self.ring or self.write_policy == "write_back"),
            "buffer_only needs a host pool of two windows": self.buffer_only
            and self.window
            and int(self.swa_pages * self.host_ratio) < 2 * math.ceil(self.window / self.page),
            "a host pool needs at least one page": self.write_policy and self.full_pages * self.host_ratio < 1,
            f"io_backend {self.io_backend!r} takes host_layout {' or '.join(layouts)}": self.host_layout not in layouts,
            "mamba has no layer_first host layout": self.mamba and self.host_layout == "layer_first",
        }
        for rule, broken in conflicts.items():
            if broken:
                raise ValueError(rule)

    @property
    def tier(self) -> str:
        """The lowest tier in use."""
        return "storage" if self.storage or self.linker else "host" if self.write_policy else "device"

    @property
    def new_choices(self) -> set[str]:
        """The flags whose value the spec does not know."""
        return set() if self.policy in FULL_RANKS else {EVICTION}

    @property
    def python_only(self) -> str | None:
        """The feature that the Rust core lacks, if one is in use."""
        return "sessions" if self.sessions else "several windows" if self.short_window else None

    @property
    def row_width(self) -> int:
        """In a unified pool, one request may take the whole arena for its Full KV."""
        others = len(self.settings().windows) * self.swa_pages + self.states + 1 if self.unified else 0
        return (self.full_pages + others + 1) * self.page

    @property
    def hashes_pages(self) -> bool:
        # Host SWA and Mamba slots can be read only on hashed nodes.
        return self.tier == "storage" or self.kv_events or bool(self.write_policy and (self.window or self.mamba))

    @property
    def policy_config(self) -> dict[str, int] | None:
        name = {"slru": "protected_threshold", "tlru": "threshold"}.get(self.policy)
        return {name: self.policy_threshold} if name else None

    @property
    def window_switches(self) -> dict[str, object]:
        """As SGLang's environment variables."""
        return {
            "SGLANG_SWA_EVICTION_INTERVAL": self.window_interval,
            "SGLANG_OPT_RELEASE_PREFILL_SWA": self.early_window_release,
            "SGLANG_OPT_UNIFIED_CACHE_FREE_OUT_OF_WINDOW_SLOTS": self.prefill_frees_window,
        }

    @property
    def state_flags(self) -> dict[str, object]:
        """As SGLang's launch arguments."""
        return {
            "mamba_radix_cache_strategy": self.mamba or "no_buffer",
            "mamba_track_interval": self.track_interval,
            "hybrid_cache_checkpoints_level": self.checkpoint_level,
            "mamba_max_states_per_path": self.states_per_path,
        }

    @property
    def hicache_flags(self) -> dict[str, object]:
        flags: dict[str, object] = {
            "enable_hierarchical_cache": bool(self.write_policy),
            "hicache_write_policy": self.write_policy or "write_through",
            "hicache_ratio": self.host_ratio,
            "hicache_io_backend": self.io_backend,
            "hicache_mem_layout": self.host_layout,
            "hicache_host_memory_mode": "buffer_only" if self.buffer_only else "cache",
        }
        if self.storage:
            flags["hicache_storage_backend"] = "file"
            flags["hicache_storage_backend_extra_config"] = json.dumps(
                {"prefetch_threshold": 1, "hicache_storage_pass_prefix_keys": self.prefix_keys}
            )
            flags["hicache_storage_prefetch_policy"] = self.prefetch_policy
            flags["hicache_storage_prefetch_retry_poll_interval"] = 2
            flags["hicache_storage_prefetch_retry_max_attempts"] = 2
        if self.linker:
            flags |= {"enable_unified_cache_external_linker": True, "unified_cache_external_linker_config": {}}
        return flags

    def settings(self) -> Settings:
        """What the spec is told. It comes from here, never from the cache that SGLang built."""
        default_cap = 1 if self.checkpoint_level < 3 else None
        return Settings(
            page=self.page,
            window=self.window,
            short_window=self.short_window,
            gated=not (self.ring or self.is_sent_windows),
            state_grid=math.lcm(self.state_chunk, self.page) if self.mamba else None,
            states_per_path=(self.states_per_path or default_cap) if self.mamba else None,
            policy=self.policy,
            protected_hits=self.policy_threshold,
            tail_budget=self.policy_threshold,
            write_policy=self.write_policy,
            buffer_only=self.buffer_only,
            swa_host_pool=bool(self.window and self.write_policy and not self.ring),
            host_only_states=self.host_only_states,
            unified=self.unified,
            linked=bool(self.linker),
        )

    def serving(self) -> Serving:
        return Serving(
            self.settings(),
            bigram=self.eagle,
            shares_an_arena=self.unified,
            tracks_states=self.mamba == "extra_buffer",
            keeps_previous_state=self.two_track_slots,
            track_grid=math.lcm(self.track_interval, self.state_chunk, self.page),
            state_per_chunk=self.checkpoint_level >= 3 or bool(self.window),
            decode_unlocks_state=self.decode_unlocks_state,
            window_interval=self.window_interval,
            early_window_release=self.early_window_release,
            prefill_frees_window=self.prefill_frees_window,
            replayed_tail=(self.window or 0) if self.ring else 0,
            load_back_threshold=self.load_back_threshold,
            host_ratio=self.host_ratio,
            rows=self.rows,
        )
