"""linker: a prefix that is fetched into the tree is one that a request waits for, and comes with one window."""

from collections.abc import Iterator

from radixspec.invariants.activities import Abort, Checkpoint, LinkedPrefetch, PrefetchProgress
from radixspec.invariants.history import Step
from radixspec.invariants.observation import describe
from radixspec.invariants.positions import leads_to
from radixspec.invariants.violation import Violation, policy
from radixspec.models.events import Insert, NoteFetched
from radixspec.models.tree.insert import whole_pages

CHECK = "linker"


class Fetches:
    def __init__(self) -> None:
        self.waiting: set[str] = set()  # the requests that still want their prefetch

    def check(self, step: Step) -> Iterator[Violation]:
        published = {id(insert) for checkpoint in step.of(Checkpoint) for insert in checkpoint.within(Insert)}
        gone_on = set()
        for call in step.calls:
            match call:
                case LinkedPrefetch():
                    self.waiting.add(call.request)
                    gone_on.discard(call.request)
                case Abort():
                    self.waiting.discard(call.request)
                case PrefetchProgress(done=True):
                    gone_on.add(call.request)
                case Insert() if id(call) not in published:
                    yield from self._judge(step, call)
        self.waiting -= gone_on

    def _judge(self, step: Step, fetched: Insert) -> Iterator[Violation]:
        settings, key, end = step.serving.tree, fetched.key, len(fetched.key.units)
        window = whole_pages(settings.window or end, settings.page) if settings.gated else 0
        problems = {
            "wanted by no request": not any(leads_to(key, step.text(name)) for name in self.waiting),
            "not noted as stored": all(call.node != key for call in step.of(NoteFetched)),
            "given the wrong floor": fetched.floor != max(end - window, 0),
        }
        for problem in (problem for problem, holds in problems.items() if holds):
            yield policy(CHECK, problem, f"the fetched prefix {describe(key)} is {problem}")
