"""Steps each core through a case, and judges every step by the invariants, the spec and the other core."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

from radixspec.differential.adapter import PREDATES_SPEC
from radixspec.differential.adapter.directed.deployment import Deployment, deployed
from radixspec.differential.adapter.exceptions import as_violation
from radixspec.differential.errors import NotOffered
from radixspec.differential.formats.case import Case
from radixspec.differential.formats.config import Config
from radixspec.differential.formats.known import Known
from radixspec.differential.formats.operations import ENDING, Drain, Op
from radixspec.invariants.events import EventMirror
from radixspec.invariants.judge import Duty, Judge
from radixspec.invariants.linker import LinkerDuties
from radixspec.invariants.observation import Observation, flatten
from radixspec.invariants.situations import situations, situations_in
from radixspec.invariants.staging import StagingDuties
from radixspec.invariants.storage import StorageDuties
from radixspec.invariants.violation import Violation

from .behaviour import digests, state_digest
from .differences import step_differences
from .frames import frame
from .outcome import SANITY_CHECK, Failure, Outcome
from .ranks import disagreement
from .shadow import Shadow

# Told which step a core is about to take, so that a hang or a crash can be placed.
Starting = Callable[[int, str], None]


def _unwatched(step: int, core: str) -> None:
    pass


@dataclass(frozen=True)
class Watch:
    """How a case is run and judged."""

    cores: Sequence[str]
    device: str = "cpu"
    known: Sequence[Known] = ()
    explain: bool = False
    record: bool = False
    spacing: int = 1
    starting: Starting = _unwatched


def _duties_of(config: Config, every_step: bool) -> Iterator[Duty]:
    """Those that only some configurations have, and that remember earlier steps."""
    if config.kv_events:
        yield EventMirror().check
    # A failure on the other rank can cost this one a page, so storage's duties are judged on single ranks.
    if every_step and config.storage and config.ranks == 1:
        yield StorageDuties(config.prefetch_policy).check
        if not PREDATES_SPEC:
            yield StagingDuties(config.prefetch_policy).check
    if every_step and config.linker:
        yield LinkerDuties(config.linker, config.prefetch_policy).check


class Examiner:
    """The invariants and the spec, following one rank of one core."""

    def __init__(self, config: Config, every_step: bool) -> None:
        self.judge = Judge(config.serving(), list(_duties_of(config, every_step)), PREDATES_SPEC, every_step)
        self.shadow = Shadow(config.settings())
        self.follows_spec = not (PREDATES_SPEC or config.short_window)

    def examine(self, seen: Observation, operation: str) -> tuple[list[Violation], set[str]]:
        step, violations = self.judge.judge(seen, operation)
        violations = [each for each in violations if each.kind != "spec" or not PREDATES_SPEC]
        reached = set(situations(step))
        if self.follows_spec:
            mismatch = self.shadow.follow(step)
            reached |= self.shadow.situations
            if mismatch:
                violations.append(mismatch)
                self.follows_spec = False  # it no longer describes this core; the invariants go on
        return violations, reached


@dataclass
class Subject:
    core: str
    deployment: Deployment
    # While a core does exactly what the first does, the first's verdict is its own, and it has no examiners.
    examiners: list[Examiner] = field(default_factory=list)
    unexamined: list[tuple[list[Observation], str]] = field(default_factory=list)


class Lockstep:
    def __init__(self, config: Config, watch: Watch) -> None:
        self.config, self.watch, self.starting = config, watch, watch.starting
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

    def step(self, op: Op, look: bool = True) -> None:
        """Without `look`, the step's calls are judged together with the next one's."""
        operation = str(op.__struct_config__.tag)
        self.reached = set()
        seen: list[list[Observation]] = []
        for subject in self.subjects:
            self.starting(self.index, subject.core)
            try:
                subject.deployment.step(op)
                seen += [subject.deployment.observe()] if look else []
            except Exception as error:
                calls = flatten(subject.deployment.ranks[0].log.take())
                self.reached = set(situations_in(call for call in calls if call.result or call.name == "unlock"))
                self._count_situations()
                self._crashed(error, subject.core)
                return
        self.outcome.steps += self.subjects[0].deployment.ranks[0].log.take_activity()
        if look:
            self._judge(seen, operation)
        self.index = self.outcome.operations = self.index + 1

    def _judge(self, seen: list[list[Observation]], operation: str) -> None:
        spec_had_stopped = any(not examiner.follows_spec for examiner in self.subjects[0].examiners)
        found = [
            (violation, subject.core)
            for subject, ranks in zip(self.subjects, seen, strict=True)
            for violation in self._examine(subject, ranks, seen[0], operation)
        ]
        for violation, core in found:
            others = {each.signature for each, other in found if other != core}
            # A core without examiners did just what the first did.
            if len(seen) > 1 and self.subjects[1].examiners and violation.signature not in others:
                violation = replace(violation, details=(*violation.details, f"the cores differ: only {core} does this"))
            self._record(violation, core)
        if len(seen) > 1 and self.compares_cores:
            self._compare_cores(seen[0][0], seen[1][0])
        admissions = (call.result for call in seen[0][0].calls if call.name == "admission")
        self.outcome.hit_tokens += sum(result["hit"] for result in admissions if result["admitted"])
        forwards = (call.args for call in seen[0][0].calls if call.name == "forward")
        self.outcome.computed_tokens += sum(args["end"] - args["start"] for args in forwards)
        self.outcome.kernels |= seen[0][0].kernels
        self._count_situations()
        by_core = {subject.core: ranks[0] for subject, ranks in zip(self.subjects, seen, strict=True)}
        if self.watch.record:
            self.outcome.ending = [*self.outcome.ending[-2:], state_digest(seen[0][0], operation)]
            for core, each in by_core.items():
                self.outcome.behaviour.setdefault(core, []).append(digests(each))
        if self.watch.explain:
            spec = (
                None
                if spec_had_stopped or PREDATES_SPEC or self.config.short_window
                else self.subjects[0].examiners[0].shadow.snapshot()
            )
            self.outcome.frames.append(frame(by_core, spec, found[0][1] if found else None))

    def _count_situations(self) -> None:
        for name in self.reached:
            self.outcome.situations[name] += 1

    def _examine(
        self, subject: Subject, ranks: list[Observation], first: list[Observation], operation: str
    ) -> list[Violation]:
        if not subject.examiners:
            same = ranks == first and all(a.complaint == b.complaint for a, b in zip(ranks, first, strict=True))
            if subject is not self.subjects[0] and same:
                subject.unexamined.append((ranks, operation))
                return []
            subject.examiners = [Examiner(self.config, self.watch.spacing == 1) for _ in ranks]
            for earlier, earlier_operation in subject.unexamined:
                for examiner, seen in zip(subject.examiners, earlier, strict=True):
                    examiner.examine(seen, earlier_operation)
        violations = []
        for examiner, seen in zip(subject.examiners, ranks, strict=True):
            found, reached = examiner.examine(seen, operation)
            violations += found
            self.reached |= reached
        if len(ranks) > 1 and (apart := disagreement(*ranks)):
            violations.append(apart)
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
        reached = self.reached | {f"earlier: {name}" for name in (*self.outcome.situations, *self.reached)}
        covering = (entry.id for entry in self.watch.known if entry.covers(violation, self.config, reached))
        known = next(covering, None)
        failure = Failure(violation, self.index, core, known)
        if not self.outcome.find(failure.signature):
            self.outcome.failures.append(failure)
        # After a broken contract, whatever else goes wrong is a consequence.
        self.over |= violation.kind == "contract" and not known and violation.check != SANITY_CHECK
        self.over |= violation.check == "rank-agreement"


@contextmanager
def lockstep(config: Config, watch: Watch) -> Iterator[Lockstep]:
    with deployed(config, watch.device) as start:
        runner = Lockstep(config, watch)
        cores = [core for core in watch.cores if core == "python" or not config.python_only]
        if not cores:
            raise NotOffered(f"{config.python_only} in its Rust core")
        if len(cores) < len(watch.cores):
            runner.outcome.situations[f"parity skipped, since {config.python_only} are Python-only"] = 1
        for core in cores:
            runner.start(core, start)
        yield runner


def run_case(case: Case, watch: Watch) -> Outcome:
    try:
        with lockstep(case.config, watch) as runner:
            for number, op in enumerate(case.ops + ENDING, 1):
                if runner.over:
                    break
                # A drain is bounded by the nodes that were last seen.
                is_near_drain = number > len(case.ops) or any(
                    isinstance(it, Drain) for it in case.ops[number : number + 1]
                )
                runner.step(op, look=number % watch.spacing == 0 or is_near_drain)
            return runner.outcome
    except NotOffered as feature:
        return Outcome(skipped=str(feature))
