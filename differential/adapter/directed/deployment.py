"""One core's ranks, stepped together."""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import chain
from pathlib import Path

import torch
from msgspec.structs import replace

from radixspec.differential.adapter import release
from radixspec.differential.adapter.exceptions import swallowed
from radixspec.differential.adapter.hardware import kernels, standins
from radixspec.differential.adapter.hardware.collectives import Baton, two_ranks
from radixspec.differential.adapter.interface import Member
from radixspec.differential.adapter.rank import Rank, drain
from radixspec.differential.adapter.theirs import Arguments
from radixspec.differential.adapter.transfers import WORKERS
from radixspec.differential.formats import operations as ops
from radixspec.differential.formats.config import Config
from radixspec.invariants.observation import Look, Observation
from radixspec.invariants.traffic import Stalled
from radixspec.models.events import Event

from . import media
from .build import build
from .launch import configured
from .operations import Operator

SETTLE_ROUNDS = 12  # a prefetch needs four, and may be retried twice
LAST_OFFERS = 12  # SGLang refuses a load-back, or puts a staged prefetch off, a few times before it does without
_WORKERS_WITH_COLLECTIVES = ("query", "sync")


class Deployment:
    def __init__(self, config: Config, core: str, device: str, server_args: Arguments, folder: Path | None) -> None:
        self.config, self.serving = config, config.serving()
        self.baton = Baton() if config.ranks > 1 else None
        self.ranks: list[Rank] = []
        self.empty = partial(Deployment, config, core, device, server_args, folder and folder / "empty")

        def start(number: int) -> None:
            own = folder and folder / f"{core}-{number}"
            stack = build(config, core, device, server_args, own, "scheduler" if self.baton else None)
            self.ranks.append(release.driver(Rank)(stack, own))

        self._each(start)
        self.operators = [Operator(rank) for rank in self.ranks]
        self.members = [Member(config, self.serving)] * config.ranks

    def take(self, op: ops.Op, look: bool = True) -> Iterator[Look]:
        for each in chain(self._last_offers() if isinstance(op, ops.Release) else (), [op]):
            self.step(each)
            if look:
                yield Look(str(each.__struct_config__.tag), dict(enumerate(self.observe())))

    def take_activity(self) -> bool:
        return self.ranks[0].log.take_activity()

    def take_unseen(self) -> dict[int, list[Event]]:
        return {number: rank.log.take() for number, rank in enumerate(self.ranks)}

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
                self._each(lambda number: self.operators[number].release_all())
                self._settle()
                if isinstance(op, ops.Flush) and not self.ranks[0].cache.transfers_in_flight():
                    self._each(lambda number: self.operators[number].reset())
            case ops.Drain():
                self._drain()
            case ops.Work():
                self._work(op)
            case _:
                self._apply(op)

    def _last_offers(self) -> Iterator[ops.Op]:
        """The request that was refused last, and still waits, gets the server to itself."""
        operator, scheduler = self.operators[0], self.operators[0].scheduler
        name = next((name for name in reversed(scheduler.refused) if name in scheduler.waiting), None)
        if name is None or self.baton:
            return
        yield from (ops.Abort(other) for other in scheduler.live() if other != name)
        yield from map(ops.Unlock, list(operator.bare_locks))
        offer = ops.Admit((scheduler.prompts[name],), scheduler.refused[name])
        for _ in range(LAST_OFFERS):
            yield from (ops.Settle(), offer)
            if name not in scheduler.waiting:
                return
        if self._is_served_from_an_empty_cache(offer, scheduler.tokens_of(name)):
            operator.log.note(Stalled(name, offer.chunk))

    def _is_served_from_an_empty_cache(self, offer: ops.Admit, tokens: tuple[int, ...]) -> bool:
        prompt = replace(offer.prompts[0], key=replace(offer.prompts[0].key, tokens=tokens))
        empty = self.empty()
        for op in (ops.Arrive(prompt), ops.Settle(), ops.Admit((prompt,), offer.chunk)):
            empty.step(op)
        return prompt.request not in empty.operators[0].scheduler.waiting

    def _each(self, job: Callable[[int], None]) -> None:
        if self.baton:
            self.baton.run([partial(job, 0), partial(job, 1)])
        else:
            job(0)

    def _apply(self, op: ops.Op, numbers: list[int] | None = None) -> None:
        chosen = self._chosen(op) if numbers is None else numbers
        self._each(lambda number: self.operators[number].apply(op) if number in chosen else None)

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
        drain(self.ranks, self._each, self._settle)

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
