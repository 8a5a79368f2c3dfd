"""One core's ranks, stepped together."""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

import torch

from radixspec.differential.adapter import release
from radixspec.differential.adapter.exceptions import swallowed
from radixspec.differential.adapter.hardware import kernels, standins
from radixspec.differential.adapter.hardware.collectives import Baton, two_ranks
from radixspec.differential.adapter.rank import Rank
from radixspec.differential.adapter.theirs import Arguments
from radixspec.differential.formats import operations as ops
from radixspec.differential.formats.config import Config
from radixspec.invariants.observation import Observation

from . import media
from .build import build
from .launch import configured
from .transfers import WORKERS

SETTLE_ROUNDS = 12  # a prefetch needs four, and may be retried twice
_WORKERS_WITH_COLLECTIVES = ("query", "sync")


class Deployment:
    def __init__(self, config: Config, core: str, device: str, server_args: Arguments, folder: Path | None) -> None:
        self.config = config
        self.baton = Baton() if config.ranks > 1 else None
        self.ranks: list[Rank] = []

        def start(number: int) -> None:
            own = folder and folder / f"{core}-{number}"
            stack = build(config, core, device, server_args, own, "scheduler" if self.baton else None)
            self.ranks.append(release.driver(Rank)(stack, own))

        self._each(start)

    def observe(self) -> list[Observation]:
        return [rank.observe() for rank in self.ranks]

    def step(self, op: ops.Op) -> None:
        swallowed.errors.clear()
        self._step(op)
        swallowed.raise_first()

    def _step(self, op: ops.Op) -> None:
        match op:
            case ops.Settle():
                self._settle()
            case ops.Release() | ops.Flush():
                self._each(lambda number: self.ranks[number].release_everything())
                self._settle()
                if isinstance(op, ops.Flush) and not self.ranks[0].cache.transfers_in_flight():
                    self._each(lambda number: self.ranks[number].reset())
            case ops.Drain():
                self._drain()
            case ops.Work():
                self._work(op)
            case _:
                self._apply(op)

    def _each(self, job: Callable[[int], None]) -> None:
        if self.baton:
            self.baton.run([partial(job, 0), partial(job, 1)])
        else:
            job(0)

    def _apply(self, op: ops.Op, numbers: list[int] | None = None) -> None:
        chosen = self._chosen(op) if numbers is None else numbers
        self._each(lambda number: self.ranks[number].apply(op) if number in chosen else None)

    def _chosen(self, op: ops.Op) -> list[int]:
        only = getattr(op, "rank", None)
        return list(range(len(self.ranks))) if only is None else [only % len(self.ranks)]

    def _work(self, op: ops.Work) -> bool:
        ready = [n for n, rank in enumerate(self.ranks) if rank.transfers and rank.transfers.has_work(op.worker)]
        if op.worker not in _WORKERS_WITH_COLLECTIVES:
            ready = [number for number in ready if number in self._chosen(op)]
        elif len(ready) < len(self.ranks):
            ready = []  # the rank that is ahead would wait for the other
        if ready:
            self._apply(op, ready)
        return bool(ready)

    def _drain(self) -> None:
        # Under write_back, storage writes can hold the whole host, so the device may take several rounds.
        for _ in range(len(self.ranks[0].last.nodes) + 1):
            self._each(lambda number: self.ranks[number].drain_device())
            if not self.config.write_policy:
                return
            self._settle()
            self._each(lambda number: self.ranks[number].drain_host())
            if not self.ranks[0].cache.full_evictable_size():
                return

    def _settle(self) -> None:
        tiers = [rank.transfers for rank in self.ranks if rank.transfers]
        for _ in range(SETTLE_ROUNDS):
            before = [transfers.pending() for transfers in tiers]
            if not any(before):
                return
            for transfers in tiers:
                transfers.land_all()
            for worker in WORKERS:
                while self._work(ops.Work(worker)):
                    pass
            self._apply(ops.Poll())
            # A prefetch staged for a waiting request stays until that request is admitted.
            if all(set(counts) <= {"staging", "prefetch budget"} for counts in before) and before == [
                transfers.pending() for transfers in tiers
            ]:
                return


@contextmanager
def deployed(config: Config, device: str) -> Iterator[Callable[[str], Deployment]]:
    """Yields a function that starts a core. Storage is removed on the way out."""
    with ExitStack() as undo:
        undo.enter_context(torch.inference_mode())
        server_args = undo.enter_context(configured(config, device))
        if config.write_policy:
            undo.enter_context(kernels.watched(config, device))
        if config.media:
            undo.enter_context(media.enabled())
        undo.enter_context(standins.repeatable_addresses())
        if config.ranks > 1:
            undo.enter_context(two_ranks())
        folder = Path(undo.enter_context(tempfile.TemporaryDirectory(prefix="radixspec-"))) if config.storage else None
        yield lambda core: Deployment(config, core, device, server_args, folder)
