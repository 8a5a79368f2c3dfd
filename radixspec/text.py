"""A report for the terminal."""

import textwrap

from .report import Finding, Refutation, Report
from .sizing import Forecast
from .story import tell

_INDENT = " " * 6


def render(report: Report, replay_options: list[str], command: str) -> str:
    blocks = [_obligations(report)] * (command == "prove")
    blocks += [
        _told(finding, report, replay_options) for finding in (report.findings if command == "replay" else report.new)
    ]
    blocks += _refutations(report)
    lines = [] if command == "replay" else _known(report)
    if report.situations and command in ("check", "fuzz") and not report.failures:
        counts = ", ".join(f"{name} {count}" for name, count in sorted(report.situations.items()))
        lines.append(textwrap.fill(f"reached: {counts}", 120, subsequent_indent="  "))
    if command != "prove":
        lines += [f"note: {each.name} was {each.method}" for each in report.obligations if "cannot be" in each.method]
    lines += [f"note: known finding {name} no longer reproduces; its entry can go" for name in report.stale]
    lines += [f"note: {note}" for note in report.notes]
    if report.about:
        lines.append(_summary(report, report.about.version))
    return "\n\n".join([*blocks, "\n".join(lines)]).strip()


def render_forecast(report: Report, forecast: Forecast) -> str:
    lines = forecast.lines() + [f"verified  {note}" for note in report.notes]
    return "\n\n".join(["\n".join(lines), *_refutations(report)])


def _obligations(report: Report) -> str:
    return "\n".join(
        f"{each.status:9} {each.name}\n{'':9}   {each.method}; {each.bounds}" for each in report.obligations
    )


def _told(finding: Finding, report: Report, replay_options: list[str]) -> str:
    firsts = [refutation.refuted[0] for refutation in report.witnessed_by(finding)]
    refutes = [f"{_INDENT}{first.obligation} fails too, for {first.where}" for first in firsts]
    return "\n".join([tell(finding, report, replay_options), *refutes])


def _refutations(report: Report) -> list[str]:
    return [_refutation(refutation) for refutation in report.unwitnessed if not refutation.known]


def _refutation(refutation: Refutation) -> str:
    first, *others = refutation.refuted
    lines = first.lines + [f"{other.obligation} fails too, for {other.where}" for other in others]
    return f"\n{_INDENT}".join([f"FAIL  {first.counterexamples[0].kind} / {first.obligation}", *lines])


def _known(report: Report) -> list[str]:
    lines = []
    for finding in report.findings:
        if name := finding.failure.known:
            violation = finding.failure.violation
            lines.append(f"known {violation.kind} / {violation.check}: {name} ({finding.cases} cases)")
    for refutation in report.refutations:
        if refutation.known:
            first = refutation.refuted[0]
            lines.append(f"known {first.counterexamples[0].kind} / {first.obligation}: {refutation.known}")
    return lines


def _summary(report: Report, version: str) -> str:
    found = f"{report.failures} new finding{'s' * (report.failures != 1)}"
    scope = [f"sglang {version}", f"cores {'+'.join(report.cores)}", f"tiers {'+'.join(report.tiers)}", report.device]
    scope += [f"seed {report.seed}"] * (report.seed is not None) + ["interrupted"] * report.interrupted
    work = [f"{report.steps:,} steps of {report.cases:,} case{'s' * (report.cases != 1)}"]
    if report.obligations:
        work = work * bool(report.cases) + [f"{len(report.obligations)} obligations"]
    return f"{report.verdict.upper()}  {found} in {' and '.join(work)}, {report.seconds:.0f} s ({', '.join(scope)})"
