"""accept: record the gate's spec findings as intended, in the repository that makes the change."""

import hashlib
import json
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from radixspec.campaigns.targets import head_of, start
from radixspec.differential.compare.outcome import Failure
from radixspec.differential.errors import CannotCheck
from radixspec.differential.formats import repository
from radixspec.differential.formats.case import Case, save_case
from radixspec.differential.formats.config import Config
from radixspec.differential.formats.files import write_whole
from radixspec.differential.formats.known import FORMAT, Known, KnownFile, KnownRefutation, read_known
from radixspec.differential.runner.messages import Shrink
from radixspec.reports.report import Refutation, Report

from .check import check

# An entry is narrowed to the values of these that all its cases share, if there are enough cases to tell.
_DECIDING = ("policy", "write_policy", "mamba", "ring", "buffer_only", "storage", "eagle")
_ENOUGH_CASES = 8


def accept(options: Namespace, report: Report) -> None:
    head = head_of(options)
    if head.repository is None:
        raise CannotCheck("a wheel or a release has no repository to keep the entry in. Give --sglang a checkout.")
    if not options.reason.strip():
        raise CannotCheck("the reason is empty. Say why the change is intended.")
    sightings = check(options, report).sightings
    kinds = {seen[0][1].violation.kind for seen in sightings.values()}
    kinds |= {found.kind for refutation in _new(report) for it in refutation.refuted for found in it.counterexamples}
    if report.errors or kinds != {"spec"}:
        other = f"a {min(kinds)} finding cannot be accepted, so nothing was written"
        report.notes += [other if kinds else "there is nothing to accept"] * (not report.errors)
        return

    path = head.repository / repository.ACCEPTED
    before = read_known(path) if path.exists() else KnownFile(FORMAT)
    with start(options, head) as target:
        findings = []
        for signature, seen in sightings.items():
            smallest = target.perform(Shrink(seen[0][0], signature, options.cores)).case
            findings.append(_entry(seen, smallest, options.reason, path))
    obligations = [entry for refutation in _new(report) for entry in _obligations(refutation, options.reason)]
    after = KnownFile(FORMAT, (*before.findings, *findings), (*before.obligations, *obligations))
    write_whole(path, json.dumps(msgspec.to_builtins(after), indent=2, ensure_ascii=False) + "\n")
    report.findings, report.refutations = [], []
    report.notes += [f"accepted {entry.id}" for entry in after.entries if entry not in before.entries]
    report.notes.append(f"commit {path.parent} with the change")


def _new(report: Report) -> list[Refutation]:
    return [refutation for refutation in report.refutations if not refutation.known]


def _named(check: str, field: str, detail: Any) -> str:
    words = "".join(letter if letter.isalnum() else "-" for letter in f"{check} {field}".lower())
    return f"{words}-{hashlib.sha256(msgspec.json.encode(detail)).hexdigest()[:6]}"


def _entry(seen: list[tuple[Case, Failure]], smallest: Case, reason: str, path: Path) -> Known:
    violation = seen[0][1].violation
    configs: list[Config] = [smallest.config, *(case.config for case, _ in seen)]
    values = {name: {getattr(config, name) for config in configs} for name in _DECIDING}
    shared = {name: own.pop() for name, own in values.items() if len(own) == 1 and len(seen) >= _ENOUGH_CASES}
    name = _named(violation.check, violation.field, [smallest, shared])
    case = f"{repository.CASES.name}/{name}.json"
    save_case(smallest, path.parent / case)
    return Known(name, reason, case, "spec", violation.check, (violation.field,), shared)


def _obligations(refutation: Refutation, reason: str) -> Iterator[KnownRefutation]:
    for refuted in refutation.refuted:
        for field in dict.fromkeys(found.field for found in refuted.counterexamples):
            rows = [found.inputs for found in refuted.counterexamples if found.field == field]
            plain = [name for name in rows[0] if all(isinstance(row.get(name), str | int | None) for row in rows)]
            inputs = {name: tuple(dict.fromkeys(row.get(name) for row in rows)) for name in plain}
            name = _named(refuted.obligation, field, inputs)
            yield KnownRefutation(name, reason, "spec", refuted.obligation, field, inputs)
