"""replay: run one case and explain it."""

from pathlib import Path

from radixspec.campaigns.campaign import Campaign, campaign_on
from radixspec.campaigns.cases import one_case
from radixspec.campaigns.findings import RUNS_TO_CONFIRM
from radixspec.campaigns.targets import acceptance_of, head_of, start
from radixspec.differential.formats.case import Case
from radixspec.options import CaseOptions
from radixspec.reports.page import write_page
from radixspec.reports.report import Report
from radixspec.reports.story import Shown


def replay(options: CaseOptions, report: Report) -> None:
    case, options = one_case(options, options.case)
    head = head_of(options)
    with start(options, head) as target, campaign_on(target, report, options, acceptance_of(options, head)) as campaign:
        explain(campaign, case, options.case, options.html)


def explain(campaign: Campaign, case: Case, path: Path, html: Path | None = None) -> None:
    """It is run in several memory layouts, since a fault may show in only some."""
    report, outcomes = campaign.report, []
    for layout in campaign.findings.layouts(case, RUNS_TO_CONFIRM):
        outcomes.append(campaign.again(case, layout, explain=True))
        if outcomes[-1].died and len(outcomes) > 1:
            break  # each hang costs seconds
    failing = [outcome for outcome in outcomes if outcome.new]
    outcome = (failing or outcomes)[0]
    report.count(outcome)
    main = outcome.main()
    if main is None:
        return
    for failure in [main, *(each for each in outcome.failures if each.known and each is not main)]:
        shown, remark = Shown(case, failure, outcome.frames), campaign.reason_for(failure.known)
        shown = campaign.findings.pointed(shown, outcome)
        sometimes = not failure.known and len(failing) < len(outcomes)
        if sometimes:
            remark = f"It does not always repeat: {len(failing)} of {len(outcomes)} runs showed it."
        elif not failure.known and (entries := campaign.acceptance.resembling(case, failure, outcome)):
            remark = f"It resembles the accepted {entries[0].id}, which covers only the cases that it recorded."
        report.findings.append(campaign.findings.told(shown, path, remark))
        report.findings[-1].repeats = "sometimes" if sometimes else "always"
    if html:
        version, reason = campaign.target.about.tree.version, campaign.reason_for(main.known)
        write_page(Shown(case, main, outcome.frames), report.findings[0], version, html, reason)
        report.notes.append(f"{html} draws the trees, step by step")
