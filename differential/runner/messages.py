"""What the command line and a target's server say to each other."""

import sys
from typing import Any

import msgspec

from radixspec.differential.compare.outcome import Outcome
from radixspec.differential.formats.case import Case
from radixspec.differential.formats.config import DRIVERS
from radixspec.differential.formats.known import KnownFile
from radixspec.invariants.violation import Kind

from .trees import Tree


class Place(msgspec.Struct, frozen=True):
    file: str  # below the package
    line: int
    function: str
    is_changed: bool  # otherwise it is only a weak hint
    is_confirmed: bool = False  # the failure goes when base's version of the function is put back


class Crate(msgspec.Struct):
    folder: str
    maturin: str


class Backend(msgspec.Struct):
    """A storage backend of the user's."""

    name: str  # one of SGLang's, or MODULE:CLASS
    config: dict[str, object]


class Setup(msgspec.Struct):
    sglang: str | None  # a folder that holds the package; None: the installed one
    cores: tuple[str, ...]
    device: str
    tiers: tuple[str, ...]
    jobs: int
    known: KnownFile
    python: str = sys.executable
    override: str | None = None  # the user's additions to the adapter
    crate: Crate | None = None
    traced: tuple[str, ...] = ()  # files below the package
    commit: str | None = None  # that the folder was exported from
    hash_seed: int = 0
    drivers: tuple[str, ...] = DRIVERS
    names: dict[str, str] = {}  # the checkout's renames
    rules: str | None = None  # its own rules of the spec
    tells_all_points: bool = False  # of each case, and not only those that its worker has not told
    backend: Backend | None = None

    @property
    def torch_device(self) -> str:
        return "cpu" if self.device == "cpu" else "cuda"


class Ready(msgspec.Struct, tag=True):
    tree: Tree
    torch: str
    hardware: str
    kinds: list[Kind]  # of finding that it can have: parity needs two cores, and spec an SGLang that the spec describes
    rust_binary: str | None
    core_methods: list[str]
    unset_options: list[str]
    cache_flags: list[str]  # of its launch arguments
    new_choices: dict[str, list[str]]  # by flag: the values that the spec does not know


class Refused(msgspec.Struct, tag=True):
    reason: str
    see_log: bool = False


class Run(msgspec.Struct, tag=True):
    case: Case
    explain: bool = False
    record: bool = False  # each step's behaviour, and every point that the case reaches
    spacing: int = 1  # the state is read after every so many operations
    layout: int = 0  # if set, it runs in a new worker, whose heap is shuffled with this seed
    cores: tuple[str, ...] = ()  # if not all the target's


class Trial(msgspec.Struct, tag=True):
    """Plant a mutant in a process of its own, and run cases until one fails."""

    file: str
    index: int
    cases: list[tuple[int, int]]  # each by its number in the gate's order, with the digest of its unmutated run
    accepted: set[int]  # those in a snapshot, where any change fails
    gate_size: int  # later cases only show whether behaviour changed
    patience: int  # how many cases may show no change before the rest are spared
    seed: int
    forked: bool = False


class Shrink(msgspec.Struct, tag=True):
    case: Case
    signature: str
    cores: tuple[str, ...]
    fatal: bool = False  # the failure kills its process, so each attempt needs one of its own


class Blame(msgspec.Struct, tag=True):
    """Find the line that is likeliest to cause a failure."""

    case: Case
    signature: str
    cores: tuple[str, ...]
    step: int  # in which things first went wrong
    changed: dict[str, list[int]]  # by file: the statements that differ from base's
    base: str | None = None  # the folder of its package


class Invoke(msgspec.Struct, tag=True):
    """Call a function of the adapter with JSON arguments, for work that is not a case."""

    function: str  # "module:name", below radixspec.differential.adapter
    arguments: dict[str, object] = {}


class Ran(msgspec.Struct, tag=True):
    outcome: Outcome


class Shrunk(msgspec.Struct, tag=True):
    case: Case


class Blamed(msgspec.Struct, tag=True):
    place: Place | None = None
    step: int = 0  # in which that line last ran, up to the one that was given


class Returned(msgspec.Struct, tag=True):
    value: Any  # what a probe saw of SGLang


class Tried(msgspec.Struct, tag=True):
    failed_in: int | None  # the first case that failed
    changed_in: int | None  # the first whose behaviour was not the unmutated one
    check: str = ""
    cases: int = 0


Task = Run | Shrink | Blame | Invoke | Trial
Reply = Ran | Shrunk | Blamed | Returned | Tried | Refused


class Order(msgspec.Struct):
    number: int
    task: Task
    can_wait: bool = False  # it runs only on a worker that would be idle


class Answer(msgspec.Struct):
    number: int
    reply: Reply
