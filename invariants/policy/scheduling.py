"""scheduling: each request moves on when it should: it is limited, decoded, checkpointed, retracted and aborted."""

from __future__ import annotations

from collections.abc import Iterator

from radixspec.invariants import activities as on
from radixspec.invariants import traffic
from radixspec.invariants.history import Step
from radixspec.invariants.roster import RosterCheck
from radixspec.invariants.violation import Violation, policy
from radixspec.models.events import Event, Match, Reset
from radixspec.models.serving.scheduling import Scheduling
from radixspec.models.state import DEVICE, FULL, HOST, MAMBA, ROOT

CHECK = "scheduling"
RESULTS_AFTER_AN_ABORT = 2  # the one that is on its way, and that of a chunk before it


class Moves(RosterCheck):
    def __init__(self, rules: Scheduling) -> None:
        super().__init__(rules)
        self.rooms: list[on.DecodeRoom] = []  # since the latest batch
        self.is_paused = False
        self.idle_rounds = 0  # in a row
        self.aborted: dict[str, int] = {}  # by request: how many of its results have been read since
        self.unpublished: set[str] = set()  # the requests whose latest chunk has had no checkpoint

    def check(self, step: Step) -> Iterator[Violation]:
        yield from super().check(step)
        if step.operation == "arrive":
            yield from self._inputs_take_effect(step)

    def _judge(self, step: Step, call: Event) -> Iterator[Violation]:
        roster = self.roster
        match call:
            case on.Enqueue():
                yield from _is_limited_for_a_reason(step, roster.asked[call.request], len(call.tokens))
            case on.DecodeRoom():
                self.rooms.append(call)
            case traffic.Planning() if len(roster.waiting) > (self.rules.most_queued or len(roster.waiting)):
                yield policy(
                    CHECK, "queue too long", f"{len(roster.waiting)} requests wait, past --max-queued-requests"
                )
            case traffic.Paused():
                self.is_paused = True
            case traffic.Planned():
                yield from self._decodes_who_can(call)
                self.rooms, self.is_paused = [], False
                self.idle_rounds = 0 if call.prefilled or call.decoded or step.before.pending else self.idle_rounds + 1
            case traffic.Flushed():
                yield from self._flushes_when_idle(step, call)
            case on.Retract() if not self.is_paused:
                yield from self._is_the_victim(step, call.request)
            case traffic.Cancel() if call.request in roster.running:
                self.aborted.setdefault(call.request, 0)
            case traffic.Processing():
                yield from self._acts_on_the_result(step, call)
            case on.NextChunk() if call.request in self.aborted:
                yield policy(
                    CHECK, "abort ignored", f"request {call.request} gets a further chunk after it was aborted"
                )
            case on.Forward() if not call.output:
                self.unpublished.add(call.request)
            case on.Checkpoint() | on.Admission():
                self.unpublished.discard(call.request)
            case on.NextChunk() if call.request in self.unpublished:
                self.unpublished.discard(call.request)
                yield policy(
                    CHECK, "no checkpoint", f"request {call.request} goes on without a checkpoint of its chunk"
                )
            case traffic.Sent(ending="abort") if call.request in roster.waiting:
                yield from self._is_turned_away_for_a_reason(step, call.request)

    def _flushes_when_idle(self, step: Step, flushed: traffic.Flushed) -> Iterator[Violation]:
        is_idle = self.idle_rounds and not (self.roster.waiting or self.roster.running or step.before.pending)
        if flushed.succeeded and not step.has(Reset):
            yield policy(CHECK, "flush ignored", "a flush is said to succeed, and the cache is not reset")
        elif is_idle and not (flushed.succeeded or step.before.requests or step.has(traffic.Asked)):
            yield policy(CHECK, "flush refused", "an idle server refuses a flush")

    def _decodes_who_can(self, planned: traffic.Planned) -> Iterator[Violation]:
        roster = self.roster
        able = {name for name in roster.decoding if not roster.is_on_its_last_token(name)}
        # Those that are about to end are waited for, in place of a retraction.
        may_wait = bool(self.rooms and not self.rooms[-1].fits and (planned.prefilled or able != roster.decoding))
        is_due = not planned.prefilled or self.rules.mixes
        refused = {name for name in roster.decoding if roster.asked[name].granted is None}  # they end as they can
        if spare := set(planned.decoded) - able - refused:
            yield policy(CHECK, "needless decode", f"request {min(spare)} decodes past the last token that it may get")
        elif is_due and not may_wait and (idle := able - refused - set(planned.decoded)):
            yield policy(CHECK, "not decoded", f"request {min(idle)} is running, and is left out of a decode step")

    def _is_the_victim(self, step: Step, name: str) -> Iterator[Violation]:
        rules, known = self.rules, self.roster.candidates
        if not self.rooms:
            rivals = self.roster.decoding - {it.request for it in step.of(on.Retract)}
            if not any(rules.may_preempt(known[it], known[name]) for it in self.roster.waiting):
                yield policy(CHECK, "needless retraction", f"request {name} is retracted although nothing lacks room")
            elif any(rules.urgency(known[it]) < rules.urgency(known[name]) for it in rivals):
                yield policy(CHECK, "preemption victim", f"request {name} is preempted before a less urgent one")
        elif self.rooms[-1].fits:
            yield policy(CHECK, "needless retraction", f"request {name} is retracted although the decode step fits")
        elif rules.worth_keeping(known[name]) > min(rules.worth_keeping(known[it]) for it in self.rooms[-1].requests):
            yield policy(CHECK, "retraction victim", f"request {name} is retracted before one that has less to lose")

    def _acts_on_the_result(self, step: Step, result: traffic.Processing) -> Iterator[Violation]:
        roster, endings = self.roster, {sent.request: sent.ending for sent in result.within(traffic.Sent)}
        published = {it.request for it in result.inner if isinstance(it, on.Checkpoint | traffic.Parked)}
        for name in filter(roster.unread.get, result.requests):
            forward = roster.unread[name][0]
            if name in self.aborted and forward.output:
                self.aborted[name] += 1
                if self.aborted[name] >= RESULTS_AFTER_AN_ABORT and not endings.get(name):
                    yield policy(CHECK, "abort ignored", f"request {name} goes on after it was aborted")
            if forward.output and name not in endings:
                yield policy(CHECK, "token held back", f"request {name} is not sent the token that it was given")
            # Under lazy tracking a request that got no slot for its last state has nothing to publish.
            ends = endings.get(name) in ("length", "stop") and not self.rules.tracks_lazily
            is_prefill = forward.output and not endings.get(name) and forward.end == step.history.prefilled.get(name)
            if (ends or is_prefill) and name not in published:
                yield policy(CHECK, "no checkpoint", f"request {name} ends a prefill or finishes without a checkpoint")

    def _is_turned_away_for_a_reason(self, step: Step, name: str) -> Iterator[Violation]:
        rules, roster = self.rules, self.roster
        is_wanted = name not in step.history.cancelled and roster.asked[name].granted is not None
        if is_wanted and rules.most_queued and step.operation == "arrive":
            claims = [rules.claim_to_the_queue(roster.candidates[it]) for it in roster.waiting]
            if len(roster.waiting) <= rules.most_queued:
                yield policy(CHECK, "queue not full", f"request {name} is turned away although the queue has room")
            elif claims[roster.waiting.index(name)] > min(claims) and not step.has(on.Retract):
                yield policy(CHECK, "queue victim", f"request {name} is turned away before a later or less urgent one")

    def _inputs_take_effect(self, step: Step) -> Iterator[Violation]:
        roster = self.roster
        for name in (it.request for it in step.of(traffic.Cancel) if it.request in roster.waiting):
            if name not in {it.request for it in step.of(on.Retract)}:
                yield policy(CHECK, "abort ignored", f"request {name} still waits after it was aborted")
        if any(pause.retracts for pause in step.of(traffic.Paused)) and roster.running:
            yield policy(CHECK, "not retracted", f"request {roster.running[0]} keeps running through a pause")


