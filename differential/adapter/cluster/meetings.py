"""Which blocked ranks of one server can go on, and what to say when none can."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from radixspec.differential.adapter.hardware.collectives import RanksDisagree

from .messages import Blocked, Channel, Collective, Posted


class Meetings:
    def __init__(self, names: Sequence[str]) -> None:
        self.names = names
        self.blocked: list[list[Blocked]] = [[] for _ in names]
        self.posted: dict[tuple[Channel, bool, int], Posted] = {}
        self.taken: set[tuple[Channel, int]] = set()  # the messages whose receiver has gone on

    def note(self, rank: int, blocked: list[Blocked], posted: list[Posted]) -> None:
        self.blocked[rank] = blocked
        self.posted |= {(it.channel, it.is_send, it.number): it for it in posted}

    def ready(self) -> list[tuple[int, str]]:
        """The members of one meeting, each with its task. Only they run at once, so the order repeats."""
        return next(filter(None, (self._meeting(rank, it) for rank, it in self._waiting())), [])

    def _waiting(self) -> Iterator[tuple[int, Blocked]]:
        return ((rank, it) for rank, own in enumerate(self.blocked) for it in own)

    def _meeting(self, rank: int, first: Blocked) -> list[tuple[int, str]]:
        if isinstance(first.on, Posted):
            return [(rank, first.task)] * self._has_its_peer(first, first.on)
        if first.on is None:
            return []
        there = {at: it for at, it in self._waiting() if isinstance(it.on, Collective) and it.on[:2] == first.on[:2]}
        for other, blocked in there.items():
            if blocked.on != first.on:
                summary = f"{self.names[rank]} and {self.names[other]} meet in different collectives"
                raise RanksDisagree(summary, self._tell(rank, first), self._tell(other, blocked))
        return [(at, it.task) for at, it in there.items()] if len(there) == len(first.on.members) else []

    def _has_its_peer(self, blocked: Blocked, own: Posted) -> bool:
        if own.is_send:
            return (own.channel, own.number) in self.taken
        if sent := self.posted.get((own.channel, True, own.number)):
            _, sender, receiver, _ = own.channel
            if sent.what != own.what:
                summary = f"{self.names[sender]} sends {sent.what}, and {self.names[receiver]} expects {own.what}"
                raise RanksDisagree(summary, self._tell(receiver, blocked))
            self.taken.add((own.channel, own.number))
        return bool(sent)

    def deadlock(self, rank: int, stuck: Blocked) -> RanksDisagree:
        kind = "a collective that its peer never enters" if isinstance(stuck.on, Collective) else "what never comes"
        others = [self._tell(at, it) for at, it in self._waiting() if at != rank and it.task == stuck.task]
        return RanksDisagree(f"{self.names[rank]} waits for {kind}", self._tell(rank, stuck), *others[:1])

    def _tell(self, rank: int, blocked: Blocked) -> str:
        on = blocked.on
        what = f"{'send' if on.is_send else 'recv'}({on.what})" if isinstance(on, Posted) else on and on.what
        return f"{self.names[rank]}, {blocked.task} thread: {what or 'a wait'} in {blocked.place}"
