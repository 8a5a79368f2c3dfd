"""One rank's process. It does what the conductor says, until each of its threads waits."""

from __future__ import annotations

import itertools
import os
import signal
from collections import deque
from collections.abc import Callable
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple

from sglang.srt.utils.process import kill_itself_when_parent_died

from radixspec.differential.adapter.exceptions import Reported, as_violation, swallowed
from radixspec.differential.adapter.record import usage
from radixspec.differential.adapter.served import starting, tasks
from radixspec.differential.adapter.served.loop import SCHEDULER, Loop
from radixspec.differential.adapter.served.script import BesideTheScheduler
from radixspec.differential.adapter.served.server import Served
from radixspec.differential.adapter.theirs import Arguments, Params, Result
from radixspec.differential.adapter.transfers import WORKERS
from radixspec.differential.errors import CannotCheck, NotOffered
from radixspec.differential.formats import operations as ops
from radixspec.differential.formats.launch import Launch
from radixspec.differential.runner import tracing
from radixspec.invariants import activities as on
from radixspec.invariants import traffic
from radixspec.models.events import Event

from . import disaggregation
from .messages import Chore, Command, Mail, Reply
from .network import Network
from .stages import Stages
from .transport import Link

STARTING, TICKETS = "starting", "prefetch ticket"


class Post(NamedTuple):
    """What a process is started with."""

    launch: Launch
    arguments: Arguments
    rank: int  # within its server
    core: str
    storage: Path  # which all share
    rendezvous: Path
    limits: dict[int, float]  # by timer: the seconds that a command may take, or 0


def serve(post: Post, connection: Connection, others: list[Connection]) -> None:
    """It ends with the conductor, however that goes."""
    kill_itself_when_parent_died()
    for other in others:
        other.close()
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    station = Station(post)
    try:
        while True:
            command = connection.recv()
            for timer, seconds in post.limits.items():
                signal.setitimer(timer, seconds)
            reply = station.obey(command)
            signal.setitimer(signal.ITIMER_REAL, 0)
            connection.send(reply)
    except (EOFError, ConnectionError):
        os._exit(0)


