"""A process that runs tasks. If SGLang hangs or crashes, it dies, and its parent reports where."""

from __future__ import annotations

import faulthandler
import multiprocessing
import re
import signal
import tempfile
import traceback
from functools import partial
from importlib import import_module
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import msgspec

from radixspec.invariants.violation import Violation

from .adapter import environment
from .case import Case
from .errors import CannotCheck
from .lockstep import run_case
from .messages import Invoke, Ran, Refused, Reply, Returned, Run, Setup, Shrink, Shrunk, Task
from .outcome import FATAL_CHECKS, Failure, Outcome
from .shrink import shrink

# A step takes milliseconds. The limit is on CPU time, so a busy machine does not look like a hang.
STEP_CPU_SECONDS = 3.0
STEP_CPU_SECONDS_WHILE_SHRINKING = 0.5
BLOCKED_FACTOR = 10  # of the CPU limit, for a step that waits and uses no CPU
FATAL_SHRINK_ATTEMPTS = 60
_ALARMS = (signal.SIGPROF, signal.SIGALRM)


class Worker:
    def __init__(self, setup: Setup, step_seconds: float = STEP_CPU_SECONDS) -> None:
        # A CUDA context does not survive a fork.
        context: Any = multiprocessing.get_context("fork" if setup.device == "cpu" else "spawn")
        self.setup = setup
        self.progress = context.RawArray("i", 2)  # the step, and the index of the core that is taking it
        self.last_words = tempfile.NamedTemporaryFile(prefix="radixspec-stack-")  # noqa: SIM115
        self.connection, theirs = context.Pipe()
        arguments = (setup, theirs, self.progress, self.last_words.name, step_seconds)
        self.process = context.Process(target=_serve, args=arguments)
        self.process.start()
        theirs.close()

    def send(self, task: Task) -> None:
        self.task = task
        self.connection.send_bytes(msgspec.json.encode(task))

    def receive(self) -> tuple[Reply, bool]:
        """The reply, and whether this worker is still alive."""
        try:
            return msgspec.json.decode(self.connection.recv_bytes(), type=Reply), True
        except (EOFError, ConnectionError):
            self.process.join()
            reply = self._obituary()
            self.close()
            return reply, False

    def close(self) -> None:
        self.process.kill()
        self.process.join()
        self.connection.close()
        self.last_words.close()

    def _obituary(self) -> Reply:
        code = self.process.exitcode
        cause = signal.Signals(-code).name if code < 0 else f"exit status {code}"
        if isinstance(self.task, Shrink):
            return Shrunk(self.task.case)
        if isinstance(self.task, Invoke):
            return Refused(f"SGLang died with {cause} in {self.task.function}.")
        stack = Path(self.last_words.name).read_text(encoding="utf-8", errors="replace")
        place = re.search(r'File ".*/sglang/(.*)", line (\d+) in (\w+)', stack)
        details = (f"at {place[1]}:{place[2]}, in {place[3]}",) if place else ()
        hang, crash = FATAL_CHECKS
        if -code in _ALARMS:
            violation = Violation(hang, "hang", "a legal call does not return", details)
        else:
            violation = Violation(crash, cause, f"a legal call kills the process with {cause}", details)
        step, core = self.progress
        return Ran(Outcome([Failure(violation, step, self.setup.cores[core])], steps=step))


def _serve(setup: Setup, connection: Connection, progress: Any, last_words: str, step_seconds: float) -> None:
    environment.enter_worker()
    stack_file = Path(last_words).open("w")  # noqa: SIM115
    faulthandler.enable(stack_file)
    for alarm in _ALARMS:
        signal.signal(alarm, signal.SIG_DFL)
        faulthandler.register(alarm, stack_file, chain=True)

    def run(case: Case, cores: tuple[str, ...], explain: bool = False) -> Outcome:
        config = case.config
        # Large pools take long to read, and CUDA compiles kernels on first use.
        limit = step_seconds + config.full_pages * config.page / 2000 + 120 * (setup.device != "cpu")

        def starting(step: int, core: str) -> None:
            progress[:] = step, setup.cores.index(core)
            signal.setitimer(signal.ITIMER_PROF, limit)
            signal.setitimer(signal.ITIMER_REAL, limit * BLOCKED_FACTOR)

        try:
            return run_case(case, cores, setup.device, setup.known, explain, starting)
        finally:
            signal.setitimer(signal.ITIMER_PROF, 0)
            signal.setitimer(signal.ITIMER_REAL, 0)

    def perform(task: Task) -> Reply:
        if isinstance(task, Run):
            return Ran(run(task.case, setup.cores, task.explain))
        if isinstance(task, Invoke):
            module, name = task.function.split(":")
            return Returned(getattr(import_module(f"{__package__}.adapter.{module}"), name)(**task.arguments))
        if task.fatal:
            return Shrunk(shrink(task.case, partial(probe, partial(_run_apart, setup), task), FATAL_SHRINK_ATTEMPTS))
        return Shrunk(shrink(task.case, partial(probe, run, task)))

    def probe(runner: Any, task: Shrink, case: Case) -> int | None:
        try:
            failure = runner(case, task.cores).find(task.signature)
        except CannotCheck:
            return None
        return None if failure is None else int(failure.step)

    while True:
        try:
            task = msgspec.json.decode(connection.recv_bytes(), type=Task)
        except EOFError:
            return
        try:
            reply = perform(task)
        except CannotCheck as error:
            reply = Refused(str(error))
        except Exception:
            reply = Refused(f"radixspec itself failed, which is a bug in it:\n{traceback.format_exc(limit=-4)}")
        connection.send_bytes(msgspec.json.encode(reply))


def _run_apart(setup: Setup, case: Case, cores: tuple[str, ...]) -> Outcome:
    worker = Worker(msgspec.structs.replace(setup, cores=cores), STEP_CPU_SECONDS_WHILE_SHRINKING)
    worker.send(Run(case))
    reply, alive = worker.receive()
    if alive:
        worker.close()
    return reply.outcome if isinstance(reply, Ran) else Outcome()
