"""What the conductor and a rank's process say to each other."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from radixspec.differential.adapter.interface import Member
from radixspec.differential.adapter.served.script import Standing
from radixspec.differential.formats.operations import Op
from radixspec.differential.runner.tracing import Traces
from radixspec.invariants.observation import Look
from radixspec.models.events import Event

Channel = tuple[str, int, int, int]  # a group, the sender, the receiver and a tag


class Collective(NamedTuple):
    group: str
    members: tuple[int, ...]
    what: str  # every member must say the same


class Posted(NamedTuple):
    """One end of a message between two ranks."""

    channel: Channel
    is_send: bool
    number: int  # on that channel, from 0
    what: str


class Blocked(NamedTuple):
    task: str
    on: Collective | Posted | None  # None: on another thread of its own process
    place: str  # in SGLang
    is_idle: bool  # its ordinary wait for work


class Chore(NamedTuple):
    """A method of the station, which every rank calls at the same point of its loop."""

    method: str
    arguments: tuple[object, ...] = ()


Mail = list[Op | Chore]  # of one round


@dataclass
class Command:
    """The first three are what happened elsewhere since the last one."""

    mail: list[Mail] = field(default_factory=list)
    parcels: list[object] = field(default_factory=list)
    news: list[Event] | None = None  # not None: the store may have changed
    resume: list[str] = field(default_factory=list)  # tasks
    chore: Chore | None = None


@dataclass
class Reply:
    looks: list[Look]
    blocked: list[Blocked]  # every task that is
    posted: list[Posted]
    parcels: list[object]
    news: list[Event] | None
    was_active: bool
    traces: Traces
    methods: set[str]  # of the core, that it has called
    member: Member | None = None
    standing: Standing | None = None
    has_work: bool = False  # that time would do
    nodes: int = 0
    aborted: list[str] = field(default_factory=list)
    holders: list[str] = field(default_factory=list)  # the requests that have slots
    error: Exception | None = None
    unseen: list[Event] = field(default_factory=list)
