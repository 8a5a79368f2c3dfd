"""admission: the queue is read only while that can admit somebody."""

from __future__ import annotations

from collections.abc import Iterator

from radixspec.invariants import activities as on
from radixspec.invariants import traffic
from radixspec.invariants.history import Step
from radixspec.invariants.roster import RosterCheck
from radixspec.invariants.violation import Violation, policy
from radixspec.models.events import Event
from radixspec.models.serving.scheduling import Scheduling

from .admission import CHECK


class Offers(RosterCheck):
    """Each offer matches a prefix, which refreshes it and may split a node. So a needless one changes the cache."""

    def __init__(self, rules: Scheduling) -> None:
        super().__init__(rules)
        self.refused: on.Admission | None = None  # in this round
        self.put_back: set[str] = set()  # likewise, those that must ask storage again
        self.full_with: set[str] = set()  # the running requests beside which one was refused for lack of memory

    def _judge(self, step: Step, call: Event) -> Iterator[Violation]:
        match call:
            case traffic.Planning():
                self.refused, self.put_back = None, set()
            case on.Admission(fetches_again=True):
                self.put_back.add(call.request)
            case on.Admission():
                yield from self._is_worth_making(call.request)
                self.refused = None if call.admitted else call
            case traffic.Planned():
                yield from self._stops_with_the_chunk(step, call)
                self._note_a_full_batch(step, call)
            case traffic.Releasing() | traffic.Paused() | traffic.Cancel():
                self.full_with = set()

    def _is_worth_making(self, name: str) -> Iterator[Violation]:
        if name in self.put_back:
            yield policy(CHECK, "offered early", f"request {name} is offered although it must ask storage again")
        elif self.refused:
            yield policy(CHECK, "overtaking", f"request {name} is offered after {self.refused.request} was refused")
        elif self.full_with:
            summary = f"request {name} is offered although memory ran out, and no running request has left since"
            yield policy(CHECK, "offered in vain", summary)

    def _stops_with_the_chunk(self, step: Step, planned: traffic.Planned) -> Iterator[Violation]:
        tokens = sum(it.end - it.start for it in step.of(on.Forward) if it.request in planned.prefilled)
        if self.refused and not self.refused.fills_the_batch and self.rules.chunk and tokens >= self.rules.chunk:
            summary = f"request {self.refused.request} is offered although the batch's chunk is spent"
            yield policy(CHECK, "offered in vain", summary)

    def _note_a_full_batch(self, step: Step, planned: traffic.Planned) -> None:
        """A window gives memory back as it moves, and preemption makes some."""
        decoded, tree = set(planned.decoded), step.serving.tree
        only_decodes = not planned.prefilled and decoded == set(self.roster.running)
        is_full = bool(self.refused and self.refused.fills_the_batch) or self.full_with == decoded
        can_change = tree.window or self.rules.preempts_beyond is not None
        self.full_with = decoded if only_decodes and is_full and not can_change else set()
