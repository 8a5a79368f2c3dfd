"""The threads and the socket through which pipeline stages agree on storage, made to go when the case says so."""

from __future__ import annotations

import queue
import threading
from collections.abc import Callable
from types import SimpleNamespace

from sglang.srt.disaggregation import pp_consensus_store
from sglang.srt.managers.scheduler_components import dynamic_chunk_sizer
from sglang.srt.mem_cache.hybrid_cache import hybrid_cache_controller

from radixspec.differential.adapter.served.architecture import StandIn
from radixspec.differential.adapter.theirs import Params, Result

Wait = Callable[[Callable[[], object]], None]  # until the test holds


def _without_threads(start: Callable[[Callable[[], None]], None], wait: Wait, **others: object) -> SimpleNamespace:
    class Thread:
        def __init__(self, target: Callable[[], None], **_: Params) -> None:
            self.target, self.has_ended = target, False

        def start(self) -> None:
            start(self)

        def __call__(self) -> None:
            self.target()
            self.has_ended = True

        def is_alive(self) -> bool:
            return not self.has_ended

        def join(self, timeout: float | None = None) -> None:
            wait(lambda: self.has_ended)

    return SimpleNamespace(**vars(threading) | {"Thread": Thread} | others)


class Stages:
    def __init__(self) -> None:
        self.store: Params = None  # SGLang's, in which later stages tell the first what they have ready
        self.inbox: list[object] = []

    def install(self, wait: Wait, start: Callable[[Callable[[], None]], None]) -> None:
        """For the life of the process."""

        class Queue(queue.Queue[object]):
            def get(self, block: bool = True, timeout: float | None = None) -> Result:
                wait(lambda: not block or self.qsize())
                return super().get(block=False)

            def join(self) -> None:
                wait(lambda: not self.unfinished_tasks)

        class Event(threading.Event):
            def wait(self, timeout: float | None = None) -> bool:
                wait(self.is_set)
                return True

        socket = SimpleNamespace(recv=lambda: self.inbox.pop(0))
        vars(pp_consensus_store).update(
            threading=_without_threads(lambda it: setattr(self, "store", it.target.__self__), wait),  # type: ignore[attr-defined]
            zmq=SimpleNamespace(Context=object, PULL=None, PUSH=None),
            get_zmq_socket_on_host=lambda *_, **__: (1, socket),
            get_zmq_socket=lambda *_, **__: socket,
        )
        vars(hybrid_cache_controller).update(threading=_without_threads(start, wait, Event=Event), Queue=Queue)
        state = hybrid_cache_controller.PPPrefetchState  # its default is bound at import
        create = state.__init__
        state.__init__ = lambda *args, **kwargs: create(*args, **{"ready_event": Event()} | kwargs)
        dynamic_chunk_sizer.time = SimpleNamespace(perf_counter=lambda: StandIn.seconds)
        dynamic_chunk_sizer.tqdm = lambda steps, **_: steps
        StandIn.seconds = 0.0

    def take_sent(self) -> list[object]:
        waiting = self.store and self.store._replication_queue
        return [waiting.get() for _ in range(waiting.qsize())] if waiting else []

    def deliver(self) -> None:
        while self.inbox and self.store:
            self.store._recv_once()
