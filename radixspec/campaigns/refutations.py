"""Counterexamples to proof obligations, as findings."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from radixspec.differential.formats.case import Case, load_case
from radixspec.invariants.proofs.evidence import Counterexample
from radixspec.reports.report import Finding
from radixspec.reports.story import INDENT, clipped, story

from .campaign import Campaign
from .findings import Cause


class Refuted(NamedTuple):
    obligation: str
    where: str  # the first counterexample, in words
    counterexamples: Sequence[Counterexample]


def refutation(refuted: Sequence[Refuted], known: str | None = None, case: str | None = None) -> Finding:
    """Obligations on one subject that fail together. The first is the one to tell."""
    first, *others = refuted
    found, more = first.counterexamples[0], len(first.counterexamples) - 1
    details = tuple(map(clipped, filter(None, found.details)))
    lines = [f"{first.where} (and {more:,} more)" if more else first.where, *details]
    lines += [f"{other.obligation} fails too, for {other.where}" for other in others]
    return Finding(
        kind=found.kind,
        check=first.obligation,
        field=found.field,
        summary=clipped(f"fails for {first.where}"),
        details=details,
        story=story(bool(known), f"{found.kind} / {first.obligation}", *(INDENT + clipped(line) for line in lines)),
        known=bool(known),
        id=known,
        case=case,
        ops=len(load_case(Path(case)).ops) if case else 0,
        cases=0,
        inputs=dict(found.inputs),
        obligations=tuple(each.obligation for each in refuted),
    )


def report_witnessed(campaign: Campaign, finding: Finding, cases: Iterable[Case]) -> None:
    """The first of the cases that fails tells the failed proof too. If none does, it stands alone."""
    causes = campaign.findings.causes
    counts = {cause.finding: cause.finding.cases for cause in causes}

    def grown() -> Cause | None:
        return next((cause for cause in causes if cause.finding.cases != counts.get(cause.finding)), None)

    campaign.run(cases, stop=lambda: grown() is not None)
    if cause := grown():
        cause.confirm(finding)
    else:
        campaign.report.findings.append(finding)
