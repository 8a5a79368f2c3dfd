"""A served case's requests, spelt out: each one's whole prompt, and the answer that a run with no cache gives."""

from __future__ import annotations

from typing import NamedTuple

from radixspec.models.serving.scheduling import answer_to

from .operations import Generate


class Turn(NamedTuple):
    prompt: tuple[int, ...]
    answer: tuple[int, ...]
    stop_tokens: set[int] | None
    stops: bool  # at one of them, and not at its limit


class Conversation:
    def __init__(self) -> None:
        self.turns: dict[str, Turn] = {}

    def add(self, op: Generate, history: tuple[int, ...] | None = None) -> Turn:
        """In an open session the server puts the `history` in front, and no other request is extended."""
        if history is None:
            earlier = self.turns.get(op.extends or "", Turn((), (), None, False))
            history = earlier.prompt + earlier.answer
            history = history[: max(len(history) - op.without_last, 0)]
        prompt = history + op.key.tokens
        answer = answer_to(prompt, op.max_new_tokens)
        stop_tokens = {answer[op.stop_after - 1]} if op.stop_after and op.stop_after <= len(answer) else None
        self.turns[op.request] = turn_of(op, prompt, stop_tokens)
        return self.turns[op.request]


def turn_of(op: Generate, prompt: tuple[int, ...], stop_tokens: set[int] | None) -> Turn:
    """ignore_eos also ignores stop tokens."""
    answer = answer_to(prompt, op.max_new_tokens)
    ends = (at for at, token in enumerate(answer, 1) if token in (stop_tokens or ()) and not op.ignore_eos)
    end = next(ends, None)
    return Turn(prompt, answer[:end], stop_tokens, end is not None)
