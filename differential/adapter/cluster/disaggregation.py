"""What passes between a prefill and a decode server, as events."""

from __future__ import annotations

import copy
from collections.abc import Callable
from functools import partial

from sglang.srt.managers.req import Req as TheirReq

from radixspec.differential.adapter.served.server import Served
from radixspec.differential.adapter.theirs import Params, Req
from radixspec.invariants import traffic
from radixspec.models.events import Event
from radixspec.models.state import DEVICE

from .transport import Link


def watch(served: Served, link: Link, tell_the_others: Callable[[Event], None]) -> None:
    clients, log, server = served.clients, served.log, served.server
    on_device = (lanes for (tier, _), lanes in served.rank.lanes.items() if tier == DEVICE)
    link.rows = {address: len(lanes.buffers[0]) for lanes in on_device for address in lanes.addresses}

    def name_of(room: int) -> str:
        return list(clients.requests)[room - 1]

    def note_a_failure(room: int) -> None:
        tell_the_others(log.note(traffic.TransferFailed(name_of(room))))

    def note_a_send(room: int) -> None:
        log.note(traffic.SentKv(name_of(room)))

    def take(call: Callable[..., list[Req]], is_new: bool, *args: Params, **kwargs: Params) -> list[Req]:
        requests = call(*args, **kwargs)
        for request in requests:
            output = tuple(request.output_ids[:1]) * is_new
            clients.announce(request.rid)
            clients.requests[request.rid].text += output
            log.note(traffic.Received(request.rid, link.room(request.bootstrap_room).prefix * is_new, output))
        return requests

    def hold_back(call: Callable[..., None], request: Req, *args: Params, **kwargs: Params) -> None:
        log.note(traffic.HeldBack(request.rid))
        call(request, *args, **kwargs)

    def offload(request: Req, *args: Params, **kwargs: Params) -> None:
        """From a GPU it is a copy. On the CPU it may be a view of the slot."""
        their_offload(request, *args, **kwargs)
        request.kv.retraction_backup = copy.deepcopy(request.kv.retraction_backup)

    their_offload, TheirReq.offload_kv_cache = TheirReq.offload_kv_cache, offload
    served.rank.cache.advance_unpublished_req = partial(hold_back, served.rank.cache.advance_unpublished_req)
    link.on_failure, link.on_send = note_a_failure, note_a_send
    if served.scheduling.role == "decode":
        arriving, resuming = server.disagg_decode_transfer_queue, server.disagg_decode_prealloc_queue
        served.rank.other_locks = lambda: {
            f"the restore of {it.req.rid}": it.hicache_restore_lock
            for it in arriving.queue.items()
            if it.hicache_restore_lock
        }
        if served.transfers:
            served.transfers.polls_loads = True
        arriving.move_transferred = partial(take, arriving.move_transferred, True)
        resuming.move_resumed = partial(take, resuming.move_resumed, False)
