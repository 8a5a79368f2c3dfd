"""How much a run checked, and whether that is enough for a verdict."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from msgspec import Struct, structs

from radixspec.differential.compare.outcome import Outcome
from radixspec.differential.errors import REFUSED_LAUNCH
from radixspec.differential.formats.case import Case
from radixspec.differential.formats.config import Config
from radixspec.differential.formats.operations import ENDING, Admit, Generate

ALL = "all"
ENOUGH_CASES = 10  # among fewer, a known crash or two could look like a dead SGLang
# A sound SGLang is above 0.9 in each of these, in every group.
LEAST_OPERATIONS, LEAST_WHOLE, LEAST_COMPUTING = 1 / 3, 1 / 5, 1 / 3
_GROUPED_NUMBERS = ("page", "ranks", "checkpoint_level")


class Tally(Struct):
    """Of one check."""

    judged: int = 0
    excused: int = 0


class Coverage(Struct):
    """Of one group of cases."""

    cases: int = 0
    whole: int = 0  # those that ran to their end
    operations: int = 0
    operations_run: int = 0
    admitting: int = 0  # cases that offer a prompt
    computing: int = 0  # those of them in which a token was computed

    def shortfall(self) -> str | None:
        if self.operations_run < self.operations * LEAST_OPERATIONS * min(self.cases / ENOUGH_CASES, 1):
            return f"only {self.operations_run:,} of their {self.operations:,} operations ran"
        if self.cases >= ENOUGH_CASES and self.whole < self.cases * LEAST_WHOLE:
            return f"only {self.whole:,} of {self.cases:,} ran to their end"
        if self.admitting >= ENOUGH_CASES and self.computing < self.admitting * LEAST_COMPUTING:
            return f"only {self.computing:,} of {self.admitting:,} got a request admitted"
        return None


class Work(Struct, kw_only=True):
    cases: int = 0
    steps: int = 0
    skipped: dict[str, int] = {}  # cases, by the feature that the target lacks
    situations: dict[str, int] = {}
    checks: dict[str, Tally] = {}
    coverage: dict[str, Coverage] = {}  # of all cases, and of those with each option
    kernels: set[str] = set()  # that ran
    emulated: int = 0  # the cases of a run on the CPU that had an emulated GPU
    without_rust: int = 0  # cases in which an unchanged Rust core was spared
    accepted_by_pattern: int = 0  # fresh cases in which the spec stopped at what looks like an accepted difference

    def count(self, outcome: Outcome) -> None:
        checks = {
            name: Tally(outcome.judged.get(name, 0), outcome.excused.get(name, 0))
            for name in outcome.judged | outcome.excused
        }
        if outcome.skipped:
            self.add(Work(skipped={outcome.skipped: 1}))
        else:
            self.add(Work(cases=1, steps=outcome.steps, situations=outcome.situations, checks=checks))
            self.kernels |= outcome.kernels

    def cover(self, case: Case, outcome: Outcome) -> None:
        admits = not outcome.skipped and any(
            isinstance(op, Generate) or (isinstance(op, Admit) and op.prompts) for op in case.ops
        )
        computes = admits and outcome.computed_tokens > 0
        own = Coverage(1, ran_whole(case, outcome), length_of(case), outcome.operations, admits, computes)
        # The report names a feature that an older SGLang lacks, so such a case counts only against the whole.
        groups = [ALL] if outcome.skipped else [ALL, *_groups(case.config), *sorted(case.deployments)]
        # A server that refuses nearly every launch has not been checked.
        groups += [f"the {case.driver} driver"] * (not outcome.skipped or outcome.skipped.startswith(REFUSED_LAUNCH))
        self.add(Work(coverage=dict.fromkeys(groups, own)))

    def add(self, other: Work) -> None:
        self.cases += other.cases
        self.steps += other.steps
        self.kernels |= other.kernels
        self.emulated += other.emulated
        self.without_rust += other.without_rust
        self.accepted_by_pattern += other.accepted_by_pattern
        _add_counts(self.skipped, other.skipped)
        _add_counts(self.situations, other.situations)
        for name, tally in other.checks.items():
            _add_fields(self.checks.setdefault(name, Tally()), tally)
        for name, coverage in other.coverage.items():
            _add_fields(self.coverage.setdefault(name, Coverage()), coverage)

    def shortfall(self) -> str | None:
        """Of the largest group in which far less was judged than planned."""
        for group, coverage in sorted(self.coverage.items(), key=lambda item: -item[1].cases):
            if (group == ALL or coverage.cases >= ENOUGH_CASES) and (lack := coverage.shortfall()):
                return f"of {'all cases' if group == ALL else f'the cases with {group}'}, {lack}"
        return None


def length_of(case: Case) -> int:
    return len(case.ops) + len(ENDING)


def ran_whole(case: Case, outcome: Outcome) -> bool:
    return outcome.operations >= length_of(case)


def judged_whole(case: Case, outcome: Outcome) -> bool:
    """The spec too must have followed it, since some known findings show only against the spec."""
    return ran_whole(case, outcome) and all(failure.violation.kind != "spec" for failure in outcome.failures)


def _groups(config: Config) -> Iterator[str]:
    yield f"the {config.tier} tier"
    default = Config()
    for name, value in structs.asdict(config).items():
        if isinstance(value, str) or name in _GROUPED_NUMBERS:
            yield f"{name} {value}"
        elif value != (usual := getattr(default, name)) and (usual is None or isinstance(usual, bool)):
            yield name if value else f"{name} off"
    yield from (f"any {name}" for name in ("mamba", "linker") if getattr(config, name))


def _add_counts(totals: dict[str, int], more: Mapping[str, int]) -> None:
    for name, count in more.items():
        totals[name] = totals.get(name, 0) + count


def _add_fields(total: Struct, more: Struct) -> None:
    for name in total.__struct_fields__:
        setattr(total, name, getattr(total, name) + getattr(more, name))
