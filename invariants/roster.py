"""Where each of a server's requests stands, from the events alone: waiting, in mid-prefill or decoding."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator

from radixspec.models.events import Event
from radixspec.models.serving.scheduling import Candidate, Scheduling

from .activities import Admission, Enqueue, Forward, Retract
from .history import Step
from .traffic import Asked, Processing, Sent
from .violation import Violation


class Roster:
    def __init__(self) -> None:
        self.asked: dict[str, Asked] = {}
        self.candidates: dict[str, Candidate] = {}
        self.waiting: list[str] = []
        self.running: list[str] = []
        self.decoding: set[str] = set()  # those of them whose whole prompt has been launched
        self.unread: dict[str, list[Forward]] = {}  # by request: its forwards whose results are not in
        self.turn = 0

    def follow(self, event: Event) -> None:
        if not isinstance(event, Retract):  # those that go back together do so in no stated order
            self.turn += isinstance(event, Enqueue | Forward)
        match event:
            case Asked():
                self.asked[event.request] = event
            case Enqueue():
                limit = self.asked[event.request].granted or 0
                self.candidates[event.request] = Candidate(event.priority, limit, len(event.tokens), 0, self.turn)
                self.waiting.append(event.request)
            case Admission(admitted=True):
                self._leave(event.request)
                self.running.append(event.request)
            case Forward():
                self.unread.setdefault(event.request, []).append(event)
                self.decoding.update([event.request] if event.output else [])
            case Processing():
                for name in filter(self.unread.get, event.requests):
                    self.unread[name].pop(0)
            case Retract():
                self._leave(event.request)
                self.waiting.append(event.request)
                self.candidates[event.request] = self.candidates[event.request]._replace(queued_at=self.turn)
            case Sent():
                own = self.candidates[event.request]
                self.candidates[event.request] = own._replace(delivered=own.delivered + len(event.tokens))
                if event.ending:
                    self._leave(event.request)

    def _leave(self, name: str) -> None:
        self.waiting, self.running = ([it for it in names if it != name] for names in (self.waiting, self.running))
        self.decoding.discard(name)
        self.unread.pop(name, None)

    def is_on_its_last_token(self, name: str) -> bool:
        """The forward that gives it has been launched."""
        own, coming = self.candidates[name], sum(len(forward.output) for forward in self.unread.get(name, ()))
        return coming > 0 and own.delivered + coming >= own.max_new_tokens

    def length(self, name: str) -> int:
        return self.candidates[name].prompt_length + self.candidates[name].delivered

    def tokens_to_come(self, name: str) -> int:
        return max(self.candidates[name].max_new_tokens - self.candidates[name].delivered, 0)


class RosterCheck(ABC):
    """It judges each event by where the requests stood just before it."""

    def __init__(self, rules: Scheduling) -> None:
        self.rules, self.roster = rules, Roster()

    def check(self, step: Step) -> Iterator[Violation]:
        for call in step.calls:
            yield from self._judge(step, call)
            self.roster.follow(call)

    @abstractmethod
    def _judge(self, step: Step, call: Event) -> Iterator[Violation]: ...
