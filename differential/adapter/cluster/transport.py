"""A transfer backend behind SGLang's own interface. It copies the registered bytes when the case says so."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from types import SimpleNamespace
from typing import NamedTuple

import numpy
from sglang.srt.disaggregation import decode, prefill
from sglang.srt.disaggregation.base import conn
from sglang.srt.disaggregation.base.conn import KVPoll

from radixspec.differential.adapter.hardware import accesses, streams
from radixspec.differential.adapter.theirs import Params, Result
from radixspec.models.state import DEVICE


class Destination(NamedTuple):
    """The decode server has room."""

    room: int
    prefix: int


class Chunk(NamedTuple):
    room: int
    offset: int  # in pages
    items: list[list[bytes]]  # by region
    is_last: bool


class Failure(NamedTuple):
    room: int


class Region(NamedTuple):
    """One registered buffer, and the items of it that a transfer names."""

    address: int
    size: int
    item: int
    indices: list[int]

    def places(self) -> Iterator[int]:
        for index in self.indices:
            if not 0 <= index < self.size // self.item:
                raise IndexError(f"a transfer names item {index} of a buffer that has {self.size // self.item}")
            yield self.address + index * self.item


@dataclass
class Room:
    """One request's transfer, as one side knows it."""

    status: int = KVPoll.Bootstrapping
    prefix: int = 0
    regions: list[Region] = field(default_factory=list)
    stream: streams.Stream = field(default_factory=streams.Stream)


def _numbers(indices: Params) -> list[int]:
    if isinstance(indices, list):
        return [number for part in indices for number in _numbers(part)]
    return [] if indices is None else numpy.asarray(indices).reshape(-1).tolist()


class Link:
    """This rank's end. It is joined to the rank of the same number on the other server."""

    def __init__(self) -> None:
        self.rooms: dict[int, Room] = {}
        self.inbox: list[object] = []
        self.outbox: list[object] = []
        self.fails_after: int | None = None
        self.rows: dict[int, int] = {}  # by the address of a lane: how many rows it has
        self.on_failure: Callable[[int], None] = lambda room: None
        self.on_send: Callable[[int], None] = lambda room: None

    def install(self) -> None:
        """For the life of the process."""
        kinds = {"KVARGS": conn.KVArgs, "MANAGER": partial(Manager, self), "SENDER": Sender, "RECEIVER": Receiver}
        for module in (prefill, decode):
            module.get_kv_class = lambda backend, kind: kinds[kind.name]

    def room(self, number: int) -> Room:
        return self.rooms.setdefault(number, Room())

    def has_work(self) -> bool:
        return bool(self.inbox or any(room.stream.queue for room in self.rooms.values()))

    def move(self) -> None:
        parcels, self.inbox = self.inbox, []
        for parcel in parcels:
            self._take(parcel)
        for room in self.rooms.values():
            streams.land(room.stream.record_event())

    def _take(self, parcel: Params) -> None:
        room = self.room(parcel.room)
        if room.status in (KVPoll.Failed, KVPoll.Success):
            return
        if isinstance(parcel, Destination):
            room.status, room.prefix = KVPoll.WaitingForInput, parcel.prefix
        elif isinstance(parcel, Failure):
            room.status = KVPoll.Failed
            self.on_failure(parcel.room)
        else:
            for number, (region, items) in enumerate(zip(room.regions, parcel.items, strict=False)):
                first = parcel.offset * (number < self.paged)
                for place, item in zip(list(region.places())[first:], items, strict=False):
                    ctypes.memmove(place, item, min(len(item), region.item))
            room.status = KVPoll.Success if parcel.is_last else KVPoll.Transferring

    def regions(self, pages: Params, states: Params = None, slot: int | None = None) -> list[Region]:
        """With a `slot` of metadata, those of the last chunk."""
        own = self.arguments
        kinds = [(own.kv_data_ptrs, own.kv_data_lens, own.kv_item_lens, pages)]
        if slot is not None:
            kinds += zip(own.state_data_ptrs, own.state_data_lens, own.state_item_lens, states or (), strict=False)
            kinds.append((own.aux_data_ptrs, own.aux_data_lens, own.aux_item_lens, slot))
        return [
            Region(address, size, item, _numbers(indices))
            for *buffers, indices in kinds
            for address, size, item in zip(*buffers, strict=True)
        ]

    def register(self, arguments: Params) -> None:
        self.arguments, self.paged = arguments, len(arguments.kv_data_ptrs)

    def launch(self, room: Room, regions: list[Region], writes: bool, work: Callable[[], None]) -> None:
        """A transfer is ordered only after what the CPU knows to be done, and after an event that it is given."""
        touches = []
        for region in (it for it in regions if it.address in self.rows):
            page = self.rows[region.address] * region.item // region.size
            rows = [index * page + row for index in region.indices for row in range(page)]
            touches.append(accesses.Touch(region.address, DEVICE, rows, writes))
        with streams.StreamContext(room.stream):
            accesses.launch("a transfer between servers", touches, work)

    def poll(self, number: int) -> int:
        room = self.room(number)
        if room.status in (KVPoll.Failed, KVPoll.Success):
            room.stream.synchronize()
        return room.status

    def fail(self, number: int) -> None:
        """Nothing of it is read or written afterwards."""
        if self.room(number).status not in (KVPoll.Failed, KVPoll.Success):
            self.room(number).status = KVPoll.Failed
            self.outbox.append(Failure(number))
        self.poll(number)

    def send(self, number: int, offset: int, regions: list[Region], is_last: bool) -> None:
        room = self.room(number)
        if room.status == KVPoll.Failed:
            return
        if self.fails_after == 0:
            self.fails_after, room.status = None, KVPoll.Failed
            self.outbox.append(Failure(number))
            return self.on_failure(number)
        self.fails_after = self.fails_after and self.fails_after - 1
        items = [[ctypes.string_at(place, it.item) for place in it.places()] for it in regions]
        self.outbox.append(Chunk(number, offset, items, is_last))
        room.status = KVPoll.Success if is_last else KVPoll.Transferring


