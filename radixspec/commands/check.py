"""check: the merge gate. The proofs, a fixed set of cases, then the saved cases."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from radixspec.campaigns import changes
from radixspec.campaigns.acceptance import Acceptance
from radixspec.campaigns.aiming import Aim
from radixspec.campaigns.baseline import Baseline
from radixspec.campaigns.campaign import Campaign, campaign_on
from radixspec.campaigns.cases import saved_cases
from radixspec.campaigns.emulation import Emulation
from radixspec.campaigns.targets import acceptance_of, base_of, head_of, identify_run, start
from radixspec.differential.formats.case import Case, load_case
from radixspec.differential.formats.files import digest_of
from radixspec.differential.generate.deployments import with_own_backend
from radixspec.differential.generate.gate import distilled_cases, generated_cases, in_scope
from radixspec.differential.generate.gpu import gpu_cases
from radixspec.differential.generate.novelty import cases_for
from radixspec.differential.runner.sources import Source
from radixspec.options import Options
from radixspec.reports.report import Report

from .prove import proofs_for


def check(options: Options, report: Report) -> None:
    head = head_of(options)
    with gate_run(options, report, head, acceptance_of(options, head), saved_cases(options, head, report)):
        pass


@contextmanager
def gate_run(
    options: Options, report: Report, head: Source, acceptance: Acceptance, saved: list[Case]
) -> Iterator[Campaign]:
    """Yields once the gate has run, while its target is still up."""
    report.seed = options.seed
    base = base_of(options, head) if options.base else None
    change = changes.change_between(*map(changes.package_of, (base, head))) if base else changes.Change()
    is_first = options.shard.number == 1  # what is not a generated case falls to the first shard
    with ExitStack() as running:
        target = running.enter_context(start(options, head, traced=tuple(change.statements)))
        baseline = None
        if base:
            baseline = Baseline(running.enter_context(start(options, base, is_base=True)), acceptance_of(options, base))
        # All this is done while SGLang is imported.
        entries = {entry.id: load_case(Path(entry.case)) for entry in target.setup.known.findings}
        on_cpu = options.device == "cpu"
        saved = [
            case
            for case in dict.fromkeys([*saved, *(entries.values() if on_cpu else ())])
            if in_scope(case, options.tiers, options.drivers)
        ]
        for_kernels = [case for case in saved if on_cpu and case.config.io_backend == "kernel"]
        saved = [case for case in saved if case not in for_kernels]
        fixed, fresh = _generated(options, acceptance)
        proofs = proofs_for(options, thorough=False) if on_cpu and is_first else None

        campaign = running.enter_context(campaign_on(target, report, options, acceptance, baseline, change))
        aim = Aim(campaign)
        if options.is_shard:
            report.run |= {"seeds": str(options.seed), "saved cases": digest_of(saved)}
            identify_run(report, target, {"head": head} | ({"base": base} if base else {}))
        if baseline and baseline.target.about.tree.folder == target.about.tree.folder:
            report.notes.append("base and head are one tree, so nothing that it does can be new")
        if not on_cpu:
            report.notes.append("the proofs run only with --device cpu")
        emulation, is_last = None, options.shard.number == options.shard.of  # the first has enough to do
        if on_cpu and is_last and "python" in options.cores and "spec" in target.about.kinds:
            emulation = Emulation(campaign, running, head, base, for_kernels)
        elif for_kernels and is_last:
            report.passed_over["saved cases of the kernel backend, which need the Python core"] = len(for_kernels)
        fresh_runs, fixed_runs = (campaign.sparing_rust(cases[options.shard.share]) for cases in (fresh, fixed))
        if proofs:
            # Most of a proof keeps only one worker busy.
            target.begin(fresh_runs + fixed_runs if target.setup.jobs > 1 else ())
            proofs.settle(campaign)
        # The accepted entries' own cases are short, so they tell a further change best.
        short = [case for case in saved if acceptance.recorded(case)] if is_first else []
        campaign.run(sorted(short, key=lambda case: len(case.ops)), "saved")
        campaign.run(fresh_runs, "fresh")
        campaign.run(fixed_runs, "gate")
        others = [case for case in saved if case not in short] if is_first else []
        costly = [case for case in others if case.deployments and case in entries.values()]
        campaign.run([*campaign.sparing_rust(costly), *(case for case in others if case not in costly)], "saved")
        report.new_choices = target.about.new_choices
        novel = list(cases_for(report.new_choices, options.seed, options.tiers, options.drivers))
        campaign.run(novel[options.shard.share], "gate")
        on_own_backend = filter(None, map(with_own_backend, fixed + fresh)) if options.storage_backend else ()
        campaign.run(campaign.sparing_rust(list(on_own_backend)[options.shard.share]), "aimed")
        if emulation and not report.failures:
            emulation.finish()
        if not report.failures:
            aim.run()
        report.notes += acceptance.notes()
        if not campaign.is_over:
            campaign.report_what_base_mended()
            _note_what_is_left(campaign, entries)
            report.unexecuted_lines = changes.unexecuted(change.statements, campaign.points) if base else None
            report.unwatched_files = change.unwatched
        yield campaign


def _generated(options: Options, acceptance: Acceptance) -> tuple[list[Case], list[Case]]:
    """The cases that `accept` runs too, and those of another seed."""
    scope = options.tiers, options.drivers
    if options.device != "cpu":
        return gpu_cases(options.seed, *scope), []
    own, distilled = generated_cases(options.seed, *scope), distilled_cases(*scope)
    if options.seed == 0:
        return own + distilled, []
    usual = generated_cases(0, *scope) if acceptance.file.snapshot else []
    return [*filter(acceptance.recorded, usual), *distilled], own


def _note_what_is_left(campaign: Campaign, entries: dict[str, Case]) -> None:
    report, about = campaign.report, campaign.target.about
    unused = [name for name in about.core_methods if name not in campaign.methods]
    report.unexercised = {"core methods": unused, "cache options": about.unset_options}
    if about.cache_flags:
        report.unexercised["launch flags"] = [flag for flag in about.cache_flags if flag not in campaign.flags]
    # The entries were written for the Python core of the release that the spec describes.
    if "spec" in about.kinds and "python" in report.cores and not (report.failures or report.errors):
        report.stale_known_findings += [
            name
            for name, case in entries.items()
            if case in campaign.whole and name not in campaign.listed and campaign.known[name].kind in about.kinds
        ]
