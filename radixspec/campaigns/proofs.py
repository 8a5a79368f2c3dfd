"""Settles the obligations on a target, and turns their counterexamples into findings."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from radixspec.differential.errors import CannotCheck
from radixspec.differential.formats.case import Case
from radixspec.differential.generate import witnesses
from radixspec.differential.generate.generator import generate
from radixspec.differential.runner.messages import Invoke, Refused, Returned
from radixspec.differential.runner.target import Runner
from radixspec.invariants.proofs import gates, insert_split, launches, stages, validators
from radixspec.invariants.proofs.evidence import Counterexample, Evidence, Inputs, Row, Scope, Study, breakage
from radixspec.invariants.proofs.symbols import Unliftable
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
Results = list[tuple[str, Evidence]]


class Proofs:
    """Create it before the target is ready: the proofs of the spec alone run while SGLang is imported."""

    def __init__(self, scope: Scope, topics: Sequence[Topic] = TOPICS) -> None:
        self.scope = scope
        self.studies = [(topic, list(topic.studies(scope))) for topic in topics]
        of_spec = [study for _, studies in self.studies for study in studies if not study.probe]
        self.of_spec = zip(of_spec, _in_background(partial(_judge, rows=[]), of_spec), strict=True)

    def settle(self, campaign: Campaign, stop: Callable[[], bool]) -> None:
        self.campaign, self.report = campaign, campaign.report
        target = campaign.target
        self.known = target.setup.known.obligations
        if target.about.predates_spec:
            self.studies = [(topic, [it for it in studies if it.suits_older]) for topic, studies in self.studies]
        of_sglang = [study for _, studies in self.studies for study in studies if study.probe]
        observed = _observe(target, of_sglang)
        results = dict(self.of_spec)  # before the rest, since z3 is for one thread at a time
        results |= {study: _judged(target, study, rows) for study, rows in zip(of_sglang, observed, strict=True)}
        for topic, studies in self.studies:
            refuted, undecided = [], []
            for study in studies:
                for name, evidence in results[study]:
                    refuted += self._record(study, name, evidence)
                    undecided += [f"{name} is undecided: {evidence.undecided}."] * bool(evidence.undecided)
            if refuted:
                self._report(topic, refuted)
            else:
                self.report.errors += undecided
            if stop():
                return
        if self.scope.thorough and not (self.report.failures or target.about.predates_spec):
            seen = {finding.id for finding in self.report.findings}
            settled = {obligation.name for obligation in self.report.obligations}
            self.report.stale_known_findings += [
                entry.id for entry in self.known if entry.check in settled and entry.id not in seen
            ]

    def _inherited(self, study: Study, name: str) -> list[Counterexample]:
        if not (self.campaign.base and study.probe):
            return []
        base = self.campaign.base.target
        if base.about.predates_spec and not study.suits_older:
            return []
        return list(dict(_judged(base, study, *_observe(base, [study])))[name].counterexamples)

    def _record(self, study: Study, name: str, evidence: Evidence) -> list[Refuted]:
        """Known counterexamples go straight into the report. The new ones are returned."""
        groups: dict[str | None, list[Counterexample]] = {}
        for found in evidence.counterexamples:
            entry = next((entry for entry in self.known if entry.covers(name, found)), None)
            entry = entry or self.campaign.acceptance.entry_for(name, found)
            if not entry and self.campaign.acceptance.awaits_renewal(name, found):
                self.report.add_error(self.campaign.acceptance.renewal)
                continue
            groups.setdefault(entry.id if entry else None, []).append(found)
        if None in groups:
            inherited = {repr(found[:2]) for found in self._inherited(study, name)}
            for found in groups.pop(None):
                groups.setdefault(INHERITED if repr(found[:2]) in inherited else None, []).append(found)
        refuted = {
            key: Refuted(name, f"{study.subject} {study.describe(found[0].inputs)}".strip(), found)
            for key, found in groups.items()
        }
        cases = {entry.id: entry.case for entry in self.known}
        for key in filter(None, refuted):
            self.report.findings.append(refutation([refuted[key]], key, cases.get(key)))
        status = (
            "failed" if None in refuted else "undecided" if evidence.undecided else "known" if refuted else "proved"
        )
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


def _observe(target: Runner, studies: Sequence[Study]) -> list[list[Row]]:
    """Each study's rows, without those for which an older SGLang lacks a feature."""
    shares = [
        (index, study.inputs[at : at + INPUTS_PER_TASK])
        for index, study in enumerate(studies)
        for at in range(0, len(study.inputs), INPUTS_PER_TASK)
    ]
    tasks = [Invoke("probes.apart:run", {"probe": studies[index].probe, "inputs": share}) for index, share in shares]
    rows: list[list[Row]] = [[] for _ in studies]
    for (index, share), (_, reply) in zip(shares, target.perform_all(tasks), strict=True):
        if isinstance(reply, Refused):
            raise CannotCheck(reply.reason)
        assert isinstance(reply, Returned)
        rows[index] += [row for row in map(Row, share, reply.value) if "lacks" not in row.seen]
    return rows


def _judged(target: Runner, study: Study, rows: list[Row]) -> Results:
    try:
        results = _judge(study, rows)
    except Unliftable as reason:
        listed = replace(study, inputs=[inputs | {"unliftable": str(reason)} for inputs in study.inputs])
        results = _judge(study, *_observe(target, [listed]))
    if not target.about.predates_spec:
        return results
    return [
        (name, it._replace(counterexamples=[found for found in it.counterexamples if found.kind != "spec"]))
        for name, it in results
        if not name.endswith("as_the_spec_does") or any(found.kind != "spec" for found in it.counterexamples)
    ]


def _in_background(function: Callable[[Any], Any], items: Iterable[Any]) -> Iterator[Any]:
    thread = ThreadPoolExecutor(1)
    results = thread.map(function, items)
    thread.shutdown(wait=False)
    return results


def _judge(study: Study, rows: Sequence[Row]) -> Results:
    """Where SGLang raised, hung or crashed, that counts against the study's first obligation."""
    whole = [row for row in rows if "broke" not in row.seen]
    broken = [found for row in rows for found in breakage(row)]
    nothing = Evidence("not run", "", undecided="SGLang's code failed on every input")
    results = [(each.__name__, nothing if broken and not whole else each(whole)) for each in study.obligations]
    name, first = results[0]
    return [(name, first._replace(counterexamples=[*first.counterexamples, *broken])), *results[1:]]
