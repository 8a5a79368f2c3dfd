"""A command's result as data, with the names that the JSON has. It is worded elsewhere."""

from typing import Literal, get_args

from msgspec import Struct

from radixspec.differential.runner.messages import Place
from radixspec.differential.runner.trees import Tree
from radixspec.invariants.violation import Kind
from radixspec.options import WHOLE, Shard

from .work import Work

EXIT_STATUS = {"pass": 0, "fail": 1, "error": 2}
SHARD_REPORT = "shard.report"
FORMAT: Literal[2] = 2


class Finding(Struct, kw_only=True, eq=False):
    """What a case or a proof's counterexample showed."""

    kind: Kind
    check: str  # or the obligation
    field: str
    summary: str
    details: tuple[str, ...] = ()
    story: str = ""
    known: bool = False
    id: str | None = None  # of the known or accepted finding
    case: str | None = None  # its file
    rerun: str = ""  # the command that runs it again
    ops: int = 0
    core: str = ""
    cause: Place | None = None  # the likeliest
    first_wrong_op: int | None = None  # counted from 1
    cases: int = 1  # how many showed it
    generated: bool = True  # False: only a saved case did
    repeats: Literal["always", "sometimes", "unknown"] = "always"
    shrink_seconds: float = 0.0
    inputs: dict[str, object] = {}  # of the first counterexample
    obligations: tuple[str, ...] = ()  # those that fail together
    refutes: list["Finding"] = []  # failed proofs that this finding's case confirms


class Settled(Struct):
    name: str
    status: str  # proved, checked, known, failed or undecided
    method: str
    bounds: str


class Report(Work, kw_only=True):
    format: Literal[2] = FORMAT
    command: str = ""
    trees: dict[str, Tree] = {}  # that were imported: head and base, or for `bisect` each release
    torch: str | None = None
    rust_binary: str | None = None
    environment: list[str] = []  # the names of the SGLANG_ variables that were inherited
    cores: tuple[str, ...] = ()
    tiers: tuple[str, ...] = ()
    drivers: tuple[str, ...] = ()
    device: str = "cpu"
    seed: int | None = None
    shard: Shard = WHOLE
    run: dict[str, str] = {}  # what the shards of one run, or a campaign and its resumption, have in common
    digests: dict[str, str] = {}  # of the folders that the run read, by path
    seconds: float = 0.0
    findings: list[Finding] = []
    obligations: list[Settled] = []
    stale_known_findings: list[str] = []
    passed_over: dict[str, int] = {}  # saved files that were not run, by the reason
    unexercised: dict[str, list[str]] = {}
    unexecuted_lines: dict[str, list[int]] | None = None  # changed lines, by file
    unwatched_files: list[str] = []  # changed, and not Python
    not_emulated: list[str] = []  # why some of the gate's emulated cases could not run
    new_choices: dict[str, list[str]] = {}  # by flag: the target's values that the spec does not know
    notes: list[str] = []
    errors: list[str] = []
    interrupted: bool = False
    broke_down: bool = False
    # What only one command has: its fields in the JSON, its paragraphs in the text, and its failures without a case.
    extra: dict[str, object] = {}
    sections: list[str] = []
    other_failures: int = 0

    def add_error(self, error: str) -> None:
        if error not in self.errors:
            self.errors.append(error)

    @property
    def new(self) -> list[Finding]:
        """Contracts come first."""
        return sorted((it for it in self.findings if not it.known), key=lambda it: get_args(Kind).index(it.kind))

    @property
    def failures(self) -> int:
        return len(self.new) + self.other_failures

    @property
    def verdict(self) -> str:
        if self.failures and not self.broke_down:
            return "fail"
        return "error" if self.errors else "pass"
