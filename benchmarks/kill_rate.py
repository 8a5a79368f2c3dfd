"""The share of behaviour-changing one-line mutants that the gate's cases catch on the Python core.

usage: python benchmarks/kill_rate.py {device,lower} [options]
"""

import argparse
import gc
import multiprocessing
import os
import pickle
import random
import signal
import sys
import time
import zlib
from collections import Counter, defaultdict
from multiprocessing.connection import wait
from pathlib import Path

from mutants import live_functions, mutants_of, plant

from radixspec.differential.adapter import environment
from radixspec.differential.adapter.deployment import Deployment
from radixspec.differential.config import TIERS
from radixspec.differential.errors import CannotCheck
from radixspec.differential.generator import GATE_CASES, generate
from radixspec.differential.known import load_known
from radixspec.differential.lockstep import run_case
from radixspec.differential.messages import Setup
from radixspec.invariants.observation import flatten

DEVICE_FILES = """
    unified_cache/unified_tree_core unified_cache/components/base unified_cache/components/full
    unified_cache/components/swa unified_cache/components/mamba evict_policy unified_radix_cache
    allocator/base allocator/token allocator/paged allocator/swa allocator/mamba
"""
LOWER_FILES = """
    ../managers/cache_controller hybrid_cache/hybrid_cache_controller buffer_mode/pipeline l2_transfer
    pool_host/base pool_host/group pool_host/mha pool_host/mamba hicache_storage
"""
RESULTS = ("match", "lookup", "admission", "eviction", "host_eviction", "prefetch_progress")
OTHER_CASES = 260  # beyond the gate's: a change that only they show counts as missed
WARM_UP_CASES = 40
KNOWN = load_known()
behaviour = []


def record_behaviour():
    """Results and snapshots, with slot numbers left out."""
    step = Deployment.step

    def recording(self, op):
        ranks = step(self, op)
        seen, state = ranks[0], ranks[0].snapshot
        results = [call.result for call in flatten(seen.calls) if call.name in RESULTS]
        nodes = sorted(
            repr((name, node.length, sorted(node.slots), node.full_locks)) for name, node in state.nodes.items()
        )
        requests = [(name, len(view.row), view.shared, view.floor) for name, view in state.requests.items()]
        room = [view.available for view in state.pools.values()]
        visible = results, nodes, requests, room, state.sizes, list(state.stored), seen.events
        behaviour.append(zlib.crc32(repr(visible).encode()))
        return ranks

    Deployment.step = recording


def run(case):
    behaviour.clear()
    signal.setitimer(signal.ITIMER_PROF, 5)
    signal.setitimer(signal.ITIMER_REAL, 30)
    try:
        return run_case(case, ("python",), known=KNOWN).worst(), hash(tuple(behaviour))
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.setitimer(signal.ITIMER_REAL, 0)


def baseline(cases, files):
    """Each case's behaviour, and the cases that execute each line."""
    reach, digests = defaultdict(set), []

    def trace(frame, event, argument):
        reach[frame.f_code.co_filename, frame.f_lineno].add(len(digests))
        return trace

    sys.settrace(lambda frame, event, argument: trace if frame.f_code.co_filename in files else None)
    for case in cases:
        failure, digest = run(case)
        assert failure is None, (len(digests), failure)
        digests.append(digest)
    sys.settrace(None)
    return digests, reach


def judge(mutant, functions, cases, digests, reached_by, sample):
    """Only cases that execute the line can tell. A mutant that no sampled case tells apart is left out."""
    plant(mutant, functions)
    gate, others = ([index for index in sorted(reached_by) if (index < GATE_CASES) == side] for side in (True, False))
    changed = False
    for position, index in enumerate(gate):
        if position == sample and not changed:
            break
        try:
            failure, digest = run(cases[index])
        except CannotCheck:
            failure, digest = None, None
        if failure:
            return "killed"
        changed |= digest != digests[index]
    if not changed:
        changed = any(run(cases[index])[1] != digests[index] for index in others[: sample // 2])
        if changed and any(run(cases[index])[0] for index in gate[sample:]):
            return "killed"
    return "survived" if changed else "unchanged"


def verdicts(mutants, jobs, judge_one):
    """Each mutant gets a process of its own. One that dies has hung or crashed, which the gate reports."""
    context, running, waiting = multiprocessing.get_context("fork"), {}, iter(mutants)
    while True:
        while len(running) < jobs and (mutant := next(waiting, None)):
            ours, theirs = context.Pipe()
            process = context.Process(target=lambda m=mutant, pipe=theirs: pipe.send(judge_one(m)), daemon=True)
            process.start()
            theirs.close()
            running[ours] = mutant, process
        if not running:
            return
        for pipe in wait(list(running)):
            mutant, process = running.pop(pipe)
            process.join()
            yield mutant, pipe.recv() if process.exitcode == 0 else "killed" if process.exitcode < 0 else "error"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tier", choices=("device", "lower"))
    parser.add_argument("--count", type=int, default=200, help="behaviour-changing mutants to judge")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--jobs", type=int, default=2)
    parser.add_argument("--sample", type=int, default=60, help="gate cases in which a change of behaviour is sought")
    parser.add_argument("--baseline", type=Path, help="keep the unmutated run in this file, and reuse it if it exists")
    parser.add_argument("--only", nargs="+", metavar="FILE.py:LINE", help="judge the mutants of these lines")
    options = parser.parse_args()

    location = environment.prepare(Setup(None, ("python",), "cpu", TIERS, 1, KNOWN)).location
    device_files, lower_files = (
        {os.path.normpath(f"{location}/srt/mem_cache/{name}.py") for name in names.split()}
        for names in (DEVICE_FILES, LOWER_FILES)
    )
    files = device_files | lower_files
    record_behaviour()
    cases = [generate(seed) for seed in range(GATE_CASES + OTHER_CASES)]
    if options.baseline and options.baseline.exists():
        digests, reach = pickle.loads(options.baseline.read_bytes())
        # Some modules are imported only when a case needs them.
        assert [run(case)[1] for case in cases[:WARM_UP_CASES]] == digests[:WARM_UP_CASES], "the baseline is stale"
    else:
        digests, reach = baseline(cases, files)
        if options.baseline:
            options.baseline.write_bytes(pickle.dumps((digests, reach)))
    functions = live_functions(files)
    gc.freeze()

    # A line belongs to the device tier if a case without a host tier executes it.
    on_device = {index for index, case in enumerate(cases) if case.config.tier == "device"}
    mutants = [
        mutant
        for file in sorted(device_files if options.tier == "device" else files)
        for mutant in mutants_of(file)
        if (reached := reach.get((file, mutant.line))) and bool(reached & on_device) == (options.tier == "device")
    ]
    random.Random(options.seed).shuffle(mutants)
    if options.only:
        mutants = [mutant for mutant in mutants if str(mutant).split()[0] in options.only]

    def judge_one(mutant):
        return judge(mutant, functions, cases, digests, reach[mutant.file, mutant.line], options.sample)

    tally, begun = Counter(), time.monotonic()
    for mutant, verdict in verdicts(mutants, options.jobs, judge_one):
        tally[verdict] += 1
        print(f"{verdict:9} {mutant}", flush=True)
        if tally["killed"] + tally["survived"] >= options.count:
            break
    rate = tally["killed"] / (tally["killed"] + tally["survived"])
    print(f"{rate:.1%} killed: {dict(tally)} of {len(mutants)}, seed {options.seed}, {time.monotonic() - begun:.0f} s")


if __name__ == "__main__":
    main()