class Station:
    served: Served

    def __init__(self, post: Post) -> None:
        self.post, self.loop, self.link, self.stages = post, Loop(), Link(), Stages()
        self.network = Network(post.rank, post.launch.flags.ranks, post.rendezvous)
        self.tasks: dict[str, tasks.Task] = {}
        self.tests: dict[str, Callable[[], object]] = {}  # by task: what it waits for within this process
        self.mail: deque[Mail] = deque()
        self.news: list[Event] | None = None
        self.is_up = False
        tracing.take_traces()  # they are the conductor's

    def obey(self, command: Command) -> Reply:
        error: Exception | None = None
        try:
            self._hear(command)
            for name in command.resume:
                self._resume(name)
            if command.chore:
                self._do(command.chore)
            while ready := next((name for name, test in self.tests.items() if test()), None):
                self._resume(ready)
            if not self.is_up and hasattr(self, "served"):
                self._start_serving()
        except Exception as raised:
            error = _portable(raised)
        return self._reply(error)

    def _hear(self, command: Command) -> None:
        self.mail += command.mail
        (self.link if self.post.launch.flags.disaggregation_mode else self.stages).inbox += command.parcels
        if command.news is not None and self.served.transfers:
            self.served.transfers.store.has_changed()
        for event in command.news or ():
            self.served.log.note(event)
        if command.news:
            self._look_if_at_rest("work")

    def _do(self, chore: Chore) -> None:
        getattr(self, chore.method)(*chore.arguments)

    def _resume(self, name: str) -> None:
        self.tests.pop(name, None)
        if name == SCHEDULER:
            return self.served.go_on()
        self.tasks[name].go_on()
        swallowed.raise_first()
        if self.tasks[name].is_over:
            del self.tasks[name]
            self._look_if_at_rest("work")

    def _spawn(self, name: str, body: Callable[[], None]) -> None:
        self.tasks[name], self.tests[name] = tasks.Task(name, body), lambda: True

    def _wait_until(self, test: Callable[[], object]) -> None:
        if not test():
            self.tests[tasks.current().name] = test
            self.network.wait_for(None)

    def _reply(self, error: Exception | None) -> Reply:
        network, link, news = self.network, self.link, self.news
        parcels, posted = link.outbox + self.stages.take_sent(), network.posted
        link.outbox, network.posted, self.news = [], [], None
        traces = tracing.take_traces(), set(usage.newly_called)
        reply = Reply([], list(network.blocked.values()), posted, parcels, news, False, *traces, error=error)
        if hasattr(self, "served"):
            served = self.served
            reply.looks, reply.was_active, reply.member = served.take_looks(), served.take_activity(), served.members[0]
            reply.unseen = served.log.take() if error else []
            reply.nodes = len(served.rank.last.nodes)
            reply.holders = [name for name, view in served.rank.last.requests.items() if view.row]
            if not error:
                reply.standing, reply.has_work = served.standing(), self._has_work()
            reply.aborted = [name for name, it in served.clients.requests.items() if it.ending == "abort"]
        return reply

    def _has_work(self) -> bool:
        transfers = self.served.transfers
        return bool(self.link.has_work() or self.stages.inbox or (transfers and transfers.pending()))

    def _look_if_at_rest(self, operation: str) -> None:
        """Elsewhere the scheduler may be half way through a change, and its own next look has these events."""
        if self.is_up and SCHEDULER in self.network.idle and self.served.log.open[0]:
            self.served.looks.append(self.served.look(operation))

    def _tell(self, *events: Event) -> None:
        self.news = [*(self.news or ()), *events]

    def start(self) -> None:
        post = self.post
        self.addresses = starting.addresses_of(post.rank)
        self.network.install()
        if post.launch.flags.disaggregation_mode:
            self.link.install()
        if post.launch.flags.pp_size:
            self.stages.install(self._wait_until, partial(self._spawn, TICKETS))
            self.network.idle.add(TICKETS)

        def build() -> None:
            self.served = starting.built(post.launch, post.arguments, post.storage, self.loop, post.core, post.rank)

        self._spawn(STARTING, build)

    def _start_serving(self) -> None:
        served, self.is_up = self.served, True
        server = served.server
        # Only the first rank answers clients. What the others would say is judged all the same.
        for channel in (server.ipc_channels.send_to_tokenizer, server.ipc_channels.send_to_detokenizer):
            channel.socket = self.loop.socket(False)
        receiver = type(server.request_receiver)  # its instances are frozen
        receiver.recv_requests = staticmethod(partial(self._between_rounds, server.request_receiver.recv_requests))
        if self.post.launch.flags.disaggregation_mode:
            disaggregation.watch(served, self.link, self._tell)
        if served.transfers:
            served.transfers.store.on_failure = self._tell
        served.start()

    def _between_rounds(self, receive: Callable[..., Result], *args: Params, **kwargs: Params) -> Result:
        served = self.served
        served.taps.after_inputs()  # a paused loop plans no batch
        if served.log.open[0]:
            served.looks.append(served.look("iterate"))
        self.network.idle.add(SCHEDULER)
        requests = receive(*args, **kwargs)
        self.network.idle.discard(SCHEDULER)
        if self.post.rank:
            self._open_mail()
        served.note_what_arrives()
        return requests

    def _open_mail(self) -> None:
        for item in self.mail.popleft():
            if isinstance(item, Chore):
                self._do(item)
            else:
                self.served.send(item)
        if self.post.rank:
            self.loop.inbox.clear()  # the first rank has passed them on

    def go_round(self) -> None:
        self._open_mail()
        self.served.go_on()

    def let_time_pass(self) -> None:
        """Every copy lands, and each storage worker takes what it has."""
        self.link.move()
        self.stages.deliver()
        if transfers := self.served.transfers:
            transfers.land_what_was_sent()
            for worker in WORKERS:
                self._work(worker, itertools.count())
        self._look_if_at_rest("work")

    def _work(self, worker: ops.Worker, items: Params) -> None:
        transfers = self.served.transfers
        assert transfers is not None

        def work() -> None:
            for _ in itertools.takewhile(lambda _: transfers.has_work(worker), items):
                if worker == "query":  # it may then wait for the other ranks
                    self._tell(self.served.log.note(on.StorageWork(worker)))
                transfers.work(worker)
                if worker != "query":
                    self.served.log.note(on.StorageWork(worker))
                if worker == "write":
                    self._tell()

        if transfers.has_work(worker) and worker not in self.tasks:
            self._spawn(worker, work)

    def let_happen(self, op: BesideTheScheduler) -> None:
        transfers = self.served.transfers
        match op:
            case ops.Transfer():
                self.link.move()
            case ops.FailTransfer():
                self.link.fails_after = op.after
            case ops.Work() if transfers:
                self._work(op.worker, range(1))
            case ops.LosePage() if transfers and transfers.lose_page(op.index):
                self._tell(self.served.log.note(on.PageLost()))
            case ops.Land() | ops.FailStorage():
                self.served.rank.let_happen(op)
        self._look_if_at_rest(str(op.__struct_config__.tag))

    def wait(self, only: int | None) -> None:
        if only is not None:
            self.served.log.note(traffic.ClocksApart())
        self.served.looks += self.served.let_happen(ops.Wait()) if only in (None, self.post.rank) else ()

    def conclude(self, operation: str) -> None:
        self.served.looks += self.served.conclude(operation)

    def tell_of_a_stall(self, request: str, keeps_running: bool) -> None:
        self.served.looks += self.served.tell_of_a_stall(request, keeps_running)

    def evict_all(self, tier: str) -> None:
        rank = self.served.rank
        if tier == "device":
            rank.drain_device()
        elif rank.config.write_policy:
            rank.drain_host()


def _portable(error: Exception) -> Exception:
    """A traceback does not leave its process."""
    try:
        return Reported(as_violation(error))
    except (CannotCheck, NotOffered) as refusal:
        return type(refusal)(str(refusal))
