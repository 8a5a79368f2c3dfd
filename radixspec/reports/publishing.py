"""A report as JSON, as JUnit XML and as Markdown."""

import json
import re
from pathlib import Path
from xml.etree import ElementTree

import msgspec

from radixspec.differential.formats.files import write_whole
from radixspec.differential.runner.trees import git
from radixspec.invariants.situations import SITUATIONS

from . import text
from .report import Report
from .story import printable

_IN_A_MESSAGE = {ord(it): f"%{ord(it):02X}" for it in "%\r\n"}
_IN_A_PROPERTY = _IN_A_MESSAGE | {ord(it): f"%{ord(it):02X}" for it in ":,"}


def as_json(report: Report) -> str:
    head, base = (report.trees.get(side) for side in ("head", "base"))
    fields = msgspec.to_builtins(report)
    told = {"summary": text.summary(report), "notes": text.notes(report)}
    told_too = {"situations": dict.fromkeys(SITUATIONS, 0) | report.situations, "kernels": sorted(report.kernels)}
    first = {"verdict": report.verdict, "sglang": head and head.version, "base": base and base.version}
    return json.dumps(first | fields.pop("extra") | fields | told | told_too, indent=2)


def write_json(report: Report, path: Path) -> None:
    write_whole(path, as_json(report))


def write_junit(report: Report, path: Path) -> None:
    suite = ElementTree.Element("testsuite", name="radixspec", time=str(report.seconds))
    properties = ElementTree.SubElement(suite, "properties")
    for side, tree in report.trees.items():
        ElementTree.SubElement(properties, "property", name=printable(side), value=printable(str(tree)))

    def add(name: str, outcome: str = "", message: str = "", details: str = "") -> None:
        case = ElementTree.SubElement(suite, "testcase", classname="radixspec", name=printable(name))
        if outcome:
            ElementTree.SubElement(case, outcome, message=printable(message)).text = _printable_lines(details)

    if report.verdict == "pass" or report.steps:
        add(f"{report.command} ran")
    for obligation in report.obligations:
        if obligation.status in ("proved", "checked"):
            add(obligation.name)
    for finding in report.findings:
        name = finding.id or f"{finding.kind} / {finding.check}: {finding.field}"
        add(name, "skipped" if finding.known else "failure", finding.summary, finding.story)
    if report.other_failures:
        add(report.command, "failure", "see the details", "\n\n".join(report.sections))
    for error in report.errors:
        add("could not check", "error", error.partition("\n")[0], error)
    ElementTree.SubElement(suite, "system-out").text = text.summary(report)
    counts = {"tests": "testcase", "failures": "*/failure", "errors": "*/error", "skipped": "*/skipped"}
    suite.attrib |= {name: str(len(suite.findall(query))) for name, query in counts.items()}
    root = ElementTree.Element("testsuites")
    root.append(suite)
    write_whole(path, ElementTree.tostring(root, encoding="unicode") + "\n")


def annotations(report: Report) -> list[str]:
    """GitHub's workflow commands, which put each finding beside its line in the pull request."""
    lines = []
    for finding in report.new:
        fields = {"title": f"{finding.kind} / {finding.check}"}
        if finding.cause and finding.cause.is_changed:
            package = Path(report.trees["head"].folder)
            file = git(package.parent, "rev-parse", "--show-prefix") + f"{package.name}/{finding.cause.file}"
            fields |= {"file": file, "line": str(finding.cause.line)}
        properties = ",".join(f"{name}={value.translate(_IN_A_PROPERTY)}" for name, value in fields.items())
        lines.append(f"::error {properties}::{finding.story.translate(_IN_A_MESSAGE)}")
    return lines


def _printable_lines(lines: str) -> str:
    return "\n".join(map(printable, lines.split("\n")))


def _fenced(lines: str) -> str:
    """The fence is longer than any run of backticks inside, so the text stays text."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", lines))])
    return f"{fence}\n{_printable_lines(lines)}\n{fence}"


def write_markdown(report: Report, path: Path) -> None:
    stories = (finding.story for finding in report.new)
    parts = [text.summary(report), *report.errors, *stories, *report.sections, *text.unexecuted_section(report)]
    blocks = [f"## radixspec {report.command}: {report.verdict}", *map(_fenced, parts)]
    known = [f"{finding.id}: {finding.summary}" for finding in report.findings if finding.known]
    for title, lines in (("Known findings", known), ("Notes", text.notes(report))):
        if lines:
            blocks += [f"<details><summary>{title} ({len(lines)})</summary>", _fenced("\n".join(lines)), "</details>"]
    write_whole(path, "\n\n".join(blocks) + "\n")
