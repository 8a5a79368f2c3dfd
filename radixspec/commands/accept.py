"""accept: record how the gate's cases differ from the spec, as a snapshot in the repository that makes the change."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import msgspec

from radixspec.campaigns.acceptance import Acceptance, spec_failures, traces
from radixspec.campaigns.campaign import Campaign, require_enough
from radixspec.campaigns.cases import saved_cases
from radixspec.campaigns.targets import acceptance_of, head_of
from radixspec.differential.compare.outcome import Failure, Outcome
from radixspec.differential.errors import CannotCheck
from radixspec.differential.formats import repository
from radixspec.differential.formats.case import Case, case_digest, save_case, spacing_for
from radixspec.differential.formats.config import DRIVERS, TIERS
from radixspec.differential.formats.files import digest_of, write_whole
from radixspec.differential.formats.known import FORMAT, Known, KnownFile, KnownRefutation, Recorded
from radixspec.differential.generate.gate import gate_cases, in_scope
from radixspec.differential.runner.messages import Run, Shrink
from radixspec.differential.runner.trees import own_digest
from radixspec.invariants.proofs.evidence import Counterexample
from radixspec.options import CORES, AcceptOptions
from radixspec.reports.report import Report
from radixspec.reports.story import plural
from radixspec.reports.work import ran_whole

from .check import gate_run
from .prove import proofs_for

# For fresh cases, an entry is narrowed to the values of these that all its cases share, if there are enough to tell.
_DECIDING = ("policy", "write_policy", "mamba", "ring", "buffer_only", "storage", "eagle")
_ENOUGH_CASES = 8


class Seen(NamedTuple):
    outcome: Outcome
    differences: list[Failure]
    lags: list[Failure]


@dataclass
class Recorder(Acceptance):
    """Takes every difference from the spec out of the gate's way, and keeps it."""

    cases: dict[Case, Seen] = field(default_factory=dict)
    counterexamples: dict[tuple[str, str], list[Counterexample]] = field(
        default_factory=dict
    )  # by obligation and field

    def needs_behaviour(self, case: Case) -> bool:
        return True

    def review(self, case: Case, outcome: Outcome, fresh: bool) -> bool:
        seen = self.cases[case] = Seen(outcome, spec_failures(outcome), self.lags(outcome))
        outcome.failures = [failure for failure in outcome.failures if failure not in (*seen.differences, *seen.lags)]
        return False

    def entry_for(self, obligation: str, found: Counterexample) -> KnownRefutation | None:
        if found.kind != "spec":
            return None
        self.counterexamples.setdefault((obligation, found.field), []).append(found)
        return KnownRefutation("accepted", "", "spec", obligation, found.field)


def accept(options: AcceptOptions, report: Report) -> None:
    options, head = replace(options, strike=options.mended), head_of(options)
    if head.repository is None:
        raise CannotCheck("a wheel or a release has no repository to keep the entry in. Give --sglang a checkout.")
    path, earlier = head.repository / repository.ACCEPTED, acceptance_of(options, head)
    recorder = Recorder(has_own_rules=earlier.has_own_rules)
    saved = saved_cases(options, head, report)
    with gate_run(options, report, head, recorder, saved) as campaign:
        require_enough(report)
        if report.failures:
            report.notes.append(
                f"a {min(it.kind for it in report.new)} finding cannot be accepted, so nothing was written"
            )
        if report.verdict != "pass":
            return
        if recorder.counterexamples or earlier.file.obligations:
            report.obligations.clear()  # `prove` tries more inputs than the gate, and must pass too
            proofs_for(options, thorough=True).settle(campaign)
        snapshot = Snapshot(options, campaign, recorder, earlier)
        file = snapshot.taken([*gate_cases(0, TIERS), *saved])
    if report.verdict != "pass":
        return
    report.findings = [finding for finding in report.findings if finding.id != "accepted"]
    if not (file.entries or file.mended or path.exists()):
        report.notes.append("there is nothing to accept")
        return
    for name, case in snapshot.new_cases.items():
        save_case(case, path.parent / name)
    write_whole(path, json.dumps(msgspec.to_builtins(file), indent=2, ensure_ascii=False) + "\n")
    for entry in earlier.file.findings:
        if entry.id not in file.ids and entry.case == _case_file(entry.id):
            (path.parent / entry.case).unlink(missing_ok=True)
    report.notes += [f"accepted {name}" for name in sorted(file.ids - earlier.file.ids)]
    report.notes += [f"dropped {name}, which no longer applies" for name in sorted(earlier.file.ids - file.ids)]
    if lagging := sum(bool(seen.lags) for seen in recorder.cases.values()):
        report.notes.append(f"Rust lags behind Python in {plural(lagging, 'case')}")
    report.notes.append(f"recorded {plural(len(file.snapshot), 'case')}; commit {path.parent} with the change")


def _case_file(name: str) -> str:
    return f"{repository.CASES.name}/{Path(name).name}.json"


def _named(check: str, field: str, detail: object) -> str:
    return f"{re.sub('[^a-z0-9]', '-', f'{check} {field}'.lower())[:80]}-{digest_of(detail)[:6]}"


