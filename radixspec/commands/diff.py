"""diff: the same cases on two SGLangs, and each change in behaviour with its smallest case."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from contextlib import suppress
from random import Random

import msgspec
from msgspec.structs import replace

from radixspec.campaigns.acceptance import Acceptance
from radixspec.campaigns.baseline import INHERITED
from radixspec.campaigns.campaign import campaign_on
from radixspec.campaigns.cases import one_case, saved_cases
from radixspec.campaigns.targets import base_of, describe_run, head_of, start
from radixspec.differential.compare.frames import Frame
from radixspec.differential.compare.outcome import Failure, Outcome
from radixspec.differential.errors import CannotCheck
from radixspec.differential.formats import operations as ops
from radixspec.differential.formats.case import Case, make_case, spacing_for
from radixspec.differential.formats.config import Config
from radixspec.differential.generate.gate import gate_cases, in_scope
from radixspec.differential.generate.generator import draw_operations
from radixspec.differential.generate.gpu import gpu_cases
from radixspec.differential.generate.shrink import shrink
from radixspec.differential.runner.messages import Ran, Ready, Refused, Reply, Run, Shrink
from radixspec.differential.runner.target import Runner, T, Target
from radixspec.invariants.violation import Violation
from radixspec.options import DiffOptions
from radixspec.reports.report import Report
from radixspec.reports.story import tell_config

from .replay import explain

SHRINK_ATTEMPTS = 250
FATAL_SHRINK_ATTEMPTS = 20  # each hang costs seconds
_POOLS = Config(rows=4, full_pages=48, swa_pages=48, states=20)
_TREES = [replace(_POOLS, window=window, mamba=mamba) for mamba in (None, "no_buffer") for window in (None, 4)]
_TRAFFIC_CASES, _TRAFFIC_DRAWS = 6, 90


class Pair(Runner):
    """Two targets that a campaign can take for one. Their only failure is to differ."""

    def __init__(self, base: Target, head: Target) -> None:
        self.base, self.head, self.setup = base, head, head.setup

    @property
    def about(self) -> Ready:
        return self.head.about

    def perform_all(self, tasks: Iterable[T]) -> Iterator[tuple[T, Reply]]:
        ours, theirs = itertools.tee(replace(task, record=True) if isinstance(task, Run) else task for task in tasks)
        for (task, old), (_, new) in zip(self.base.perform_all(ours), self.head.perform_all(theirs), strict=True):
            if isinstance(old, Ran) and isinstance(new, Ran):
                yield task, Ran(_compared(old.outcome, new.outcome))
            else:
                yield task, old if isinstance(old, Refused) else new

    def shrink(self, task: Shrink) -> Case:
        def step_of(case: Case) -> int | None:
            with suppress(CannotCheck):
                if failure := self.outcome(Run(case, spacing=spacing_for(case))).find(task.signature):
                    return failure.step
            return None

        return shrink(task.case, step_of, FATAL_SHRINK_ATTEMPTS if task.fatal else SHRINK_ATTEMPTS)


def _compared(old: Outcome, new: Outcome) -> Outcome:
    if skipped := old.skipped or new.skipped:
        return Outcome(skipped=skipped)
    first = min([*_broken_on_one_side(old, new), *_changes(old, new)], key=lambda each: each.step, default=None)
    if first is None and new.died:
        first = replace(new.failures[0], known=INHERITED)  # so that it counts toward an early stop
    core = first.core.split(" and ")[0] if first else ""
    frames = [
        Frame(after.remark, {"base": before.trees.get(core, []), "head": after.trees.get(core, [])}, {})
        for before, after in zip(old.frames, new.frames, strict=False)
    ]
    return replace(new, failures=[first] if first else [], frames=frames)


def _broken_on_one_side(old: Outcome, new: Outcome) -> Iterator[Failure]:
    """Wrong bytes and exceptions show in no digest."""
    for side, one, other in (("head", new, old), ("base", old, new)):
        shared = {(failure.violation.signature, failure.step) for failure in other.failures}
        for failure in one.failures:
            broken = failure.violation
            if broken.kind == "contract" and (broken.signature, failure.step) not in shared:
                summary = f"only in {side}, {broken.summary}"
                violation = Violation(broken.check, f"{side} {broken.field}", summary, broken.details, kind="change")
                yield Failure(violation, failure.step, failure.core)


def _changes(old: Outcome, new: Outcome) -> Iterator[Failure]:
    for core in (core for core in new.behaviour if core in old.behaviour):
        for step, (before, after) in enumerate(zip(old.behaviour[core], new.behaviour[core], strict=False)):
            if before != after:
                aspect = next(name for name in after | before if before.get(name) != after.get(name))
                summary = f"base and head differ on {aspect}"
                details: tuple[str, ...] = ()
                if old.frames:
                    told = [side.frames[step].facts[core].get(aspect, {}) for side in (old, new)]
                    subject = next((key for key in told[1] | told[0] if told[0].get(key) != told[1].get(key)), "")
                    summary += f" {subject}"
                    details = (f"base: {told[0].get(subject, 'none')}", f"head: {told[1].get(subject, 'none')}")
                yield Failure(Violation("behaviour", aspect, summary, details, kind="change"), step, core)
                break


def diff(options: DiffOptions, report: Report) -> None:
    report.seed, head = options.seed, head_of(options)
    if options.case:
        case, options = one_case(options, options.case)
    else:
        saved = [case for case in saved_cases(options, head, report) if in_scope(case, options.tiers, options.drivers)]
    with (
        start(options, base_of(options, head), is_base=True) as old,
        start(options, head) as new,
        campaign_on(Pair(old, new), report, options, Acceptance()) as campaign,
    ):
        describe_run(report, new, old)
        if options.case:
            explain(campaign, case, options.case)
            return
        fixed = gate_cases if options.device == "cpu" else gpu_cases
        campaign.run(fixed(options.seed, options.tiers, options.drivers), "gate")
        campaign.run(saved, "saved")
        _compare_defaults(old, new, report)


def _traffic(tree: Config, defaults: dict[str, object]) -> Iterator[Case]:
    """Requests alone, in a pool that they overflow."""
    try:
        config = msgspec.convert(msgspec.to_builtins(tree) | defaults, Config)
    except msgspec.ValidationError as error:
        raise CannotCheck(f"this SGLang has a default that radixspec cannot run: {error}. Add it to Config.") from None
    for seed in range(_TRAFFIC_CASES):
        drawn = draw_operations(Random(seed), tree, _TRAFFIC_DRAWS)
        requests = [op for op in drawn if isinstance(op, ops.Admit | ops.Decode | ops.Finish)]
        yield make_case(config, *(each for op in requests for each in (op, ops.Settle())))


def _hit_tokens(target: Target, tree: Config, defaults: dict[str, object]) -> int:
    outcomes = target.outcomes(Run(case, spacing=len(case.ops)) for case in _traffic(tree, defaults))
    return sum(outcome.hit_tokens for outcome in outcomes)


def _compare_defaults(old: Target, new: Target, report: Report) -> None:
    flags = [target.invoke("defaults:read") for target in (old, new)]
    tiers: dict[str, dict[str, None]] = {"": {"write_policy": None}}
    if new.setup.tiers != ("device",):
        tiers[" with HiCache"] = {}
    hits = {}
    for tree, tier in itertools.product(_TREES, tiers):
        sides = zip((old, new), flags, strict=True)
        hits[tell_config(tree).partition(",")[0] + tier] = [
            _hit_tokens(it, tree, own | tiers[tier]) for it, own in sides
        ]
    changed = {name: [value, flags[1][name]] for name, value in flags[0].items() if value != flags[1][name]}
    rows = [{"tree": name, "base": base, "head": head} for name, (base, head) in hits.items()]
    report.extra = {"hit_tokens": rows, "changed_defaults": changed}
    lines = [f"  {name:28} base {base:5,}   head {head:5,}" for name, (base, head) in hits.items() if base != head]
    title = f"hit tokens under each side's default flags: {'changed' if lines else 'the same'}"
    lines += [f"  the default {name.replace('_', ' ')} went from {a} to {b}" for name, (a, b) in changed.items()]
    report.other_failures += bool(lines)
    report.sections.append("\n".join([title, *lines]))
