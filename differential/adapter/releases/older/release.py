"""What an older release lacks, and how its classes and functions are called."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from types import SimpleNamespace
from typing import TYPE_CHECKING

import torch
from msgspec.structs import replace
from sglang.srt.distributed import parallel_state
from sglang.srt.environ import envs
from sglang.srt.managers import cache_controller
from sglang.srt.mem_cache import kv_cache_builder, memory_pool, unified_radix_cache
from sglang.srt.mem_cache.base_prefix_cache import EvictParams
from sglang.srt.mem_cache.cache_init_params import CacheInitParams
from sglang.srt.mem_cache.hybrid_cache import hybrid_cache_controller
from sglang.srt.mem_cache.unified_cache.component_type import ComponentType
from sglang.srt.mem_cache.unified_cache.unified_tree_core import UnifiedTreeCore
from sglang.srt.runtime_context import override_platform, publish
from sglang.srt.server_args import ServerArgs
from sglang.srt.utils import poll_timer

from radixspec.differential.adapter.hardware import machine, standins
from radixspec.differential.adapter.hardware.standins import Replacement
from radixspec.differential.adapter.releases.newest import Driver, Release
from radixspec.differential.adapter.theirs import (
    Adder,
    Cache,
    Message,
    Params,
    Receipt,
    RequestKv,
    Result,
    Server,
    Tensor,
)
from radixspec.differential.errors import NotOffered
from radixspec.differential.formats.config import Config
from radixspec.differential.formats.launch import Launch
from radixspec.models.state import FULL, MAMBA, SWA

from .lending import accepted, parameters_of

if TYPE_CHECKING:
    from radixspec.differential.adapter.stack import Stack


class OlderRelease(Release):
    follows_spec = False
    matches_read_only = hasattr(UnifiedTreeCore, "match_full_device_prefix")
    shows_staging_locks = False
    can_be_served = hasattr(unified_radix_cache.UnifiedRadixCache, "claim_kv_row")

    def require(self, config: Config) -> None:
        if config.sessions or config.host_only_states or config.prefix_keys or config.media:
            raise NotOffered("sessions, host-only states, media or prefix keys in their present form")
        if config.unified or config.linker:
            raise NotOffered("the unified pool or the linker in their present form")
        if config.policy in ("slru", "tlru") and "eviction_policy_config" not in parameters_of(CacheInitParams):
            raise NotOffered(f"the {config.policy} threshold")
        super().require(config)

    @contextmanager
    def building(self, config: Config, core: str, params: Params) -> Iterator[None]:
        if config.ring and not params.token_to_kv_pool_allocator.swa_req_ring:
            raise NotOffered("the ring")
        params.tree_components = tuple(ComponentType[name.upper()] for name in config.settings().components)
        try:
            with envs.SGLANG_UNIFIED_RADIX_TREE_CORE_BACKEND.override(core):
                yield
        except ValueError as refusal:
            if "support" not in str(refusal):
                raise
            raise NotOffered(f"what they need ({str(refusal).split(';')[0]})") from None

    def adapted(self, theirs: Callable[..., Result]) -> Callable[..., Result]:
        """Unless more has changed, the arguments that it does not know yet are left out."""
        return _TRANSLATIONS.get(theirs) or partial(_with_known_arguments, theirs)

    def driver(self, ours: type[Driver]) -> type[Driver]:
        from .drivers import DRIVERS  # they are subclasses of the adapter's own, which need this object first

        return next(older for older in DRIVERS if issubclass(older, ours))

    def timing(self) -> list[Replacement]:
        clock = SimpleNamespace(**vars(time) | dict.fromkeys(("monotonic", "perf_counter"), lambda: standins.Clock.now))
        timed = (cache_controller, hybrid_cache_controller, unified_radix_cache, poll_timer)
        threads = SimpleNamespace(**vars(threading) | {"Thread": _UnstartedThread})
        unpinned = [] if torch.cuda.is_available() else [(torch, "tensor", partial(machine.unpinned, torch.tensor))]
        return [
            (cache_controller, "threading", threads),
            *((module, "time", clock) for module in timed),
            *unpinned,
            *_groups(),
        ]

    def flags_of(self, launch: Launch) -> list[str]:
        """Before there were levels, every chunk kept its state."""
        if "hybrid_cache_checkpoints_level" not in parameters_of(ServerArgs):
            launch = replace(launch, flags=replace(launch.flags, hybrid_cache_checkpoints_level=None))
        return launch.arguments

    def require_sessions(self) -> None:
        raise NotOffered("sessions in their present form")

    def ready_states(self, server: Server) -> None:
        allocator = server.token_to_kv_pool_allocator
        allocator.state = server.req_to_token_pool.state
        allocator.state.bind_routes(allocator.get_kvcache().layer_router)

    def session_slots(self, cache: Cache) -> dict[str, Result]:
        return {}

    def output_row(self, message: Message, index: int) -> tuple[Sequence[int], int | None, dict[str, object] | None]:
        tiers = message.cached_tokens_details
        return message.output_ids[index], message.cached_tokens[index], tiers[index] if tiers else None

    def room_for_a_chunk(self, adder: Adder) -> None:
        return None

    def window_floor(self, kv: RequestKv) -> int:
        return int(kv.get_evicted_seqlen(ComponentType.SWA))

    def components_held(self, stack: Stack, receipt: Receipt, tier: str, window_released: bool) -> set[str]:
        """The first receipts list the nodes on which a component was passed over, and later ones the components."""
        skipped = getattr(receipt, "skip_lock_node_ids", None) or getattr(receipt, "skipped_lock_components", ())
        held = {component for component, kind in stack.kinds.items() if kind not in skipped}
        if SWA in stack.kinds and isinstance(skipped, dict):
            held.add(SWA)
        return held - {SWA, MAMBA} if window_released else held | {FULL}


def _with_known_arguments(function: Callable[..., Result], /, *arguments: Params, **options: Params) -> Result:
    return function(*arguments, **accepted(function, **options))


def _server_args(**arguments: Params) -> Result:
    if arguments.get("enable_encoder_swa_bounded_replay") and not hasattr(
        ServerArgs, "enable_encoder_swa_bounded_replay"
    ):
        raise NotOffered("the request window")
    return _with_known_arguments(ServerArgs, **{name: value for name, value in arguments.items() if value is not None})


def _platform(is_integrated_gpu: bool) -> Result:
    if is_integrated_gpu:
        raise NotOffered("a rule for integrated GPUs")
    return nullcontext()


def _rows(kind: Callable[..., Result], row_width: int, **arguments: Params) -> Result:
    return kind(max_context_len=row_width, **arguments)


def _write_place(slots: Tensor, physical: bool, window_locs: dict[str, Tensor] | None) -> Result:
    if not (window_locs or "physical" in parameters_of(memory_pool.KVWriteLoc)):
        return slots
    window = window_locs and next(iter(window_locs.values()))
    return _with_known_arguments(memory_pool.KVWriteLoc, loc=slots, swa_loc=window, physical=physical)


def _build_kv_cache(**arguments: Params) -> Result:
    alone = SimpleNamespace(cpu_group=None, tp_size=1, tp_rank=0, pp_size=1, pp_rank=0, attn_cp_size=1, attn_cp_rank=0)
    groups = dict.fromkeys(("attn_tp_cpu_group", "tp_cpu_group", "attn_cp_cpu_group"))
    worker = arguments["tp_worker"]
    pools = worker.get_memory_pool()[:2]
    worker.get_memory_pool = lambda: pools
    arguments["model_config"].is_deepseek_v4_arch = arguments["model_config"].is_compressed_kv_arch
    groups |= dict.fromkeys(("tp_group", "pp_group", "ps"), alone)
    return _with_known_arguments(kv_cache_builder.build_kv_cache, **arguments, **groups)


def _eviction_params(window_num_tokens: dict[str, int], **others: int) -> Params:
    return EvictParams(swa_num_tokens=window_num_tokens.get(SWA, 0), **others)


_TRANSLATIONS: dict[object, Callable[..., Result]] = {
    ServerArgs: _server_args,
    override_platform: _platform,
    memory_pool.ReqToTokenPool: partial(_rows, memory_pool.ReqToTokenPool),
    memory_pool.HybridReqToTokenPool: partial(_rows, memory_pool.HybridReqToTokenPool),
    memory_pool.KVWriteLoc: _write_place,
    kv_cache_builder.build_kv_cache: _build_kv_cache,
    EvictParams: _eviction_params,
}


class _UnstartedThread(threading.Thread):
    def start(self) -> None:
        """The case steps the storage workers."""

    def join(self, timeout: float | None = None) -> None:
        pass


def _groups() -> list[Replacement]:
    """Before ranks could be published, they were read from the process groups."""
    alone = SimpleNamespace(world_size=1, rank_in_group=0, cpu_group=None)
    names = () if "ranks" in parameters_of(publish) else ("_TP", "_PP", "_ATTN_TP", "_ATTN_CP")
    return [(parallel_state, name, alone) for name in names]
