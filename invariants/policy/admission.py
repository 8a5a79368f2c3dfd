"""admission: a prefill batch keeps the launch's limits and order, and takes a request exactly while there is room.

SGLang's budgets are finer than these bounds. Between "surely fits" and "surely does not" it may do either.
"""

from __future__ import annotations

from collections.abc import Iterator

from radixspec.invariants import activities as on
from radixspec.invariants import traffic
from radixspec.invariants.history import Step
from radixspec.invariants.roster import RosterCheck
from radixspec.invariants.violation import Violation, policy
from radixspec.models.events import Event
from radixspec.models.serving.scheduling import Scheduling
from radixspec.models.state import DEVICE, FULL, MAMBA
from radixspec.models.tree.insert import whole_pages

CHECK = "admission"
RULE = "admission: a request that fits is taken"
STATES_PER_REQUEST = 4  # its own, two for tracking, and the one that its match locks
_POLICIES_THAT_CUT_CHUNKS = ("shortest-prefill-first", "uniboost")


class Admissions(RosterCheck):
    def __init__(self, rules: Scheduling, has_storage: bool) -> None:
        super().__init__(rules)
        self.has_storage = has_storage
        self.hits: dict[str, int] = {}  # by request: what its latest lookup found on the device
        self.is_full = False  # after a refusal nothing is offered until a running request has left
        self.offered: dict[str, on.Admission] = {}  # in this round
        self.fetching: set[str] = set()  # likewise, those that wait for storage
        self.before: list[str] = []  # those that ran as this round began

    def _judge(self, step: Step, call: Event) -> Iterator[Violation]:
        match call:
            case traffic.Planning():
                self.offered, self.fetching, self.before = {}, set(), list(self.roster.running)
            case on.PrefetchProgress(done=False) | on.Prefetch() | on.Admission(fetches_again=True):
                self.fetching.add(call.request)
            case on.Lookup():
                # One whose device hit has shrunk while it waited may ask storage for what it lost.
                if self.has_storage and call.on_device < self.hits.get(call.request, 0):
                    self.fetching.add(call.request)
                self.hits[call.request] = call.on_device
            case on.Admission():
                yield from self._is_next(call.request)
                self.offered[call.request] = call
                if call.admitted:
                    step.history.tally.count(RULE, True)
                    yield from self._has_room(step, call)
            case traffic.Planned():
                forwards = [it for it in step.of(on.Forward) if it.request in call.prefilled]
                yield from self._keeps_the_limits(step, forwards, len(call.decoded))
                yield from self._leaves_none_that_fits(step, forwards)
                yield from self._makes_way(step, call)
                self.is_full |= bool(self.roster.waiting) and (
                    len(self.roster.running) >= self.rules.most_running
                    or any(not it.admitted for it in self.offered.values())
                    or self._is_tight(step, [])
                )
            case traffic.Sent() | on.Retract() if call.request in self.roster.decoding:
                self.is_full &= isinstance(call, traffic.Sent) and not call.ending

    def _makes_way(self, step: Step, planned: traffic.Planned) -> Iterator[Violation]:
        """Every place is taken by a request that goes on decoding, so only preemption can admit an urgent one."""
        rules, roster, known = self.rules, self.roster, self.roster.candidates
        is_full = len(planned.decoded) >= rules.most_running and set(planned.decoded) == set(self.before)
        if rules.preempts_beyond is None or planned.prefilled or not (is_full and roster.waiting):
            return
        first = min(roster.waiting, key=lambda name: rules.place_in_queue(known[name]) or ())
        victims = [name for name in planned.decoded if rules.may_preempt(known[first], known[name])]
        if victims and not self._is_tight(step, [first]):
            yield policy(CHECK, "not preempted", f"request {first} waits, although it may preempt {victims[0]}")

    def _queue(self) -> list[str]:
        """Those that may still be offered in this round."""
        return [name for name in self.roster.waiting if name not in {*self.offered, *self.fetching, *self.before}]

    def _is_next(self, name: str) -> Iterator[Violation]:
        places = {it: self.rules.place_in_queue(self.roster.candidates[it]) for it in (name, *self._queue())}
        if (own := places[name]) and (ahead := [it for it, place in places.items() if place and place < own]):
            yield policy(CHECK, "order", f"request {name} is offered before {ahead[0]}, against --schedule-policy")

    def _room(self, step: Step) -> dict[str, int]:
        state = step.before
        return {part: state.pools[DEVICE, part].available + sizes[0] for part, sizes in state.sizes.items()}

    def _has_room(self, step: Step, admission: on.Admission) -> Iterator[Violation]:
        roster, name = self.roster, admission.request
        if len(roster.running) >= self.rules.most_running:
            yield policy(CHECK, "too many", f"request {name} is admitted past --max-running-requests")
        earlier = [it for it in self.offered.values() if it.admitted]
        needed = sum(roster.length(it.request) - it.hit for it in earlier)
        # An answer of known length may count on the memory of those that end before it.
        needed += 0 if roster.asked[name].ignore_eos else roster.tokens_to_come(name)
        if step.before.pools and not step.has(on.Retract) and needed > (room := self._room(step)[FULL]):
            summary = f"request {name} is admitted, although that promises {needed} Full slots and {room} can be had"
            yield policy(CHECK, "no room", summary)

    def _is_tight(self, step: Step, more: list[str]) -> bool:
        """Whether the running requests and these might not all fit, if each went on to its limit."""
        roster, settings = self.roster, step.serving.tree
        if not step.before.pools:
            return True
        names, held = [*roster.running, *more], step.before.requests
        # For the rest of its round, a request that returns from a retraction is charged its whole limit again.
        returned = {name: roster.candidates[name].delivered for name in roster.running if name not in self.before}
        tokens = sum(
            whole_pages(
                roster.length(name) - (len(held[name].row) if name in self.before and name in held else 0),
                settings.page,
            )
            + whole_pages(roster.tokens_to_come(name) + returned.get(name, 0), settings.page)
            + settings.page
            for name in names
        )
        needs = {FULL: tokens + len(names) + 1, MAMBA: STATES_PER_REQUEST * (len(set(names) - set(self.before)) + 1)}
        needs |= {
            part: tokens + len(names) * whole_pages(size, settings.page) + 1 for part, size in settings.windows.items()
        }
        return any(needs[part] > room for part, room in self._room(step).items())

    def _spent(self, step: Step, forwards: list[on.Forward]) -> int:
        """Of the chunk. A mixed batch sets a token aside for each running request."""
        tokens = sum(whole_pages(it.end - it.start, step.serving.tree.page) for it in forwards)
        return tokens + len(self.before) * self.rules.mixes

    def _keeps_the_limits(self, step: Step, forwards: list[on.Forward], decoded: int) -> Iterator[Violation]:
        rules, settings = self.rules, step.serving.tree
        tokens, cut = sum(it.end - it.start for it in forwards), [it for it in forwards if not it.output]
        if len(forwards) > (rules.most_prefilled or len(forwards)):
            yield policy(CHECK, "too many", f"{len(forwards)} requests are prefilled, past --prefill-max-requests")
        if forwards and rules.chunk and tokens + decoded > rules.chunk:
            yield policy(
                CHECK, "chunk too long", f"a batch computes {tokens + decoded} tokens, past --chunked-prefill-size"
            )
        if not rules.chunk and len(forwards) > 1 and tokens > rules.prefill_tokens:
            yield policy(CHECK, "batch too long", f"a batch computes {tokens} tokens, past --max-prefill-tokens")
        for forward in cut if rules.queue_policy not in _POLICIES_THAT_CUT_CHUNKS else ():
            branch = step.history.requests[forward.request].mamba_branch or 0
            is_at_a_branch = forward.end <= branch < forward.end + (settings.state_grid or 0)
            is_spent = (
                rules.chunk and self._spent(step, forwards) + (settings.state_grid or settings.page) > rules.chunk
            )
            if not (is_spent or is_at_a_branch or self._is_tight(step, [])):
                summary = (
                    f"request {forward.request} is cut after {forward.end - forward.start} tokens, with room for more"
                )
                yield policy(CHECK, "chunk too short", summary)

    def _leaves_none_that_fits(self, step: Step, forwards: list[on.Forward]) -> Iterator[Violation]:
        rules, roster, page = self.rules, self.roster, step.serving.tree.page
        refused = [name for name, it in self.offered.items() if not it.admitted and name in roster.waiting]
        passed = refused or self._queue()
        if not passed:
            return
        name = max(passed, key=lambda it: roster.length(it) + roster.tokens_to_come(it))
        budget = min(rules.chunk or rules.prefill_tokens, rules.prefill_tokens) - self._spent(step, forwards)
        is_at_a_limit = (
            len({*self.before, *roster.running}) >= rules.most_running
            or len(forwards) >= (rules.most_prefilled or len(forwards) + 1)
            or any(not it.output for it in forwards)
            or len(roster.running) - len(roster.decoding) > len(forwards)
            or budget
            < (page if rules.chunk and not forwards else whole_pages(max(map(roster.length, passed)), page) + 1)
            * bool(forwards or rules.chunk)
        )
        is_put_off = step.has(on.LoadPutOff, on.LoadStaged) or "loads" in step.before.pending
        in_sessions = any(holder.startswith("session ") for holder in step.before.requests)
        is_judged = not (
            is_at_a_limit or is_put_off or in_sessions or (self.is_full and self.before) or self._is_tight(step, [name])
        )
        if refused:
            step.history.tally.count(RULE, is_judged)
        if is_judged:
            yield policy(
                CHECK, "left waiting", f"request {name} is left waiting, although it fits and no limit is reached"
            )
