"""diff: the same cases on two SGLangs, and each change in behaviour with its smallest case."""

from __future__ import annotations

import itertools
from argparse import Namespace
from collections.abc import Iterable, Iterator
from contextlib import suppress
from random import Random
from typing import Any

import msgspec
from msgspec.structs import replace

from radixspec.campaigns.targets import base_of, campaign_on, head_of, start
from radixspec.differential.compare.frames import Frame
from radixspec.differential.compare.outcome import Failure, Outcome
from radixspec.differential.errors import CannotCheck
from radixspec.differential.formats import operations as ops
from radixspec.differential.formats.case import Case, make_case
from radixspec.differential.formats.config import Config
from radixspec.differential.generate.gate import gate_cases, in_scope
from radixspec.differential.generate.generator import draw_operations
from radixspec.differential.generate.shrink import shrink
from radixspec.differential.runner.messages import Ran, Refused, Reply, Run, Shrink, Shrunk
from radixspec.differential.runner.target import Target
from radixspec.invariants.violation import Violation
from radixspec.reports.report import Report
from radixspec.reports.story import tell_config

from .check import one_case, saved_cases

SHRINK_ATTEMPTS = 250
FATAL_SHRINK_ATTEMPTS = 20  # each hang costs seconds
_TREES: tuple[dict[str, Any], ...] = ({}, {"window": 4}, {"mamba": "no_buffer"}, {"window": 4, "mamba": "no_buffer"})
_TRAFFIC_CASES, _TRAFFIC_DRAWS = 6, 90


class Pair:
    """Two targets that a campaign can take for one. Their only failure is to differ."""

    def __init__(self, base: Target, head: Target) -> None:
        self.base, self.head, self.setup, self.about = base, head, head.setup, head.about

    def perform_all(self, tasks: Iterable[Run]) -> Iterator[tuple[Run, Reply]]:
        ours, theirs = itertools.tee(replace(task, record=True) for task in tasks)
        for (task, old), (_, new) in zip(self.base.perform_all(ours), self.head.perform_all(theirs), strict=True):
            if isinstance(old, Ran) and isinstance(new, Ran):
                yield task, Ran(_compared(old.outcome, new.outcome))
            else:
                yield task, old if isinstance(old, Refused) else new

    def perform(self, task: Run | Shrink) -> Any:
        if isinstance(task, Shrink):
            attempts = FATAL_SHRINK_ATTEMPTS if task.fatal else SHRINK_ATTEMPTS
            return Shrunk(shrink(task.case, lambda case: self._step_of(case, task.signature), attempts))
        ((_, reply),) = self.perform_all([task])
        if isinstance(reply, Refused):
            raise CannotCheck(reply.reason)
        return reply

    def _step_of(self, case: Case, signature: str) -> int | None:
        with suppress(CannotCheck):
            if failure := self.perform(Run(case)).outcome.find(signature):
                return int(failure.step)
        return None


def _compared(old: Outcome, new: Outcome) -> Outcome:
    if skipped := old.skipped or new.skipped:
        return Outcome(skipped=skipped)
    first = min([*_broken_on_one_side(old, new), *_changes(old, new)], key=lambda each: each.step, default=None)
    core = first.core.split(" and ")[0] if first else ""
    frames = [
        Frame(after.remark, {"base": before.trees.get(core, []), "head": after.trees.get(core, [])}, {})
        for before, after in zip(old.frames, new.frames, strict=False)
    ]
    return replace(new, failures=[first] if first else [], frames=frames)


def _broken_on_one_side(old: Outcome, new: Outcome) -> Iterator[Failure]:
    """Wrong bytes and exceptions show in no digest."""
    for side, one, other in (("head", new, old), ("base", old, new)):
        shared = {(failure.violation.check, failure.step) for failure in other.failures}
        for failure in one.failures:
            broken = failure.violation
            if broken.kind == "contract" and (broken.check, failure.step) not in shared:
                summary = f"only in {side}, {broken.summary}"
                violation = Violation(broken.check, f"{side} {broken.field}", summary, broken.details, "change")
                yield Failure(violation, failure.step, failure.core)


