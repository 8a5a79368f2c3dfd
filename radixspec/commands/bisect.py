"""bisect: the releases at which a case's verdict changes. A fault can come and go, so every release is run."""

import itertools

from radixspec.campaigns.cases import one_case
from radixspec.campaigns.targets import start
from radixspec.differential.compare.outcome import Outcome, severity
from radixspec.differential.errors import CannotCheck
from radixspec.differential.formats.case import spacing_for
from radixspec.differential.runner.messages import Run
from radixspec.differential.runner.sources import locate
from radixspec.options import CaseOptions
from radixspec.reports.report import Report


def bisect(options: CaseOptions, report: Report) -> None:
    case, options = one_case(options, options.case)
    report.cores, report.tiers = options.cores, options.tiers
    outcomes: dict[str, Outcome] = {}
    for release in options.releases:
        with start(options, locate(release, options.python)) as target:
            report.trees[release] = target.about.tree
            outcomes[release] = target.outcome(Run(case, spacing=spacing_for(case)))
    # Known findings are noise beside a new one, and the subject when there is none.
    only_known = not any(outcome.new for outcome in outcomes.values())
    found = {release: outcome.main() if only_known else outcome.worst() for release, outcome in outcomes.items()}
    # A lesser finding that the case happens to meet in some release is not the one that it is about.
    gravest = min(map(severity, filter(None, found.values())), default=0)
    rows = []
    for release, failure in found.items():
        verdict, why = "pass", f"{failure.violation.check}: {failure.violation.summary}" if failure else ""
        if feature := outcomes[release].skipped:
            verdict, why = "skip", f"lacks {feature}"
        elif failure:
            verdict, why = ("fail", why) if severity(failure) == gravest else ("pass", f"(a lesser finding, {why})")
        rows.append({"release": release, "verdict": verdict, "why": why})
    ran = [row for row in rows if row["verdict"] != "skip"]
    if not ran:
        raise CannotCheck(f"no release can run this case: {rows[-1]['release']} {rows[-1]['why']}. Name others.")
    if not any(outcome.steps or outcome.failures for outcome in outcomes.values()):
        raise CannotCheck("the case takes no step in any release, so there is no verdict. Give it an operation.")
    turns = [after for before, after in itertools.pairwise(ran) if before["verdict"] != after["verdict"]]
    fixed, broken = ([row["release"] for row in turns if row["verdict"] == verdict] for verdict in ("pass", "fail"))
    report.extra = {"releases": rows, "fixed_in": fixed, "introduced_in": broken}
    lines = [f"{row['release']:8} {row['verdict']}  {row['why']}".rstrip() for row in rows]
    ends = [f"{'fixed' if row['verdict'] == 'pass' else 'introduced'} in {row['release']}" for row in turns]
    report.sections += ["\n".join(lines), ", ".join(ends) or "the verdict is the same in every release"]
