"""What the command line and a target's server say to each other."""

from typing import Any

import msgspec

from .case import Case
from .known import Known
from .outcome import Outcome


class Setup(msgspec.Struct):
    sglang: str | None  # a folder that holds the package; None: the installed one
    cores: tuple[str, ...]
    device: str
    tiers: tuple[str, ...]
    jobs: int
    known: list[Known]


class Ready(msgspec.Struct, tag=True):
    version: str
    location: str
    torch: str
    hardware: str


class Refused(msgspec.Struct, tag=True):
    reason: str


class Run(msgspec.Struct, tag=True):
    case: Case
    explain: bool = False


class Shrink(msgspec.Struct, tag=True):
    case: Case
    signature: str
    cores: tuple[str, ...]
    fatal: bool = False  # the failure kills its process, so each attempt needs one of its own


class Invoke(msgspec.Struct, tag=True):
    """Call a function of the adapter with JSON arguments, for work that is not a case."""

    function: str  # "module:name", below radixspec.differential.adapter
    arguments: dict[str, Any] = {}


class Ran(msgspec.Struct, tag=True):
    outcome: Outcome


class Shrunk(msgspec.Struct, tag=True):
    case: Case


class Returned(msgspec.Struct, tag=True):
    value: Any


Task = Run | Shrink | Invoke
Reply = Ran | Shrunk | Returned | Refused


class Order(msgspec.Struct):
    number: int
    task: Task


class Answer(msgspec.Struct):
    number: int
    reply: Reply
