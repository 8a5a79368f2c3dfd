"""prove: the proof obligations alone, in full."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

from radixspec.campaigns.campaign import campaign_on
from radixspec.campaigns.targets import acceptance_of, head_of, start
from radixspec.differential.errors import CannotCheck
from radixspec.invariants.proofs.evidence import Scope
from radixspec.options import Options
from radixspec.reports.report import Report

if TYPE_CHECKING:
    from radixspec.campaigns.proofs import Proofs


def proofs_for(options: Options, thorough: bool) -> Proofs:
    try:
        from radixspec.campaigns.proofs import Proofs  # only here, so that the other commands run without z3
    except ImportError as error:
        raise CannotCheck(f"the proofs need z3 ({error}). Install z3-solver.") from None
    return Proofs(Scope(options.cores, options.tiers, thorough))


def prove(options: Options, report: Report) -> None:
    if options.device != "cpu":
        raise CannotCheck("the proofs do not depend on the device, and run on the CPU. Leave --device out.")
    head = head_of(options)
    with start(replace(options, drivers=("directed",)), head) as target:
        proofs = proofs_for(options, thorough=True)
        with campaign_on(target, report, options, acceptance_of(options, head)) as campaign:
            proofs.settle(campaign)
    lines = (f"{each.status:9} {each.name}\n{'':9}   {each.method}; {each.bounds}" for each in report.obligations)
    report.sections.append("\n".join(lines))
