"""The harness's own record of the requests. Checks are judged from it, never from the spec's tree."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from radixspec.models.events import (
    CommitBackup,
    CommitLoad,
    Event,
    EvictHost,
    FinishLoad,
    Insert,
    Match,
    Matched,
    NextVictim,
    PlanBackup,
    Reset,
)
from radixspec.models.serving import requests
from radixspec.models.serving.requests import Published, Request, Serving
from radixspec.models.state import FULL, MAMBA, Prefix

from .activities import (
    Admission,
    Checkpoint,
    Decode,
    DecodeRoom,
    E,
    Enqueue,
    Eviction,
    Forward,
    LinkedLoad,
    Lookup,
    NextChunk,
    Prefetch,
    QueueWrite,
    Retract,
    flatten,
)
from .observation import Observation, Snapshot
from .stamps import stamps_of
from .traffic import (
    Asked,
    Cancel,
    HeldBack,
    Parked,
    Planned,
    Processing,
    Received,
    Releasing,
    Resumed,
    Sent,
    TransferFailed,
)


class Publication(NamedTuple):
    checkpoint: Checkpoint
    request: Request  # as it was before
    expected: list[Published]
    made: list[Published]


@dataclass
class Tally:
    """By rule: how often it gave a verdict, and how often something rightly kept it from one."""

    judged: Counter[str] = field(default_factory=Counter)
    excused: Counter[str] = field(default_factory=Counter)

    def count(self, rule: str, is_judged: bool) -> None:
        (self.judged if is_judged else self.excused)[rule] += 1


@dataclass
class Step:
    """One step, as every check sees it."""

    history: History
    serving: Serving
    operation: str
    before: Snapshot
    seen: Observation
    calls: list[Event]  # flattened
    by_kind: dict[type[Event], list[Event]] = field(default_factory=lambda: defaultdict(list))
    publications: list[Publication] = field(default_factory=list)
    lookups: list[tuple[Lookup, Prefix]] = field(default_factory=list)  # each with the key that it should use
    rooms: list[tuple[DecodeRoom, list[int]]] = field(default_factory=list)  # each with its requests' lengths
    released: dict[str, Request] = field(default_factory=dict)  # each as it was before
    marks: set[str] = field(default_factory=set)  # situations that only a check can tell

    @property
    def after(self) -> Snapshot:
        return self.seen.snapshot

    def of(self, kind: type[E]) -> list[E]:
        return self.by_kind.get(kind, [])  # type: ignore[return-value]

    def has(self, *kinds: type[Event]) -> bool:
        return not self.by_kind.keys().isdisjoint(kinds)

    def text(self, request: str) -> Prefix:
        return self.history.requests[request].text(self.serving)

    def page_of(self, stamps: Iterable[int]) -> Prefix | None:
        """The prefix that ends with the page which holds these."""
        writers = (self.history.writers[stamp] for stamp in stamps if stamp in self.history.writers)
        text, last = max(writers, key=lambda writer: writer[1], default=(None, 0))
        page = self.serving.tree.page
        return text and text.cut((last + 1) // page * page)

    def needless_refusals(self) -> list[tuple[int, dict[str, int]]]:
        """The decode steps that were said not to fit, and did: the slots that each needs, and those that are free."""
        refused = ((self.slots_to_decode(lengths), room.free) for room, lengths in self.rooms if not room.fits)
        return [(needed, free) for needed, free in refused if min(free.values()) >= needed]

    def slots_to_decode(self, lengths: list[int]) -> int:
        page = self.serving.tree.page
        return page * sum(length % page == 0 for length in lengths)

    def backups_without_room(self) -> list[Prefix]:
        """The nodes whose backup was planned, met a full host pool, and was not made at the next try."""
        planned: list[Prefix] = []
        refused: set[Prefix] = set()
        for_good: set[Prefix] = set()  # an eviction went on without them
        for call in self.calls:
            if isinstance(call, PlanBackup):
                planned.append(call.node)
            elif isinstance(call, NextVictim):
                planned.clear()
                for_good |= refused
            elif is_refusal(call):
                refused.update(planned)
            elif isinstance(call, CommitBackup):
                refused.discard(call.node)
                planned = [node for node in planned if node != call.node]
        return list(refused | for_good)


def is_refusal(call: Event) -> bool:
    """The host had no room for a backup."""
    return (isinstance(call, EvictHost) and call.fell_short) or (isinstance(call, QueueWrite) and not call.queued)


def _slot_was_near(checkpoint: Checkpoint) -> bool:
    """Whether its eviction was right to come up empty is for the eviction's own check to say."""
    in_vain = any(not eviction.evicted.get(MAMBA) for eviction in checkpoint.within(Eviction))
    return bool(checkpoint.states_left) and not in_vain


