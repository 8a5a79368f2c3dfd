"""The command line. It never imports SGLang or torch."""

from __future__ import annotations

import json
import shlex
import signal
import sys
import time
from argparse import Namespace
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from pkgutil import resolve_name

from radixspec.differential.errors import CannotCheck

from .options import CORES, parser
from .reports import publishing, text
from .reports.report import EXIT_STATUS, WHOLE, Report

_MODULES = dict.fromkeys(("prove", "replay", "capacity"), "check")


def _rerun(options: Namespace, case: Path) -> str:
    words = ["radixspec", "replay", case]
    given = {"--sglang": options.sglang, "--python": options.python, "--rust-crate": options.rust_crate}
    given |= {
        "--cores": options.cores != CORES and ",".join(options.cores),
        "--device": options.device != "cpu" and "cuda",
    }
    if options.command == "diff":
        words = ["radixspec", "diff", "--base", options.base, "--case", case]
        given["--head"] = given.pop("--sglang")
    words += [word for flag, value in given.items() if value for word in (flag, value)]
    return shlex.join(map(str, words + [word for path in options.known for word in ("--known", path)]))


def _write_pages(options: Namespace, report: Report) -> None:
    pages = {finding.path.with_suffix(".html"): finding for finding in report.new}
    if getattr(options, "case", None):
        # One case that the user named gets a page only where they ask for it.
        pages = {options.html: report.findings[0]} if getattr(options, "html", None) and report.findings else {}
    for path, finding in pages.items():
        from .reports.page import write_page

        write_page(finding, report.version, _rerun(options, finding.path), path)
        report.notes.append(f"{path} draws the trees, step by step")


def _run(options: Namespace) -> tuple[publishing.Document, str]:
    """The result as data, and as text."""
    if options.command == "merge":
        document = publishing.merged(publishing.read_shards(options.folders))
        return document, text.render_merged(document)
    report, begun = Report(shard=options.shard), time.monotonic()
    try:
        try:
            name = options.command
            resolve_name(f"radixspec.commands.{_MODULES.get(name, name)}:{name}")(options, report)
        except KeyboardInterrupt:
            report.interrupted = True
            report.errors.append("interrupted before the end, so nothing has passed.")
        _write_pages(options, report)
    except CannotCheck as error:
        report.errors.append(str(error))
    report.seconds = time.monotonic() - begun
    return text.told(report, options.command, lambda case: _rerun(options, case))


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = sys.argv[1:] if arguments is None else arguments
    # A cancelled CI job gets the same clean end as Ctrl-C.
    for stop in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(stop, signal.default_int_handler)
    document, words = Report().as_json(), ""
    try:
        options = parser().parse_args(arguments)
        document, words = _run(options)
        if options.shard is not WHOLE:
            publishing.write_shard(document, options.out)
        for path, write in ((options.junit, publishing.write_junit), (options.markdown, publishing.write_markdown)):
            if path:
                write(document, path)
    except CannotCheck as error:
        verdict = "fail" if document["verdict"] == "fail" else "error"
        document |= {"verdict": verdict, "errors": [*document["errors"], str(error)]}

    with suppress(BrokenPipeError):  # as under `| head`
        if output := json.dumps(document, indent=2) if "--json" in arguments else words:
            print(output, flush=True)
    for error_text in document["errors"][:3]:
        print(f"radixspec: {error_text}", file=sys.stderr)
    return EXIT_STATUS[document["verdict"]]
