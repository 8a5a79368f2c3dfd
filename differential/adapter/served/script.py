"""What each operation of a served case asks of a deployment, be it one scheduler or several processes."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import NamedTuple

from radixspec.differential.formats import operations as ops
from radixspec.invariants.observation import Look

IDLE_ROUNDS = 24  # SGLang refuses a load-back, or puts a staged prefetch off, a few times before it does without
ROUNDS_PER_TOKEN = 8  # with room for retractions, and for what is then computed again
BesideTheScheduler = ops.Land | ops.Work | ops.Wait | ops.FailStorage | ops.LosePage | ops.Transfer | ops.FailTransfer


class Standing(NamedTuple):
    forwards: int
    unfinished: dict[str, int]  # by request, the one that was last refused first: its tokens, with its answer
    is_busy: bool
    is_paused: bool
    sessions: list[str]


class Script(ABC):
    def take(self, op: ops.Op, look: bool = True) -> Iterator[Look]:
        match op:
            case ops.Iterate():
                for _ in range(op.times):
                    yield from self.round(op)
            case ops.Settle():
                yield from self._settle()
                yield from self.conclude("iterate" if self.standing().is_busy else "settle")
            case ops.Release():
                yield from self._release()
            case ops.Drain():
                yield from self.drain()
            case _ if isinstance(op, BesideTheScheduler):
                yield from self.let_happen(op)
            case _:
                self.send(op)

    @abstractmethod
    def round(self, op: ops.Iterate) -> Iterator[Look]: ...

    @abstractmethod
    def let_happen(self, op: BesideTheScheduler) -> Iterator[Look]: ...

    @abstractmethod
    def send(self, op: ops.Op) -> None:
        """The next round reads it."""

    @abstractmethod
    def standing(self) -> Standing: ...

    @abstractmethod
    def conclude(self, operation: str) -> Iterator[Look]:
        """A look under this name. After a release it includes what still names a request."""

    @abstractmethod
    def tell_of_a_stall(self, request: str, keeps_running: bool) -> Iterator[Look]: ...

    @abstractmethod
    def drain(self) -> Iterator[Look]: ...

    def _settle(self) -> Iterator[Look]:
        """Goes round until every request has ended. One that gets no further is told of, and aborted."""
        now = self.standing()
        rounds = ROUNDS_PER_TOKEN * sum(tokens + IDLE_ROUNDS for tokens in now.unfinished.values())
        idle, given_up = 0, set[str]()
        while idle < 2 or (now.is_busy and not now.is_paused):
            yield from self.round(ops.Iterate())
            before, now, rounds = now, self.standing(), rounds - 1
            idle = 0 if now.forwards > before.forwards else idle + 1
            if idle > IDLE_ROUNDS or rounds < -IDLE_ROUNDS:
                if (stuck := next(iter(now.unfinished), None)) is None or stuck in given_up:
                    return  # the checks at the end say what is left
                given_up.add(stuck)
                yield from self.tell_of_a_stall(stuck, keeps_running=idle <= IDLE_ROUNDS)
                self.send(ops.Abort(stuck))
                idle = 0

    def _release(self) -> Iterator[Look]:
        self.send(ops.Resume())
        yield from self._settle()
        if sessions := self.standing().sessions:
            for session in sessions:
                self.send(ops.Close(session))
            yield from self.let_happen(ops.Wait())  # a close that was put off is made up for in time
            yield from self._settle()
        yield from self.conclude("release")
