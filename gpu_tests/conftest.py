"""Every test runs once on an emulated GPU and once on CUDA, through the same harness as `radixspec check`."""

import platform
import sys
from collections import Counter
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

from radixspec.campaigns.campaign import Campaign
from radixspec.campaigns.targets import acceptance_of, head_of, start
from radixspec.differential.errors import CannotCheck
from radixspec.differential.formats.files import write_whole
from radixspec.options import Options
from radixspec.reports.report import Report


class Bench:
    """One SGLang on one device, with its checkout's .radixspec/. It has a server of its own."""

    def __init__(self, target, options, acceptance):
        self.target, self.options, self.acceptance, self.device = target, options, acceptance, options.device

    def run(self, *cases):
        report = Report()
        if any(case.config.hashes_pages for case in cases):
            self.target.invoke("hashing:require_page_hashing")
        Campaign(self.target, report, self.options, self.acceptance).run(cases, "gate")
        assert not report.errors, report.errors[0]
        assert not report.skipped
        return report


def pytest_addoption(parser):
    parser.addoption("--require-cuda", action="store_true", help="fail the CUDA variants instead of skipping them")
    parser.addoption("--sglang", help="the SGLang under test, as for `radixspec check`")
    parser.addoption("--cores", default="python,rust", help="the tree cores to run on CUDA")
    parser.addoption("--report", type=Path, help="write the hardware, the versions and the results to this file")


@pytest.fixture(scope="session")
def bench_on(request):
    @contextmanager
    def started(device, **given):
        option = request.config.getoption
        usual = {
            "sglang": option("--sglang", None),
            "cores": tuple(option("--cores", "python,rust").split(",")) if device == "cuda" else ("python",),
            "out": report.parent if (report := option("--report", None)) else Path("out"),
            "python": Path(sys.executable),
        }
        # Page hashing needs OpenSSL's headers, so only the tests that use it ask for it.
        options = Options(**usual | given, device=device, tiers=("device",), jobs=1, fail_fast=True)
        with start(options, head := head_of(options)) as target:
            yield Bench(target, options, acceptance_of(options, head))

    return started


@pytest.fixture(scope="session", params=["emulated", "cuda"])
def bench(request, bench_on):
    with ExitStack() as running:
        try:
            bench = running.enter_context(bench_on(request.param))
            about = bench.target.about
        except CannotCheck as error:
            if "no CUDA device" in str(error) and not request.config.getoption("--require-cuda", False):
                pytest.skip("torch sees no CUDA device")
            raise
        line = f"{request.param}: {about.hardware}; sglang {about.tree.version}, torch {about.torch}"
        bench.description = f"{line}; cores {', '.join(bench.options.cores)}"
        yield bench


@pytest.fixture(autouse=True)
def _tell_the_target(bench, record_property):
    """A property also reaches the report from another process of pytest-xdist."""
    record_property("target", bench.description)


def pytest_terminal_summary(terminalreporter, config):
    if not (path := config.getoption("--report", None)):
        return
    kinds = ("failed", "error", "passed", "skipped")
    results = [(kind, result) for kind in kinds for result in terminalreporter.stats.get(kind, [])]
    counts = ", ".join(f"{count} {kind}" for kind, count in Counter(kind for kind, _ in results).items())
    lines = ["# GPU tests", "", f"{counts}. Python {platform.python_version()}, {platform.platform()}.", ""]
    lines += sorted({f"- {target}" for _, result in results for _, target in getattr(result, "user_properties", ())})
    lines += ["", "| Result | Test | Seconds |", "|---|---|---|"]
    lines += [f"| {kind} | `{result.nodeid}` | {getattr(result, 'duration', 0):.1f} |" for kind, result in results]
    for kind, result in results:
        if kind in ("failed", "error"):
            lines += ["", f"## {result.nodeid}", "", *(f"    {line}" for line in result.longreprtext.splitlines())]
    write_whole(path, "\n".join(lines) + "\n")
