"""What an obligation is, and what settling one yields."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from radixspec.invariants.violation import Kind

Inputs = dict[str, Any]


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
    seen: dict[str, Any]


class Counterexample(NamedTuple):
    inputs: Inputs
    field: str  # what differed or broke, without any value that varies between counterexamples
    details: tuple[str, ...] = ()
    kind: Kind = "contract"
    code: str = ""  # where z3 chose it from many: a digest of what the lifted code computes


class Evidence(NamedTuple):
    method: str
    bounds: str
    counterexamples: Sequence[Counterexample] = ()
    undecided: str = ""  # why it is neither proved nor refuted


@dataclass(frozen=True, eq=False)
class Study:
    """Obligations about one subject. Each is a function that is named after its claim, and takes the probe's rows."""

    subject: str
    obligations: Sequence[Callable[[Sequence[Row]], Evidence]]
    describe: Callable[[Inputs], str]
    probe: str | None = None  # "module:function" among the adapter's probes; None: the spec alone
    inputs: Sequence[Inputs] = ()
    bounds: str = ""
    suits_older: bool = False  # its contracts can be put to an SGLang that predates the spec


def enumerated(rows: Iterable[Row], judge: Callable[[Row], Iterable[Counterexample]]) -> Evidence:
    """`rows` are those that meet the obligation's assumptions. If there is none, it would hold vacuously."""
    rows = list(rows)
    found = [counterexample for row in rows for counterexample in judge(row)]
    return Evidence(
        "enumerated",
        f"{len(rows):,} run{'s' * (len(rows) != 1)}",
        found,
        "" if rows else "no input meets its assumptions",
    )


def breakage(row: Row) -> list[Counterexample]:
    """Where SGLang's code raised, hung or crashed on this input."""
    if "broke" not in row.seen:
        return []
    field, *lines = row.seen["broke"]
    inputs = {name: value for name, value in row.inputs.items() if name not in ("variables", "unliftable")}
    return [Counterexample(inputs, field, tuple(lines))]


def differences(row: Row, expected: dict[str, Any]) -> list[Counterexample]:
    return [
        Counterexample(row.inputs, name, (f"{name}    spec: {value}    SGLang: {row.seen.get(name)}",), "spec")
        for name, value in expected.items()
        if row.seen.get(name) != value
    ]


def list_values(inputs: Inputs) -> str:
    """Flags that are off are left out."""
    words = ((name.replace("_", " "), value) for name, value in inputs.items() if value is not False)
    return ", ".join(name if value is True else f"{name} {value}" for name, value in words)
