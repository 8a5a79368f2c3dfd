"""The release that the adapter is written for. Its methods are all the points at which another may differ."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from types import SimpleNamespace
from typing import TYPE_CHECKING, TypeVar

from sglang.srt.managers.cache_controller import HiCacheController
from sglang.srt.utils import poll_timer

from radixspec.differential.adapter.hardware.standins import Clock, Replacement
from radixspec.differential.adapter.theirs import Params, Receipt, Req, Result
from radixspec.differential.formats.config import Config
from radixspec.models.state import FULL, HOST, SWA

if TYPE_CHECKING:
    from radixspec.differential.adapter.directed.build import Stack

Driver = TypeVar("Driver")


class Release:
    follows_spec = True
    matches_read_only = True  # its cores can say where a key leads without changing anything
    shows_staging_locks = True

    def require(self, config: Config) -> None:
        """Raises NotOffered for a feature that it lacks."""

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

    def window_floor(self, request: Req) -> int:
        return int(request.kv.get_evicted_seqlen(SWA))

    def components_held(self, stack: Stack, receipt: Receipt, tier: str, window_released: bool) -> set[str]:
        held = {component for component, kind in stack.kinds.items() if kind not in receipt.skipped_lock_components}
        if window_released:
            held &= {FULL}
        if tier == HOST and stack.kinds[FULL] not in receipt.component_host_lock_uuids:
            held -= {FULL}
        return held
