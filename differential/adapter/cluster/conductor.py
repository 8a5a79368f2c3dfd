"""Starts a process for each rank, and takes them through a case. Which of them runs never depends on time."""

from __future__ import annotations

import multiprocessing
import os
import signal
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from pathlib import Path

from radixspec.differential.adapter.interface import Member
from radixspec.differential.adapter.record import usage
from radixspec.differential.adapter.served.loop import SCHEDULER
from radixspec.differential.adapter.served.script import BesideTheScheduler, Script, Standing
from radixspec.differential.adapter.theirs import Arguments
from radixspec.differential.formats import operations as ops
from radixspec.differential.formats.launch import Launch
from radixspec.differential.runner import tracing
from radixspec.invariants.observation import Look
from radixspec.models.events import Event

from . import station
from .meetings import Meetings
from .messages import Blocked, Chore, Command, Mail, Reply

MOST_ROUNDS_BLOCKED = 8  # of a storage worker, whose peers may be some rounds behind
MOST_ROUNDS_FOR_COPIES = 24
_FORK = multiprocessing.get_context("fork")


@dataclass
class Peer:
    number: int
    name: str
    process: BaseProcess
    connection: Connection
    server: Server
    rank: int  # within its server
    command: Command = field(default_factory=Command)  # what it will next be told
    reply: Reply = field(init=False)
    blocked_for: Counter[Blocked] = field(default_factory=Counter)


@dataclass(eq=False)
class Server:
    launch: Launch
    meetings: Meetings
    peers: list[Peer] = field(default_factory=list)
    mail: Mail = field(default_factory=list)  # for its next round


def _name_of(launch: Launch, rank: int) -> str:
    flags = launch.flags
    stage, within = divmod(rank, flags.tp_size or 1)
    parts = [f"the {flags.disaggregation_mode} server"] * bool(flags.disaggregation_mode)
    parts += [f"stage {stage}"] * ((flags.pp_size or 1) > 1) + [f"rank {within}"] * ((flags.tp_size or 1) > 1)
    return "'s ".join(parts)


