"""The SGLang under test, as the command line sees it: a server process. Nothing here imports SGLang."""

from __future__ import annotations

import itertools
import os
import socket
import subprocess
import tempfile
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from multiprocessing.connection import Connection
from pathlib import Path
from queue import SimpleQueue
from threading import Thread
from typing import Any, TypeVar

import msgspec

import radixspec
from radixspec.differential.errors import CannotCheck

from .messages import Answer, Invoke, Order, Ready, Refused, Reply, Returned, Setup, Task

T = TypeVar("T", bound=Task)
_BOOT = "import sys; from radixspec.differential.runner.server import main; main(int(sys.argv[1]))"
QUEUED_PER_JOB = 8
MOST_QUEUED = 128


class Target:
    def __init__(self, setup: Setup, connection: Connection, log: Path) -> None:
        self.setup, self.connection, self.log = setup, connection, log
        self.numbers = itertools.count()
        self.answers: dict[int, Reply] = {}
        # A thread sends, since the server stops reading while its answers are not read.
        # An executor would not do: an interrupt can leave its lock held, and the run would never end.
        self.outbox: SimpleQueue[bytes | None] = SimpleQueue()
        self.outbox.put(msgspec.json.encode(setup))
        self.sender = Thread(target=self._send_all, daemon=True)
        self.sender.start()

    def _send_all(self) -> None:
        with suppress(OSError):  # the reader reports a server that is gone
            for message in iter(self.outbox.get, None):
                self.connection.send_bytes(message)

    @cached_property
    def about(self) -> Ready:
        """It waits for SGLang's import, so targets that are started together import together."""
        greeting: Ready | Refused = self._receive(Ready | Refused)
        if isinstance(greeting, Refused):
            raise CannotCheck(greeting.reason + f"\n{self._last_lines(30)}" * greeting.see_log)
        return greeting

    def submit(self, task: Task) -> int:
        number = next(self.numbers)
        self.outbox.put(msgspec.json.encode(Order(number, task)))
        return number

    def reply_to(self, number: int) -> Reply:
        assert self.about
        while number not in self.answers:
            answer = self._receive(Answer)
            self.answers[answer.number] = answer.reply
        return self.answers.pop(number)

    def perform(self, task: Task) -> Any:
        reply = self.reply_to(self.submit(task))
        if isinstance(reply, Refused):
            raise CannotCheck(reply.reason)
        return reply

    def invoke(self, function: str, /, **arguments: Any) -> Any:
        reply: Returned = self.perform(Invoke(function, arguments))
        return reply.value

    def perform_all(self, tasks: Iterable[T]) -> Iterator[tuple[T, Reply]]:
        """Replies come in the order of the tasks, so nothing depends on the number of jobs."""
        sent: deque[tuple[T, int]] = deque()
        for task in tasks:
            sent.append((task, self.submit(task)))
            if len(sent) >= min(QUEUED_PER_JOB * self.setup.jobs, MOST_QUEUED):
                oldest, number = sent.popleft()
                yield oldest, self.reply_to(number)
        for task, number in sent:
            yield task, self.reply_to(number)

    def _receive(self, kind: Any) -> Any:
        try:
            return msgspec.json.decode(self.connection.recv_bytes(), type=kind)
        except (EOFError, ConnectionError):
            advice = f"See that {self.setup.python} is Python 3.11 or later, and imports SGLang"
            raise CannotCheck(
                f"the process that loads SGLang died. {advice}. It said:\n{self._last_lines(8)}"
            ) from None

    def _last_lines(self, count: int) -> str:
        return "\n".join(self.log.read_text(encoding="utf-8", errors="replace").splitlines()[-count:])


@contextmanager
def started(setup: Setup) -> Iterator[Target]:
    """Everything temporary lives in one folder, which goes when the server does, however that ends."""
    with tempfile.TemporaryDirectory(prefix="radixspec-") as scratch:
        folder, log = Path(scratch), Path(scratch) / "server.log"
        # A folder that holds only this package, so that the server needs no install and sees nothing else of ours.
        (folder / "path").mkdir()
        (folder / "path" / "radixspec").symlink_to(Path(radixspec.__file__).parent)
        environment = os.environ | {
            "PYTHONPATH": os.pathsep.join(filter(None, [str(folder / "path"), os.environ.get("PYTHONPATH")])),
            "PYTHONDONTWRITEBYTECODE": "1",
            "PYTHONHASHSEED": "0",
            "TMPDIR": scratch,
            "OMP_NUM_THREADS": "1",
            "PATH": os.pathsep.join([str(Path(setup.python).parent), os.environ.get("PATH", "")]),  # for ninja
        }
        if setup.device == "cpu":
            environment["CUDA_VISIBLE_DEVICES"] = ""
        ours, theirs = socket.socketpair()
        with log.open("wb") as output, theirs:
            server = subprocess.Popen(
                [setup.python, "-P", "-c", _BOOT, str(theirs.fileno())],
                env=environment, pass_fds=[theirs.fileno()], start_new_session=True,
                stdin=subprocess.DEVNULL, stdout=output, stderr=output,
            )  # fmt: skip
        with Connection(ours.detach()) as connection:
            target = Target(setup, connection, log)
            try:
                yield target
            finally:
                os.killpg(server.pid, 9)
                server.wait()
                target.outbox.put(None)
                target.sender.join()
