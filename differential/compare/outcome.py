"""What came of running a case, in a form that crosses process boundaries."""

import zlib

from msgspec import Struct, field

from radixspec.invariants.violation import Violation

from .behaviour import Digests
from .frames import Frame

FATAL_CHECKS = ("no-hang", "no-crash")
SANITY_CHECK = "sanity-check"  # SGLang's own, which has been wrong before, so the other checks go on past it
ACCEPTED_CHECK = "accepted-behaviour"  # a case no longer does what it did when it was accepted
_SEVERITY = ("contract", SANITY_CHECK, "parity", "spec", "change")


class Failure(Struct):
    violation: Violation
    step: int  # an index into the case's operations and its ending
    core: str
    known: str | None = None
    only_rust_shows: str | None = None  # of a difference between the cores: a known finding, in that very operation

    @property
    def signature(self) -> str:
        return self.known or self.violation.signature


def severity(failure: Failure) -> int:
    return _SEVERITY.index(SANITY_CHECK if failure.violation.check == SANITY_CHECK else failure.violation.kind)


class Outcome(Struct):
    failures: list[Failure] = field(default_factory=list)
    steps: int = 0  # those in which something happened
    operations: int = 0  # of the case and its ending, those that were run to their end
    computed_tokens: int = 0
    judged: dict[str, int] = field(default_factory=dict)  # by check: how often it gave a verdict
    excused: dict[str, int] = field(default_factory=dict)  # by check: how often it had cause to give none
    situations: dict[str, int] = field(default_factory=dict)
    kernels: set[str] = field(default_factory=set)  # those that ran, and the files of emulated C++ ones
    hit_tokens: int = 0
    skipped: str = ""  # the feature that the target lacks
    seconds: float = 0.0  # of CPU
    methods: set[str] = field(default_factory=set)  # the core's, when this worker first sees them called
    points: set[int] = field(default_factory=set)  # of the traced files
    behaviour: dict[str, list[Digests]] = field(default_factory=dict)  # by core, then by step
    ending: list[int] = field(default_factory=list)  # when recorded: the last state, and how it drains
    frames: list[Frame] = field(default_factory=list)  # one per step, when a story was asked for

    @property
    def new(self) -> list[Failure]:
        return [failure for failure in self.failures if not failure.known]

    @property
    def died(self) -> bool:
        return any(failure.violation.check in FATAL_CHECKS for failure in self.failures)

    def worst(self) -> Failure | None:
        return min(self.new, key=severity, default=None)

    def main(self) -> Failure | None:
        """What a case is about: its worst new failure, or else its worst and latest known one."""
        return self.worst() or min(reversed(self.failures), key=severity, default=None)

    def digest(self) -> int:
        """Of the behaviour, and of what failed."""
        return zlib.crc32(repr([self.behaviour, [failure.signature for failure in self.new]]).encode())

    def find(self, signature: str) -> Failure | None:
        return next((failure for failure in self.failures if failure.signature == signature), None)