class Cluster(Script, ExitStack):
    def __init__(self) -> None:
        super().__init__()
        self.servers: list[Server] = []
        self.peers: list[Peer] = []
        self.members: list[Member] = []
        self.looks: list[Look] = []
        self.unseen: dict[int, list[Event]] = {}
        self.was_active = False
        self.aborted: set[str] = set()

    def start(self, launches: Sequence[tuple[Launch, Arguments]], storage: Path, core: str) -> None:
        # A step's limits hold for each process. One that blocks must end before this one, to say where it was.
        shares = {signal.ITIMER_PROF: 1, signal.ITIMER_REAL: 2 / 3}
        limits = {timer: signal.getitimer(timer)[0] * share for timer, share in shares.items()}
        for launch, arguments in launches:
            names = [_name_of(launch, rank) for rank in range(launch.flags.ranks)]
            self.servers.append(server := Server(launch, Meetings(names)))
            (rendezvous := storage.with_name(f"{core}-{len(self.servers)}")).mkdir()
            for rank, name in enumerate(names):
                ours, theirs = _FORK.Pipe()
                post = station.Post(launch, arguments, rank, core, storage, rendezvous, limits)
                others = [ours, *(peer.connection for peer in self.peers)]
                process = _FORK.Process(target=station.serve, args=(post, theirs, others))
                process.start()
                self.callback(_end, process, ours)
                theirs.close()
                self.peers.append(Peer(len(self.peers), name, process, ours, server, rank))
                server.peers.append(self.peers[-1])
        self._order(self.peers, Chore("start"))
        for peer in self.peers:
            if not peer.reply.member:
                raise peer.server.meetings.deadlock(peer.rank, peer.reply.blocked[0])
            self.members.append(peer.reply.member._replace(name=peer.name, leader=peer.server.peers[0].number))

    def take_activity(self) -> bool:
        was_active, self.was_active = self.was_active, False
        return was_active

    def take_unseen(self) -> dict[int, list[Event]]:
        return self.unseen

    def take(self, op: ops.Op, look: bool = True) -> Iterator[Look]:
        try:
            yield from super().take(op, look)
        except Exception:
            yield from self._taken_looks()  # what went wrong before may be the cause
            raise

    def _taken_looks(self) -> list[Look]:
        looks, self.looks = self.looks, []
        return looks

    def _order(self, peers: Sequence[Peer], chore: Chore) -> None:
        for peer in peers:
            peer.command.chore = chore
        self._exchange(peers)
        for server in self.servers:
            while meeting := server.meetings.ready():
                for rank, task in meeting:
                    server.peers[rank].command.resume.append(task)
                self._exchange([server.peers[rank] for rank, _ in meeting])

    def _exchange(self, peers: Sequence[Peer]) -> None:
        for peer in peers:
            peer.connection.send(peer.command)
            peer.command = Command()
        for peer in peers:
            self._hear(peer)
        if failed := next((peer for peer in peers if peer.reply.error), None):
            assert failed.reply.error is not None
            self.unseen = {failed.number: failed.reply.unseen}
            raise failed.reply.error

    def _hear(self, peer: Peer) -> None:
        try:
            reply = peer.reply = peer.connection.recv()
        except (EOFError, ConnectionError):
            self._die_like(peer.process)
            raise
        tracing.add_traces(reply.traces)
        usage.newly_called.update(reply.methods)
        peer.server.meetings.note(peer.rank, reply.blocked, reply.posted)
        self.looks += [Look(look.operation, {peer.number: look.ranks[0]}) for look in reply.looks]
        self.was_active |= reply.was_active and not peer.rank
        self._addressee(peer).command.parcels += reply.parcels
        for other in (it for it in self.peers if it is not peer and reply.news is not None):
            other.command.news = [*(other.command.news or ()), *(reply.news or ())]

    def _die_like(self, process: BaseProcess) -> None:
        """A rank that hangs or crashes is then told as one scheduler that does."""
        process.join()
        code = process.exitcode or 0
        self.close()
        if code < 0:
            os.kill(os.getpid(), -code)
        os._exit(code or 1)

    def _addressee(self, peer: Peer) -> Peer:
        """The same rank of the other server, or of the first stage."""
        server = self.servers[self.servers.index(peer.server) - 1]
        return server.peers[peer.rank % (server.launch.flags.tp_size or 1)]

    def _chosen(self, rank: int | None) -> list[Peer]:
        return self.peers if rank is None else [self.peers[rank % len(self.peers)]]

    def _let_time_pass(self, peers: Sequence[Peer]) -> None:
        # A query waits for its peers, and a read's end is then told to them.
        for _ in range(2):
            for peer in (it for it in peers if it.reply.has_work or it.command.parcels):
                self._order([peer], Chore("let_time_pass"))

    def round(self, op: ops.Iterate) -> Iterator[Look]:
        held = self._chosen(op.rank) if op.held else []
        self._let_time_pass([peer for peer in self.peers if peer not in held])
        for server in self.servers:
            self._go_round(server)
        for peer in self.peers if not held else ():
            waits = [it for it in peer.reply.blocked if not it.is_idle and it.task != SCHEDULER]
            peer.blocked_for = Counter({it: peer.blocked_for[it] + 1 for it in waits})
            if stuck := next((it for it in waits if peer.blocked_for[it] > MOST_ROUNDS_BLOCKED), None):
                raise peer.server.meetings.deadlock(peer.rank, stuck)
        # As a router does, when one server of a pair gives a request up.
        for name in (it for server in self.servers for it in server.peers[0].reply.aborted if len(self.servers) > 1):
            if name not in self.aborted:
                self.aborted.add(name)
                self.send(ops.Abort(name))
        yield from self._taken_looks()

    def _go_round(self, server: Server) -> None:
        """The first rank goes round once. The others go as far as that lets them."""
        first = server.peers[0]
        for peer in server.peers:
            peer.command.mail.append(server.mail)
        server.mail = []
        self._order([first], Chore("go_round"))
        for _ in range(MOST_ROUNDS_BLOCKED):
            if not (stuck := next((it for it in first.reply.blocked if it.task == SCHEDULER), None)):
                return
            self._let_time_pass(self.peers)
        assert stuck is not None
        raise server.meetings.deadlock(0, stuck)

    def let_happen(self, op: BesideTheScheduler) -> Iterator[Look]:
        if isinstance(op, ops.Wait):
            for server in self.servers:
                only = None if op.rank is None else op.rank % len(self.peers) - server.peers[0].number
                server.mail.append(Chore("wait", (only,)))
        else:
            for peer in self.peers[:1] if isinstance(op, ops.LosePage) else self._chosen(op.rank):
                self._order([peer], Chore("let_happen", (op,)))
        yield from self._taken_looks()

    def send(self, op: ops.Op) -> None:
        # A decode server would ask for the prompt again over HTTP, and has no sessions of its own.
        is_paired = len(self.servers) > 1 and isinstance(op, ops.Pause | ops.Open)
        for server in self.servers if not (is_paired or isinstance(op, ops.Attach | ops.Detach)) else ():
            server.mail.append(op)

    def standing(self) -> Standing:
        own = [it for server in reversed(self.servers) if (it := server.peers[0].reply.standing)]
        # One that has no room on the decode server is not offered to the prefill server.
        unfinished = {name: tokens for it in own for name, tokens in it.unfinished.items()}
        coming = [op for op in self.servers[0].mail if isinstance(op, ops.Generate)]
        return Standing(
            sum(it.forwards for it in own),
            unfinished | {op.request: 0 for op in coming if op.request not in unfinished},
            any(server.mail for server in self.servers)
            or any(it.command.parcels or it.reply.has_work for it in self.peers)
            or any(it.is_busy for it in own),
            own[0].is_paused and not any(isinstance(op, ops.Resume) for op in self.servers[0].mail),
            own[0].sessions,
        )

    def _in_turn(self, chore: Chore, servers: Sequence[Server] = ()) -> Iterator[Look]:
        """Later stages are some rounds behind."""
        for server in servers or self.servers:
            server.mail.append(chore)
        for _ in range(self.servers[0].launch.flags.pp_size or 1):
            yield from self.round(ops.Iterate())

    def conclude(self, operation: str) -> Iterator[Look]:
        return self._in_turn(Chore("conclude", (operation,)))

    def tell_of_a_stall(self, request: str, keeps_running: bool) -> Iterator[Look]:
        has_room = request in self.servers[-1].peers[0].reply.holders
        holding = [it for it in self.servers if (own := it.peers[0].reply.standing) and request in own.unfinished]
        return self._in_turn(
            Chore("tell_of_a_stall", (request, keeps_running)), holding[:1] if has_room else holding[-1:]
        )

    def drain(self) -> Iterator[Look]:
        # Under write_back, storage writes can hold the whole host, so the device may take several turns.
        for _ in range(max(peer.reply.nodes for peer in self.peers)):
            yield from self._in_turn(Chore("evict_all", ("device",)))
            for _ in range(MOST_ROUNDS_FOR_COPIES):
                yield from self.round(ops.Iterate()) if self.standing().is_busy else ()
            yield from self._in_turn(Chore("evict_all", ("host",))) if self.members[0].config.write_policy else ()
            if not any(peer.reply.nodes for peer in self.peers):
                break
        yield from self.conclude("drain")


def _end(process: BaseProcess, connection: Connection) -> None:
    process.kill()
    process.join()
    process.close()
    connection.close()
