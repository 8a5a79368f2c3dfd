"""Settles the obligations on a target, and turns their counterexamples into findings."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from radixspec.differential.formats.case import Case
from radixspec.differential.formats.known import KnownRefutation
from radixspec.differential.generate import witnesses
from radixspec.differential.generate.generator import generate
from radixspec.differential.runner.messages import Invoke, Returned
from radixspec.differential.runner.target import Runner, expect
from radixspec.invariants.proofs import gates, insert_split, launches, stages, validators
from radixspec.invariants.proofs.evidence import Counterexample, Evidence, Inputs, Results, Row, Scope, Study
from radixspec.reports.report import Settled

from .baseline import INHERITED
from .campaign import Campaign
from .refutations import Refuted, refutation, report_witnessed

INPUTS_PER_TASK = 1000
MOST_COUNTEREXAMPLES_TRIED = 3
GENERATED_WITNESSES = 150


class Topic(NamedTuple):
    """Obligations that one fault tends to break together. They make one finding."""

    studies: Callable[[Scope], Iterable[Study]]
    witnesses: Callable[[Inputs], Iterable[Case]] | None = None
    generated_cases_reach_it: bool = False


TOPICS = (
    Topic(insert_split.studies, witnesses.of_insert, generated_cases_reach_it=True),
    Topic(validators.studies, witnesses.of_match, generated_cases_reach_it=True),
    Topic(gates.studies, witnesses.of_layout),
    Topic(launches.studies),
    Topic(stages.studies),
)


class Proofs:
    """Create it before the target is ready: the proofs of the spec alone run while SGLang is imported."""

    def __init__(self, scope: Scope, topics: Sequence[Topic] = TOPICS) -> None:
        self.scope = scope
        self.studies = [(topic, list(topic.studies(scope))) for topic in topics]
        of_spec = [study for _, studies in self.studies for study in studies if not study.probe]
        thread = ThreadPoolExecutor(1)
        self.of_spec = zip(of_spec, thread.map(lambda study: study.settle(lambda *_: []), of_spec), strict=True)
        thread.shutdown(wait=False)
        self.of_base: dict[Study, Results] = {}

    def settle(self, campaign: Campaign) -> None:
        self.campaign, self.report = campaign, campaign.report
        target = campaign.target
        self.known = target.setup.known.obligations
        self.studies = [(topic, [it for it in studies if _suits(it, target)]) for topic, studies in self.studies]
        # The plain runs of all studies at once, to keep every worker busy.
        plain = [study for _, studies in self.studies for study in studies if study.inputs]
        rows = dict(zip(plain, _observe(target, [(study.probe, study.inputs) for study in plain]), strict=True))
        results = dict(self.of_spec)  # before the rest, since z3 is for one thread at a time
        for topic, studies in self.studies:
            refuted = []
            for study in studies:
                for name, evidence in (results.get(study) or _judged(target, study, rows.get(study))).items():
                    refuted += self._record(study, name, evidence)
            if refuted:
                self._report(topic, refuted)
            if campaign.is_over:
                return
        if self.scope.thorough and "spec" in target.about.kinds and self.report.verdict == "pass":
            seen = {finding.id for finding in self.report.findings}
            settled = {obligation.name for obligation in self.report.obligations}
            self.report.stale_known_findings += [
                entry.id for entry in self.known if entry.check in settled and entry.id not in seen
            ]

    def _entry(self, name: str, found: Counterexample) -> KnownRefutation | None:
        return next((entry for entry in self.known if entry.covers(name, found)), None)

    def _beyond_the_known(self, name: str, evidence: Evidence) -> Evidence:
        """z3 gives one counterexample of many, so it is asked again outside each entry that covered one."""
        found, latest = list(evidence.counterexamples), evidence
        excluded: list[KnownRefutation] = []
        while evidence.outside:
            entries = (self._entry(name, each) for each in latest.counterexamples)
            if not (more := [entry for entry in entries if entry and entry not in excluded]):
                break
            excluded += more
            latest = evidence.outside([(entry.field, entry.inputs) for entry in excluded])
            found += [each for each in latest.counterexamples if each not in found]
        return evidence._replace(counterexamples=found, undecided=latest.undecided)

    def _in_base(self, study: Study, name: str) -> Evidence | None:
        """None if there is no base, or if it cannot be put to this obligation."""
        if not (self.campaign.base and study.probe):
            return None
        base = self.campaign.base.target
        if study not in self.of_base:
            self.of_base[study] = _judged(base, study) if _suits(study, base) else {}
        evidence = self.of_base[study].get(name)
        return evidence and self._beyond_the_known(name, evidence)

    def _grouped(self, study: Study, name: str, evidence: Evidence) -> dict[str | None, list[Counterexample]]:
        """By the id of the entry that covers them, INHERITED, or None for the new ones."""
        base = self._in_base(study, name) if evidence.counterexamples else None
        theirs = base.counterexamples if base else []
        inherited = {found.behaviour for found in theirs}
        # z3's choice of inputs says nothing, but a real run on the same inputs does.
        is_chosen = base is not None and "proved" in (base.strength, evidence.strength)
        failing = [found.given for found in theirs]
        groups: dict[str | None, list[Counterexample]] = {}
        for found in evidence.counterexamples:
            entry = self._entry(name, found)
            if entry and base and not base.undecided:
                shown = any(entry.covers(name, each) for each in theirs) if is_chosen else found.given in failing
                entry = entry if shown else None
            entry = entry or self.campaign.acceptance.entry_for(name, found)
            if not entry and self.campaign.acceptance.awaits_renewal(name, found):
                self.report.add_error(self.campaign.acceptance.renewal)
                continue
            key = entry.id if entry else INHERITED if found.behaviour in inherited else None
            groups.setdefault(key, []).append(found)
        return groups

    def _record(self, study: Study, name: str, evidence: Evidence) -> list[Refuted]:
        """Known counterexamples go straight into the report. The new ones are returned."""
        evidence = self._beyond_the_known(name, evidence)
        refuted = {
            key: Refuted(name, f"{study.subject} {study.describe(found[0].given)}".strip(), found)
            for key, found in self._grouped(study, name, evidence).items()
        }
        cases = {entry.id: entry.case for entry in self.known}
        for key in filter(None, refuted):
            self.report.findings.append(refutation([refuted[key]], key, cases.get(key)))
        status: str = "known" if refuted else evidence.strength
        if None in refuted:
            status = "failed"
        elif evidence.undecided:
            status = "undecided"
            self.report.add_error(f"{name} is undecided: {evidence.undecided}.")
        bounds = ": ".join(filter(None, [study.bounds, evidence.bounds]))
        self.report.obligations.append(Settled(name, status, evidence.method, bounds))
        return [refuted[None]] if None in refuted else []

    def _report(self, topic: Topic, refuted: list[Refuted]) -> None:
        refuted = sorted(refuted, key=lambda each: each.counterexamples[0].kind != "contract")
        cases = (
            case for case in self._witnesses(topic, refuted) if self.scope.has_host or case.config.tier == "device"
        )
        report_witnessed(self.campaign, refutation(refuted), cases)

    def _witnesses(self, topic: Topic, refuted: list[Refuted]) -> Iterator[Case]:
        if topic.witnesses:
            tried = (found for each in refuted for found in each.counterexamples[:MOST_COUNTEREXAMPLES_TRIED])
            yield from dict.fromkeys(itertools.chain.from_iterable(topic.witnesses(found.inputs) for found in tried))
        if topic.generated_cases_reach_it:
            yield from (generate(seed, self.scope.tiers) for seed in range(GENERATED_WITNESSES))


def _suits(study: Study, target: Runner) -> bool:
    return study.suits_older or "spec" in target.about.kinds


def _observe(target: Runner, runs: Sequence[tuple[str, Sequence[Inputs]]]) -> list[list[Row]]:
    """For each probe, a row for each of its inputs."""
    shares = [
        (index, probe, inputs[at : at + INPUTS_PER_TASK])
        for index, (probe, inputs) in enumerate(runs)
        for at in range(0, len(inputs), INPUTS_PER_TASK)
    ]
    tasks = [Invoke("probes.apart:run", {"probe": probe, "inputs": share}) for _, probe, share in shares]
    rows: list[list[Row]] = [[] for _ in runs]
    for (index, _, share), (_, reply) in zip(shares, target.perform_all(tasks), strict=True):
        rows[index] += itertools.starmap(Row, zip(share, expect(Returned, reply).value, strict=True))
    return rows


def _judged(target: Runner, study: Study, rows: list[Row] | None = None) -> Results:
    results = study.settle(lambda probe, inputs: rows or _observe(target, [(probe, inputs)])[0])
    if "spec" in target.about.kinds:
        return results
    contracts = {
        name: each._replace(counterexamples=[found for found in each.counterexamples if found.kind != "spec"])
        for name, each in results.items()
    }
    return {name: it for name, it in contracts.items() if it.counterexamples or not name.endswith("as_the_spec_does")}
