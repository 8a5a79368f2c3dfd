"""output: a request gets the tokens of a run with no cache, no more, one ending, and a true count of cached tokens."""

from __future__ import annotations

from collections.abc import Iterator

from radixspec.invariants.activities import Admission, Enqueue
from radixspec.invariants.history import Step
from radixspec.invariants.observation import show_tokens
from radixspec.invariants.traffic import Asked, Sent
from radixspec.invariants.violation import Violation, contract
from radixspec.models.state import Namespace

CHECK = "output"


class Outputs:
    def __init__(self) -> None:
        self.received: dict[str, tuple[int, ...]] = {}
        self.ended: set[str] = set()
        self.first_hits: dict[str, int] = {}
        self.owners: dict[Namespace, tuple[str | None, ...]] = {}

    def check(self, step: Step) -> Iterator[Violation]:
        for call in step.calls:
            match call:
                case Enqueue() if (asked := step.history.asked[call.request]).granted is not None:
                    yield from self._is_kept_apart(call, asked)
                case Admission(admitted=True):
                    self.first_hits.setdefault(call.request, call.hit)
                case Sent() if call.request in self.ended:
                    yield contract(CHECK, "after the ending", f"request {call.request} is sent more after its ending")
                case Sent():
                    yield from self._hear(step, call, step.history.asked[call.request])

    def _is_kept_apart(self, enqueue: Enqueue, asked: Asked) -> Iterator[Violation]:
        if (other := self.owners.setdefault(enqueue.namespace, asked.owner)) != asked.owner:
            summary = f"request {asked.request} shares its part of the cache with another extra key, salt or LoRA id"
            yield contract(CHECK, "isolation", summary, f"its own: {asked.owner}    the other's: {other}")

    def _hear(self, step: Step, sent: Sent, asked: Asked) -> Iterator[Violation]:
        name = sent.request
        received = self.received[name] = self.received.get(name, ()) + sent.tokens
        if sent.ending:
            self.ended.add(name)
        if asked.granted is None:
            if sent.ending not in (None, "abort"):
                yield contract(CHECK, "ending", f"request {name} was refused, and ends by {sent.ending}")
            return
        if sent.cached is not None:
            yield from self._counts_truly(sent)
        # The check on content has told of the wrong bytes that such a request read.
        step.history.tally.count("output: the tokens of a run with no cache", name not in step.history.misled)
        if name not in step.history.misled:
            drafts = step.serving.scheduling.drafts if step.serving.scheduling else 0
            yield from _is_its_answer(sent, received, asked, drafts)
        elif len(received) > asked.max_new_tokens:
            yield contract(CHECK, "too long", f"request {name} gets more than its {asked.max_new_tokens} tokens")

    def _counts_truly(self, sent: Sent) -> Iterator[Violation]:
        hit, tiers = self.first_hits.get(sent.request, 0), sent.cached_by_tier
        if sent.cached != hit:
            summary = f"request {sent.request} reports {sent.cached} cached tokens, and was admitted with {hit}"
            yield contract(CHECK, "cached_tokens", summary)
        elif tiers and (sum(tiers.values()) != hit or min(tiers.values()) < 0):
            yield contract(CHECK, "cached_tokens by tier", f"request {sent.request} reports {tiers} for a hit of {hit}")


def _is_its_answer(sent: Sent, received: tuple[int, ...], asked: Asked, drafts: int) -> Iterator[Violation]:
    answer = asked.answer[: asked.granted]
    detail = f"with no cache: {show_tokens(answer)}    SGLang: {show_tokens(received)}"
    stops = asked.stops and answer == asked.answer
    # A stop token that is also the last one allowed may give either ending.
    endings = {"abort", "stop" if stops else "length", *(["length"] if len(answer) == asked.granted else [])}
    if received[: len(answer)] != answer[: len(received)]:
        yield contract(CHECK, "tokens", f"request {sent.request} gets the wrong tokens", detail)
    elif len(received) > len(answer):
        surplus = len(received) - len(answer)
        is_of_its_last_step = sent.ending == "abort" and surplus <= min(drafts, len(sent.tokens) - 1)
        facts = ["an abort meets the step whose drafts pass the end"] * is_of_its_last_step
        yield contract(CHECK, "too long", f"request {sent.request} gets tokens past its end", detail, facts=facts)
    elif received != answer and sent.ending not in (None, "abort"):
        yield contract(CHECK, "too short", f"request {sent.request} ends early, by {sent.ending}", detail)
    elif received == answer and sent.ending not in endings:
        summary = f"request {sent.request} has its whole answer, and its ending is {sent.ending or 'missing'}"
        yield contract(CHECK, "ending", summary)
