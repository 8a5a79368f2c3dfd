"""A fuzz campaign as pytest tests, one per shard, so that pytest-xdist spreads it over machines.

pytest --pyargs radixspec.shards --radixspec-shards 16 --radixspec-fuzz "--budget 600" -d --tx socket=HOST:PORT
"""

from __future__ import annotations

import random
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, cast

import pytest

if TYPE_CHECKING:
    from xdist.dsession import DSession
    from xdist.scheduler import Scheduling
    from xdist.workermanage import WorkerController

PROPERTY = "radixspec"
MOST_RESTARTS = 2  # of one shard, so that a shard which kills its machine does not take them all


def pytest_addoption(parser: pytest.Parser) -> None:
    add = parser.getgroup("radixspec").addoption
    add("--radixspec-shards", type=int, default=0, metavar="N", help="run a fuzz campaign as N tests")
    add("--radixspec-fuzz", default="", metavar="OPTIONS", help="for each shard's `radixspec fuzz`")
    add("--radixspec-seed", type=int, metavar="N", help="default: a random one, which the report gives")
    add("--radixspec-out", default="out", metavar="DIR", help="where the shards' results are gathered")


def pytest_configure(config: pytest.Config) -> None:
    if hasattr(config, "workerinput"):
        config.option.radixspec_seed = config.workerinput.get("radixspec_seed")
    elif config.option.radixspec_shards:
        if config.option.radixspec_seed is None:
            config.option.radixspec_seed = random.randrange(1, 1 << 31)
        config.option.maxschedchunk = 1  # shards are long, and one that is handed out cannot be taken back
        config.pluginmanager.register(Gatherer(Path(config.option.radixspec_out)))


def _takes_work(scheduler: Scheduling) -> bool:
    """xdist dismisses its workers as soon as it has handed out the last test."""
    return any(not node.shutting_down for node in scheduler.nodes)


def _replace_or_go_on(
    distributor: DSession, replace: Callable[[WorkerController], None], node: WorkerController
) -> None:
    from execnet.gateway_bootstrap import HostNotFound

    try:
        replace(node)
    except (OSError, EOFError, HostNotFound):
        if not (distributor.sched and _takes_work(distributor.sched)):
            distributor.triggershutdown()


class Gatherer:
    """On the controller. Each shard's files come back in its test's report, since gateways share no disk."""

    def __init__(self, out: Path) -> None:
        self.out = out
        self.folders: list[Path] = []
        self.summary = ""
        self.restarts: Counter[str] = Counter()

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: WorkerController) -> None:
        node.workerinput["radixspec_seed"] = node.config.option.radixspec_seed

    def pytest_sessionstart(self, session: pytest.Session) -> None:
        """xdist reconnects to a gateway that died, and ends the whole run if that machine is gone."""
        from .reports.report import SHARD_REPORT

        # A shard that never comes back must be missing, and not be stood in for by an earlier run's.
        for path in self.out.glob(f"shard-*/{SHARD_REPORT}"):
            path.unlink()
        if distributor := session.config.pluginmanager.getplugin("dsession"):
            distributor._clone_node = partial(_replace_or_go_on, distributor, distributor._clone_node)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        from radixspec.differential.formats.files import write_whole

        results = [
            cast(tuple[int, dict[str, str]], value) for name, value in report.user_properties if name == PROPERTY
        ]
        for shard, files in results if report.when == "call" else ():
            self.folders.append(self.out / f"shard-{int(shard)}")
            for name, text in files.items():
                write_whole(self.folders[-1] / Path(name).name, text)

    @pytest.hookimpl(optionalhook=True)
    def pytest_handlecrashitem(self, crashitem: str, report: pytest.TestReport, sched: Scheduling) -> None:
        self.restarts[crashitem] += 1
        if self.restarts[crashitem] <= MOST_RESTARTS and _takes_work(sched):
            sched.mark_test_pending(crashitem)
            report.outcome = "rerun"  # type: ignore[assignment]

    def pytest_report_teststatus(self, report: pytest.TestReport) -> tuple[str, str, str] | None:
        return ("rerun", "R", "RERUN") if str(report.outcome) == "rerun" else None

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        """Shards that each pass may still not add up to a run, as when two machines hold different trees."""
        from radixspec.differential.errors import CannotCheck

        from .commands.merge import merge_into
        from .reports.report import Report
        from .reports.text import render

        if not self.folders:
            return
        report = Report()
        try:
            merge_into(report, self.folders)
        except CannotCheck as error:
            report.add_error(str(error))
        self.summary = "\n".join([render(report), *report.errors])
        if report.verdict != "pass" and not session.exitstatus:
            session.exitstatus = pytest.ExitCode.INTERRUPTED

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        if self.summary:
            terminalreporter.section("radixspec")
            terminalreporter.write_line(self.summary)
