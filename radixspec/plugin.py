"""A fuzz campaign as pytest tests, one per shard, so that pytest-xdist spreads it over machines.

pytest --pyargs radixspec.shards --radixspec-shards 16 --radixspec-fuzz "--budget 600" -d --tx socket=HOST:PORT
"""

import random
from collections import Counter
from pathlib import Path
from typing import Any

import pytest

PROPERTY = "radixspec"
MOST_RESTARTS = 2  # of one shard, so that a shard which kills its machine does not take them all


def pytest_addoption(parser: pytest.Parser) -> None:
    add = parser.getgroup("radixspec").addoption
    add("--radixspec-shards", type=int, default=0, metavar="N", help="run a fuzz campaign as N tests")
    add("--radixspec-fuzz", default="", metavar="OPTIONS", help="for each shard's `radixspec fuzz`")
    add("--radixspec-seed", type=int, metavar="N", help="default: a random one, which the report gives")
    add("--radixspec-out", default="out", metavar="DIR", help="where the shards' results are gathered")


def pytest_configure(config: pytest.Config) -> None:
    if config.option.radixspec_shards and not hasattr(config, "workerinput"):
        # Gateways are sent these options, so they all get the one seed.
        if config.option.radixspec_seed is None:
            config.option.radixspec_seed = random.randrange(1, 1 << 31)
        config.pluginmanager.register(Gatherer(Path(config.option.radixspec_out)))


class Gatherer:
    """On the controller. Each shard's files come back in its test's report, since gateways share no disk."""

    def __init__(self, out: Path) -> None:
        self.out = out
        self.folders: list[Path] = []
        self.restarts: Counter[str] = Counter()

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        from .differential.files import write_whole

        results: list[Any] = [value for name, value in report.user_properties if name == PROPERTY]
        for shard, files in results if report.when == "call" else ():
            self.folders.append(self.out / f"shard-{int(shard)}")
            for name, text in files.items():
                write_whole(self.folders[-1] / Path(name).name, text)

    @pytest.hookimpl(optionalhook=True)
    def pytest_handlecrashitem(self, crashitem: str, report: Any, sched: Any) -> None:
        self.restarts[crashitem] += 1
        if self.restarts[crashitem] <= MOST_RESTARTS:
            sched.mark_test_pending(crashitem)
            report.outcome = "rerun"

    def pytest_report_teststatus(self, report: Any) -> tuple[str, str, str] | None:
        return ("rerun", "R", "RERUN") if report.outcome == "rerun" else None

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        from .publishing import merged, read_shards
        from .text import render_merged

        if self.folders:
            document = merged(read_shards(self.folders))
            terminalreporter.section("radixspec")
            terminalreporter.write_line("\n".join([render_merged(document), *document["errors"]]))