class Snapshot:
    """The new accepted.json. What this run's cores, tiers and drivers leave out stays as it was."""

    def __init__(self, options: AcceptOptions, campaign: Campaign, recorder: Recorder, earlier: Acceptance) -> None:
        self.options, self.campaign, self.recorder, self.earlier = options, campaign, recorder, earlier
        self.is_partial = (options.cores, options.tiers, options.drivers) != (CORES, TIERS, DRIVERS)
        self.accepted: dict[Case, dict[str, str]] = defaultdict(dict)
        self.still_shown: set[str] = set()  # earlier entries, whose reasons are worth keeping
        self.new_cases: dict[str, Case] = {}

    def taken(self, cases: list[Case]) -> KnownFile:
        before = self.earlier.file
        added = list(self._new_entries())
        records = {case_digest(case): self._record(case) for case in [*cases, *self.recorder.cases]}
        snapshot = {digest: record for digest, record in sorted(records.items()) if record}
        used = self.still_shown | {name for record in snapshot.values() for name in record.accepted.values()}
        # Without a snapshot, nothing says in which tiers an entry applies.
        kept = [it for it in before.findings if it.id in used or (self.is_partial and not before.recorded_by)]
        findings = tuple({entry.id: entry for entry in (*kept, *added)}.values())
        mended = tuple(sorted({*before.mended, *self.options.mended}))
        return KnownFile(FORMAT, findings, tuple(self._obligations()), mended, own_digest(), snapshot)

    def _reason(self, what: str) -> str:
        if not self.options.reason:
            raise CannotCheck(f"there is a new difference from the spec ({what}). Say why it is meant, with --reason.")
        return self.options.reason

    def _inherits(self, entry: Known | KnownRefutation) -> bool:
        """A renewal after an upgrade needs no new reason."""
        return entry.reason == self.options.reason or (self.earlier.outdated and not self.options.reason)

    def _earlier_entry(self, case: Case, failure: Failure, outcome: Outcome) -> str | None:
        resembling, recorded = self.earlier.resembling(case, failure, outcome), self.earlier.recorded(case)
        self.still_shown.update(entry.id for entry in resembling)
        unchanged = recorded.accepted if recorded and not self.earlier.change_from(recorded, case, outcome) else {}
        return unchanged.get(failure.signature) or next((it.id for it in resembling if self._inherits(it)), None)

    def _new_entries(self) -> Iterator[Known]:
        unexplained: dict[str, list[tuple[Case, Failure]]] = defaultdict(list)
        for case, seen in self.recorder.cases.items():
            for failure in seen.differences:
                if name := self._earlier_entry(case, failure, seen.outcome):
                    self.accepted[case][failure.signature] = name
                else:
                    unexplained[failure.signature].append((case, failure))
        for signature, sightings in unexplained.items():
            entry = self._entry(sightings)
            for case, _ in sightings:
                self.accepted[case][signature] = entry.id
            yield entry

    def _entry(self, sightings: list[tuple[Case, Failure]]) -> Known:
        (case, failure), cases = sightings[0], [case for case, _ in sightings]
        violation, reason = failure.violation, self._reason(failure.violation.summary)
        smallest = self.campaign.target.shrink(Shrink(case, failure.signature, self.options.cores))
        values = {name: {getattr(it.config, name) for it in (smallest, *cases)} for name in _DECIDING}
        shared = {name: own.pop() for name, own in values.items() if len(own) == 1 and len(cases) >= _ENOUGH_CASES}
        name = _named(violation.check, violation.field, [smallest, shared, reason])
        # It becomes a saved case, so it is judged and recorded like one.
        self.new_cases[_case_file(name)] = smallest
        self.campaign.run([smallest], "saved")
        for shown in self.recorder.cases[smallest].differences:
            self.accepted[smallest].setdefault(shown.signature, name)
        return Known(name, reason, _case_file(name), "spec", violation.check, (violation.field,), shared)

    def _record(self, case: Case) -> Recorded | None:
        seen, before = self.recorder.cases.get(case), self.earlier.recorded(case)
        if seen is None or seen.outcome.skipped:
            return before if seen or not in_scope(case, self.options.tiers, self.options.drivers) else None
        others = {
            core: own for core, own in (before.behaviour if before else {}).items() if core not in self.options.cores
        }
        accepted = (before.accepted if before and others else {}) | self.accepted[case]
        if not accepted:
            return None
        accepted |= dict.fromkeys((lag.signature for lag in seen.lags), next(iter(accepted.values())))
        outcomes = [seen.outcome]
        if len(seen.outcome.behaviour) > 1 and not ran_whole(case, seen.outcome):
            # One core's crash ends the case for both, and the other goes further when it runs alone.
            alone = (Run(case, record=True, spacing=spacing_for(case), cores=(core,)) for core in self.options.cores)
            outcomes += self.campaign.target.outcomes(alone)
        behaviour: dict[str, list[str]] = defaultdict(list)
        for core, trace in dict.fromkeys(item for outcome in outcomes for item in traces(outcome).items()):
            behaviour[core].append(trace)
        return Recorded(accepted, others | behaviour)

    def _obligations(self) -> Iterator[KnownRefutation]:
        """Each counterexample is recorded by itself, under the entry that had it or else under a new one."""
        scope, before = (*self.options.cores, *self.options.tiers), self.earlier.file.obligations
        entries = {entry.id: entry for entry in before}
        digests: dict[str, set[str]] = defaultdict(set)
        for (obligation, field_name), counterexamples in self.recorder.counterexamples.items():
            for found in counterexamples:
                resembling = (entry for entry in before if entry.covers(obligation, found) and self._inherits(entry))
                if (entry := self.earlier.entry_for(obligation, found) or next(resembling, None)) is None:
                    reason = self._reason(f"{obligation}, {field_name}")
                    name = _named(obligation, field_name, reason)
                    entry = entries.setdefault(name, KnownRefutation(name, reason, "spec", obligation, field_name))
                digests[entry.id].add(digest_of(found.behaviour))
        for name, entry in entries.items():
            snapshot = {wider: own for wider, own in entry.snapshot.items() if not set(wider.split()) <= set(scope)}
            if digests[name]:
                snapshot[" ".join(scope)] = tuple(sorted(digests[name]))
            if snapshot or (self.is_partial and not entry.snapshot):
                yield msgspec.structs.replace(entry, snapshot=snapshot)
