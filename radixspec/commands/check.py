"""check, prove, replay and capacity, given their parsed options."""

from __future__ import annotations

from argparse import Namespace
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

from radixspec.campaigns import changes
from radixspec.campaigns.baseline import Baseline
from radixspec.campaigns.campaign import MOST_DEATHS, Campaign
from radixspec.campaigns.targets import base_of, campaign_on, describe_run, head_of, kept, start
from radixspec.differential.errors import CannotCheck
from radixspec.differential.formats import repository
from radixspec.differential.formats.case import Case, load_case
from radixspec.differential.formats.known import BUNDLED_CASES
from radixspec.differential.generate.gate import gate_cases, in_scope
from radixspec.differential.runner.sources import Source
from radixspec.invariants.proofs.evidence import Row, Scope, breakage, differences, list_values
from radixspec.reports.forecast import forecast, sizing_of
from radixspec.reports.report import Refutation, Refuted, Report

if TYPE_CHECKING:
    from radixspec.campaigns.proofs import Proofs


def _proofs(options: Namespace, thorough: bool) -> Proofs:
    try:
        from radixspec.campaigns.proofs import Proofs  # only here, so that the other commands run without z3
    except ImportError as error:
        raise CannotCheck(f"the proofs need z3 ({error}). Install z3-solver.") from None
    return Proofs(Scope(options.cores, options.tiers, thorough))


def saved_cases(options: Namespace, head: Source) -> list[Case]:
    folders = [BUNDLED_CASES, *filter(None, [kept(head, repository.CASES)]), *options.cases]
    for folder in folders:
        if not folder.is_dir():
            raise CannotCheck(f"{folder} is not a folder. Give --cases a folder of case files.")
    return [load_case(path) for folder in folders for path in sorted(folder.glob("*.json"))]


def check(options: Namespace, report: Report) -> Campaign:
    report.seed, report.shard = options.seed, options.shard
    head = head_of(options)
    saved, base = saved_cases(options, head), options.base and base_of(options, head)
    changed = changes.changed_statements(base, head) if base else {}
    with ExitStack() as running:
        target = running.enter_context(start(options, head, traced=tuple(changed)))
        # What is not a generated case falls to the first shard.
        proofs = _proofs(options, thorough=False) if options.device == "cpu" and options.shard.index == 0 else None
        report.notes += ["the proofs run only with --device cpu"] * (options.device != "cpu")
        baseline = base and Baseline(lambda: running.enter_context(start(options, base, is_base=True)))
        campaign = running.enter_context(campaign_on(target, report, options.out, baseline))
        _run_gate(options, campaign, proofs, saved)
    if base and not (options.fail_fast and report.failures):
        report.unexecuted = changes.unexecuted(changed, campaign.points)
    report.note_unexercised(campaign.methods)
    return campaign


def _run_gate(options: Namespace, campaign: Campaign, proofs: Proofs | None, saved: list[Case]) -> None:
    report, shard = campaign.report, options.shard
    entries = {entry.id: load_case(Path(entry.case)) for entry in campaign.known.values()}

    def stop() -> bool:
        return bool(options.fail_fast and report.failures) or campaign.deaths >= MOST_DEATHS

    if proofs:
        proofs.settle(campaign, stop)
    if not stop():
        campaign.run(gate_cases(options.seed, options.tiers)[shard.index :: shard.count], stop)
    if stop() or shard.index:
        return
    cases = [case for case in dict.fromkeys([*saved, *entries.values()]) if in_scope(case, options.tiers)]
    campaign.run(cases, stop, saved=True)
    if not (report.failures or report.errors or campaign.target.about.predates_spec):
        report.stale = [
            name
            for name, case in entries.items()
            if name not in campaign.known_seen and in_scope(case, options.tiers)
            and (campaign.known[name].kind != "parity" or len(options.cores) > 1)
        ]  # fmt: skip


def prove(options: Namespace, report: Report) -> None:
    if options.device != "cpu":
        raise CannotCheck("the proofs do not depend on the device, and run on the CPU. Leave --device out.")
    with start(options, head_of(options)) as target:
        proofs = _proofs(options, thorough=True)
        with campaign_on(target, report, options.out) as campaign:
            proofs.settle(campaign, stop=lambda: bool(options.fail_fast and report.failures))


def capacity(options: Namespace, report: Report) -> None:
    sizing = sizing_of(options)
    report.forecast = forecast(sizing)
    if not options.verify:
        return
    options.tiers = ("device",)
    with start(options, head_of(options)) as target:
        describe_run(report, target)
        for core in options.cores:
            inputs = asdict(sizing) | {"core": core}
            (seen,) = target.invoke("probes.apart:run", probe="capacity:serve", inputs=[inputs])
            if "lacks" in seen:
                raise CannotCheck(f"this SGLang lacks {seen['lacks']}. Choose another policy, or a newer release.")
            row = Row(inputs, seen)
            if found := breakage(row) or differences(row, report.forecast.found._asdict()):
                report.refutations.append(Refutation([Refuted("capacity", list_values(inputs), found)]))
            else:
                report.notes.append(f"the real cache on the {core} core agrees")


def one_case(options: Namespace) -> Case:
    """Loads it, and asks for no more tiers than it needs."""
    case = load_case(options.case)
    options.tiers = ("host",) if case.config.hashes_pages and not case.config.storage else (case.config.tier,)
    return case


def replay(options: Namespace, report: Report) -> None:
    case = one_case(options)
    with start(options, head_of(options)) as target, campaign_on(target, report, Path()) as campaign:
        campaign.replay(options.case, case)
