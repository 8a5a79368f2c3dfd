"""A process that runs tasks. If SGLang hangs or crashes, it dies, and its parent reports where."""

from __future__ import annotations

import ctypes
import faulthandler
import multiprocessing
import os
import re
import signal
import tempfile
import time
import traceback
from collections.abc import Callable
from functools import partial
from importlib import import_module
from multiprocessing.connection import Connection
from pathlib import Path
from random import Random
from typing import TypeAlias

import msgspec

from radixspec.differential import adapter
from radixspec.differential.adapter import environment, process
from radixspec.differential.adapter.record import usage
from radixspec.differential.compare.lockstep import Watch, run_case
from radixspec.differential.compare.outcome import FATAL_CHECKS, Failure, Outcome
from radixspec.differential.errors import CannotCheck, NoKernel, cause_of_death
from radixspec.differential.formats.case import MOST_OPERATIONS_SEEN_SINGLY, Case, spacing_for, weight_of
from radixspec.differential.generate.gate import gate_cases, numbered_case
from radixspec.differential.generate.mutants import live_functions, mutants_of, plant
from radixspec.differential.generate.shrink import shrink
from radixspec.invariants.violation import contract

from . import tracing
from .blame import likeliest_place
from .messages import (
    Blame,
    Blamed,
    Invoke,
    Ran,
    Refused,
    Reply,
    Returned,
    Run,
    Setup,
    Shrink,
    Shrunk,
    Task,
    Trial,
    Tried,
)
from .server import spawned
from .target import LOG
from .trials import try_mutant

# A step takes milliseconds. The limit is on CPU time, so a busy machine does not look like a hang.
STEP_CPU_SECONDS = 3.0
STEP_CPU_SECONDS_APART = 0.5  # for a hang that is being shrunk
BLOCKED_FACTOR = 10  # of the CPU limit, for a step that waits and uses no CPU
JUDGING_FACTOR = 100  # likewise, for radixspec's own work on a step
_MORE_SECONDS = {"cpu": 0, "emulated": 6, "cuda": 120}
FATAL_SHRINK_ATTEMPTS = 60
PADDING = 20_000  # objects, which move the addresses of later ones
_ALARMS = (signal.SIGPROF, signal.SIGALRM)
_NATIVE_OUT_OF_MEMORY = re.compile(rb"memory allocation of \d+ bytes failed|std::bad_alloc|[Cc]annot allocate memory")
Progress: TypeAlias = "ctypes.Array[ctypes.c_int]"  # the step, the index of its core, and in a trial its case


def _log() -> Path:
    """Where Rust and C++ say why they abort."""
    return Path(os.environ["TMPDIR"], LOG)


def _cpu_seconds() -> float:
    """With those of the ranks that have ended."""
    return time.process_time() + os.times().children_user + os.times().children_system


