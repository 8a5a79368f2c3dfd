"""event-mirror: a router that hears only the KV events knows what the tree holds, per tier."""

from collections.abc import Iterator
from dataclasses import replace

from radixspec.models.tree import DEVICE, FULL, HOST, Prefix, Unit

from .history import Step
from .observation import describe
from .violation import Violation

CHECK = "event-mirror"
Page = tuple[str | None, tuple[Unit, ...]]  # the salt, and the whole prefix that the page ends


class EventMirror:
    def __init__(self) -> None:
        self.meaning: dict[int, Page] = {}
        self.blocks: dict[str, set[int]] = {DEVICE: set(), HOST: set()}

    def check(self, step: Step) -> Iterator[Violation]:
        return (replace(violation, facts=_facts(step, page)) for violation, page in self._follow(step))

    def _follow(self, step: Step) -> Iterator[tuple[Violation, Page | None]]:
        for event in step.seen.events:
            if event.action == "cleared":
                self.blocks = {DEVICE: set(), HOST: set()}
            elif event.action == "removed":
                if event.block not in self.blocks[event.tier]:
                    summary = f"a {event.tier} page was removed while it was not announced"
                    yield Violation(CHECK, f"{event.tier} removal", summary), self.meaning.get(event.block)
                self.blocks[event.tier].discard(event.block)
            elif event.parent is not None and event.parent not in self.meaning:
                yield Violation(CHECK, "parent", "a page was announced under a parent that never was"), None
            else:
                before = () if event.parent is None else self.meaning[event.parent][1]
                self.meaning[event.block] = (event.salt, before + event.units)
                self.blocks[event.tier].add(event.block)
        for tier in self.blocks:
            yield from self._compare(step, tier)

    def _compare(self, step: Step, tier: str) -> Iterator[tuple[Violation, Page]]:
        state, size = step.after, step.serving.tree.page
        arriving = state.pools[tier, FULL].arriving if tier == HOST and (tier, FULL) in state.pools else frozenset()
        held: set[Page] = set()
        due: set[Page] = set()
        for prefix, node in state.nodes.items():
            if slots := node.slots.get((tier, FULL)):
                ends = range(len(prefix.units), len(prefix.units) - node.length, -size)
                pages = {(prefix.namespace[1], prefix.units[:end]) for end in ends}
                held |= pages
                # A host copy is announced when its ack is seen.
                due |= set() if slots[0] in arriving else pages
        mirror = {self.meaning[block] for block in self.blocks[tier]}
        for pages, field, problem in (
            (due - mirror, "missing", "is on the {} but was never announced"),
            (mirror - held, "stale", "left the {} but is still announced"),
        ):
            if pages:
                salt, units = min(pages, key=lambda page: (len(page[1]), page[1], page[0] or ""))
                summary = f"the page that ends {describe(Prefix((None, salt), units))} {problem.format(tier)}"
                yield Violation(CHECK, f"{tier} {field}", summary), (salt, units)


def _facts(step: Step, page: Page | None) -> frozenset[str]:
    if page is None:
        return frozenset()
    salt, units = page
    extra_keys = {
        request.namespace[0]
        for request in step.requests.values()
        if request.namespace[1] == salt and request.text(step.serving).units[: len(units)] == units
    }
    return frozenset(["same page under two extra keys"] if len(extra_keys) > 1 else [])
