"""fuzz: fresh cases, and variations of those that reached something new. It resumes from its output folder."""

from __future__ import annotations

import itertools
import json
import random
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

import msgspec
from filelock import FileLock, Timeout

from radixspec.campaigns.campaign import Campaign, campaign_on
from radixspec.campaigns.targets import acceptance_of, head_of, identify_run, start
from radixspec.differential.compare.outcome import Outcome
from radixspec.differential.errors import CannotCheck
from radixspec.differential.formats.case import DEPLOYED, Case, load_case, weight_of
from radixspec.differential.formats.files import digest_of, read_versioned, write_whole
from radixspec.differential.generate.deployments import DEPLOYMENTS, with_own_backend
from radixspec.differential.generate.gate import SEEDS_PER_RUN, driver_of, generated, in_scope, lane_of
from radixspec.differential.generate.gpu import for_a_gpu
from radixspec.differential.generate.novelty import with_choice
from radixspec.differential.generate.shapes import SHAPES, extreme
from radixspec.differential.generate.variation import vary
from radixspec.differential.runner.messages import Run
from radixspec.differential.runner.target import MOST_QUEUED
from radixspec.differential.runner.tracing import CACHE_FILES, DEPLOYMENT_FILES, SCHEDULER_FILES
from radixspec.options import FuzzOptions
from radixspec.reports.report import Report
from radixspec.reports.work import Work

STATE_FILES = "campaign*.state"
LOCK_FILE = ".campaign.state.lock"
FORMAT: Literal[2] = 2
SAVE_SECONDS = 2
VARIED_SHARE = 0.35
NEW_CHOICE_SHARE = 0.2
# Some checks need the state before and after one operation. Most cases go without them, which is much quicker.
SPACINGS = (1, 16, 16)
EXTREME_EVERY = 600
_EXTREME_SIZES = {"deep": 400, "split": 1500, "wide": 1200, "long": 8000}  # each costs a few seconds at most


class State(msgspec.Struct):
    format: Literal[1, 2]
    scope: str  # a digest of the tree, and of everything else but the seed that decides the results
    seed: int
    seed_was_given: bool = False
    done: int = 0
    seconds: float = 0.0
    finished: bool = False
    work: Work = msgspec.field(default_factory=Work)
    points: set[int] = set()
    corpus: list[tuple[int, Case]] = []  # each case that reached something first, with its number
    findings: list[str] = []  # their case files
    errors: list[str] = []


def _unfinished(folder: Path) -> list[State]:
    """The latest first."""
    states = []
    for path in sorted(folder.glob(STATE_FILES), key=lambda path: -path.stat().st_mtime):
        try:
            states.append(read_versioned(path, State, "campaign state", FORMAT))
        except CannotCheck:
            raise CannotCheck(
                f"{path} is not a campaign that can be resumed. Delete it, or use another --out."
            ) from None
    return [state for state in states if not state.finished]


