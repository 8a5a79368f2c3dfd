"""Finds what still names a request that has ended, by walking a scheduler's objects."""

from __future__ import annotations

import queue
from collections import deque
from collections.abc import Collection, Iterator
from functools import cache

from sglang.srt.managers.req import Req
from sglang.srt.managers.schedule_batch import ScheduleBatch

from radixspec.differential.adapter.theirs import Result, Server
from radixspec.invariants.traffic import Leftover

_CONTAINERS = (dict, list, set, frozenset, tuple, deque)
_SETTINGS_AND_LAYERS = tuple(f"sglang.srt.{it}" for it in ("configs", "server_args", "runtime_context", "layers"))


def leftovers(server: Server, ended: Collection[str]) -> list[Leftover]:
    found: dict[str, Leftover] = {}
    seen, waiting = {id(server)}, deque([(server, "", False)])
    while waiting:
        owner, place, is_in_a_table = waiting.popleft()
        name = owner if isinstance(owner, str) else owner.rid if isinstance(owner, Req) else None
        if name is not None and name in ended and is_in_a_table:
            found.setdefault(place, Leftover(name, place))
        for item, attribute in _parts(owner) if name is None else ():
            if item in ended if isinstance(item, str) else _can_hold(item.__class__) and id(item) not in seen:
                seen.add(id(item))
                own_place = f"{type(owner).__name__}.{attribute}" if attribute and not is_in_a_table else place
                waiting.append((item, own_place, is_in_a_table or not attribute))
    return [found[place] for place in sorted(found)]


@cache
def _can_hold(kind: type) -> bool:
    is_theirs = kind.__module__.startswith("sglang.") and not kind.__module__.startswith(_SETTINGS_AND_LAYERS)
    return is_theirs or issubclass(kind, (*_CONTAINERS, queue.Queue))


@cache
def _is_a_collection(kind: type) -> bool:
    """The abstract class would ask all its subclasses, again in each rank's process."""
    return {"__len__", "__iter__", "__contains__"} <= {name for each in kind.__mro__ for name in vars(each)}


@cache
def _slots(kind: type) -> list[str]:
    return [name for each in kind.__mro__ for name in getattr(each, "__slots__", ())]


def _parts(owner: Result) -> Iterator[tuple[Result, str]]:
    """A batch is kept so that its tensors outlive their forward, and a bounded deque is a log. Neither grows."""
    is_kept = any(isinstance(it, ScheduleBatch) for it in (owner if isinstance(owner, list | tuple) else [owner]))
    if is_kept or (isinstance(owner, deque) and owner.maxlen):
        return
    if isinstance(owner, queue.Queue):
        owner = owner.queue
    elif not isinstance(owner, _CONTAINERS) and _is_a_collection(owner.__class__):
        owner = list(owner)  # one of SGLang's own may drop its items lazily
    if isinstance(owner, _CONTAINERS):
        yield from ((item, "") for item in (*owner, *(owner.values() if isinstance(owner, dict) else ())))
    if type(owner).__module__.startswith("sglang."):
        fields = getattr(owner, "__dict__", {}) | {name: getattr(owner, name, None) for name in _slots(owner.__class__)}
        yield from ((item, name) for name, item in fields.items())