class Worker:
    def __init__(self, setup: Setup, step_seconds: float = STEP_CPU_SECONDS) -> None:
        spawns = setup.device == "cuda"  # its context does not survive a fork
        context = multiprocessing.get_context("spawn") if spawns else multiprocessing.get_context("fork")
        self.setup = setup
        self.progress = context.RawArray(ctypes.c_int, 3)
        self.last_words = tempfile.NamedTemporaryFile(prefix="radixspec-stack-")  # noqa: SIM115
        self.connection, theirs = context.Pipe()
        arguments = (setup, theirs, self.progress, self.last_words.name, step_seconds)
        self.process = context.Process(target=spawned if spawns else serve, args=arguments)
        self.process.start()
        theirs.close()

    def send(self, task: Task) -> None:
        self.task, self.log_size = task, _log().stat().st_size
        self.connection.send_bytes(msgspec.json.encode(task))

    def receive(self) -> tuple[Reply, bool]:
        """The reply, and whether this worker is still alive."""
        try:
            return msgspec.json.decode(self.connection.recv_bytes(), type=Reply), True
        except (EOFError, ConnectionError):
            self.process.join()
            try:
                reply = self._obituary()
            except CannotCheck as error:
                reply = Refused(str(error))
            self.close()
            return reply, False

    def close(self) -> None:
        self.process.kill()
        self.process.join()
        self.connection.close()
        self.last_words.close()

    def _obituary(self) -> Reply:
        code = self.process.exitcode or 0
        cause = cause_of_death(code)
        if -code not in _ALARMS and _NATIVE_OUT_OF_MEMORY.search(_log().read_bytes(), self.log_size):
            raise CannotCheck("the machine ran out of memory. Free some, raise the ulimit or lower --jobs.")
        if isinstance(self.task, Shrink):
            return Shrunk(self.task.case)
        if isinstance(self.task, Blame):
            return Blamed()
        if isinstance(self.task, Invoke):
            return Refused(f"SGLang died with {cause} in {self.task.function}.")
        stack = Path(self.last_words.name).read_text(encoding="utf-8", errors="replace")
        # Another core's scheduler may be waiting for its turn, in a thread of its own.
        stack = "".join(thread for thread in stack.split("\n\n") if "in wait_for_its_turn" not in thread)
        place = re.search(r'File ".*/sglang/(.*)", line (\d+) in (\w+)', stack)
        details = (f"at {place[1]}:{place[2]}, in {place[3]}",) if place else ()
        hang, crash = FATAL_CHECKS
        if -code in _ALARMS:
            violation = contract(hang, "hang", "a legal call does not return", *details)
        else:
            violation = contract(crash, cause, f"a legal call kills the process with {cause}", *details)
        step, core, case = self.progress
        if isinstance(self.task, Trial):
            return Tried(case if case < self.task.gate_size else None, case, violation.check)
        return Ran(Outcome([Failure(violation, step, self.setup.cores[core])], steps=step, operations=step))