def _changes(old: Outcome, new: Outcome) -> Iterator[Failure]:
    for core in (core for core in new.behaviour if core in old.behaviour):
        for step, (before, after) in enumerate(zip(old.behaviour[core], new.behaviour[core], strict=False)):
            if before != after:
                aspect = next(name for name in after | before if before.get(name) != after.get(name))
                summary, details = f"base and head differ on {aspect}", ()
                if old.frames:
                    told = [side.frames[step].facts[core].get(aspect, {}) for side in (old, new)]
                    subject = next((key for key in told[1] | told[0] if told[0].get(key) != told[1].get(key)), "")
                    summary += f" {subject}"
                    details = (f"base: {told[0].get(subject, 'none')}", f"head: {told[1].get(subject, 'none')}")  # type: ignore[assignment]
                yield Failure(Violation("behaviour", aspect, summary, details, "change"), step, core)
                break


def diff(options: Namespace, report: Report) -> None:
    report.seed = options.seed
    head = head_of(options)
    saved = [case for case in saved_cases(options, head) if in_scope(case, options.tiers)]
    saved = [one_case(options)] if options.case else saved
    with start(options, base_of(options, head), is_base=True) as old, start(options, head) as new:
        pair: Any = Pair(old, new)
        with campaign_on(pair, report, options.out) as campaign:
            if options.case:
                campaign.replay(options.case, saved[0])
                return
            cases = [*gate_cases(options.seed, options.tiers), *saved]
            campaign.run(cases, stop=lambda: bool(options.fail_fast and report.failures))
        report.extra["base"] = old.about.version
        _compare_defaults(old, new, report)


def _traffic(tree: dict[str, Any], defaults: dict[str, Any]) -> Iterator[Case]:
    """Requests alone, in a pool that they overflow."""
    shape = Config(rows=4, full_pages=48, swa_pages=48, states=20, **tree)
    try:
        config = msgspec.convert(msgspec.to_builtins(shape) | defaults, Config)
    except msgspec.ValidationError as error:
        raise CannotCheck(f"this SGLang has a default that radixspec cannot run: {error}. Add it to Config.") from None
    for seed in range(_TRAFFIC_CASES):
        drawn = draw_operations(Random(seed), shape, _TRAFFIC_DRAWS)
        requests = [op for op in drawn if isinstance(op, ops.Admit | ops.Decode | ops.Finish)]
        yield make_case(config, *(each for op in requests for each in (op, ops.Settle())))


def _hit_tokens(target: Target, tree: dict[str, Any], defaults: dict[str, Any]) -> int:
    replies = target.perform_all(Run(case, spacing=len(case.ops)) for case in _traffic(tree, defaults))
    return sum(reply.outcome.hit_tokens for _, reply in replies if isinstance(reply, Ran))


def _compare_defaults(old: Target, new: Target, report: Report) -> None:
    flags = [target.invoke("defaults:read") for target in (old, new)]
    rows = []
    for tree, hicache in itertools.product(_TREES, [False, True][: 1 + (new.setup.tiers != ("device",))]):
        tier = {} if hicache else {"write_policy": None}
        base, head = (_hit_tokens(target, tree, own | tier) for target, own in zip((old, new), flags, strict=True))
        name = tell_config(Config(**tree)).partition(",")[0] + " with HiCache" * hicache
        rows.append({"tree": name, "base": base, "head": head})
    changed = {name: [value, flags[1][name]] for name, value in flags[0].items() if value != flags[1][name]}
    report.extra |= {"hit_tokens": rows, "changed_defaults": changed}
    moved = [row for row in rows if row["base"] != row["head"]]
    report.other_failures += bool(moved)
    report.sections.append(
        "\n".join(
            [f"hit tokens under each side's default flags: {'changed' if moved else 'the same'}"]
            + [f"  {row['tree']:28} base {row['base']:5,}   head {row['head']:5,}" for row in moved]
            + [f"  the default {name.replace('_', ' ')} went from {a} to {b}" for name, (a, b) in changed.items()]
        )
    )
