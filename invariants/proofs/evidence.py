"""What an obligation is, and what settling one yields."""

import hashlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from radixspec.invariants.violation import Kind

from .symbols import Value

Inputs = dict[str, Value]  # also lists of values
Region = tuple[str, Mapping[str, Sequence[Value]]]  # a field, and the values that each of these inputs may have
# What came out, kept among a counterexample's inputs so that a known finding can be narrowed to it.
SYMPTOMS = ("error", "raised_in", "blames")


class Scope(NamedTuple):
    cores: tuple[str, ...]
    tiers: tuple[str, ...]
    thorough: bool  # False: the share of each enumeration that fits into the merge gate

    @property
    def has_host(self) -> bool:
        return self.tiers != ("device",)


class Row(NamedTuple):
    """One run of SGLang's code."""

    inputs: Inputs
    seen: Inputs


class Counterexample(NamedTuple):
    inputs: Inputs
    field: str  # what differed or broke, without any value that varies between counterexamples
    details: tuple[str, ...] = ()
    kind: Kind = "contract"
    code: str = ""  # where this is one part of what is wrong, as z3's one model is: a digest of the whole behaviour

    @property
    def given(self) -> Inputs:
        return {name: value for name, value in self.inputs.items() if name not in SYMPTOMS}

    @property
    def behaviour(self) -> str:
        """The same for two trees that fail alike. Where an error was raised moves with any edit, so it is left out."""
        if self.code:
            return repr([self.field, self.kind, self.code])
        details = [line for line in self.details if not line.startswith("at ")]
        return repr([sorted(self.inputs.items()), self.field, details, self.kind])


class Evidence(NamedTuple):
    method: str
    bounds: str
    counterexamples: Sequence[Counterexample] = ()
    undecided: str = ""  # why it neither holds nor is refuted
    # z3 gives one counterexample of many. This asks it for others, outside the regions given.
    outside: "Callable[[Sequence[Region]], Evidence] | None" = None

    @property
    def strength(self) -> Literal["proved", "checked"]:
        return "proved" if self.method.startswith("z3") else "checked"


Observe = Callable[[str, Sequence[Inputs]], list[Row]]  # runs a probe, "module:function", on each input
Results = dict[str, Evidence]  # by obligation


@dataclass(frozen=True, eq=False)
class Study:
    """Obligations about one subject. Each is a function that is named after its claim, and takes the probe's rows."""

    subject: str
    obligations: Sequence[Callable[..., Evidence]]
    describe: Callable[[Inputs], str]
    probe: str = ""  # "module:function" among the adapter's probes; none for the spec alone
    inputs: Sequence[Inputs] = ()
    bounds: str = ""
    suits_older: bool = False  # its contracts can be put to an SGLang that predates the spec

    def settle(self, observe: Observe) -> Results:
        if not self.probe:
            return {each.__name__: each() for each in self.obligations}
        rows = observe(self.probe, self.inputs)
        whole = [row for row in rows if is_whole(row)]
        return with_losses({each.__name__: each(whole) for each in self.obligations}, rows)


def is_whole(row: Row) -> bool:
    return row.seen.keys().isdisjoint(("broke", "lacks", "lost"))


def with_losses(results: Results, rows: Sequence[Row]) -> Results:
    """Where SGLang raised, hung or crashed, that counts against the first obligation. None holds on too few runs."""
    missing = sum(not is_whole(row) for row in rows)
    if not missing:
        return results
    loss = f"SGLang gave no result on {missing:,} of {len(rows):,} inputs"
    too_few = 2 * missing > len(rows) or any("lost" in row.seen for row in rows)
    results = {
        name: each._replace(bounds=f"{each.bounds}; {loss}", undecided=loss if too_few else each.undecided)
        for name, each in results.items()
    }
    name, first = next(iter(results.items()))
    broken = [found for row in rows for found in breakage(row)]
    return results | {name: first._replace(counterexamples=[*first.counterexamples, *broken])}


def enumerated(rows: Iterable[Row], judge: Callable[[Row], Iterable[Counterexample]]) -> Evidence:
    """`rows` are those that meet the obligation's assumptions. If there is none, it would hold vacuously."""
    rows = list(rows)
    found = [counterexample for row in rows for counterexample in judge(row)]
    runs = "1 run" if len(rows) == 1 else f"{len(rows):,} runs"
    return Evidence("enumerated", runs, found, "" if rows else "no input meets its assumptions")


def breakage(row: Row) -> list[Counterexample]:
    """Where SGLang's code raised, hung or crashed on this input."""
    if "broke" not in row.seen:
        return []
    field, *lines = row.seen["broke"]
    return [Counterexample(row.inputs | row.seen.get("cause", {}), field, tuple(lines))]


def differences(row: Row, expected: Inputs) -> list[Counterexample]:
    return [
        Counterexample(row.inputs, name, (f"{name}    spec: {value}    SGLang: {row.seen.get(name)}",), "spec")
        for name, value in expected.items()
        if row.seen.get(name) != value
    ]


def digest(behaviour: object) -> str:
    """Give it nothing whose order follows hashes."""
    return hashlib.sha256(repr(behaviour).encode()).hexdigest()[:16]


def list_values(inputs: Inputs) -> str:
    """Flags that are off are left out."""
    words = ((name.replace("_", " "), value) for name, value in inputs.items() if value is not False)
    return ", ".join(name if value is True else f"{name} {value}" for name, value in words)
