"""From a command line to its report, in every form that was asked for. Nothing here imports SGLang or torch."""

import os
import time
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pkgutil import resolve_name

from radixspec.differential.errors import CannotCheck, CannotWrite

from .options import Options
from .parser import parse
from .reports import publishing, text
from .reports.report import EXIT_STATUS, SHARD_REPORT, Report

MOST_ERRORS_PRINTED = 3


def run(arguments: Sequence[str]) -> tuple[int, str, list[str]]:
    """The exit status, what goes to standard output, and the errors."""
    options, report, begun = Options(json="--json" in arguments), Report(), time.monotonic()
    with _errors_into(report):
        options = parse(arguments)
        report.command, report.shard = options.command, options.shard
        if options.is_shard:
            (options.out / SHARD_REPORT).unlink(missing_ok=True)  # or a run that is killed would leave the last one's
        resolve_name(f"radixspec.commands.{options.command}:{options.command}")(options, report)
    report.seconds = report.seconds or round(time.monotonic() - begun, 1)
    shard_report = options.out / SHARD_REPORT if options.is_shard else None
    for path, write in (
        (options.junit, publishing.write_junit),
        (options.markdown, publishing.write_markdown),
        (shard_report, publishing.write_json),
    ):
        if path:
            with _errors_into(report):
                write(report, path)
    output = publishing.as_json(report) if options.json else text.render(report, options.verbose)
    if os.environ.get("GITHUB_ACTIONS") == "true" and not options.json:
        output = "\n".join([*publishing.annotations(report), output])
    return EXIT_STATUS[report.verdict], output, report.errors[:MOST_ERRORS_PRINTED]


@contextmanager
def _errors_into(report: Report) -> Iterator[None]:
    """Findings outlast an interrupt or a refusal. A run that broke down tells them too, but has no verdict."""
    try:
        yield
    except KeyboardInterrupt:
        report.interrupted = True
        report.add_error("interrupted before the end, so nothing has passed.")
    except Exception as error:
        report.broke_down |= isinstance(error, CannotWrite) or not isinstance(error, CannotCheck)
        if isinstance(error, CannotCheck):
            report.add_error(str(error))
        elif isinstance(error, OSError | MemoryError):
            report.add_error(f"the machine refused memory or a file: {str(error) or 'out of memory'}.")
        else:
            report.add_error(f"radixspec itself failed, which is a bug in it:\n{traceback.format_exc(limit=-4)}")
