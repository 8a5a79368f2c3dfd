"""The part of the gate that runs SGLang's CUDA branches and kernels, in a second server with an emulated GPU."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import cache, cached_property, partial

from radixspec.differential.errors import NOT_EMULATED, CannotCheck
from radixspec.differential.formats.case import Case
from radixspec.differential.generate.gpu import few_gpu_cases, gpu_cases
from radixspec.differential.runner.messages import Ready, Reply, Shrink
from radixspec.differential.runner.sources import Source
from radixspec.differential.runner.target import Runner, T
from radixspec.options import Options
from radixspec.reports.report import Report
from radixspec.reports.work import Work

from .baseline import Baseline
from .blame import Blamer
from .campaign import Campaign
from .targets import start

# A kernel, a pool, an allocator, or what launches a copy.
_NEAR_KERNELS = re.compile(r"kernels/|srt/(mem_cache/.*(pool|alloc|kv/|transfer|slot)|.*cache_controller)")


class _OnDemand(Runner):
    """Base is imported only if there is a failure to ask it about."""

    def __init__(self, begin: Callable[[], Runner]) -> None:
        self.begin = begin

    @cached_property
    def started(self) -> Runner:
        return self.begin()

    @property
    def about(self) -> Ready:
        return self.started.about

    def perform_all(self, tasks: Iterable[T]) -> Iterator[tuple[T, Reply]]:
        return self.started.perform_all(tasks)

    def shrink(self, task: Shrink) -> Case:
        return self.started.shrink(task)


class Emulation:
    """The spec has judged the same policies on the CPU, and is left out."""

    def __init__(
        self, main: Campaign, running: ExitStack, head: Source, base: Source | None, saved: list[Case]
    ) -> None:
        options = replace(main.options, device="emulated", cores=("python",), rust_crate=None)
        self.main, change = main, main.change
        scope = options.tiers, options.drivers
        is_near = any(map(_NEAR_KERNELS.match, change.files))
        self.cases = [*(gpu_cases(options.seed, *scope) if is_near else few_gpu_cases(*scope)), *saved]
        if not self.cases:
            return
        options = replace(options, drivers=tuple(sorted({case.driver for case in self.cases})))
        self.start = cache(partial(self._started, options, running, head, base))
        if options.jobs > 1 and not options.fail_fast:  # or it may never be needed
            self.start()

    def _started(self, options: Options, running: ExitStack, head: Source, base: Source | None) -> Campaign:
        change = self.main.change
        target = running.enter_context(start(options, head, traced=tuple(change.statements)))
        old = _OnDemand(lambda: running.enter_context(start(options, base, is_base=True))) if base else None
        campaign = Campaign(target, Report(), options, base=Baseline(old) if old else None)
        campaign.findings.blamer = Blamer(target, old, change if base else None)
        target.begin(map(campaign.task, self.cases))
        return campaign

    def finish(self) -> None:
        if not self.cases:
            return
        campaign = self.start()
        own, report = campaign.report, self.main.report
        try:
            campaign.run(self.cases, "emulated")
        except CannotCheck as refusal:
            own.add_error(str(refusal))
        finally:
            campaign.findings.save()
            report.findings += own.new
        # A change may well use more of CUDA than is emulated, and must still get through.
        for error in own.errors:
            if error.startswith(NOT_EMULATED):
                report.not_emulated.append(error.rstrip("."))
            else:
                report.add_error(f"on the emulated GPU: {error}")
        report.add(Work(cases=own.cases, steps=own.steps, skipped=own.skipped, kernels=own.kernels, emulated=own.cases))
        report.notes += own.notes
        self.main.points |= campaign.points
