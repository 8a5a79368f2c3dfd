"""The events that only a whole server has: what clients sent and got, and the turns of the scheduler's loop."""

from __future__ import annotations

from dataclasses import dataclass

from radixspec.models.events import Event

from .activities import Stage


@dataclass
class Asked(Event):
    """The scheduler has read a request."""

    request: str
    answer: tuple[int, ...]  # what a run with no cache gives, up to its stop token or its limit
    stops: bool
    max_new_tokens: int
    granted: int | None  # the limit that the server set in its place. None: it refuses the request
    owner: tuple[str | None, ...]  # its extra key, salt and LoRA id
    ignore_eos: bool
    streams: bool  # it is a turn of a streaming session
    thinks: bool


@dataclass
class Cancel(Event):
    request: str


@dataclass
class Sent(Event):
    request: str
    tokens: tuple[int, ...]
    ending: str | None = None  # length, stop or abort
    reason: str = ""
    cached: int | None = None
    cached_by_tier: dict[str, int] | None = None


@dataclass
class Planning(Event):
    """The scheduler begins to choose its next batch."""


@dataclass
class Planned(Event):
    prefilled: list[str]
    decoded: list[str]
    acks_missed: int = 0  # of copies that had landed before


@dataclass
class Processing(Stage):
    """Of the oldest batch whose result has not been read."""

    requests: list[str]


@dataclass
class Paused(Event):
    retracts: bool


@dataclass
class Releasing(Event):
    """The request begins to give up its slots, because it ends or is retracted."""

    request: str


@dataclass
class Parked(Event):
    """A streaming session keeps what this request holds, under the name `holder`, for its next turn."""

    request: str
    holder: str


@dataclass
class Resumed(Event):
    request: str
    holder: str


@dataclass
class Received(Event):
    """A decode server has a request's KV: from the prefill server, or from where a retraction put it."""

    request: str
    shared: int  # what it did not ask for, since its own cache had it
    output: tuple[int, ...]  # the token that came with it


@dataclass
class SentKv(Event):
    request: str


@dataclass
class HeldBack(Event):
    """A chunk was computed before the decode server answered, and is not published yet."""

    request: str


@dataclass
class TransferFailed(Event):
    """A chunk was lost, or the other server gave the request up."""

    request: str


@dataclass
class ClocksApart(Event):
    """A deadline has passed on one rank alone."""


@dataclass
class Flushed(Event):
    """The answer to a flush."""

    succeeded: bool


@dataclass
class StorageSwitched(Event):
    """A backend was attached or detached."""


@dataclass
class Stalled(Event):
    """Nothing else runs, no copy is under way, and still this request gets no further."""

    request: str
    chunk: int | None
    keeps_running: bool = False  # forwards go on, and it does not end


@dataclass
class Leftover(Event):
    request: str
    place: str
