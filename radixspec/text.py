"""A report for the terminal."""

import textwrap

from .report import Report
from .story import tell


def render(report: Report, replay_options: list[str], tell_known: bool) -> str:
    blocks = [tell(finding, report, replay_options) for finding in (report.findings if tell_known else report.new)]
    lines = []
    if not tell_known:
        for finding in report.findings:
            if name := finding.failure.known:
                violation = finding.failure.violation
                lines.append(f"known {violation.kind} / {violation.check}: {name} ({finding.cases} cases)")
        if report.situations:
            counts = ", ".join(f"{name} {count}" for name, count in sorted(report.situations.items()))
            lines.append(textwrap.fill(f"reached: {counts}", 120, subsequent_indent="  "))
    lines += [f"note: known finding {name} no longer reproduces; its entry can go" for name in report.stale]
    if report.about:
        lines.append(_summary(report, report.about.version))
    return "\n\n".join([*blocks, "\n".join(lines)]).strip()


def _summary(report: Report, version: str) -> str:
    found = f"{len(report.new)} new finding{'s' * (len(report.new) != 1)}"
    scope = [f"sglang {version}", f"cores {'+'.join(report.cores)}", f"tiers {'+'.join(report.tiers)}", report.device]
    scope += [f"seed {report.seed}"] * (report.seed is not None) + ["interrupted"] * report.interrupted
    return (
        f"{report.verdict.upper()}  {found} in {report.steps:,} steps of {report.cases:,} "
        f"case{'s' * (report.cases != 1)}, {report.seconds:.0f} s ({', '.join(scope)})"
    )