class History:
    def __init__(self, serving: Serving) -> None:
        self.serving, self.tally, self.latest = serving, Tally(), Snapshot()
        self.requests: dict[str, Request] = {}
        self.writers: dict[int, tuple[Prefix, int]] = {}  # by stamp: the text and the position that it was computed for
        self.keys: dict[str, Prefix] = {}  # by request: what it last looked up
        self.on_device: dict[str, int] = {}  # by request: how much of that it found there
        self.loading: dict[Prefix, int] = {}  # by the end of a load-back in flight: how much Full KV it carries
        self.chunks: dict[str, NextChunk] = {}
        self.off_grid: dict[str, str] = {}  # by request: why its next chunk may start inside a page
        self.off_grid_states: dict[int, str] = {}  # the same, by the stamp of a state that such a chunk saved
        self.matches: dict[str, Matched] = {}  # by request: its latest
        # The rest is of a whole server.
        self.asked: dict[str, Asked] = {}
        self.cancelled: set[str] = set()
        self.in_sessions: set[str] = set()  # the turns of streaming sessions
        self.held_back: set[str] = set()  # the requests with a chunk that a prefill server did not publish at once
        self.misled: set[str] = set()  # the requests that have read wrong bytes
        self.wrong_states: set[Prefix] = set()  # the keys under which the check on content has found one
        self.resumed: dict[str, str] = {}  # by request: the streaming session that its latest lookup went to
        self.decoding: set[str] = set()  # the requests whose next forward is a decode step
        self.unread: dict[str, list[Forward]] = defaultdict(list)  # by request: its forwards whose results are not in
        self.prefilled: dict[str, int] = {}  # by request: where its latest prefill ended
        self.stripped_states: set[int] = set()  # the stamps of the live states of requests whose thinking was stripped
        self.batch_prefills = False  # the latest one
        self.left_a_prefill: set[str] = set()  # the requests whose latest forward was in a batch with a prefill
        self.early_states: set[tuple[str, int]] = set()  # saved by a step that overlapped no plain decode step
        self.saved_states: dict[str, set[int]] = defaultdict(set)  # by request: the stamps of all that it has saved
        self.passed_a_boundary: set[str] = set()  # the requests that did so in a mixed batch, which saves nothing
        self.out_of_turn: set[int] = set()  # the states of those that then ended short of their latest
        self.mixed_steps: set[tuple[str, int]] = set()  # the decode steps in a batch with a prefill, by their start
        self.ended_mixed: dict[str, list[Forward]] = defaultdict(list)  # with drafts: such a one, if it was the last
        self.saved_twice: set[str] = set()  # the requests whose drafts passed a boundary in two overlapping steps
        self.dropped_states: set[int] = set()  # the stamps of steps that were under way as a decode server retracted
        self.offloaded: set[int] = set()  # the stamps of the requests that a decode server has retracted
        self.promised: dict[str, int] = {}  # by request: how far a decode server's prefetch has yet to bring it
        self.overrun_states: set[int] = set()  # the stamps of what was saved after a request's end, while it kept one

    def advance(self, seen: Observation, operation: str) -> Step:
        step = Step(self, self.serving, operation, self.latest, seen, list(flatten(seen.calls)))
        self.latest = seen.snapshot
        for event in step.calls:
            step.by_kind[type(event)].append(event)
            self._follow(event, step)
        return step

    def _follow(self, event: Event, step: Step) -> None:
        match event:
            case Enqueue():
                self.requests[event.request] = Request(event.namespace, event.tokens, len(event.tokens), event.priority)
            case Retract():
                old = self.requests[event.request]
                tokens = old.tokens[: event.kept]
                self.requests[event.request] = Request(old.namespace, tokens, old.prompt_length, old.priority)
                for dropped in self.unread.pop(event.request, ()) if self.serving.role == "decode" else ():
                    self.dropped_states.add(stamps_of(old.text(self.serving))[dropped.end - 1])
                self.offloaded.update(stamps_of(old.text(self.serving)) if self.serving.role == "decode" else ())
                self.unread.pop(event.request, None)
            case Asked():
                self.asked[event.request] = event
                self.in_sessions.update([event.request] * event.streams)
            case HeldBack():
                self.held_back.add(event.request)
            case Prefetch() if self.serving.role == "decode" and event.trusted_end:
                self.promised[event.request] = event.trusted_end
            case Received():
                self._receive(event)
            case Cancel() | TransferFailed():
                self.cancelled.add(event.request)
            case Planned():
                self.batch_prefills = bool(event.prefilled)
            case Processing():
                for name in filter(self.unread.get, event.requests):
                    ends = any(sent.ending and sent.request == name for sent in event.within(Sent))
                    self._read_result(self.unread[name].pop(0), ends)
            case Releasing():
                step.released[event.request] = replace(self.requests[event.request])
            case Parked():
                self.requests[event.holder] = replace(self.requests[event.request])
            case Resumed():
                self.resumed[event.request] = event.holder
            case Lookup():
                self._lookup(event, step)
            case Admission(admitted=True):
                self._admit(event)
            case NextChunk():
                self.chunks[event.request] = event
            case Forward():
                self._forward(event)
            case Checkpoint():
                self._checkpoint(event, step)
            case DecodeRoom() if event.free:
                step.rooms.append((event, [self.requests[name].computed for name in event.requests]))
            case Decode():
                for name in event.requests:
                    unread = sum(len(forward.output) for forward in self.unread[name])
                    requests.start_decode_step(self.serving, self.requests[name], event.draft, unread)
                    self.decoding.add(name)
            case CommitLoad():
                self.loading[event.node] = max(self.loading.get(event.node, 0), len(event.slots.get(FULL, ())))
            case FinishLoad():
                self.loading.pop(event.node, None)
            case Reset():
                self.loading.clear()

    def _lookup(self, lookup: Lookup, step: Step) -> None:
        request = self.requests[lookup.request]
        self.keys[lookup.request], self.on_device[lookup.request] = request.lookup_key(self.serving), lookup.on_device
        step.lookups.append((lookup, self.keys[lookup.request]))
        self.resumed.pop(lookup.request, None)
        for match in lookup.within(Match)[:1]:
            self.matches[lookup.request] = match.result
            request.swa_branch, request.mamba_branch = match.result.swa_branch, match.result.mamba_branch

    def _admit(self, admission: Admission) -> None:
        request = self.requests[admission.request]
        request.shared = request.computed = admission.hit
        request.locked = frozenset(self.serving.tree.components)
        if holder := self.resumed.get(admission.request):
            kept = self.requests[holder]
            request.shared, request.floor, request.locked = kept.shared, kept.floor, kept.locked
            self.off_grid[admission.request] = "a streaming session resumed"
        if self.serving.tree.buffer_only:
            request.swa_branch = admission.storage_branch
        if admission.within(LinkedLoad):
            requests.load_from_store(self.serving, request, self.on_device[admission.request])

    def _receive(self, received: Received) -> None:
        request = self.requests[received.request]
        request.tokens += received.output
        request.shared, request.locked = received.shared, frozenset(self.serving.tree.components)
        request.computed = self.prefilled[received.request] = len(request.tokens) - 1
        text = request.text(self.serving)
        self.writers.update((stamp, (text, at)) for at, stamp in enumerate(stamps_of(text)[: request.computed]))

    def is_awaited(self, name: str) -> bool:
        """It has slots on a decode server, and its KV has not come."""
        return self.serving.role == "decode" and not self.requests[name].computed

    def _forward(self, forward: Forward) -> None:
        name, request, page = forward.request, self.requests[forward.request], self.serving.tree.page
        if name not in self.decoding:
            self.prefilled[name] = forward.end
        elif forward.tracked and (name in self.left_a_prefill or not self.unread[name]):
            self.early_states.add((name, forward.tracked))
        elif self.batch_prefills and forward.end % self.serving.track_grid == 0:
            self.passed_a_boundary.add(name)
        if name in self.decoding and forward.tracked and any(it.tracked for it in self.unread[name][-1:]):
            self.saved_twice.update([name] * (forward.end - forward.start > 1 or len(self.unread[name][-1].output) > 1))
        if name in self.decoding and self.batch_prefills:
            self.mixed_steps.add((name, forward.start))
        else:
            self.mixed_steps.discard((name, forward.start))
        self.left_a_prefill.discard(name)
        self.left_a_prefill.update([name] * self.batch_prefills)
        if self.serving.scheduling:
            self.unread[name].append(forward)
        if name not in self.decoding:
            requests.save_state(self.serving, request, forward.tracked)
        elif not self.serving.scheduling:
            self._read_result(forward, ends=False)
        self.decoding.discard(name)
        request.computed = forward.end
        request.tokens += forward.output
        text = request.text(self.serving)
        own = stamps_of(text)
        self.writers.update((own[at], (text, at)) for at in range(len(own))[forward.start : forward.end])
        self.saved_states[name].update([own[forward.tracked - 1]] if forward.tracked else ())
        if name in self.off_grid and forward.tracked and forward.tracked % page == forward.start % page > 0:
            self.off_grid_states[own[forward.tracked - 1]] = self.off_grid[name]
        chunk, length = self.chunks.pop(name, None), forward.end - forward.start
        if not forward.output and chunk and (chunk.room in (None, length) or chunk.share == length):
            self.off_grid[name] = "memory or a mixed batch cut a chunk"
        elif forward.output or length % page:
            self.off_grid.pop(name, None)

    def _read_result(self, forward: Forward, ends: bool) -> None:
        """The scheduler takes up a decode step's state with its result."""
        scheduling, grid = self.serving.scheduling, self.serving.track_grid
        if ends and scheduling and scheduling.drafts and (forward.request, forward.start) in self.mixed_steps:
            self.ended_mixed[forward.request].append(forward)
        is_given_up = ends and scheduling and scheduling.drafts and scheduling.tracks_lazily
        if forward.start >= self.prefilled[forward.request] and not is_given_up:
            passed = max(forward.end // grid * grid, forward.start + 1)  # drafts may go beyond a boundary
            requests.save_state(self.serving, self.requests[forward.request], forward.tracked, None if ends else passed)

    def _checkpoint(self, checkpoint: Checkpoint, step: Step) -> None:
        name = checkpoint.request
        request, inserts = self.requests[name], checkpoint.within(Insert)
        before = replace(request)
        if checkpoint.finished and self.serving.scheduling and self.serving.scheduling.drafts:
            # With drafts a step counts only once its result is read, and a last one in a mixed batch never does.
            steps = [it for it in self.unread[name] if it.start >= self.prefilled[name]] + self.ended_mixed[name]
            request.computed = min([request.computed, *(it.start for it in steps)])
        if checkpoint.stop:
            requests.stop_at(self.serving, request, checkpoint.stop)
            self.out_of_turn |= self.saved_states[name] if name in self.passed_a_boundary else set()
        if checkpoint.stop == request.prompt_length < before.computed and not self.serving.tracks_states:
            self.stripped_states.add(stamps_of(request.text(self.serving))[before.computed - 1])
        if not checkpoint.finished:
            request.computed = self.prefilled.get(name, request.computed)  # its first decode step may be under way
        elif (name, before.tracked) in self.early_states:
            saved = (forward.tracked for forward in self.unread[name] if forward.tracked)
            self.overrun_states.update(stamps_of(request.text(self.serving))[length - 1] for length in saved)
        # A checkpoint is optional: it is skipped when no slot can be had for the state.
        had_slot = checkpoint.finished or bool(inserts) or _slot_was_near(checkpoint)
        expected = requests.checkpoint(self.serving, request, checkpoint.finished, had_slot)
        made = [Published(it.key, it.shared, it.floor, it.counted, it.priority) for it in inserts if it.key.units]
        request.computed = request.computed if checkpoint.finished else before.computed
        # What to publish is policy. The contracts follow what was published.
        request.shared = max([before.shared, *(len(published.key.units) for published in made)])
        step.publications.append(Publication(checkpoint, before, expected, made))
