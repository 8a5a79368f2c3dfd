"""The SGLang under test, as the command line sees it: a server process. Nothing here imports SGLang."""

from __future__ import annotations

import itertools
import os
import socket
import subprocess
import tempfile
from abc import ABC, abstractmethod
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
from radixspec.differential.compare.outcome import Outcome
from radixspec.differential.errors import CannotCheck
from radixspec.differential.formats.case import Case

from .messages import Answer, Invoke, Order, Ran, Ready, Refused, Reply, Returned, Run, Setup, Shrink, Shrunk, Task

T = TypeVar("T", bound=Task)
_BOOT = "import sys; from radixspec.differential.runner.server import main; main(int(sys.argv[1]))"
QUEUED_PER_JOB = 8
MOST_QUEUED = 128
LOG = "server.log"
# They would strip SGLang's assertions, turn its warnings into errors, or slow it until a step looks like a hang.
_NOT_INHERITED = ("PYTHONOPTIMIZE", "PYTHONWARNINGS", "PYTHONDEVMODE", "PYTHONINSPECT", "PYTHONTRACEMALLOC")
# A failed kernel is then reported by the call that launched it. torch.compile's kernels are torch's, not SGLang's.
_BY_DEVICE = {
    "cuda": {"CUDA_LAUNCH_BLOCKING": "1", "TORCHDYNAMO_DISABLE": "1"},
    "emulated": {"TRITON_INTERPRET": "1", "TORCHDYNAMO_DISABLE": "1"},
}
_GREETINGS, _ANSWERS = msgspec.json.Decoder(Ready | Refused), msgspec.json.Decoder(Answer)
Expected = TypeVar("Expected")


def expect(kind: type[Expected], reply: Reply) -> Expected:
    if not isinstance(reply, kind):
        raise CannotCheck(reply.reason if isinstance(reply, Refused) else f"the target answered {reply}.")
    return reply


class Runner(ABC):
    """What cases are run on: one SGLang, or for `diff` two."""

    setup: Setup

    @property
    @abstractmethod
    def about(self) -> Ready: ...

    @abstractmethod
    def perform_all(self, tasks: Iterable[T]) -> Iterator[tuple[T, Reply]]: ...

    @abstractmethod
    def shrink(self, task: Shrink) -> Case: ...

    def outcomes(self, tasks: Iterable[Run]) -> Iterator[Outcome]:
        return (expect(Ran, reply).outcome for _, reply in self.perform_all(tasks))

    def outcome(self, task: Run) -> Outcome:
        return next(self.outcomes([task]))


class Target(Runner):
    def __init__(self, setup: Setup, connection: Connection, log: Path) -> None:
        self.setup, self.connection, self.log = setup, connection, log
        self.numbers = itertools.count()
        self.answers: dict[int, Reply] = {}
        self.begun: dict[bytes, int] = {}  # by encoded task: its number
        # A thread sends, since the server stops reading while its answers are not read.
        # An executor would not do: an interrupt can leave its lock held, and the run would never end.
        self.outbox: SimpleQueue[bytes | None] = SimpleQueue()
        self.sender = Thread(target=self._send_all, daemon=True)
        self.sender.start()

    def _send_all(self) -> None:
        with suppress(OSError):  # the reader reports a server that is gone
            for message in iter(self.outbox.get, None):
                self.connection.send_bytes(message)

    @cached_property
    def _greeting(self) -> Ready | Refused:
        greeting: Ready | Refused = _GREETINGS.decode(self._receive())
        return greeting

    @property
    def about(self) -> Ready:
        """It waits for SGLang's import, so targets that are started together import together."""
        greeting = self._greeting
        if isinstance(greeting, Refused):
            raise CannotCheck(greeting.reason + f"\n{self._last_lines(30)}" * greeting.see_log)
        return greeting

    def begin(self, tasks: Iterable[Task]) -> None:
        """Idle workers get a head start on tasks that are submitted later."""
        for task in tasks:
            if (encoded := msgspec.json.encode(task)) not in self.begun:
                self.begun[encoded] = next(self.numbers)
                self.outbox.put(msgspec.json.encode(Order(self.begun[encoded], task, can_wait=True)))

    def submit(self, task: Task) -> int:
        if self.begun and (begun := self.begun.pop(msgspec.json.encode(task), None)) is not None:
            return begun
        number = next(self.numbers)
        self.outbox.put(msgspec.json.encode(Order(number, task)))
        return number

    def reply_to(self, number: int) -> Reply:
        _ = self.about  # the greeting comes before any answer
        while number not in self.answers:
            answer = _ANSWERS.decode(self._receive())
            self.answers[answer.number] = answer.reply
        return self.answers.pop(number)

    def shrink(self, task: Shrink) -> Case:
        return expect(Shrunk, self.reply_to(self.submit(task))).case

    def invoke(self, function: str, /, **arguments: object) -> Any:
        return expect(Returned, self.reply_to(self.submit(Invoke(function, arguments)))).value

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

    def _receive(self) -> bytes:
        try:
            return self.connection.recv_bytes()
        except (EOFError, ConnectionError):
            advice = f"See that {self.setup.python} is Python 3.11 or later, imports SGLang and has memory enough"
            raise CannotCheck(
                f"the process that loads SGLang died. {advice}. It said:\n{self._last_lines(8)}"
            ) from None

    def _last_lines(self, count: int) -> str:
        return "\n".join(self.log.read_text(encoding="utf-8", errors="replace").splitlines()[-count:])


@contextmanager
def started(setup: Setup) -> Iterator[Target]:
    """Everything temporary lives in one folder, which goes when the server does, however that ends."""
    with tempfile.TemporaryDirectory(prefix="radixspec-", ignore_cleanup_errors=True) as scratch:
        folder, log = Path(scratch), Path(scratch) / LOG
        # A folder that holds only this package, so that the server needs no install and sees nothing else of ours.
        (folder / "path").mkdir()
        (folder / "path" / "radixspec").symlink_to(Path(radixspec.__file__).parent)
        environment = {name: value for name, value in os.environ.items() if name not in _NOT_INHERITED} | {
            "PYTHONPATH": os.pathsep.join(filter(None, [str(folder / "path"), os.environ.get("PYTHONPATH")])),
            "PYTHONDONTWRITEBYTECODE": "1",
            "PYTHONHASHSEED": str(setup.hash_seed),
            "TMPDIR": scratch,
            "OMP_NUM_THREADS": "1",
            "PATH": os.pathsep.join([str(Path(setup.python).parent), os.environ.get("PATH", "")]),  # for ninja
        }
        if setup.device != "cuda":
            environment["CUDA_VISIBLE_DEVICES"] = ""
        environment |= _BY_DEVICE.get(setup.device, {})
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
                target.outbox.put(msgspec.json.encode(setup))
                yield target
            finally:
                os.killpg(server.pid, 9)
                server.wait()
                target.outbox.put(None)
                target.sender.join()
