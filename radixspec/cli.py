"""The entry point. Status 1 means findings, so whatever goes wrong with radixspec itself must end in status 2."""

import os
import signal
import sys
import traceback
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

_NO_VERDICT = 2


def main(arguments: Sequence[str] | None = None) -> int:
    # A cancelled CI job gets the same clean end as Ctrl-C.
    for stop in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(stop, signal.default_int_handler)
    if sys.stderr is None:
        sys.stderr = Path(os.devnull).open("w")  # noqa: SIM115
    if sys.stdout is None:
        return _no_verdict("standard output is closed. Send it to a file, or to /dev/null.")
    if not Path(__file__).with_name("models").is_dir():
        return _no_verdict("this clone has no symbolic links. Clone with core.symlinks=true, or `pip install` it.")
    try:
        from .run import run  # here, so that a missing dependency is no finding either

        status, output, errors = run(sys.argv[1:] if arguments is None else arguments)
    except KeyboardInterrupt:
        return _no_verdict("interrupted before the end, so nothing has passed.")
    except Exception:
        return _no_verdict(f"radixspec itself failed:\n{traceback.format_exc(limit=-4)}")
    try:
        _write(sys.stdout.fileno(), output)
    except BrokenPipeError:
        pass  # as under `| head`, which has read all that it wants
    except OSError as error:
        return _no_verdict(f"cannot write to standard output: {error.strerror}.")
    for cause in errors:
        _no_verdict(cause)
    return status


def _write(descriptor: int, text: str) -> None:
    """Past Python's own buffer, which would fail again at exit and change the status."""
    with open(descriptor, "w", encoding="utf-8", errors="backslashreplace", closefd=False) as stream:
        stream.write(text and f"{text}\n")


def _no_verdict(cause: str) -> int:
    with suppress(OSError):
        _write(sys.stderr.fileno(), f"radixspec: {cause}")
    return _NO_VERDICT
