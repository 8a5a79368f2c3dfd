"""Steps each core through a case, and judges every step by the invariants, the spec and the other core."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

from radixspec.invariants.judge import Judge
from radixspec.invariants.observation import Observation, flatten
from radixspec.invariants.situations import situations, situations_in
from radixspec.invariants.storage import StorageDuties
from radixspec.invariants.violation import Violation

from .adapter.deployment import Deployment, deployed
from .adapter.exceptions import as_violation
from .case import Case
from .config import Config
from .differences import step_differences
from .known import Known
from .operations import ENDING, Op
from .outcome import Failure, Outcome
from .remarks import remark
from .shadow import Shadow

# Told which step a core is about to take, so that a hang or a crash can be placed.
Starting = Callable[[int, str], None]


def _unwatched(step: int, core: str) -> None:
    pass


class Examiner:
    """The invariants and the spec, following one rank of one core."""

    def __init__(self, config: Config) -> None:
        # A failure on the other rank can cost this one a page, so storage's duties are judged on single ranks.
        duties = (
            StorageDuties(config.prefetch_policy != "best_effort") if config.storage and config.ranks == 1 else None
        )
        self.judge = Judge(config.serving(), config.kv_events, duties)
        self.shadow: Shadow | None = Shadow(config.settings())

    def examine(self, seen: Observation, operation: str) -> tuple[list[Violation], set[str]]:
        step, violations = self.judge.judge(seen, operation)
        reached = set(situations(step))
        if self.shadow:
            mismatch = self.shadow.follow(step)
            reached |= self.shadow.situations
            if mismatch:
                violations.append(mismatch)
                self.shadow = None  # it no longer describes this core; the invariants go on
        return violations, reached


@dataclass
class Subject:
    core: str
    deployment: Deployment
    # While a core does exactly what the first does, the first's verdict is its own, and it has no examiners.
    examiners: list[Examiner] = field(default_factory=list)
    unexamined: list[tuple[list[Observation], str]] = field(default_factory=list)


class Lockstep:
    def __init__(self, config: Config, known: Sequence[Known], explain: bool, starting: Starting) -> None:
        self.config, self.known, self.explain, self.starting = config, known, explain, starting
        self.subjects: list[Subject] = []
        self.outcome = Outcome(situations=Counter())
        self.index = 0
        self.reached: set[str] = set()
        self.compares_cores = True
        self.over = False

    def start(self, core: str, start: Callable[[str], Deployment]) -> None:
        self.starting(0, core)
        try:
            self.subjects.append(Subject(core, start(core)))
        except Exception as error:
            self._crashed(error, core)

    def step(self, op: Op) -> None:
        operation = str(op.__struct_config__.tag)
        self.reached = set()
        seen: list[list[Observation]] = []
        for subject in self.subjects:
            self.starting(self.index, subject.core)
            try:
                seen.append(subject.deployment.step(op))
            except Exception as error:
                calls = flatten(subject.deployment.ranks[0].log.take())
                self.reached = set(situations_in(call for call in calls if call.result))
                self._crashed(error, subject.core)
                return
        found = [
            (violation, subject.core)
            for subject, ranks in zip(self.subjects, seen, strict=True)
            for violation in self._examine(subject, ranks, seen[0], operation)
        ]
        for violation, core in found:
            self._record(violation, core)
        if len(seen) > 1 and self.compares_cores:
            self._compare_cores(seen[0][0], seen[1][0])
        self.outcome.steps += bool(seen[0][0].calls)
        self.outcome.kernels |= seen[0][0].kernels
        for name in self.reached:
            self.outcome.situations[name] += 1
        if self.explain:
            self.outcome.remarks.append(remark(seen[0][0]))
        self.index += 1

    def _examine(
        self, subject: Subject, ranks: list[Observation], first: list[Observation], operation: str
    ) -> list[Violation]:
        if not subject.examiners:
            same = ranks == first and all(a.complaint == b.complaint for a, b in zip(ranks, first, strict=True))
            if subject is not self.subjects[0] and same:
                subject.unexamined.append((ranks, operation))
                return []
            subject.examiners = [Examiner(self.config) for _ in ranks]
            for earlier, earlier_operation in subject.unexamined:
                for examiner, seen in zip(subject.examiners, earlier, strict=True):
                    examiner.examine(seen, earlier_operation)
        violations = []
        for examiner, seen in zip(subject.examiners, ranks, strict=True):
            found, reached = examiner.examine(seen, operation)
            violations += found
            self.reached |= reached
        if len(ranks) > 1:
            apart = next(step_differences("contract", ("rank 0", "rank 1"), *map(_decisions, ranks)), None)
            violations += [replace(apart, check="rank-agreement")] if apart else []
        return violations

    def _compare_cores(self, one: Observation, other: Observation) -> None:
        cores = self.subjects[0].core, self.subjects[1].core
        for violation in step_differences("parity", cores, one, other):
            self._record(violation, " and ".join(cores))
            self.compares_cores = one == other

    def _crashed(self, error: Exception, core: str) -> None:
        self._record(as_violation(error), core)
        self.over = True

    def _record(self, violation: Violation, core: str) -> None:
        known = next((entry.id for entry in self.known if entry.covers(violation, self.config, self.reached)), None)
        failure = Failure(violation, self.index, core, known)
        if not self.outcome.find(failure.signature):
            self.outcome.failures.append(failure)
        # After a broken contract, whatever else goes wrong is a consequence.
        self.over |= violation.kind == "contract" and not known


def _decisions(seen: Observation) -> Observation:
    """A rank's step without what only its own timing decides."""
    timing = ("landed", "storage_work", "storage_failure", "page_lost")
    return replace(seen, calls=[call for call in seen.calls if call.name not in timing])


@contextmanager
def lockstep(
    config: Config,
    cores: Sequence[str],
    device: str = "cpu",
    known: Sequence[Known] = (),
    explain: bool = False,
    starting: Starting = _unwatched,
) -> Iterator[Lockstep]:
    with deployed(config, device) as start:
        runner = Lockstep(config, known, explain, starting)
        for core in cores:
            runner.start(core, start)
        yield runner


def run_case(
    case: Case,
    cores: Sequence[str],
    device: str = "cpu",
    known: Sequence[Known] = (),
    explain: bool = False,
    starting: Starting = _unwatched,
) -> Outcome:
    with lockstep(case.config, cores, device, known, explain, starting) as runner:
        for op in case.ops + ENDING:
            if runner.over:
                break
            runner.step(op)
        return runner.outcome
