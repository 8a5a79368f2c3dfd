"""What each command does, given its parsed options."""

from __future__ import annotations

import itertools
import random
import sys
import time
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

from radixspec.differential.case import Case, load_case
from radixspec.differential.errors import CannotCheck
from radixspec.differential.generator import GATE_CASES, generate
from radixspec.differential.known import BUNDLED, load_known
from radixspec.differential.messages import Setup
from radixspec.differential.target import Target, find_sglang, started
from radixspec.invariants.proofs.evidence import Row, Scope, breakage, differences, list_values

from .campaign import MOST_DEATHS, Campaign
from .report import Refutation, Refuted, Report
from .sizing import forecast, sizing_of

if TYPE_CHECKING:
    from .proving import Proofs

SEEDS_PER_RUN = 1 << 32  # so that runs with different seeds share no case
PROGRESS_SECONDS = 5


@contextmanager
def target_for(options: Namespace, report: Report) -> Iterator[Target]:
    known = load_known() + [entry for path in options.known for entry in load_known(path)]
    folder = options.sglang and str(find_sglang(options.sglang))
    report.cores, report.tiers, report.device = options.cores, options.tiers, options.device
    with started(Setup(folder, options.cores, options.device, options.tiers, options.jobs, known)) as target:
        report.about = target.about
        yield target


@contextmanager
def _campaign(options: Namespace, report: Report) -> Iterator[Campaign]:
    if options.out.exists() and not options.out.is_dir():
        raise CannotCheck(f"{options.out} is not a folder. Choose another with --out.")
    begun = shown = time.monotonic()

    def announce() -> None:
        nonlocal shown
        if time.monotonic() - shown >= PROGRESS_SECONDS:
            shown = time.monotonic()
            counts = f"{report.cases:,} cases, {report.steps:,} steps, {report.failures} new findings"
            print(f"{shown - begun:4.0f} s  {counts}", file=sys.stderr)

    with target_for(options, report) as target:
        yield Campaign(target, report, options.out, announce)
    if not (report.steps or report.obligations or report.findings or report.errors):
        raise CannotCheck("no step was checked, so there is no verdict. Give it a case or more time.")


def _generated(seed: int, options: Namespace) -> Iterator[Case]:
    return (generate(seed * SEEDS_PER_RUN + index, options.tiers) for index in itertools.count())


def _in_scope(case: Case, options: Namespace) -> bool:
    return case.config.tier in options.tiers and (options.tiers != ("device",) or not case.config.hashes_pages)


def _proofs(options: Namespace, thorough: bool) -> Proofs:
    try:
        from .proving import Proofs  # only here, so that the other commands run without z3
    except ImportError as error:
        raise CannotCheck(f"the proofs need z3 ({error}). Install z3-solver.") from None
    return Proofs(Scope(options.cores, options.tiers, thorough))


def check(options: Namespace, report: Report) -> None:
    report.seed = options.seed
    folders = [BUNDLED.with_name("cases"), *options.cases]
    for folder in folders:
        if not folder.is_dir():
            raise CannotCheck(f"{folder} is not a folder. Give --cases a folder of case files.")
    saved = [load_case(path) for folder in folders for path in sorted(folder.glob("*.json"))]
    proofs = _proofs(options, thorough=False) if options.device == "cpu" else None
    report.notes += ["the proofs run only with --device cpu"] * (proofs is None)
    with _campaign(options, report) as campaign:
        entries = {entry.id: load_case(Path(entry.case)) for entry in campaign.known.values()}

        def stop() -> bool:
            return bool(options.fail_fast and report.failures) or campaign.deaths >= MOST_DEATHS

        cases = [case for case in dict.fromkeys([*saved, *entries.values()]) if _in_scope(case, options)]
        if proofs:
            proofs.settle(campaign, stop)
        if not stop():
            campaign.run(itertools.islice(_generated(options.seed, options), GATE_CASES), stop)
        if not stop():
            campaign.run(cases, stop, saved=True)
        report.stale = [
            name
            for name, case in entries.items()
            if name not in campaign.known_seen and _in_scope(case, options) and not (report.failures or report.errors)
            and (campaign.known[name].kind != "parity" or len(options.cores) > 1)
        ]  # fmt: skip


def prove(options: Namespace, report: Report) -> None:
    if options.device != "cpu":
        raise CannotCheck("the proofs do not depend on the device, and run on the CPU. Leave --device out.")
    proofs = _proofs(options, thorough=True)
    with _campaign(options, report) as campaign:
        proofs.settle(campaign, stop=lambda: bool(options.fail_fast and report.failures))


def capacity(options: Namespace, report: Report) -> None:
    sizing = sizing_of(options)
    report.forecast = forecast(sizing)
    if not options.verify:
        return
    options.device, options.tiers, options.jobs, options.known = "cpu", ("device",), 1, []
    with target_for(options, report) as target:
        for core in options.cores:
            inputs = asdict(sizing) | {"core": core}
            (seen,) = target.invoke("probes.apart:run", probe="capacity:serve", inputs=[inputs])
            row = Row(inputs, seen)
            if found := breakage(row) or differences(row, report.forecast.found._asdict()):
                report.refutations.append(Refutation([Refuted("capacity", list_values(inputs), found)]))
            else:
                report.notes.append(f"the real cache on the {core} core agrees")


def fuzz(options: Namespace, report: Report) -> None:
    report.seed = random.randrange(1, 1 << 31) if options.seed is None else options.seed
    with _campaign(options, report) as campaign:
        deadline = time.monotonic() + options.budget
        try:
            campaign.run(
                _generated(report.seed, options),
                stop=lambda: time.monotonic() >= deadline or bool(options.fail_fast and report.new),
            )
        except KeyboardInterrupt:
            report.interrupted = True


def replay(options: Namespace, report: Report) -> None:
    case = load_case(options.case)
    options.jobs, options.out = 1, Path()
    options.tiers = ("host",) if case.config.hashes_pages and not case.config.storage else (case.config.tier,)
    with _campaign(options, report) as campaign:
        campaign.replay(options.case, case)
