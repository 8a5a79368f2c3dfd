"""What the real scheduler does around the cache, as events. Each tap passes its call on unchanged."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import ClassVar
from unittest.mock import patch

from sglang.srt.managers.req import Req as TheirReq
from sglang.srt.managers.schedule_batch import ScheduleBatch
from sglang.srt.managers.scheduler_components.prefill_admission import PrefillAdder

from radixspec.differential.adapter import release
from radixspec.differential.adapter.binding import renames
from radixspec.differential.adapter.hardware import accesses, streams
from radixspec.differential.adapter.rank import Rank
from radixspec.differential.adapter.record import snapshot
from radixspec.differential.adapter.record.waiting import Waiting
from radixspec.differential.adapter.theirs import Adder, Batch, Params, Req, Result, Server
from radixspec.differential.adapter.transfers import Transfers
from radixspec.invariants import activities as on
from radixspec.invariants import traffic
from radixspec.models import events
from radixspec.models.serving.scheduling import Scheduling
from radixspec.models.state import ROOT

from .clients import Clients

Call = Callable[..., Result]
# The scheduler makes these objects as it goes, so their classes are tapped.
_OF_CLASSES = {
    TheirReq: {"__init__": "made", "reset_for_retract": "retracted"},
    PrefillAdder: {"add_one_req": "admission", "add_chunked_req": "next_chunk"},
    ScheduleBatch: {"check_decode_mem": "decode_room", "prepare_for_decode": "decode"},
}


@contextmanager
def installed() -> Iterator[None]:
    def tapped(call: Call, tap: str) -> Call:
        return lambda *args, **kwargs: (
            getattr(Taps.active, tap)(call, *args, **kwargs) if Taps.active else call(*args, **kwargs)
        )

    with ExitStack() as undo:
        for owner, methods in _OF_CLASSES.items():
            for method, tap in methods.items():
                undo.enter_context(
                    patch.object(owner, renames.current(owner, method), tapped(getattr(owner, method), tap))
                )
        yield


class Taps:
    active: ClassVar[Taps | None] = None  # of the core whose turn it is. None while a scheduler starts

    def __init__(
        self, server: Server, rank: Rank, clients: Clients, scheduling: Scheduling, look: Callable[[str], None]
    ) -> None:
        """`look` is called wherever the scheduler's state is whole, with the name of what it has just done."""
        self.rank, self.cache, self.log, self.clients, self.look = rank, rank.cache, rank.log, clients, look
        self.scheduling, self.waiting = scheduling, Waiting(rank.stack, rank.log)
        self.waiting.before_lookup = lambda request: clients.announce(request.rid)
        self.turns: dict[str, str] = {}  # by streaming session: the request that runs on its slot
        self.results_read = 0
        self.refused: list[str] = []
        self.check_hicache_events = self.cache.check_hicache_events
        taps: list[tuple[object, str, Call]] = [
            (server, f"get_next{f'_disagg_{scheduling.role}' * bool(scheduling.role)}_batch_to_run", self.planning),
            (server, "get_new_batch_prefill", self.before_admission),
            (server, "run_batch", self.batch),
            (server, "process_batch_result", self.result),
            (self.cache, "checkpoint", self.checkpoint),
            (self.cache, "claim_kv_row", self.claim),
        ]
        if rank.config.sessions:
            taps.append((self.cache, "release_radix_session", self.close))
        if rank.config.write_policy:
            taps.append((self.cache, "check_hicache_events", self.poll))
        if rank.config.buffer_only:
            taps.append((self.cache.buffer_pipeline, "prepare_staged_prefetch", self.staging))
        self.cache.take_events = list  # the checks hear them, in place of a router
        for owner, name, tap in taps:
            setattr(owner, name, partial(tap, getattr(owner, name)))

    def holders(self) -> dict[str, snapshot.Holder]:
        """A request that its client has seen end holds nothing, so what it still has is a leak."""
        requests = self.clients.requests
        live = {name: it.theirs for name, it in requests.items() if it.is_announced and not it.ending and it.theirs}
        holders = {name: snapshot.Holder(request.kv, request.lock) for name, request in live.items()}
        for session, slot in release.session_slots(self.cache).items():
            holders = {name: holder for name, holder in holders.items() if holder.kv is not slot.kv}
            holders[self.turns.get(session, f"session {session}")] = snapshot.Holder(slot.kv, slot.lock)
        return holders

    def after_inputs(self) -> None:
        self.clients.announce_all()
        self.look("arrive")

    def made(self, call: Call, request: Req, *args: Params, **kwargs: Params) -> None:
        self.clients.announce_all()
        call(request, *args, **kwargs)
        self.clients.requests[request.rid].theirs = request
        self.waiting.watch(request, looks_up=self.scheduling.role != "decode")

    def planning(self, call: Call, *args: Params, **kwargs: Params) -> Result:
        self.after_inputs()
        transfers = self.rank.transfers if isinstance(self.rank.transfers, Transfers) else None
        landed = transfers.landed_acks() if transfers else []
        plan = call(*args, **kwargs)
        batch = plan.batch_to_run
        names = [request.rid for request in batch.reqs] if batch else []
        decoded = (
            names
            if batch and batch.forward_mode.is_decode()
            else [it.rid for it in (batch and batch.decoding_reqs) or ()]
        )
        missed = transfers.count_untaken(landed) if transfers else 0
        self.log.note(traffic.Planned([name for name in names if name not in decoded], decoded, missed))
        if not batch:
            self.look("batch")
        return plan

    def before_admission(self, call: Call, *args: Params, **kwargs: Params) -> Result:
        self.look("chunk")
        self.log.note(traffic.Planning())
        return call(*args, **kwargs)

    def batch(self, call: Call, *args: Params, **kwargs: Params) -> Result:
        result = call(*args, **kwargs)
        self.look("batch")
        return result

    def result(self, call: Call, batch: Batch, *args: Params, **kwargs: Params) -> None:
        if not self.scheduling.overlaps:
            streams.current_stream().record_event().synchronize()  # reading a GPU tensor waits for its stream
        with self.log.span(traffic.Processing([request.rid for request in batch.reqs])):
            call(batch, *args, **kwargs)
        with streams.StreamContext(streams.Stream(eager=True)):
            accesses.launch("the scheduler", [accesses.Touch(self.clients, "output", [self.results_read], False)])
        self.results_read += 1
        self.look("finish")

    def poll(self, call: Call, *args: Params, **kwargs: Params) -> None:
        assert self.rank.transfers is not None
        self.look("abort")
        with self.log.span(on.Poll()) as poll:
            poll.acks_missed = self.rank.transfers.poll(partial(call, *args, **kwargs))
        self.look("poll")

    def admission(self, call: Call, adder: Adder, request: Req, *args: Params, **kwargs: Params) -> Result:
        self.clients.announce(request.rid)
        session = request.session.session_id if request.session and request.session.streaming else None
        if session in release.session_slots(self.cache):
            self.log.note(traffic.Resumed(request.rid, f"session {session}"))
        with self.log.span(on.Admission(request.rid)) as admission:
            verdict = call(adder, request, *args, **kwargs)
            admission.admitted, admission.hit = request in adder.can_run_list, request.prefix_len
            admission.storage_branch = request.swa_branching_seqlen if self.rank.config.buffer_only else None
        if not admission.admitted:
            admission.fills_the_batch = verdict.name == "NO_TOKEN"
            self.refused.append(request.rid)
        elif session:
            self.turns[session] = request.rid
        return verdict

    def staging(self, call: Call, request: Req, *args: Params, **kwargs: Params) -> Result:
        if not (is_ready := call(request, *args, **kwargs)):
            self.log.note(on.Admission(request.rid, hit=request.prefix_len, fetches_again=True))
        return is_ready

    def next_chunk(self, call: Call, adder: Adder, request: Req, *args: Params, **kwargs: Params) -> Result:
        share = adder.rem_chunk_tokens if self.scheduling.mixes else None
        self.log.note(on.NextChunk(request.rid, release.room_for_a_chunk(adder), share))
        return call(adder, request, *args, **kwargs)

    def decode_room(
        self, call: Call, batch: Batch, selected_indices: list[int] | None = None, *args: Params, **kwargs: Params
    ) -> bool:
        chosen = batch.reqs if selected_indices is None else [batch.reqs[index] for index in selected_indices]
        with self.log.span(on.DecodeRoom([request.rid for request in chosen])) as room:
            room.fits = bool(call(batch, selected_indices, *args, **kwargs))
            # How much is set aside for drafts is not stated.
            room.free = {} if self.scheduling.drafts else snapshot.free_tokens(self.rank.stack)
        return room.fits

    def decode(self, call: Call, batch: Batch, *args: Params, **kwargs: Params) -> Result:
        self.log.note(on.Decode([request.rid for request in batch.reqs], False))
        return call(batch, *args, **kwargs)

    def retracted(self, call: Call, request: Req, *args: Params, **kwargs: Params) -> None:
        self.clients.announce_all()
        own = self.clients.requests[request.rid]
        # A token that is still on its way is dropped. A decode server holds the first one back, and keeps it.
        del own.text[len(own.turn.prompt) + max(len(own.received), self.scheduling.role == "decode") :]
        self.log.note(on.Retract(request.rid, len(own.text)))
        call(request, *args, **kwargs)

    def checkpoint(self, call: Call, request: Req, *args: Params, **kwargs: Params) -> Result:
        own, is_finished = self.clients.requests[request.rid], request.finished()
        strips = self.scheduling.strips_thinking and own.op.reasoning
        end = len(own.turn.prompt) + (0 if strips else len(own.received))
        has_overrun = is_finished and (strips or own.ending != "abort") and end < len(own.text) - 1
        with self.log.span(on.Checkpoint(request.rid, is_finished, end if has_overrun else None)) as checkpoint:
            result = call(request, *args, **kwargs)
            checkpoint.states_left = snapshot.states_within_reach(self.rank.stack)
        if is_finished and own.ending != "abort" and own.op.session and self.rank.config.sessions:
            keys = (insert.key for insert in checkpoint.within(events.Insert))
            self.log.note(events.MemberFinished(request.rid, max(keys, key=lambda key: len(key.units), default=ROOT)))
        return result

    def claim(self, call: Call, request: Req, *args: Params, **kwargs: Params) -> bool:
        session = next((session for session, name in self.turns.items() if name == request.rid), None)
        self.turns.pop(session or "", None)
        self.log.note(traffic.Releasing(request.rid))
        if is_kept := bool(call(request, *args, **kwargs)):
            self.log.note(traffic.Parked(request.rid, f"session {session}"))
        return is_kept

    def close(self, call: Call, session: str, *args: Params, **kwargs: Params) -> Result:
        self.clients.announce_all()
        self.log.note(events.CloseSession(session))
        return call(session, *args, **kwargs)
