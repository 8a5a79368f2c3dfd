"""What each command does, given its parsed options."""

from __future__ import annotations

import itertools
import random
import sys
import time
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from radixspec.differential.case import Case, load_case
from radixspec.differential.errors import CannotCheck
from radixspec.differential.generator import GATE_CASES, generate
from radixspec.differential.known import BUNDLED, load_known
from radixspec.differential.messages import Setup
from radixspec.differential.target import Target, find_sglang, started

from .campaign import MOST_DEATHS, Campaign
from .report import Report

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
            counts = f"{report.cases:,} cases, {report.steps:,} steps, {len(report.new)} new findings"
            print(f"{shown - begun:4.0f} s  {counts}", file=sys.stderr)

    with target_for(options, report) as target:
        yield Campaign(target, report, options.out, announce)
    if not (report.steps or report.findings or report.errors):
        raise CannotCheck("no step was checked, so there is no verdict. Give it a case or more time.")


def _generated(seed: int, options: Namespace) -> Iterator[Case]:
    return (generate(seed * SEEDS_PER_RUN + index, options.tiers) for index in itertools.count())


def _in_scope(case: Case, options: Namespace) -> bool:
    return case.config.tier in options.tiers and (options.tiers != ("device",) or not case.config.hashes_pages)


def check(options: Namespace, report: Report) -> None:
    report.seed = options.seed
    folders = [BUNDLED.with_name("cases"), *options.cases]
    for folder in folders:
        if not folder.is_dir():
            raise CannotCheck(f"{folder} is not a folder. Give --cases a folder of case files.")
    saved = [load_case(path) for folder in folders for path in sorted(folder.glob("*.json"))]
    with _campaign(options, report) as campaign:
        entries = {entry.id: load_case(Path(entry.case)) for entry in campaign.known.values()}

        def stop() -> bool:
            return bool(options.fail_fast and report.new) or campaign.deaths >= MOST_DEATHS

        cases = [case for case in dict.fromkeys([*saved, *entries.values()]) if _in_scope(case, options)]
        campaign.run(itertools.islice(_generated(options.seed, options), GATE_CASES), stop)
        if not stop():
            campaign.run(cases, stop, saved=True)
        report.stale = [
            name
            for name, case in entries.items()
            if name not in campaign.known_seen and _in_scope(case, options) and not (report.new or report.errors)
            and (campaign.known[name].kind != "parity" or len(options.cores) > 1)
        ]  # fmt: skip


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
