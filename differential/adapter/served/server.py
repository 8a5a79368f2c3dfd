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
from radixspec.differential.adapter.interface import Member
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
from .script import IDLE_ROUNDS, BesideTheScheduler, Script, Standing
from .taps import Taps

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


class Served(Script):
    """One rank. If it is the only one, it also takes the case's operations."""

    def __init__(
        self, server: Server, loop: Loop, stack: Stack, scheduling: Scheduling, folder: Path, launch: Launch
    ) -> None:
        self.server, self.loop, self.folder, self.scheduling = server, loop, folder, scheduling
        serving = replace(stack.config.serving(), scheduling=scheduling, rows=scheduling.most_running)
        self.rank = release.driver(Rank)(stack, folder)
        self.members, self.log = [Member(stack.config, serving)], self.rank.log
        self.transfers = self.rank.transfers if isinstance(self.rank.transfers, Transfers) else None
        self.clients = Clients(self.log, stack.config.sessions, scheduling.role)
        self.model = Model(self.rank, self.clients, server.tp_worker.model_runner.model, launch)
        if scheduling.drafts:
            from .speculation import Drafter  # older releases lack what it imports

            server.draft_worker.draft_worker.draft_runner.model.compute = Drafter(self.model).compute
        self.taps = Taps(server, self.rank, self.clients, scheduling, self.look_if_needed)
        self.rank.holders, loop.hear = self.taps.holders, self.clients.hear
        self.looks: list[Look] = []
        self.on_their_way: list[Event] = []  # what the inbox holds, beside requests
        self.is_paused = False
        self.allows_streaming = launch.flags.enable_streaming_session  # or the HTTP server turns such a session away

    def start(self) -> Served:
        Taps.active = self.taps
        self.loop.start(self.server.run_event_loop)
        return self

    def take_activity(self) -> bool:
        return self.log.take_activity()

    def take_unseen(self) -> dict[int, list[Event]]:
        return {0: self.log.take()}

    def send(self, op: ops.Op) -> None:
        if message := self._message_for(op):
            self.loop.inbox.append(message)

    def let_happen(self, op: BesideTheScheduler) -> Iterator[Look]:
        self.rank.let_happen(op)
        swallowed.raise_first()
        yield self.look(str(op.__struct_config__.tag))

    def standing(self) -> Standing:
        requests, unfinished = self.clients.requests, self.clients.unfinished()
        turns = {it: requests[it].turn for it in (*self.taps.refused[-1:], *unfinished) if it in unfinished}
        return Standing(
            self.model.forwards,
            {name: len(turn.prompt) + len(turn.answer) for name, turn in turns.items()},
            bool(self.loop.inbox or unfinished or (self.transfers and self.transfers.pending())),
            self.is_paused,
            sorted(self.clients.used_sessions | {it.op.session for it in requests.values() if it.op.session}),
        )

    def conclude(self, operation: str) -> Iterator[Look]:
        if operation == "release":
            now = self.standing()
            for left in leftovers(self.server, self.clients.requests.keys() - now.unfinished - set(now.sessions)):
                self.log.note(left)
        yield self.look(operation)

    def tell_of_a_stall(self, request: str, keeps_running: bool) -> Iterator[Look]:
        self.log.note(traffic.Stalled(request, self.scheduling.chunk, keeps_running))
        yield self.look("iterate")

    def drain(self) -> Iterator[Look]:
        Taps.active = self.taps
        drain([self.rank], lambda job: job(0), self._settle_copies)
        yield self.look("drain")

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

    def look(self, operation: str) -> Look:
        is_same_tree = bool(self.rank.last.pools) and operation == "iterate" and _are_quiet(self.log.open[0])
        return Look(operation, {0: self.rank.observe(is_same_tree)})

    def look_if_needed(self, operation: str) -> None:
        if len(self.log.open) == 1 and not _are_quiet(self.log.open[0]):
            self.looks.append(self.look(operation))

    def note_what_arrives(self) -> None:
        while self.on_their_way:
            self.log.note(self.on_their_way.pop(0))

    def go_on(self) -> None:
        Taps.active, Clock.now, backend = self.taps, self.rank.now, self._backend()
        swallowed.errors.clear()
        with envs.SGLANG_HICACHE_FILE_BACKEND_STORAGE_DIR.override(str(self.folder)):
            self.loop.go_on()
        swallowed.raise_first()
        if self.transfers and self._backend() is not backend:
            self.transfers.watch_backend()

    def round(self, op: ops.Iterate) -> Iterator[Look]:
        if self.transfers and not op.held and self._let_everything_land(self.transfers):
            yield self.look("work")
        self.note_what_arrives()
        try:
            self.go_on()
            self.taps.after_inputs()  # a paused loop plans no batch
        except Exception:
            yield from self.take_looks()  # what went wrong before may be the cause
            raise
        looks = self.take_looks()
        yield from looks
        if self.log.open[0] or not looks:
            yield self.look("iterate")

    def take_looks(self) -> list[Look]:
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

    def _settle_copies(self) -> None:
        for _ in range(IDLE_ROUNDS):
            if self.transfers and self.transfers.pending():
                self._let_everything_land(self.transfers)
                with self.log.span(on.Poll()):
                    self.transfers.poll(self.taps.check_hicache_events)


def _are_quiet(events: list[Event]) -> bool:
    return all(isinstance(it, _QUIET) and getattr(it, "ending", None) is None for it in on.flatten(events))