def _is_limited_for_a_reason(step: Step, asked: traffic.Asked, length: int) -> Iterator[Violation]:
    """A refused request's own length does not show, so only a shortened answer is judged."""
    pools = [
        len(view.pages) * view.page
        for (tier, part), view in step.after.pools.items()
        if tier == DEVICE and part != MAMBA
    ]
    wanted, fits = asked.max_new_tokens, 2 * (length + asked.max_new_tokens) <= min(pools) - 4 * step.serving.tree.page
    if asked.granted is not None and (asked.granted > wanted or (fits and asked.granted < wanted)):
        yield policy(
            CHECK, "limit", f"request {asked.request} asks for {wanted} tokens, and is allowed {asked.granted}"
        )


def check_prefetches(step: Step) -> Iterator[Violation]:
    """A request that joins the queue asks storage for the rest of its prompt, if what it has so far is on the host."""
    joined = {it.request for it in step.calls if isinstance(it, on.Enqueue | on.Retract)}
    for name in sorted(joined - {it.request for it in step.calls if isinstance(it, on.Prefetch | on.Abort)}):
        anchors = [
            it.result.host_anchor for each in step.of(on.Lookup) if each.request == name for it in each.within(Match)
        ]
        # An eviction may back it up later in the step, or drop its backup earlier.
        views = [state.nodes.get(anchors[0]) for state in (step.before, step.after)] if anchors else [None]
        if (
            (not anchors and name not in step.history.in_sessions)
            or anchors[:1] == [ROOT]
            or all(node and (HOST, FULL) in node.slots for node in views)
        ):
            yield policy("storage", "no prefetch", f"request {name} joins the queue without asking storage")
