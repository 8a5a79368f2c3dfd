"""Steps each core through a case, and judges every step by the invariants, the spec and the other core."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

from radixspec.differential.adapter import release
from radixspec.differential.adapter.drivers import deployed
from radixspec.differential.adapter.exceptions import as_violation
from radixspec.differential.adapter.interface import Deployment
from radixspec.differential.errors import NotOffered
from radixspec.differential.formats.case import Case
from radixspec.differential.formats.config import Config
from radixspec.differential.formats.known import Known
from radixspec.differential.formats.launch import Launch
from radixspec.differential.formats.operations import ENDING, Drain, Iterate, Land, Op
from radixspec.invariants.activities import Admission, Forward
from radixspec.invariants.observation import Look, Observation, Snapshot
from radixspec.invariants.safety import ownership
from radixspec.invariants.safety.races import TWO_WRITERS
from radixspec.invariants.violation import Violation
from radixspec.models.deviations import FINDINGS

from .behaviour import digests, state_digest
from .differences import step_differences
from .examiner import Examiner, ties_broken_differently
from .frames import frame
from .outcome import SANITY_CHECK, Failure, Outcome
from .ranks import Agreement, disagreement

MOST_LAYERS = 4  # that one pool of a case has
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
    judging: Callable[[], object] = int  # told when the cores have had their turn, since the rest is not their time


@dataclass
class Subject:
    core: str
    deployment: Deployment
    before: list[Snapshot]  # by rank: the state that was last read
    # While a core does exactly what the first does, the first's verdict is its own, and it has no examiners.
    examiners: list[Examiner] = field(default_factory=list)
    unexamined: list[Look] = field(default_factory=list)
    agreement: Agreement = field(default_factory=Agreement)
    is_corrupt: bool = False


class Lockstep:
    def __init__(self, config: Config, watch: Watch, new_choices: set[str]) -> None:
        self.config, self.watch, self.starting, self.new_choices = config, watch, watch.starting, new_choices
        self.subjects: list[Subject] = []
        self.outcome = Outcome(situations=Counter())
        self.index = 0
        self.compares_cores = True
        self.over = self.raised = False
        self.whole: dict[str, Observation] = {}  # by core: the steps of the operation in progress, as one
        self.known_in: dict[str, set[str]] = defaultdict(set)  # by core: the known findings of that operation
        self.failing: str | None = None  # the core that failed in it

    def start(self, core: str, start: Callable[[str], Deployment]) -> None:
        self.starting(0, core)
        try:
            deployment = start(core)
            self.subjects.append(Subject(core, deployment, [Snapshot()] * len(deployment.members)))
            self.config = self.subjects[0].deployment.members[0].config  # a server sizes its own pools
        except Exception as error:
            if self.new_choices and self.subjects:
                self.outcome.situations[f"parity skipped, since {core} does not start with a new choice"] = 1
                return
            violation, host_pages = as_violation(error), self.config.full_pages * self.config.host_ratio
            if self.config.write_policy and host_pages < MOST_LAYERS:
                violation = replace(violation, facts=violation.facts | {"a host pool may have fewer pages than layers"})
            self._record(violation, core, [])
            self.over = True

    def step(self, op: Op, look: bool = True) -> None:
        """Without `look`, the step's calls are judged together with the next one's."""
        is_one_sided = (isinstance(op, Land) or (isinstance(op, Iterate) and op.held)) and op.rank is not None
        if is_one_sided and self.subjects[0].deployment.members[0].serving.uses_tickets:
            self.outcome.situations["under buffer_only, one stage's copies land at another time"] += 1
        turns = [subject.deployment.take(op, look) for subject in self.subjects]
        before = {subject.core: subject.before[0] for subject in self.subjects}
        self.whole = {core: Observation([], state) for core, state in before.items()}
        self.failing = None
        self.known_in.clear()
        # The spec is drawn also in the step in which a core leaves it.
        draws_spec = self.watch.explain and self._examiners(self.subjects[0])[0].follows_spec
        while not self.over and (looks := self._next_looks(turns, op)):
            self.watch.judging()
            self._judge(looks)
            self.outcome.steps += self.subjects[0].deployment.take_activity()
        self.outcome.steps += self.subjects[0].deployment.take_activity() and not self.raised
        only_rust = self.known_in["rust"] - self.known_in["python"]
        for failure in self.outcome.new if only_rust else ():
            if (failure.violation.kind, failure.step) == ("parity", self.index):
                failure.only_rust_shows = min(only_rust)
        if look and not self.raised:
            self._keep(str(op.__struct_config__.tag), before, draws_spec)
        if not self.raised:
            self.index = self.outcome.operations = self.index + 1

    def _next_looks(self, turns: list[Iterator[Look]], op: Op) -> list[Look]:
        """Cores that have diverged may need different numbers of steps."""
        looks: list[Look | None] = []
        for subject, turn in zip(self.subjects, turns, strict=True):
            self.starting(self.index, subject.core)
            try:
                looks.append(next(turn, None))
            except Exception as error:
                self._judge_an_exception(as_violation(error), subject, str(op.__struct_config__.tag))
                return []
        if not any(looks):
            return []
        ranks = next(filter(None, looks)).ranks
        idle = (Look("iterate", {it: Observation([], subject.before[it]) for it in ranks}) for subject in self.subjects)
        return [each or instead for each, instead in zip(looks, idle, strict=True)]

    def _examiners(self, subject: Subject) -> list[Examiner]:
        if not subject.examiners:
            listed = {entry.id for entry in self.watch.known}
            deviations = [deviation for deviation, finding in FINDINGS.items() if finding in listed]
            scope = self.watch.spacing == 1, release.follows_spec, deviations, self.new_choices
            subject.examiners += [Examiner(it.config, it.serving, *scope) for it in subject.deployment.members]
            for other in subject.examiners[1:]:  # a page in the store may be another server's
                other.judge.history.writers = subject.examiners[0].judge.history.writers
            for look in subject.unexamined:
                self._examine_each(subject, look)
        if subject is self.subjects[0]:
            tally = subject.examiners[0].judge.history.tally
            self.outcome.judged, self.outcome.excused = tally.judged, tally.excused
        return subject.examiners

    def _judge_an_exception(self, raised: Violation, subject: Subject, operation: str) -> None:
        examiners, unseen = self._examiners(subject), subject.deployment.take_unseen()
        found = [it for rank in unseen for it in examiners[rank].examine_up_to_an_exception(unseen[rank], operation)]
        for violation in [*found, raised]:
            self._record_of_ranks(violation, subject, list(unseen))
        self._count_situations([examiners[rank] for rank in unseen])
        self.over = self.raised = True

    def _record_of_ranks(self, violation: Violation, subject: Subject, ranks: list[int]) -> str | None:
        members = [subject.deployment.members[rank] for rank in ranks]
        if members and members[0].name and violation.check != "rank-agreement":
            violation = replace(violation, summary=f"{violation.summary} ({members[0].name})")
        examiners = [subject.examiners[rank] for rank in ranks]
        return self._record(violation, subject.core, examiners, members[0].config if members else None)

    def _judge(self, looks: list[Look]) -> None:
        self._examiners(self.subjects[0])
        subjects = list(zip(self.subjects, looks, strict=True))
        found = [(it, subject, look) for subject, look in subjects for it in self._examine(subject, look, looks[0])]
        for violation, subject, look in found:
            if subject.is_corrupt:
                continue
            others = {each.signature for each, other, _ in found if other is not subject}
            # A core without examiners did just what the first did.
            if len(looks) > 1 and self.subjects[1].examiners and violation.signature not in others:
                only = f"the cores differ: only {subject.core} does this"
                violation = replace(violation, details=(*violation.details, only))
            known = self._record_of_ranks(violation, subject, list(look.ranks))
            # Once a slot has two owners or two writers, all else that goes wrong follows from it.
            subject.is_corrupt = bool(known) and (violation.check == ownership.CHECK or TWO_WRITERS in violation.facts)
            self.over |= subject.is_corrupt
            self.failing = self.failing or subject.core
        if len(looks) > 1 and self.compares_cores:
            self._compare_cores(*looks)
        examined = {it.core: [it.examiners[rank] for rank in look.ranks if it.examiners] for it, look in subjects}
        self._count_situations([examiner for own in examined.values() for examiner in own])
        for subject, look in subjects:
            taken = {name for examiner in examined[subject.core] for name in examiner.situations}
            self.known_in[subject.core].update(name for it, name in FINDINGS.items() if f"deviation: {it}" in taken)
            for rank, seen in look.ranks.items():
                self._take_in(subject, rank, seen)

    def _take_in(self, subject: Subject, rank: int, seen: Observation) -> None:
        """A server is told by its first rank."""
        subject.before[rank], whole = seen.snapshot, self.whole[subject.core]
        if rank == subject.deployment.members[rank].leader:
            whole.calls += seen.calls
            whole.events += seen.events
            whole.snapshot = whole.snapshot if rank else seen.snapshot
            if subject is self.subjects[0]:
                self._count_work(seen)

    def _keep(self, operation: str, before: dict[str, Snapshot], draws_spec: bool) -> None:
        first = self.subjects[0]
        if self.watch.record:
            ending = state_digest(self.whole[first.core], before[first.core], operation)
            self.outcome.ending = [*self.outcome.ending[-2:], ending]
            for core, each in self.whole.items():
                self.outcome.behaviour.setdefault(core, []).append(digests(each, before[core]))
        if self.watch.explain:
            spec = first.examiners[0].spec_state() if draws_spec else None
            self.outcome.frames.append(frame(self.whole, before, spec, self.failing))

    def _count_work(self, seen: Observation) -> None:
        for call in seen.calls:
            if isinstance(call, Admission) and call.admitted:
                self.outcome.hit_tokens += call.hit
            elif isinstance(call, Forward):
                self.outcome.computed_tokens += call.end - call.start
        self.outcome.kernels |= seen.kernels

    def _count_situations(self, examiners: list[Examiner]) -> None:
        for name in set().union(*(examiner.situations for examiner in examiners)):
            self.outcome.situations[name] += 1

    def _examine(self, subject: Subject, look: Look, first: Look) -> list[Violation]:
        if not subject.examiners and look.ranks == first.ranks:
            subject.unexamined.append(look)
            return []
        self._examiners(subject)
        violations = self._examine_each(subject, look)
        if len(look.ranks) > 1 and (apart := disagreement(list(look.ranks.values()), subject.before)):
            violations.append(apart)
        return violations

    def _examine_each(self, subject: Subject, look: Look) -> list[Violation]:
        violations, members = [], subject.deployment.members
        for rank, seen in look.ranks.items():
            violations += subject.examiners[rank].examine(seen, look.operation)
            violations += subject.agreement.follow(members, rank, seen.calls) if members[rank].name else ()
        return violations

    def _compare_cores(self, *looks: Look) -> None:
        (first, second), ranks = self.subjects, [min(look.ranks) for look in looks]
        one, other = (look.ranks[rank] for look, rank in zip(looks, ranks, strict=True))
        for violation in step_differences("parity", (first.core, second.core), one, other):
            examiners = [first.examiners[ranks[0]], *second.examiners[ranks[1] :][:1]]
            config = first.deployment.members[ranks[0]].config
            self._record(violation, f"{first.core} and {second.core}", examiners, config)
            self.compares_cores = one == other

    def _record(
        self, violation: Violation, core: str, examiners: list[Examiner], config: Config | None = None
    ) -> str | None:
        """`examiners` are those of the ranks, or of the cores, that it is about. Returns its known finding."""
        reached = {name for examiner in examiners for name in examiner.situations | examiner.facts}
        reached |= {f"earlier: {name}" for name in (*self.outcome.situations, *reached)}
        if len(examiners) > 1:
            reached.update(ties_broken_differently(*examiners))
        covering = (entry for entry in self.watch.known if entry.covers(violation, config or self.config, reached))
        known = next((entry.id for entry in covering), None)
        failure = Failure(violation, self.index, core, known)
        self.known_in[core].update(filter(None, [known]))
        # Rust may lag behind a checkout's own spec, and that must not hide the same difference in Python.
        earlier = {it.core for it in self.outcome.failures if it.signature == failure.signature}
        if not earlier or (earlier == {"rust"} and core == "python" and violation.kind == "spec"):
            self.outcome.failures.append(failure)
        # After a broken contract, whatever else goes wrong is a consequence.
        self.over |= violation.kind == "contract" and not known and violation.check != SANITY_CHECK
        self.over |= violation.check == "rank-agreement"
        return known


@contextmanager
def lockstep(setting: Config | Launch, watch: Watch) -> Iterator[Lockstep]:
    config = setting.config() if isinstance(setting, Launch) else setting
    with deployed(setting, watch.device) as start:
        runner = Lockstep(config, watch, setting.new_choices)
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
        with lockstep(case.launch or case.config, watch) as runner:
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
