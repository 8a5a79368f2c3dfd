"""Holds a checkout to what its accepted.json recorded. The workers never see it, so it can hide nothing from them."""

import math
import zlib
from collections import Counter
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from string import ascii_letters, digits

from radixspec.differential.compare.outcome import ACCEPTED_CHECK, Failure, Outcome
from radixspec.differential.formats.case import Case, case_digest, spacing_for
from radixspec.differential.formats.files import digest_of
from radixspec.differential.formats.known import FORMAT, Known, KnownFile, KnownRefutation, Recorded
from radixspec.differential.runner.trees import own_digest
from radixspec.invariants.proofs.evidence import Counterexample
from radixspec.invariants.violation import Violation
from radixspec.reports.story import plural
from radixspec.reports.work import length_of

_LETTERS = ascii_letters + digits


def traces(outcome: Outcome) -> dict[str, str]:
    """Each core's behaviour: a digest of it all, then a letter for each step, which says where a change begins."""
    return {
        core: f"{digest_of(steps)} {''.join(_letter(step) for step in steps)}"
        for core, steps in outcome.behaviour.items()
    }


def _letter(step: dict[str, int]) -> str:
    return _LETTERS[zlib.crc32(repr(sorted(step.items())).encode()) % len(_LETTERS)]


def _is_a_lag(signature: str) -> bool:
    return signature.startswith("parity/")


def spec_failures(outcome: Outcome) -> list[Failure]:
    return [failure for failure in outcome.new if failure.violation.kind == "spec"]


