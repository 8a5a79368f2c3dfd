"""Runs a probe in a process of its own, so that nothing it sets outlives it, and a hang has a known input."""

from __future__ import annotations

import multiprocessing
import signal
import tempfile
import traceback
from collections.abc import Callable
from contextlib import ExitStack
from importlib import import_module
from multiprocessing.connection import Connection
from pathlib import Path
from types import SimpleNamespace

from radixspec.differential.adapter.exceptions import as_violation, swallowed
from radixspec.differential.errors import CannotCheck, NotOffered, cause_of_death
from radixspec.differential.formats.repository import OVERRIDE
from radixspec.invariants.proofs.evidence import Inputs

CPU_SECONDS = 5.0  # without progress; one input takes milliseconds
MOST_DEATHS = 2
BLOCKED_FACTOR = 10  # of the CPU limit, for code that waits and uses no CPU
_ALARMS = {signal.SIGPROF: (signal.ITIMER_PROF, 1), signal.SIGALRM: (signal.ITIMER_REAL, BLOCKED_FACTOR)}
# What a probe enters here lasts as long as its process.
lasting = ExitStack()


def made_progress() -> None:
    for timer, factor in _ALARMS.values():
        signal.setitimer(timer, CPU_SECONDS * factor)


def new_folder() -> Path:
    """It goes with the target's temporary folder."""
    return Path(tempfile.mkdtemp(prefix="radixspec-"))


def probe_named(probe: str) -> Callable[..., Inputs]:
    module, name = probe.split(":")
    function: Callable[..., Inputs] = getattr(import_module(f"{__package__}.{module}"), name)
    return function


def run(probe: str, inputs: list[Inputs]) -> list[Inputs]:
    """What the probe saw for each input. A failure is `{"broke": [field, *lines]}`; after too many deaths, "lost"."""
    seen: list[Inputs] = []
    for _ in range(MOST_DEATHS):
        if len(seen) < len(inputs):
            seen += _until_death(probe, inputs[len(seen) :])
    return seen + [{"lost": True}] * (len(inputs) - len(seen))


def _until_death(probe: str, inputs: list[Inputs]) -> list[Inputs]:
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe(duplex=False)
    child = context.Process(target=_serve, args=(probe, inputs, theirs))
    child.start()
    theirs.close()
    seen = []
    try:
        for _ in inputs:
            answer = ours.recv()
            if isinstance(answer, CannotCheck):
                raise answer
            seen.append(answer)
    except EOFError:
        child.join()
        code = child.exitcode or 0
        if -code in _ALARMS:
            seen.append({"broke": ["hang", "a legal call does not return"]})
        else:
            seen.append({"broke": ["crash", f"a legal call kills the process with {cause_of_death(code)}"]})
    finally:
        child.kill()
        child.join()
        ours.close()
    return seen


def _serve(probe: str, inputs: list[Inputs], answers: Connection) -> None:
    for alarm in _ALARMS:
        signal.signal(alarm, signal.SIG_DFL)
    try:
        for given in inputs:
            try:
                function = probe_named(probe)
                made_progress()
                swallowed.errors.clear()
                seen = function(**given)
                swallowed.raise_first()
                answers.send(seen)
            except NotOffered as feature:
                answers.send({"lacks": str(feature)})
            except Exception as error:
                answers.send(_blame(error))
    except CannotCheck as error:
        answers.send(error)


def _blame(error: Exception) -> Inputs:
    frames = traceback.extract_tb(error.__traceback__)
    if isinstance(error, AttributeError) and isinstance(error.obj, SimpleNamespace):
        raise CannotCheck(
            f"this SGLang reads `{error.name}` from a stand-in that lacks it, in {frames[-1].name}. "
            f"Add it to the stand-in of differential/adapter/probes, from {OVERRIDE} in your repository."
        )
    violation = as_violation(error)
    cause = {"error": str(error).strip().partition("\n")[0], "raised_in": Path(frames[-1].filename).name}
    return {"broke": [f"raises {type(error).__name__}", violation.summary, *violation.details], "cause": cause}
