"""What came of running a case, in a form that crosses process boundaries."""

from msgspec import Struct, field

from radixspec.invariants.violation import Violation

FATAL_CHECKS = ("no-hang", "no-crash")
_SEVERITY = {"contract": 0, "parity": 1, "spec": 2}


class Failure(Struct):
    violation: Violation
    step: int  # an index into the case's operations and its ending
    core: str
    known: str | None = None

    @property
    def signature(self) -> str:
        return self.known or self.violation.signature


class Outcome(Struct):
    failures: list[Failure] = field(default_factory=list)
    steps: int = 0  # those in which something happened
    situations: dict[str, int] = field(default_factory=dict)
    kernels: set[str] = field(default_factory=set)  # the transfer kernels that ran
    remarks: list[str] = field(default_factory=list)  # one per step, when a story was asked for

    @property
    def new(self) -> list[Failure]:
        return [failure for failure in self.failures if not failure.known]

    def worst(self) -> Failure | None:
        return min(self.new, key=lambda failure: _SEVERITY[failure.violation.kind], default=None)

    def find(self, signature: str) -> Failure | None:
        return next((failure for failure in self.failures if failure.signature == signature), None)
