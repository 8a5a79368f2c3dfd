"""A report in words."""

import textwrap
from collections.abc import Callable
from pathlib import Path
from typing import Any

from radixspec.campaigns.changes import Lines, list_lines

from .report import Finding, Refutation, Report
from .story import tell

_INDENT = " " * 6
_WIDTH = 120
Rerun = Callable[[Path], str]  # the command line that runs a case again


def told(report: Report, command: str, rerun: Rerun) -> tuple[dict[str, Any], str]:
    """The report's JSON, with each finding's story in it, and the text for a terminal."""
    document = report.as_json()
    stories = [_told(finding, report, rerun(finding.path)) for finding in report.findings]
    stories += map(_refutation, report.unwitnessed)
    for finding, story in zip(document["findings"], stories, strict=True):
        finding["story"] = story
    sections = report.sections + unexecuted_section(report.unexecuted)
    document |= {
        "command": command,
        "sections": sections,
        "summary": _summary(report),
        "notes": _notes(report, command),
    }
    shown = [finding["story"] for finding in document["findings"] if command == "replay" or not finding["known"]]
    if report.forecast:
        lines = report.forecast.lines() + [f"verified  {note}" for note in report.notes]
        return document, "\n\n".join(["\n".join(lines), *shown])

    lines = [] if command == "replay" else _known(report)
    if command in ("check", "fuzz") and report.steps and not report.failures:
        counts = ", ".join(f"{name} {count}" for name, count in sorted(report.situations.items()))
        unused = [f"{name} never exercised: {', '.join(names)}" for name, names in report.unexercised.items() if names]
        lines += [textwrap.fill(line, _WIDTH, subsequent_indent="  ") for line in (f"reached: {counts}", *unused)]
    lines += [f"note: {note}" for note in document["notes"]]
    lines += [document["summary"]] * bool(report.about and command not in ("export", "mutate"))
    blocks = [_obligations(report)] * (command == "prove") + shown + sections
    return document, "\n\n".join([*blocks, "\n".join(lines)]).strip()


def render_merged(document: dict[str, Any]) -> str:
    stories = [finding["story"] for finding in document["findings"] if not finding["known"]]
    return "\n\n".join([*stories, *document["sections"], document["summary"]])


def unexecuted_section(lines: Lines | None) -> list[str]:
    if not lines:
        return [] if lines is None else ["every changed statement of the cache code was executed"]
    return [
        "\n".join(
            ["changed, and executed by no case:", *(f"  {file}: {list_lines(own)}" for file, own in lines.items())]
        )
    ]


def _notes(report: Report, command: str) -> list[str]:
    notes = [f"{each.name} was {each.method}" for each in report.obligations if "cannot be" in each.method]
    notes += [f"known finding {name} no longer reproduces; its entry can go" for name in report.stale]
    notes += [f"{count} cases were skipped: this SGLang lacks {name}" for name, count in report.skipped.items()]
    if report.about and report.about.predates_spec and command != "diff":
        notes.append("this SGLang is older than the spec, so it is judged by contracts, parity and proofs alone")
    if report.about and report.about.rust_binary and command not in ("export", "capacity"):
        notes.append(f"Rust core: {report.about.rust_binary}")
    return notes + report.notes


def _obligations(report: Report) -> str:
    return "\n".join(
        f"{each.status:9} {each.name}\n{'':9}   {each.method}; {each.bounds}" for each in report.obligations
    )


def _told(finding: Finding, report: Report, rerun: str) -> str:
    firsts = [refutation.refuted[0] for refutation in report.witnessed_by(finding)]
    refutes = [f"{_INDENT}{first.obligation} fails too, for {first.where}" for first in firsts]
    return "\n".join([tell(finding, report.version, rerun), *refutes])


def _refutation(refutation: Refutation) -> str:
    first, *others = refutation.refuted
    lines = first.lines + [f"{other.obligation} fails too, for {other.where}" for other in others]
    return f"\n{_INDENT}".join(
        [f"{'KNOWN' if refutation.known else 'FAIL '} {first.counterexamples[0].kind} / {first.obligation}", *lines]
    )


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


def _summary(report: Report) -> str:
    found = f"{report.failures} new finding{'s' * (report.failures != 1)}"
    scope = [
        f"sglang {report.version}",
        f"cores {'+'.join(report.cores)}",
        f"tiers {'+'.join(report.tiers)}",
        report.device,
    ]
    scope += [f"seed {report.seed}"] * (report.seed is not None) + ["interrupted"] * report.interrupted
    scope += [f"shard {report.shard}"] * (report.shard.count > 1)
    work = [f"{report.steps:,} steps of {report.cases:,} case{'s' * (report.cases != 1)}"]
    if report.obligations:
        work = work * bool(report.cases) + [f"{len(report.obligations)} obligations"]
    return f"{report.verdict.upper()}  {found} in {' and '.join(work)}, {report.seconds:.0f} s ({', '.join(scope)})"
