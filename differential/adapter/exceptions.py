"""Whose fault an exception is: SGLang's, the machine's, or an API that this adapter does not know."""

import errno
import logging
import re
import traceback
from dataclasses import replace
from pathlib import Path

import sglang

from radixspec.differential.errors import CannotCheck, NotOffered
from radixspec.differential.formats.repository import OVERRIDE
from radixspec.invariants.violation import Violation, contract

from .binding import renames
from .hardware.collectives import RanksDisagree

_SGLANG = Path(sglang.__file__).parent
_ADAPTER = Path(__file__).parent
_SIGNS_OF_A_CHANGED_API = (AttributeError, TypeError, ImportError)
_LIMITS = (errno.ENOMEM, errno.ENOSPC, errno.EMFILE, errno.ENFILE, errno.EDQUOT, errno.EAGAIN)
# torch's allocators, SGLang's sizing of a host pool, and Python's threads have no exception types for this.
_OUT_OF_MEMORY = ("can't allocate memory", "CUDA out of memory", "host memory available", "can't start new thread")


class Swallowed(logging.Handler):
    """The exceptions that SGLang catches, logs as errors and carries on from."""

    def __init__(self) -> None:
        super().__init__()
        self.errors: list[BaseException] = []

    def emit(self, record: logging.LogRecord) -> None:
        if record.exc_info and record.exc_info[1]:
            self.errors.append(record.exc_info[1])

    def raise_first(self) -> None:
        errors, self.errors = self.errors, []
        if errors:
            raise errors[0]


swallowed = Swallowed()


class Reported(Exception):
    """What a rank's own process made of an exception there."""

    def __init__(self, violation: Violation) -> None:
        super().__init__(violation)
        self.violation = violation


def _is_the_machines_limit(error: BaseException) -> bool:
    if isinstance(error, MemoryError) or (isinstance(error, OSError) and error.errno in _LIMITS):
        return True
    return any(sign in str(error) for sign in _OUT_OF_MEMORY) or bool(
        error.__cause__ and _is_the_machines_limit(error.__cause__)
    )


def _places(error: Exception) -> list[str]:
    """SGLang's functions from the innermost out to the first public one, whose name a refactoring keeps."""
    names = []
    for frame, _ in reversed(list(traceback.walk_tb(error.__traceback__))):
        if Path(frame.f_code.co_filename).is_relative_to(_SGLANG):
            names.append(frame.f_code.co_name)
            if not re.match("_(?!_)", names[-1]) and "<" not in frame.f_code.co_qualname:
                break
    return names


def as_violation(error: Exception) -> Violation:
    if isinstance(error, CannotCheck | NotOffered):
        raise error
    if isinstance(error, Reported):
        return error.violation
    if _is_the_machines_limit(error):
        cause = str(error).strip().partition("\n")[0][:200] or type(error).__name__
        raise CannotCheck(
            f"this machine ran out of memory, disk or files ({cause}). Raise its limit, or use smaller pools."
        )
    if isinstance(error, RanksDisagree):
        return contract("rank-agreement", "collectives", *error.args)
    # An old name is refused to SGLang by an alias of ours, which must not take the blame.
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename != renames.__file__]
    theirs = [frame for frame in frames if Path(frame.filename).is_relative_to(_SGLANG)]
    ours = [frame for frame in frames if Path(frame.filename).is_relative_to(_ADAPTER)]
    # The recorder passes SGLang's calls on, so an error at that line is SGLang's own.
    last_word = [
        frame for frame in frames if frame in theirs or (frame in ours and "call(*args" not in (frame.line or ""))
    ]
    said = re.sub(" at 0x[0-9a-f]+", "", str(error).strip().partition("\n")[0])  # an address differs between runs
    message = f"{type(error).__name__}: {said[:160]}"
    # A None where a value belongs is a wrong value, and no new interface.
    is_unknown_api = isinstance(error, _SIGNS_OF_A_CHANGED_API) and "NoneType" not in message
    if last_word and last_word[-1] in ours and is_unknown_api:
        frame, advice = last_word[-1], renames.advice_on(error)
        advice += "\n" * bool(advice)
        raise CannotCheck(
            f"this SGLang's API is not the one that radixspec knows. {message}\n"
            f"  in {frame.name}, differential/adapter/{Path(frame.filename).relative_to(_ADAPTER)}:{frame.lineno}: "
            f"{frame.line}\n{advice}That function can be replaced in {OVERRIDE}; see docs/pull-requests.md."
        ) from error
    if frames[-1].filename.endswith(str(OVERRIDE)):
        raise CannotCheck(f"{frames[-1].filename}:{frames[-1].lineno} raised {message}. Mend it.") from error
    if not theirs:
        summary = f"the cache's state cannot be read ({message})"
        return contract("no-exception", f"{type(error).__name__} on reading", summary)
    frame = theirs[-1]
    place = f"{Path(frame.filename).relative_to(_SGLANG)}:{frame.lineno}"
    *aliases, field = (f"{type(error).__name__} in {name}" for name in _places(error))
    violation = contract("no-exception", field, f"a legal call raised {message}", f"at {place}, in {frame.name}")
    return replace(violation, aliases=tuple(aliases))
