"""fuzz: fresh cases, and variations of those that reached something new. It resumes from its output folder."""

from __future__ import annotations

import itertools
import random
import time
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

import msgspec
from filelock import FileLock, Timeout

from radixspec.campaigns.campaign import Campaign
from radixspec.campaigns.targets import campaign_on, head_of, start
from radixspec.differential.compare.outcome import Outcome
from radixspec.differential.errors import CannotCheck
from radixspec.differential.formats.case import Case, spacing_for, weight_of
from radixspec.differential.formats.files import read_versioned, write_whole
from radixspec.differential.generate.gate import SEEDS_PER_RUN, generated
from radixspec.differential.generate.shapes import SHAPES, extreme
from radixspec.differential.generate.variation import vary
from radixspec.differential.runner.messages import Run
from radixspec.differential.runner.target import MOST_QUEUED
from radixspec.differential.runner.tracing import CACHE_FILES
from radixspec.reports.report import Report

STATE_FILE = "campaign.state"
FORMAT: Literal[1] = 1
SAVE_SECONDS = 2
VARIED_SHARE = 0.35
# Some duties need the state before and after one operation. Most cases go without them, which is much quicker.
SPACINGS = (1, 16, 16)
EXTREME_EVERY = 600
_EXTREME_SIZES = {"deep": 400, "wide": 1200, "long": 8000}  # each costs a few seconds at most


class State(msgspec.Struct):
    format: Literal[1]
    scope: str  # the options that decide which cases are run
    seed: int
    done: int = 0
    seconds: float = 0.0
    steps: int = 0
    finished: bool = False
    situations: dict[str, int] = {}
    points: set[int] = set()
    corpus: list[tuple[int, Case]] = []  # each case that reached something first, with its number
    findings: list[str] = []  # their case files


def _state(options: Namespace) -> State:
    path, scope = options.out / STATE_FILE, f"tiers {','.join(options.tiers)}, shard {options.shard}"
    if path.exists():
        try:
            state = read_versioned(path, State, "campaign state", FORMAT)
        except CannotCheck:
            raise CannotCheck(
                f"{path} is not a campaign that can be resumed. Delete it, or use another --out."
            ) from None
        if not state.finished and state.scope == scope and options.seed in (None, state.seed):
            return state
    return State(FORMAT, scope, random.randrange(1, 1 << 31) if options.seed is None else options.seed)


def _tasks(state: State, options: Namespace) -> Iterator[Run]:
    for number in itertools.count(state.done):
        shared_number = number * options.shard.count + options.shard.index
        rng = random.Random(f"fuzz {state.seed * SEEDS_PER_RUN + shared_number}")
        # Later results may or may not be in yet, so using them would make the run depend on --jobs.
        parents = [case for found_at, case in state.corpus if found_at < number - MOST_QUEUED]
        if number % EXTREME_EVERY == EXTREME_EVERY - 1:
            name = rng.choice(list(SHAPES))
            case = extreme(rng, SHAPES[name], rng.randint(1, _EXTREME_SIZES[name]), options.tiers)
            yield Run(case, spacing=spacing_for(case))
            continue
        if parents and rng.random() < VARIED_SHARE:
            # The later a case was the first to reach something, the rarer that is.
            case = vary(rng, parents[int(len(parents) * rng.random() ** 0.5)], options.tiers)
        else:
            case = generated(shared_number, state.seed, options.tiers)
        yield Run(case, spacing=rng.choice(SPACINGS))


class Fuzzer:
    def __init__(self, state: State, campaign: Campaign, folder: Path) -> None:
        self.state, self.campaign, self.report, self.folder = state, campaign, campaign.report, folder
        self.origin = time.monotonic() - state.seconds
        self.saved_at = 0.0

    def resume(self) -> None:
        """Earlier findings are run again, since SGLang may have been mended meanwhile."""
        state, report = self.state, self.report
        for path in (self.folder / name for name in state.findings):
            if path.exists():
                self.campaign.restore(path)
        report.cases, report.steps = state.done, state.steps
        report.situations.update(state.situations)
        report.notes += [f"resumed after {state.done:,} cases and {state.seconds:.0f} s"] * bool(state.done)

    def learn(self, case: Case, outcome: Outcome) -> None:
        state = self.state
        if not (outcome.points <= state.points and outcome.situations.keys() <= state.situations.keys()):
            state.corpus += [(state.done, case)] * (not outcome.new and weight_of(case) == 1)
        state.points |= outcome.points
        state.done, state.steps, state.situations = state.done + 1, self.report.steps, dict(self.report.situations)
        state.seconds = time.monotonic() - self.origin
        if state.seconds - self.saved_at >= SAVE_SECONDS or self._findings() != state.findings:
            self.save()

    def _findings(self) -> list[str]:
        return [finding.path.name for finding in self.report.new]

    def save(self) -> None:
        self.state.findings = self._findings()
        write_whole(self.folder / STATE_FILE, msgspec.json.encode(self.state).decode())
        self.saved_at = self.state.seconds


def fuzz(options: Namespace, report: Report) -> None:
    try:
        options.out.mkdir(parents=True, exist_ok=True)
        with FileLock(options.out / f".{STATE_FILE}.lock", timeout=0):
            _fuzz(options, report, _state(options))
    except Timeout:
        raise CannotCheck(f"another fuzz run is using {options.out}. Choose another folder with --out.") from None
    except (FileExistsError, NotADirectoryError, PermissionError) as error:
        raise CannotCheck(
            f"{options.out} is not a folder to write in: {error.strerror}. Choose another --out."
        ) from None


def _fuzz(options: Namespace, report: Report, state: State) -> None:
    report.seed, report.shard = state.seed, options.shard
    with (
        start(options, head_of(options), traced=CACHE_FILES) as target,
        campaign_on(target, report, options.out) as campaign,
    ):
        fuzzer = Fuzzer(state, campaign, options.out)
        fuzzer.resume()
        try:
            campaign.run_tasks(
                _tasks(state, options),
                stop=lambda: state.seconds >= options.budget or bool(options.fail_fast and report.new),
                learn=fuzzer.learn,
            )
            state.finished = True
        except KeyboardInterrupt:
            report.interrupted = True
        fuzzer.save()
    report.extra |= {"points": len(state.points), "corpus": len(state.corpus)}
