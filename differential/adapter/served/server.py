"""One core's real scheduler, taken through a served case's operations."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from sglang.srt.environ import envs
from sglang.srt.managers import io_struct

from radixspec.differential.adapter import release
from radixspec.differential.adapter.exceptions import swallowed
from radixspec.differential.adapter.hardware.standins import Clock
from radixspec.differential.adapter.rank import Rank, drain
from radixspec.differential.adapter.stack import Stack
from radixspec.differential.adapter.theirs import Message, Server
from radixspec.differential.adapter.transfers import WORKERS, Transfers
from radixspec.differential.formats import operations as ops
from radixspec.differential.formats.launch import Launch
from radixspec.invariants import activities as on
from radixspec.invariants import traffic
from radixspec.invariants.observation import Look
from radixspec.models.events import Event
from radixspec.models.serving.scheduling import Scheduling

from .clients import Clients
from .forward import Model
from .leftovers import leftovers
from .loop import Loop
from .taps import Taps

IDLE_ROUNDS = 24  # SGLang refuses a load-back, or puts a staged prefetch off, a few times before it does without
ROUNDS_PER_TOKEN = 8  # with room for retractions, and for what is then computed again
# These leave the tree alone, so they can wait for the next look.
_QUIET = (
    on.Forward,
    on.Decode,
    on.DecodeRoom,
    on.Eviction,
    on.Poll,
    on.NextChunk,
    on.Enqueue,
    traffic.Asked,
    traffic.Planning,
    traffic.Planned,
    traffic.Processing,
    traffic.Sent,
)


class Served:
    def __init__(
        self, server: Server, loop: Loop, stack: Stack, scheduling: Scheduling, folder: Path, launch: Launch
    ) -> None:
        self.server, self.loop, self.folder, self.config = server, loop, folder, stack.config
        self.serving = replace(stack.config.serving(), scheduling=scheduling, rows=scheduling.most_running)
        self.rank = release.driver(Rank)(stack, folder)
        self.ranks, self.log = [self.rank], self.rank.log
        self.transfers = self.rank.transfers if isinstance(self.rank.transfers, Transfers) else None
        self.clients = Clients(self.log, stack.config.sessions)
        self.model = Model(self.rank, self.clients, server.tp_worker.model_runner.model, launch.model.torch_native)
        self.taps = Taps(server, self.rank, self.clients, scheduling, self._look_if_needed)
        self.rank.holders, loop.hear = self.taps.holders, self.clients.hear
        self.looks: list[Look] = []
        self.on_their_way: list[Event] = []  # what the inbox holds, beside requests
        self.is_paused = False
        self.allows_streaming = launch.flags.enable_streaming_session  # or the HTTP server turns such a session away
        Taps.active = self.taps
        loop.start(server.run_event_loop)

    def take(self, op: ops.Op, look: bool = True) -> Iterator[Look]:
        match op:
            case ops.Iterate():
                for _ in range(op.times):
                    yield from self._round(op.held)
            case ops.Settle():
                yield from self._settle()
                yield self._look("settle" if not self._is_busy() else "iterate")
            case ops.Release():
                yield from self._release()
            case ops.Drain():
                Taps.active = self.taps
                drain(self.ranks, lambda job: job(0), self._settle_copies)
                yield self._look("drain")
            case ops.Land() | ops.Work() | ops.Wait() | ops.FailStorage() | ops.LosePage():
                self.rank.let_happen(op)
                swallowed.raise_first()
                yield self._look(str(op.__struct_config__.tag))
            case _ if message := self._message_for(op):
                self.loop.inbox.append(message)

    def _message_for(self, op: ops.Op) -> Message:
        clients = self.clients
        match op:
            case ops.Generate():
                return clients.message_for(op)
            case ops.Abort() if op.request in clients.requests:
                # SGLang aborts every request whose id starts with the one given.
                self.on_their_way += [
                    traffic.Cancel(name) for name in clients.unfinished() if name.startswith(op.request)
                ]
                return io_struct.AbortReq(rid=op.request)
            case ops.Flush():
                return io_struct.FlushCacheReqInput()
            case ops.Pause() if not self.is_paused:
                self.is_paused = True
                self.on_their_way.append(traffic.Paused(op.retract))
                return io_struct.PauseGenerationReqInput(mode="retract" if op.retract else "in_place")
            case ops.Resume() if self.is_paused:
                self.is_paused = False
                return io_struct.ContinueGenerationReqInput(torch_empty_cache=False)
            case ops.Open() if (
                not any(it.op.session == op.session for it in clients.requests.values())
                and op.session not in clients.used_sessions
                and (self.allows_streaming or not op.streaming)
            ):
                release.require_sessions()
                clients.used_sessions.add(op.session)
                clients.sessions[op.session], clients.turns[op.session] = op.streaming, []
                return io_struct.OpenSessionReqInput(
                    capacity_of_str_len=0, session_id=op.session, streaming=op.streaming
                )
            case ops.Close():
                clients.sessions.pop(op.session, None)
                clients.turns.pop(op.session, None)
                return io_struct.CloseSessionReqInput(session_id=op.session)
            case ops.Attach() if self.transfers:
                options = '{"prefetch_threshold": 1}'
                return io_struct.AttachHiCacheStorageReqInput(
                    hicache_storage_backend="file", hicache_storage_backend_extra_config_json=options
                )
            case ops.Detach() if self.transfers:
                return io_struct.DetachHiCacheStorageReqInput()
        return None

    def _look(self, operation: str) -> Look:
        is_same_tree = bool(self.rank.last.pools) and operation == "iterate" and _are_quiet(self.log.open[0])
        return Look(operation, [self.rank.observe(is_same_tree)])

    def _look_if_needed(self, operation: str) -> None:
        if len(self.log.open) == 1 and not _are_quiet(self.log.open[0]):
            self.looks.append(self._look(operation))

    def _round(self, is_held: bool = False) -> Iterator[Look]:
        if self.transfers and not is_held and self._let_everything_land(self.transfers):
            yield self._look("work")
        Taps.active, Clock.now, backend = self.taps, self.rank.now, self._backend()
        while self.on_their_way:
            self.log.note(self.on_their_way.pop(0))
        swallowed.errors.clear()
        try:
            with envs.SGLANG_HICACHE_FILE_BACKEND_STORAGE_DIR.override(str(self.folder)):
                self.loop.go_round()
            swallowed.raise_first()
            self.taps.after_inputs()  # a paused loop plans no batch
        except Exception:
            yield from self._taken_looks()  # what went wrong before may be the cause
            raise
        if self.transfers and self._backend() is not backend:
            self.transfers.watch_backend()
        looks = self._taken_looks()
        yield from looks
        if self.log.open[0] or not looks:
            yield self._look("iterate")

    def _taken_looks(self) -> list[Look]:
        looks, self.looks = self.looks, []
        return looks

    def _backend(self) -> object:
        return self.transfers and self.transfers.controller.storage_backend

    def _let_everything_land(self, transfers: Transfers) -> bool:
        """Says whether storage did anything."""
        transfers.land_what_was_sent()
        has_worked = False
        for worker in WORKERS:
            while transfers.has_work(worker):
                self.rank.let_happen(ops.Work(worker))
                has_worked = True
        swallowed.raise_first()
        return has_worked

    def _is_busy(self) -> bool:
        return bool(self.loop.inbox or self.clients.unfinished() or (self.transfers and self.transfers.pending()))

    def _settle(self) -> Iterator[Look]:
        """Goes round until every request has ended. One that gets no further is told of, and aborted."""
        requests = [self.clients.requests[name] for name in self.clients.unfinished()]
        rounds = ROUNDS_PER_TOKEN * sum(len(it.turn.prompt) + len(it.turn.answer) + IDLE_ROUNDS for it in requests)
        idle, given_up = 0, set[str]()
        while idle < 2 or (self._is_busy() and not self.is_paused):
            forwards, rounds = self.model.forwards, rounds - 1
            yield from self._round()
            idle = 0 if self.model.forwards > forwards else idle + 1
            if idle > IDLE_ROUNDS or rounds < -IDLE_ROUNDS:
                stuck = [
                    name
                    for name in (*self.taps.refused[-1:], *self.clients.unfinished())
                    if name in self.clients.unfinished()
                ]
                if not stuck or stuck[0] in given_up:
                    return  # the checks at the end say what is left
                assert self.serving.scheduling is not None
                self.log.note(
                    traffic.Stalled(stuck[0], self.serving.scheduling.chunk, keeps_running=idle <= IDLE_ROUNDS)
                )
                given_up.add(stuck[0])
                yield self._look("iterate")
                yield from self.take(ops.Abort(stuck[0]))
                idle = 0

    def _release(self) -> Iterator[Look]:
        yield from self.take(ops.Resume())
        yield from self._settle()
        if sessions := sorted(
            self.clients.used_sessions | {it.op.session or "" for it in self.clients.requests.values()} - {""}
        ):
            for session in sessions:
                yield from self.take(ops.Close(session))
            yield from self.take(ops.Wait())  # a close that was put off is made up for in time
            yield from self._settle()
        for left in leftovers(self.server, self.clients.requests.keys() - self.clients.unfinished() - set(sessions)):
            self.log.note(left)
        yield self._look("release")

    def _settle_copies(self) -> None:
        for _ in range(IDLE_ROUNDS):
            if self.transfers and self.transfers.pending():
                self._let_everything_land(self.transfers)
                with self.log.span(on.Poll()):
                    self.transfers.poll(self.taps.check_hicache_events)


def _are_quiet(events: list[Event]) -> bool:
    return all(isinstance(it, _QUIET) and getattr(it, "ending", None) is None for it in on.flatten(events))