class Fuzzer:
    def __init__(self, options: FuzzOptions, campaign: Campaign, unfinished: list[State]) -> None:
        self.options, self.campaign, self.report = options, campaign, campaign.report
        scope, given = digest_of([self.report.run, options.shard]), options.given_seed
        own = (state for state in unfinished if state.scope == scope and given in (None, state.seed))
        seed = random.randrange(1, 1 << 31) if given is None else given
        self.state = state = next(own, None) or State(FORMAT, scope, seed, seed_was_given=given is not None)
        self.report.seed, self.report.new_choices = state.seed, campaign.target.about.new_choices
        self.report.run["seeds"] = str(state.seed) if state.seed_was_given else "random"
        self.report.add(state.work)
        self.report.errors += state.errors
        if state.done:
            self.report.notes.append(f"resumed after {state.done:,} cases and {state.seconds:.0f} s")
        self._rerun_findings(unfinished)
        self.origin, self.saved_at = time.monotonic() - state.seconds, state.seconds

    def _rerun_findings(self, unfinished: list[State]) -> None:
        """Also those of other trees and seeds, which nobody may have seen. A mended one goes."""
        for path in dict.fromkeys(
            self.options.out / Path(name).name for state in unfinished for name in state.findings
        ):
            runnable = path.exists() and in_scope(load_case(path), self.options.tiers, self.options.drivers)
            fails = runnable and self.campaign.findings.restore(path, self.campaign.again)
            if not fails and path.name in self.state.findings:
                self.report.add_error(f"{path} failed on this same tree before, and now is gone or passes.")

    def _tasks(self) -> Iterator[Run]:
        state, options, tiers, shard = self.state, self.options, self.options.tiers, self.options.shard
        choices = [(flag, value) for flag, values in self.report.new_choices.items() for value in values]
        on_cpu = self.options.device == "cpu"
        for number in itertools.count(state.done):
            shared_number = number * shard.of + shard.number - 1
            rng = random.Random(f"fuzz {state.seed * SEEDS_PER_RUN + shared_number}")
            # Later results may or may not be in yet, so using them would make the run depend on --jobs.
            lane = DEPLOYED if options.deployments else (lane_of if on_cpu else driver_of)(number, options.drivers)
            parents = [case for at, case in state.corpus if at < number - MOST_QUEUED and case.lane == lane]
            if options.storage_backend:
                case = generated(shared_number, state.seed, ("storage",), "served")
                yield self.campaign.task(with_own_backend(case) or case)
            elif number % EXTREME_EVERY == EXTREME_EVERY - 1 and lane == "directed" and on_cpu:
                name = rng.choice(list(SHAPES))
                yield self.campaign.task(extreme(rng, SHAPES[name], rng.randint(1, _EXTREME_SIZES[name]), tiers))
            elif parents and rng.random() < VARIED_SHARE:
                # The later a case was the first to reach something, the rarer that is.
                parent = parents[int(len(parents) * rng.random() ** 0.5)]
                yield self.campaign.task(vary(rng, parent, tiers), rng.choice(SPACINGS))
            else:
                case = generated(shared_number, state.seed, tiers, lane, options.deployments or DEPLOYMENTS)
                case = case if on_cpu else for_a_gpu(case, rng)
                if choices and rng.random() < NEW_CHOICE_SHARE:
                    case = with_choice(case, *rng.choice(choices)) or case
                yield self.campaign.task(case, rng.choice(SPACINGS))

    def run(self) -> None:
        state, situations = self.state, set(self.report.situations)
        try:
            for case, outcome in self.campaign.judged(self._tasks()):
                self._learn(case, outcome, situations)
                if state.seconds >= self.options.budget:
                    break
                if state.seconds - self.saved_at >= SAVE_SECONDS or self._news() != (state.findings, state.errors):
                    self._save()
            state.finished = True
        finally:
            self.report.extra = {"points": len(state.points), "corpus": len(state.corpus)}
            self._save()

    def _learn(self, case: Case, outcome: Outcome, situations: set[str]) -> None:
        state = self.state
        is_first = not (outcome.points <= state.points and outcome.situations.keys() <= situations)
        if is_first and not outcome.new and weight_of(case) == 1:
            state.corpus.append((state.done, case))
        state.points |= outcome.points
        situations.update(outcome.situations)
        state.done, state.seconds = state.done + 1, time.monotonic() - self.origin

    def _news(self) -> tuple[list[str], list[str]]:
        return [Path(finding.case).name for finding in self.report.new if finding.case], list(self.report.errors)

    def _save(self) -> None:
        state = self.state
        self.campaign.findings.save()
        (state.findings, state.errors), state.work = self._news(), Work()
        state.work.add(self.report)
        name = STATE_FILES.replace("*", f"-{digest_of([state.scope, state.seed])}")
        write_whole(self.options.out / name, json.dumps(msgspec.to_builtins(state)))
        self.saved_at = state.seconds


def fuzz(options: FuzzOptions, report: Report) -> None:
    lock = FileLock(options.out / LOCK_FILE, timeout=0)
    try:
        options.out.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except Timeout:
        raise CannotCheck(f"another fuzz run is using {options.out}. Choose another folder with --out.") from None
    except OSError as error:
        raise CannotCheck(
            f"{options.out} is not a folder to write in: {error.strerror}. Choose another --out."
        ) from None
    try:
        head, unfinished = head_of(options), _unfinished(options.out)
        traced = CACHE_FILES + (*SCHEDULER_FILES, *DEPLOYMENT_FILES) * ("served" in options.drivers)
        with (
            start(options, head, traced) as target,
            campaign_on(target, report, options, acceptance_of(options, head)) as campaign,
        ):
            identify_run(report, target, {"head": head})
            report.run["deployments"] = ",".join(options.deployments)
            Fuzzer(options, campaign, unfinished).run()
    finally:
        lock.release()
