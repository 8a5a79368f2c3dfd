"""Runs one case for an exported test. It has a process of its own, since SGLang may hang or crash."""

from __future__ import annotations

import faulthandler
import itertools
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

import msgspec

from radixspec.differential.compare.outcome import Failure
from radixspec.differential.errors import CannotCheck, cause_of_death
from radixspec.differential.formats.case import Case, load_case, save_case, spacing_for, weight_of
from radixspec.differential.formats.known import load_known

# Of CPU. A step takes milliseconds, but here it may be the first to import a part of SGLang.
STEP_SECONDS = 15
START_SECONDS = 180
BLOCKED_FACTOR = 10  # of the CPU limit, for a step that waits and uses no CPU
_ALARMS = {signal.SIGPROF: (signal.ITIMER_PROF, 1), signal.SIGALRM: (signal.ITIMER_REAL, BLOCKED_FACTOR)}
_BOOT = f"import sys; from {__name__} import _serve; _serve(*sys.argv[1:])"
_CANNOT_RUN = 3


def violations(rule: str, case: Mapping[str, object] | Path, cores: Sequence[str], fault: str = "") -> list[str]:
    """How the case breaks the rule, or hangs or crashes. It raises if the case could not be run to its end.

    Faults that SGLang was known to have when the test was written do not count, except for the one named `fault`.
    """
    loaded = (
        load_case(case) if isinstance(case, Path) else msgspec.convert({"format": 1 + ("launch" in case), **case}, Case)
    )
    with tempfile.TemporaryDirectory() as scratch:
        given, result = Path(scratch, "case.json"), Path(scratch, "result.json")
        save_case(loaded, given)
        path = [*map(os.path.abspath, sys.path), str(Path(__file__).parents[3])]
        own = {"PYTHONPATH": os.pathsep.join(path), "TMPDIR": scratch, "CUDA_VISIBLE_DEVICES": ""}
        done = subprocess.run(
            [sys.executable, "-P", "-c", _BOOT, str(given), str(result), rule, fault, *cores],
            env=os.environ | own | {"PYTHONHASHSEED": "0", "PYTHONOPTIMIZE": "", "PYTHONWARNINGS": ""},
            stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace",
        )  # fmt: skip
        if result.exists():
            return msgspec.json.decode(result.read_bytes(), type=list[str])
    said = done.stderr.partition("\nExtension modules:")[0][-3000:]
    if done.returncode == _CANNOT_RUN:
        raise RuntimeError(f"the case could not be run:\n{said}")
    if -done.returncode in _ALARMS:
        return [f"a legal call does not return\n{said}"]
    return [f"a legal call kills the process with {cause_of_death(done.returncode)}\n{said}"]


def _serve(case: str, result: str, rule: str, fault: str, *cores: str) -> None:
    faulthandler.enable()
    for alarm in _ALARMS:
        faulthandler.register(alarm, chain=True)
    try:
        found = _violations_here(rule, load_case(Path(case)), cores, fault)
    except Exception as error:
        sys.excepthook(type(error), error, error.__traceback__)
        sys.exit(_CANNOT_RUN)
    finally:
        _allow(0)  # torch takes a while to exit
    Path(result).write_bytes(msgspec.json.encode(found))


def _allow(seconds: float) -> None:
    """0 lifts the limit."""
    for timer, factor in _ALARMS.values():
        signal.setitimer(timer, seconds * factor)


def _violations_here(rule: str, case: Case, cores: Sequence[str], fault: str) -> list[str]:
    from radixspec.differential.adapter import hashing, process
    from radixspec.differential.compare.lockstep import Watch, run_case

    process.quieten()
    if case.config.write_policy or case.config.hashes_pages:
        hashing.require_page_hashing()
    calls = itertools.count()

    def starting(step: int, core: str) -> None:
        _allow(START_SECONDS if next(calls) < len(cores) else STEP_SECONDS * weight_of(case))

    known = load_known().without([fault]).findings
    outcome = run_case(case, Watch(cores, known=known, spacing=spacing_for(case), starting=starting))
    if broken := [_tell(failure) for failure in outcome.new if rule_of(failure) == rule]:
        return broken
    if outcome.skipped:
        raise CannotCheck(f"this SGLang lacks {outcome.skipped}")
    # A broken contract ends the case, and the rule is then not judged on what is left.
    ending = [failure for failure in outcome.new if failure.violation.kind == "contract"]
    if ending or outcome.operations < len(case.ops) or not outcome.steps:
        raise CannotCheck("; ".join(map(_tell, ending or outcome.failures)) or "no operation had any effect")
    return []


def rule_of(failure: Failure) -> str:
    return f"{failure.violation.kind} / {failure.violation.check}"


def _tell(failure: Failure) -> str:
    violation = failure.violation
    return "; ".join([f"step {failure.step + 1}, {failure.core}: {violation.summary}", *violation.details])
