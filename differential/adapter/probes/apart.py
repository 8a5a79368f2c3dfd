"""Runs a probe in a process of its own, so that nothing it sets outlives it, and a hang has a known input."""

from __future__ import annotations

import multiprocessing
import signal
import tempfile
import traceback
from contextlib import ExitStack
from importlib import import_module
from multiprocessing.connection import Connection
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from radixspec.differential.adapter.exceptions import as_violation
from radixspec.differential.errors import CannotCheck, NotOffered
from radixspec.differential.formats.repository import OVERRIDE

CPU_SECONDS = 5.0  # without progress; one input takes milliseconds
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


def run(probe: str, inputs: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """What the probe saw for each input. A failure is `{"broke": [field, *lines]}`; a death ends the list."""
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
        cause = signal.Signals(-code).name if code < 0 else f"exit status {code}"
        hang = ["hang", "a legal call does not return"]
        seen.append({"broke": hang if -code in _ALARMS else ["crash", f"a legal call kills the process with {cause}"]})
    finally:
        child.kill()
        child.join()
        ours.close()
    return seen


def _serve(probe: str, inputs: list[dict[str, Any]], answers: Connection) -> None:
    for alarm in _ALARMS:
        signal.signal(alarm, signal.SIG_DFL)
    module, name = probe.split(":")
    try:
        for given in inputs:
            try:
                function = getattr(import_module(f"{__package__}.{module}"), name)
                made_progress()
                answers.send(function(**given))
            except NotOffered as feature:
                answers.send({"lacks": str(feature)})
            except Exception as error:
                answers.send({"broke": _blame(error)})
    except CannotCheck as error:
        answers.send(error)


def _blame(error: Exception) -> list[str]:
    if isinstance(error, AttributeError) and isinstance(error.obj, SimpleNamespace):
        place = traceback.extract_tb(error.__traceback__)[-1]
        raise CannotCheck(
            f"this SGLang reads `{error.name}` from a stand-in that lacks it, in {place.name}. "
            f"Add it to the stand-in of differential/adapter/probes, from {OVERRIDE} in your repository."
        )
    violation = as_violation(error)
    return [f"raises {type(error).__name__}", violation.summary, *violation.details]