@dataclass
class Acceptance:
    file: KnownFile = KnownFile(FORMAT)  # noqa: RUF009
    command: str = "radixspec accept"
    folder: Path = Path()  # that the entries' cases are relative to
    has_own_rules: bool = False  # then it is Rust that differs from the spec while it lags
    lagging: Counter[bool] = field(default_factory=Counter)  # cases in which Rust lagged: whether it still does

    def lags(self, outcome: Outcome) -> list[Failure]:
        """The differences between the cores that follow from one of the spec, in the core that leads."""
        leaving = "rust" if self.has_own_rules else "python"
        departures = [failure.step for failure in spec_failures(outcome) if failure.core == leaving]
        first = min(departures, default=math.inf)
        return [failure for failure in outcome.new if failure.violation.kind == "parity" and failure.step >= first]

    @cached_property
    def lagging_entries(self) -> set[str]:
        records = self.file.snapshot.values()
        return {name for record in records for signature, name in record.accepted.items() if _is_a_lag(signature)}

    def notes(self) -> list[str]:
        still, caught_up = self.lagging[True], self.lagging[False]
        notes = [f"Rust lags behind Python in {plural(still, 'case')}, as accepted"] * bool(still)
        renewal = f"Rust no longer lags in {plural(caught_up, 'case')}; `{self.command}` holds it to that"
        return notes + [renewal] * bool(caught_up)

    def leave_to_the_contracts(self, outcome: Outcome) -> bool:
        """For a case that depends on the base, which `accept` may not have had. Says if a difference was dropped."""
        dropped = [*spec_failures(outcome), *self.lags(outcome)] if self.file.findings else []
        outcome.failures = [failure for failure in outcome.failures if failure not in dropped]
        return bool(dropped)

    @cached_property
    def outdated(self) -> bool:
        """Then a case that no longer matches may have changed with radixspec, and not with SGLang."""
        return bool(self.file.entries) and self.file.recorded_by != own_digest()

    @property
    def renewal(self) -> str:
        return (
            "accepted.json has no snapshot that this radixspec can confirm, so a further change could hide behind it. "
            f"On a checkout with no other change, run `{self.command}`, and commit the result."
        )

    def recorded(self, case: Case) -> Recorded | None:
        return self.file.snapshot.get(case_digest(case)) if self.file.snapshot else None

    def needs_behaviour(self, case: Case) -> bool:
        return self.recorded(case) is not None

    def resembling(self, case: Case, failure: Failure, outcome: Outcome) -> list[Known]:
        reached = {prefix + name for name in outcome.situations for prefix in ("", "earlier: ")}
        return [entry for entry in self.file.findings if entry.covers(failure.violation, case.config, reached)]

    def review(self, case: Case, outcome: Outcome, fresh: bool) -> bool:
        """Marks what is accepted, and adds a failure if an accepted case has changed.

        A fresh case has no snapshot, so there an entry covers whatever resembles it. Returns whether one did.
        """
        failures, lags = spec_failures(outcome), self.lags(outcome)
        if recorded := self.recorded(case):
            change = self.change_from(recorded, case, outcome)
            for failure in (*failures, *lags):
                failure.known = recorded.accepted.get(failure.signature)
            if any(map(_is_a_lag, recorded.accepted)) and len(outcome.behaviour) > 1 and not change:
                self.lagging[bool(lags)] += 1
            if change:
                outcome.failures = [each for each in outcome.failures if each.known not in self.file.ids]
                # A difference that was never accepted can be shrunk, so it tells the change better.
                outcome.failures += [] if spec_failures(outcome) else [change]
            return False
        for failure in failures if fresh else ():
            names = (entry.id for entry in self.resembling(case, failure, outcome))
            is_python_on_its_own_rules = self.has_own_rules and failure.core == "python"
            failure.known = next(
                (it for it in names if not (is_python_on_its_own_rules and it in self.lagging_entries)), None
            )
        for lag in lags:
            lag.known = next((it.known for it in failures if it.known in self.lagging_entries), None)
        return any(failure.known for failure in failures)

    def change_from(self, recorded: Recorded, case: Case, outcome: Outcome) -> Failure | None:
        for core, trace in traces(outcome).items():
            # A core that was left out of `accept` must do as the other did.
            allowed = recorded.behaviour.get(core) or [it for own in recorded.behaviour.values() for it in own]
            if core == "rust" and any(map(_is_a_lag, recorded.accepted)):  # it may have been ported since
                allowed = [*allowed, *recorded.behaviour.get("python", ())]
            if trace not in allowed:
                now, before = (each.partition(" ")[2] for each in (trace, next(iter(allowed), "")))
                same = next((at for at, letter in enumerate(now) if letter != before[at : at + 1]), len(now))
                step = min((same + 1) * spacing_for(case), length_of(case)) - 1
                return Failure(self._changed(recorded, outcome), step, core)
        return None

    def _changed(self, recorded: Recorded, outcome: Outcome) -> Violation:
        reasons = [entry.reason for entry in self.file.findings if entry.id in recorded.accepted.values()]
        differences = [failure.violation.summary for failure in spec_failures(outcome)]
        details = (
            f"accepted: {'; '.join(dict.fromkeys(reasons))}",
            f"now: {differences[0]}" if differences else "now: it agrees with the spec, as if that change were undone",
            f"If this is meant, run `{self.command} --reason TEXT`.",
        )
        return Violation(ACCEPTED_CHECK, "changed", "the case no longer does what was accepted", details, kind="spec")

    def set_aside(self, case: Case, outcome: Outcome) -> bool:
        """Drops the failures that only a renewed snapshot can settle, and says if there were any."""
        unsettled = [
            failure
            for failure in spec_failures(outcome)
            if self.outdated and (failure.violation.check == ACCEPTED_CHECK or self.resembling(case, failure, outcome))
        ]
        unsettled += self.lags(outcome) if unsettled else []
        outcome.failures = [failure for failure in outcome.failures if failure not in unsettled]
        return bool(unsettled)

    def entry_for(self, obligation: str, found: Counterexample) -> KnownRefutation | None:
        """The one that recorded this very counterexample."""
        digest = digest_of(found.behaviour)
        entries = (entry for entry in self.file.obligations if entry.covers(obligation, found))
        return next((entry for entry in entries if any(digest in own for own in entry.snapshot.values())), None)

    def awaits_renewal(self, obligation: str, found: Counterexample) -> bool:
        return self.outdated and any(entry.covers(obligation, found) for entry in self.file.obligations)