class Performer:
    """The worker's own side."""

    def __init__(self, setup: Setup, progress: Progress, step_seconds: float) -> None:
        self.setup, self.progress, self.step_seconds = setup, progress, step_seconds
        self.points_told: set[int] = set()

    def perform(self, task: Task) -> Reply:
        if isinstance(task, Run):
            return Ran(self._reported(task))
        if isinstance(task, Invoke):
            module, name = task.function.split(":")
            return Returned(getattr(import_module(f"{adapter.__name__}.{module}"), name)(**task.arguments))
        if isinstance(task, Trial):
            return self._trial(task)
        if isinstance(task, Blame):
            return likeliest_place(task, environment.LOCATION, partial(self._traced, task.cores))
        if task.fatal:
            return Shrunk(shrink(task.case, partial(_probe, self._run_apart, task), FATAL_SHRINK_ATTEMPTS))
        return Shrunk(shrink(task.case, partial(_probe, self.run, task)))

    def _traced(self, cores: tuple[str, ...], case: Case, on_step: Callable[[int], None]) -> Outcome:
        try:
            return self.run(Run(case), cores, on_step)
        except CannotCheck:
            return Outcome()

    def run(self, task: Run, cores: tuple[str, ...], on_step: Callable[[int], None] | None = None) -> Outcome:
        setup = self.setup
        # Large trees take long to read, and a GPU's kernels are compiled on first use.
        limit = self.step_seconds * weight_of(task.case) + _MORE_SECONDS[setup.device]

        def allow(seconds: float) -> None:
            signal.setitimer(signal.ITIMER_PROF, seconds)
            signal.setitimer(signal.ITIMER_REAL, seconds * BLOCKED_FACTOR)

        def starting(step: int, core: str) -> None:
            if on_step:
                on_step(step)
            self.progress[:2] = [step, setup.cores.index(core)]
            allow(limit)

        how = task.explain, task.record, task.spacing, starting, partial(allow, limit * JUDGING_FACTOR)
        watch = Watch(cores, setup.torch_device, setup.known.findings, *how)
        try:
            return run_case(task.case, watch)
        except NoKernel as error:
            raise CannotCheck(error.told(setup.device)) from None
        finally:
            allow(0)

    def _reported(self, task: Run) -> Outcome:
        begun, cores = _cpu_seconds(), task.cores or self.setup.cores
        if task.layout:
            rng = Random(task.layout)
            self.padding = [bytes(rng.randrange(512)) for _ in range(PADDING)][:: rng.randint(2, 5)]
        tracing.reached.clear()
        tracing.kernels.clear()
        outcome = self.run(task, cores)
        if task.spacing > 1 and outcome.new and len(task.case.ops) <= MOST_OPERATIONS_SEEN_SINGLY:
            # Step by step, a failure is placed and told from known ones. One that then does not show is kept as it was.
            singly = self.run(msgspec.structs.replace(task, spacing=1), cores)
            if any(failure.step <= outcome.new[0].step for failure in singly.failures):
                outcome = singly
        outcome.seconds = _cpu_seconds() - begun
        outcome.points = tracing.reached - (set() if task.record or self.setup.tells_all_points else self.points_told)
        self.points_told |= outcome.points
        outcome.kernels |= tracing.kernels
        outcome.methods = set(usage.newly_called)
        usage.newly_called.clear()
        return outcome

    def _apart(self, task: Task, cores: tuple[str, ...], step_seconds: float) -> Reply:
        worker = Worker(msgspec.structs.replace(self.setup, cores=cores), step_seconds)
        worker.send(task)
        reply, alive = worker.receive()
        if alive:
            worker.close()
        return reply

    def _run_apart(self, task: Run, cores: tuple[str, ...]) -> Outcome:
        reply = self._apart(task, cores, STEP_CPU_SECONDS_APART)
        return reply.outcome if isinstance(reply, Ran) else Outcome()

    def _trial(self, task: Trial) -> Reply:
        """The fork is of a worker that has run cases, so no trial pays for SGLang's lazy imports."""
        path, scope = Path(environment.LOCATION, task.file), (self.setup.tiers, self.setup.drivers)
        if not task.forked:
            mutants_of(path), live_functions(path), gate_cases(task.seed, *scope)
            return self._apart(msgspec.structs.replace(task, forked=True), self.setup.cores, STEP_CPU_SECONDS)
        plant(path, task.index)

        def run(number: int) -> Outcome:
            self.progress[2] = number
            case = numbered_case(number, task.seed, *scope)
            return self.run(Run(case, record=True, spacing=spacing_for(case)), self.setup.cores)

        return try_mutant(task, run)


def _probe(run: Callable[[Run, tuple[str, ...]], Outcome], task: Shrink, case: Case) -> int | None:
    try:
        failure = run(Run(case, spacing=spacing_for(case)), task.cores).find(task.signature)
    except CannotCheck:
        return None
    return None if failure is None else failure.step


def serve(setup: Setup, connection: Connection, progress: Progress, last_words: str, step_seconds: float) -> None:
    process.quieten()
    stack_file = Path(last_words).open("w")  # noqa: SIM115
    faulthandler.enable(stack_file)
    for alarm in _ALARMS:
        signal.signal(alarm, signal.SIG_DFL)
        faulthandler.register(alarm, stack_file, chain=True)
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    performer = Performer(setup, progress, step_seconds)
    while True:
        try:
            task = msgspec.json.decode(connection.recv_bytes(), type=Task)
        except EOFError:
            return
        try:
            reply = performer.perform(task)
            environment.require_one_tree()
        except CannotCheck as error:
            reply = Refused(str(error))
        except (MemoryError, OSError) as error:
            reply = Refused(f"the machine refused a worker memory or a file: {error!r}. Free some, or lower --jobs.")
        except Exception:
            reply = Refused(f"radixspec itself failed, which is a bug in it:\n{traceback.format_exc(limit=-4)}")
        connection.send_bytes(msgspec.json.encode(reply))
