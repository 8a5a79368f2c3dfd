"""Steps per CPU second of SGLang alone on generated cases: no recorder, stamps, snapshots, spec or invariants.

usage: python benchmarks/bare.py SEED SECONDS [served | SHAPE SIZE TIER]
With `served` or a shape, it prints how many times longer the judged run of served cases, or of one large tree, takes.
"""

import gc
import itertools
import sys
import time
from collections import deque
from contextlib import contextmanager
from random import Random
from unittest.mock import patch

from radixspec.differential.errors import NotOffered
from radixspec.differential.formats.case import spacing_for
from radixspec.differential.formats.config import TIERS
from radixspec.differential.formats.known import load_known
from radixspec.differential.formats.operations import ENDING, Release
from radixspec.differential.generate.gate import generated
from radixspec.differential.generate.shapes import SHAPES, extreme
from radixspec.differential.runner import server
from radixspec.differential.runner.messages import Setup

CORES = ("python", "rust")
WARM_UP_CASES = 15


def emit(model, batch, starts, tracked, outputs):
    for request, output in zip(batch.reqs, outputs, strict=True):
        request.output_ids.extend(output)


@contextmanager
def unobserved():
    from radixspec.differential.adapter import rank, transfers
    from radixspec.differential.adapter.directed import forward

    with (
        patch.object(rank, "Recorder", lambda *_: None),
        patch.object(transfers, "Pipelines", lambda *_: None),
        patch.object(forward.Model, "forward", emit),
        patch.object(rank.Rank, "_evict", lambda self, call, params: call(params)),
        patch.object(rank.Rank, "_evict_for_alloc", lambda self, call, demand: call(demand)),
    ):
        yield


def run_bare(case):
    """Returns the number of steps, counted as a report counts them."""
    from radixspec.differential.adapter.directed.deployment import deployed

    steps = 0
    with deployed(case.config, "cpu") as start:
        for core in CORES:
            deployment, steps = start(core), 0
            for rank in deployment.ranks:
                rank.last.nodes = dict.fromkeys(range(len(case.ops)))  # what bounds the drain
            for op in case.ops + ENDING:
                deployment.step(op)
                steps += deployment.ranks[0].log.take_activity()
            if case.config.python_only:
                break
    return steps


def served_ratio(seed, seconds, known):
    """Of the steps alone, on one core. Both runs have the model's stand-in, and neither counts the server's start."""
    from radixspec.differential.adapter.drivers import deployed
    from radixspec.differential.adapter.hardware import accesses
    from radixspec.differential.adapter.served import server as served
    from radixspec.differential.compare.lockstep import Watch, lockstep

    def timed(steps):
        begun = time.process_time()
        deque(steps, 0)
        return time.process_time() - begun

    judged = bare = 0.0
    numbers = itertools.count()
    while judged + bare < seconds:
        case = generated(next(numbers), seed, TIERS, "served")
        ops = (*case.ops, Release())
        try:
            with lockstep(case.launch, Watch(CORES[:1], known=known)) as runner:
                own = timed(runner.step(op) for op in ops if not runner.over)
        except NotOffered:
            continue
        if runner.outcome.failures:
            continue
        with (
            unobserved(),
            patch.object(served.Served, "look", lambda self, *_: self.log.take()),
            patch.object(served, "leftovers", lambda *_: ()),
            patch.object(accesses, "launch", lambda *_: None),
            deployed(case.launch, "cpu") as start,
        ):
            deployment = start(CORES[0])
            judged, bare = judged + own, bare + timed(look for op in ops for look in deployment.take(op))
    return judged / bare


def main():
    seed, seconds = int(sys.argv[1]), float(sys.argv[2])
    known = load_known()
    server.load(Setup(None, CORES, "cpu", TIERS, 1, known))
    from radixspec.differential.compare.lockstep import Watch, run_case

    for number in range(WARM_UP_CASES):
        run_case(generated(number, seed + 1, TIERS), Watch(CORES, known=known.findings))
    gc.freeze()
    if sys.argv[3:] == ["served"]:
        print(served_ratio(seed, seconds, known.findings))
        return
    if len(sys.argv) > 3:
        case = extreme(Random(seed), SHAPES[sys.argv[3]], int(sys.argv[4]), (sys.argv[5],))
        begun = time.process_time()
        run_case(case, Watch(CORES, known=known.findings, spacing=spacing_for(case)))
        judged = time.process_time() - begun
        with unobserved():
            run_bare(case)
        print(judged / (time.process_time() - begun - judged))
        return
    begun, steps = time.process_time(), 0
    with unobserved():
        for number in itertools.takewhile(lambda _: time.process_time() - begun < seconds, itertools.count()):
            try:
                steps += run_bare(generated(number, seed, TIERS))
            except RuntimeError:  # a known finding
                continue
    print(steps / (time.process_time() - begun))


if __name__ == "__main__":
    main()
