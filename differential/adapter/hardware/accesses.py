"""Who reads and writes which rows of a buffer, and on which stream. Two that conflict must be ordered."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import NamedTuple

from radixspec.invariants.observation import Access, Race

from .streams import COMPUTE, Device, Stream, current_stream


class Touch(NamedTuple):
    buffer: Hashable
    tier: str
    rows: Iterable[int]
    writes: bool


class _Open(NamedTuple):
    access: Access
    rows: frozenset[int]
    stream: Stream
    position: int


_open: dict[Hashable, list[_Open]] = {}  # by buffer: the accesses that the CPU does not know to be done
_races: list[tuple[Hashable, Race]] = []


def launch(actor: str, touches: Iterable[Touch], work: Callable[[], None] = lambda: None) -> None:
    """One kernel, on the current stream."""
    if Device.running:  # a stand-in, in the place of a kernel that was queued already
        return work()
    stream = current_stream()
    for buffer, tier, rows, writes in touches:
        own = _Open(Access(actor, writes), frozenset(rows), stream, stream.submitted + 1)
        others = _open[buffer] = [it for it in _open.get(buffer, ()) if it.position > it.stream.awaited]
        for other in others:
            is_free = (writes or other.access.writes) and not stream.comes_after(other.stream, other.position)
            if is_free and (both := own.rows & other.rows):
                _races.append((buffer, Race(other.access, own.access, tier, min(both))))
        others.append(own)
    stream.submit(work)


def take_races(components: Mapping[Hashable, str]) -> list[Race]:
    """`components` are by buffer."""
    races = list(dict.fromkeys(race._replace(component=components.get(buffer)) for buffer, race in _races))
    _races.clear()
    return races


def forget() -> None:
    """A new case's buffers may have the addresses of the last one's."""
    _open.clear()
    _races.clear()
    COMPUTE.follows.clear()
