"""What the lockstep runner needs of a driver."""

from collections.abc import Iterator
from typing import NamedTuple, Protocol

from radixspec.differential.formats.config import Config
from radixspec.differential.formats.operations import Op
from radixspec.invariants.observation import Look
from radixspec.models.events import Event
from radixspec.models.serving.requests import Serving


class Member(NamedTuple):
    """What the judges are told of one rank."""

    config: Config
    serving: Serving
    name: str = ""  # if it is one of several processes
    leader: int = 0  # the number of its server's first rank


class Deployment(Protocol):
    """One core's ranks."""

    members: list[Member]

    def take(self, op: Op, look: bool = True) -> Iterator[Look]:
        """The operation's steps, each as soon as it is done. Without `look`, a driver may leave them to the next."""

    def take_activity(self) -> bool:
        """Whether anything has happened since the last call."""

    def take_unseen(self) -> dict[int, list[Event]]:
        """By rank: the events of the step that an exception has cut short."""
