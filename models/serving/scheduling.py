"""What a server promises about the order of its work, and about the answer to a prompt."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

VOCABULARY = 1024
END_OF_TEXT = VOCABULARY - 1  # never produced, so that only a case's own stop token ends an answer
_PRIME = (1 << 61) - 1


def _fold(state: int, tokens: Iterable[int]) -> int:
    for token in tokens:
        state = (state * 1_000_003 + token + 1) % _PRIME
    return state


def answer_to(prompt: Sequence[int], count: int, misread: int = 0) -> tuple[int, ...]:
    """Each token is a checksum of all before it. With no cache, nothing is `misread`."""
    state, answer = _fold(misread, prompt), []
    for _ in range(count):
        answer.append(1 + state % (END_OF_TEXT - 1))
        state = _fold(state, answer[-1:])
    return tuple(answer)


class Candidate(NamedTuple):
    """A request, as the queue and a retraction rank it."""

    priority: int
    max_new_tokens: int
    prompt_length: int
    delivered: int
    queued_at: int


@dataclass(frozen=True)
class Scheduling:
    """A launch's limits and orders."""

    overlaps: bool
    most_running: int
    chunk: int | None
    most_prefilled: int | None  # requests in one batch
    prefill_tokens: int
    most_queued: int | None
    mixes: bool
    queue_policy: str
    by_priority: bool
    low_first: bool
    preempts_beyond: int | None
    retracts_by_priority: bool
    strips_thinking: bool
    tracks_lazily: bool
    least_prefetched: int = 1  # tokens
    most_retries: int | None = None  # of one request's prefetch
    ranks: int = 1  # of one stage
    share_of_the_pool: int | None = None  # in tokens, where they share each sequence's KV
    stages: int = 1
    stage: int = 0
    async_depth: int = 0  # further micro-batches that a pipeline has under way
    role: str | None = None  # prefill or decode
    drafts: int = 0  # that each decode step verifies

    @property
    def is_plain(self) -> bool:
        """The rules of order are stated for one loop that prefills, and decodes a token at a time."""
        return self.stages == 1 and not (self.role or self.drafts)

    def urgency(self, request: Candidate) -> int:
        return -request.priority if self.low_first else request.priority

    def place_in_queue(self, request: Candidate) -> tuple[int, ...] | None:
        """Lower goes first. None for a policy that looks at the cache, or at chance."""
        rank = -self.urgency(request) if self.by_priority else 0
        places = {"fcfs": (rank, request.queued_at), "lof": (rank, -request.max_new_tokens)}
        return places.get(self.queue_policy)

    def claim_to_the_queue(self, request: Candidate) -> tuple[int, ...]:
        """A full queue turns the lowest away."""
        return self.urgency(request) * self.by_priority, -request.queued_at

    def worth_keeping(self, request: Candidate) -> tuple[int, ...]:
        """The lowest is retracted first: it loses the least output, and frees the longest prompt."""
        return self.urgency(request) * self.retracts_by_priority, request.delivered, -request.prompt_length

    def may_preempt(self, waiting: Candidate, running: Candidate) -> bool:
        return self.preempts_beyond is not None and self.urgency(waiting) - self.urgency(running) > self.preempts_beyond
