"""Every test runs once on CPU and once on CUDA, through the same harness as `radixspec check`."""

import platform
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

import pytest

from radixspec.campaigns.campaign import Campaign
from radixspec.differential.errors import CannotCheck
from radixspec.differential.formats.files import write_whole
from radixspec.differential.formats.known import load_known
from radixspec.differential.runner.messages import Setup
from radixspec.differential.runner.target import started
from radixspec.options import Options
from radixspec.reports.report import Report

TARGETS = pytest.StashKey[list]()


class Bench:
    """One SGLang on one device. It runs in a server of its own, since torch picks its device once."""

    def __init__(self, target, out):
        self.target, self.out, self.device = target, out, target.setup.device

    def run(self, *cases):
        report = Report()
        if any(case.config.hashes_pages for case in cases):
            self.target.invoke("hashing:require_page_hashing")
        options = Options(out=self.out, cores=self.target.setup.cores, device=self.device, fail_fast=True)
        Campaign(self.target, report, options).run(cases)
        assert not report.errors, report.errors[0]
        return report


def pytest_addoption(parser):
    parser.addoption("--require-cuda", action="store_true", help="fail the CUDA variants instead of skipping them")
    parser.addoption("--cores", default="python,rust", help="the tree cores to run")
    parser.addoption("--report", type=Path, help="write the hardware, the versions and the results to this file")


@pytest.fixture(scope="session")
def start(request):
    def start_on(device, sglang=None, cores=None):
        cores = cores or tuple(request.config.getoption("--cores", "python,rust").split(","))
        # Page hashing needs a compiler, so only the tests that use it ask for it.
        return started(
            Setup(sglang and str(sglang), cores, device, ("device",), 1, load_known(), drivers=("directed",))
        )

    return start_on


@pytest.fixture(scope="session", params=["cpu", "cuda"])
def bench(request, start):
    with ExitStack() as running:
        try:
            target = running.enter_context(start(request.param))
            about = target.about
        except CannotCheck as error:
            if "no CUDA device" in str(error) and not request.config.getoption("--require-cuda", False):
                pytest.skip("torch sees no CUDA device")
            raise
        line = f"{request.param}: {about.hardware}; sglang {about.tree.version}, torch {about.torch}"
        request.config.stash.setdefault(TARGETS, []).append(f"{line}; cores {', '.join(target.setup.cores)}")
        report = request.config.getoption("--report", None)
        yield Bench(target, report.parent if report else Path("out"))


def pytest_terminal_summary(terminalreporter, config):
    if not (path := config.getoption("--report", None)):
        return
    kinds = ("failed", "error", "passed", "skipped")
    results = [(kind, result) for kind in kinds for result in terminalreporter.stats.get(kind, [])]
    counts = ", ".join(f"{count} {kind}" for kind, count in Counter(kind for kind, _ in results).items())
    lines = ["# GPU tests", "", f"{counts}. Python {platform.python_version()}, {platform.platform()}.", ""]
    lines += [f"- {target}" for target in config.stash.get(TARGETS, [])]
    lines += ["", "| Result | Test | Seconds |", "|---|---|---|"]
    lines += [f"| {kind} | `{result.nodeid}` | {getattr(result, 'duration', 0):.1f} |" for kind, result in results]
    for kind, result in results:
        if kind in ("failed", "error"):
            lines += ["", f"## {result.nodeid}", "", *(f"    {line}" for line in result.longreprtext.splitlines())]
    write_whole(path, "\n".join(lines) + "\n")
