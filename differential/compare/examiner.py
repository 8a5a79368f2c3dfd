"""The checks and the spec, following one rank of one core."""

from collections.abc import Collection, Iterator
from dataclasses import replace

from radixspec.differential.formats.config import Config
from radixspec.invariants import causes
from radixspec.invariants.judge import Judge, Scope
from radixspec.invariants.observation import Observation, Snapshot
from radixspec.invariants.situations import situations
from radixspec.invariants.violation import Violation
from radixspec.models.deviations import Deviation
from radixspec.models.events import Event
from radixspec.models.serving.requests import Serving
from radixspec.models.state import Tie

from .shadow import Shadow, snapshot_of

# Only the spec can tell these. Once it has stopped, or for a release that has none, they are taken to hold.
_TOLD_BY_THE_SPEC = frozenset(["tied victims", *(f"deviation: {deviation}" for deviation in Deviation)])


class Examiner:
    def __init__(
        self,
        config: Config,
        serving: Serving,
        every_step: bool,
        has_spec: bool,
        deviations: Collection[Deviation],
        new_choices: Collection[str],
    ) -> None:
        has_spec, knows_the_tiers = has_spec and not new_choices, not any("hicache" in flag for flag in new_choices)
        # A directed case's two ranks have a store each. Later stages, and a decode server, follow what was decided.
        follows = serving.scheduling and (serving.scheduling.stage or serving.scheduling.role == "decode")
        follows = follows or serving.uses_tickets  # the rules of storage are not stated for them
        has_storage = config.storage and config.ranks == 1 and knows_the_tiers and not follows
        scope = Scope(
            every_step, has_spec, config.kv_events, has_storage, config.linker, config.prefetch_policy, knows_the_tiers
        )
        self.judge = Judge(serving, scope)
        self.shadow = Shadow(config.settings(), deviations)
        self.follows_spec = has_spec
        self.departure: tuple[int, str] | None = None  # from the spec: after how many calls, and how
        self.situations: set[str] = set()  # of the latest step
        self.facts: set[str] = set()  # likewise, the known causes that explain what happened in it

    def examine(self, seen: Observation, operation: str) -> list[Violation]:
        step, violations = self.judge.judge(seen, operation)
        self.situations, self.facts = set(situations(step)), set()
        self.judge.history.tally.count("spec", self.follows_spec)
        return violations + self._follow_spec(step.calls, step.after)

    def examine_up_to_an_exception(self, calls: list[Event], operation: str) -> list[Violation]:
        step, violations = self.judge.judge_up_to_an_exception(calls, operation)
        self.situations, self.facts = set(situations(step)), set(causes.of_an_exception(step))
        mismatches = self._follow_spec(step.calls, None)
        if not mismatches or self.shadow.run.followed < len(self.shadow.calls) - 1:
            self.facts.add("the spec does not dispute the last call")
        return violations + mismatches

    def _follow_spec(self, calls: list[Event], state: Snapshot | None) -> list[Violation]:
        if not self.follows_spec:
            self.facts |= _TOLD_BY_THE_SPEC
            return []
        mismatch = self.shadow.follow(calls, state)
        self.situations |= self.shadow.situations
        if mismatch:  # it no longer describes this core, so the checks go on alone
            self.follows_spec, self.departure = False, (self.shadow.run.followed, mismatch.signature)
        return [mismatch] if mismatch else []

    def spec_state(self) -> Snapshot:
        tree = self.shadow.run.tree
        return replace(snapshot_of(tree), by_recency=[it.name for it in sorted(tree.nodes(), key=lambda it: -it.used)])


def ties_broken_differently(one: Examiner, other: Examiner) -> Iterator[str]:
    """Two that left the spec in the same way may have met any tie since."""
    may_have_met_any = not one.follows_spec and one.departure == other.departure
    for tie in Tie:
        picks = zip(one.shadow.picks(tie), other.shadow.picks(tie), strict=False)
        if may_have_met_any or any(mine != theirs for mine, theirs in picks):
            yield f"another order among {tie}"