class Manager(conn.BaseKVManager):  # type: ignore[misc]
    deferred_bootstrap = None

    def __init__(self, link: Link, arguments: Params, *_: Params) -> None:
        self.link, self.kv_args, self.transfer_infos = link, arguments, dict[int, object]()
        self.prefill_info_table = SimpleNamespace(get=lambda address: SimpleNamespace(dp_size=1))
        link.register(arguments)

    def register_to_bootstrap(self) -> None:
        pass


class _End:
    def __init__(self, mgr: Manager, bootstrap_addr: str, bootstrap_room: int, **_: Params) -> None:
        self.kv_mgr, self.link, self.bootstrap_room = mgr, mgr.link, bootstrap_room
        self.room = self.link.room(bootstrap_room)

    def poll(self) -> int:
        return self.link.poll(self.bootstrap_room)

    def abort(self) -> None:
        self.link.fail(self.bootstrap_room)

    def clear(self) -> None:
        """After another rank's failure SGLang ends a transfer that is sound on this one."""
        self.abort()

    def failure_exception(self) -> None:
        self.clear()
        raise ConnectionError("the transfer failed")


class Sender(_End, conn.BaseKVSender):  # type: ignore[misc]
    _next_send_wait_event: streams.Event | None = None

    def init(self, num_kv_indices: int, aux_index: int | None = None) -> None:
        self.pages, self.sent, self.slot = num_kv_indices, 0, aux_index

    def pop_decode_prefix_len(self) -> int:
        return self.room.prefix

    def send(self, kv_indices: Params, state_indices: Params = None, **_: Params) -> None:
        offset, self.sent = self.sent, self.sent + len(kv_indices)
        is_last, event, self._next_send_wait_event = self.sent == self.pages, self._next_send_wait_event, None
        if self.room.status == KVPoll.Failed:
            return
        if event:
            self.room.stream.wait_event(event)
        regions = self.link.regions(kv_indices, state_indices, self.slot if is_last else None)
        self.link.on_send(self.bootstrap_room)
        self.link.launch(
            self.room, regions, False, partial(self.link.send, self.bootstrap_room, offset, regions, is_last)
        )

    def get_transfer_metric(self) -> Result:
        return conn.KVTransferMetric()


class Receiver(_End, conn.BaseKVReceiver):  # type: ignore[misc]
    conclude_state, require_staging, abort_notified = None, False, False

    def init(self, prefill_dp_rank: int) -> None:
        self.room.status = self.room.status and KVPoll.WaitingForInput

    def send_metadata(
        self, kv_indices: Params, aux_index: int, state_indices: Params = None, decode_prefix_len: int | None = None
    ) -> None:
        if self.room.status == KVPoll.Failed:
            return
        self.room.prefix, self.room.regions = (
            decode_prefix_len or 0,
            self.link.regions(kv_indices, state_indices, aux_index),
        )
        # From now on the other server may write at any time.
        self.link.launch(self.room, self.room.regions, True, lambda: None)
        self.link.outbox.append(Destination(self.bootstrap_room, self.room.prefix))
