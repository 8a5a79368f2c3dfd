"""The release that the adapter is written for. Its methods are all the points at which another may differ."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from types import SimpleNamespace
from typing import TYPE_CHECKING, TypeVar

from sglang.srt.managers import io_struct
from sglang.srt.managers.cache_controller import HiCacheController
from sglang.srt.mem_cache import utils
from sglang.srt.utils import poll_timer

from radixspec.differential.adapter.hardware.standins import Clock, Replacement
from radixspec.differential.adapter.theirs import Adder, Cache, Message, Params, Receipt, RequestKv, Result, Server
from radixspec.differential.errors import NotOffered
from radixspec.differential.formats.config import Config
from radixspec.differential.formats.launch import Launch
from radixspec.models.state import FULL, HOST, SWA

if TYPE_CHECKING:
    from radixspec.differential.adapter.stack import Stack

Driver = TypeVar("Driver")


class Release:
    follows_spec = True
    matches_read_only = True  # its cores can say where a key leads without changing anything
    shows_staging_locks = True
    can_be_served = True

    def require(self, config: Config) -> None:
        """Raises NotOffered for a feature that it lacks."""
        if config.policy not in getattr(utils, "_EVICTION_POLICY_FACTORIES", [config.policy]):
            raise NotOffered(f"the {config.policy} policy")

    def building(self, config: Config, core: str, params: Params) -> AbstractContextManager[None]:
        """The cache and its host tier are built within this."""
        return nullcontext()

    def adapted(self, theirs: Callable[..., Result]) -> Callable[..., Result]:
        """One of SGLang's classes or functions, made to take the newest release's arguments."""
        return theirs

    def driver(self, ours: type[Driver]) -> type[Driver]:
        """The scheduler, rank, recorder, names or transfers that drive it."""
        return ours

    def timing(self) -> list[Replacement]:
        """The case steps the storage workers and moves the clock, so that nothing depends on real time."""
        return [
            (HiCacheController, "_start_storage_worker", lambda self, name, target: None),
            (poll_timer, "time", SimpleNamespace(perf_counter=lambda: Clock.now)),
        ]

    def flags_of(self, launch: Launch) -> list[str]:
        return launch.arguments

    def require_sessions(self) -> None:
        pass

    def ready_states(self, server: Server) -> None:
        """Gives a scheduler's allocator and pool what the adapter reaches Mamba states through."""

    def session_slots(self, cache: Cache) -> dict[str, Result]:
        return dict(cache.session.slots)

    def output_row(self, message: Message, index: int) -> tuple[Sequence[int], int | None, dict[str, object] | None]:
        """One request's new tokens, and its cached tokens in all and by tier, if the message has them."""
        stats = message.request_stats and message.request_stats[index]
        counts = (stats.cached_tokens, stats.cached_tokens_details) if stats else (None, None)
        return io_struct.row_output_ids(message, index), *counts

    def room_for_a_chunk(self, adder: Adder) -> int | None:
        return int(adder.memory_budget.available_chunk_tokens(1 << 30) or 0)

    def window_floor(self, kv: RequestKv) -> int:
        return int(kv.get_evicted_seqlen(SWA))

    def components_held(self, stack: Stack, receipt: Receipt, tier: str, window_released: bool) -> set[str]:
        held = {component for component, kind in stack.kinds.items() if kind not in receipt.skipped_lock_components}
        if window_released:
            held &= {FULL}
        if tier == HOST and stack.kinds[FULL] not in receipt.component_host_lock_uuids:
            held -= {FULL}
        return held
