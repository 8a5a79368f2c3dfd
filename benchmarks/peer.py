"""SGLang's own tree fuzzer, on the mutants that `radixspec mutate` judged. It runs in this process's forks.

usage: python benchmarks/peer.py MUTATE.json SECONDS
"""

import ast
import itertools
import json
import os
import signal
import sys
import time
import types
import unittest
from pathlib import Path

from radixspec.differential.generate.mutants import live_functions, mutants_of, plant
from radixspec.differential.runner import tracing

SEEDS_FOR_REACH = 40


def load_fuzzers():
    tracing.trace(tracing.CACHE_FILES if os.environ.get("TRACED") else ())
    # The kit takes only its base class from this module, whose other imports are not installed.
    sys.modules["sglang.test.test_utils"] = types.SimpleNamespace(CustomTestCase=unittest.TestCase)
    from sglang.test.kits.unified_radix_cache import config, fixtures, insert_walk

    from radixspec.differential.adapter import environment, process

    process.quieten()
    fixtures.get_device = lambda: "cpu"
    fixtures.selected_tree_core_test_backend = lambda: "python"
    full, swa, mamba = (config.ComponentType[name] for name in ("FULL", "SWA", "MAMBA"))
    roomy = {"mamba_cache_size": 128, "max_num_reqs": 128}  # it takes a row for each insert, and never frees one
    trees = [(full, swa), (full, swa, mamba)]  # it needs a window
    shapes = [config.CacheConfig(components=tree, sliding_window_size=8, **roomy) for tree in trees]
    kinds = [type("Fuzzer", (insert_walk.SegmentLockFuzzFixtures, unittest.TestCase), {"cfg": it}) for it in shapes]
    return environment.LOCATION, [kind() for kind in kinds]


def seconds_to_kill(fuzzers, path, index, budget):
    """None if it survives. A hang ends at the budget, and counts as a kill then."""
    ours, theirs = os.pipe()
    if not (child := os.fork()):
        plant(path, index)
        begun = time.process_time()
        signal.setitimer(signal.ITIMER_PROF, budget + 2)
        try:
            for seed, fuzzer in zip(itertools.count(), itertools.cycle(fuzzers)):
                fuzzer._run_seed(seed)
                if time.process_time() - begun > budget:
                    os.write(theirs, b"null")
                    break
        except Exception:
            os.write(theirs, str(time.process_time() - begun).encode())
        os._exit(0)
    os.close(theirs)
    os.waitpid(child, 0)
    with os.fdopen(ours) as answer:
        return json.loads(answer.read() or str(budget))


def statement_share(package, points):
    """Of the tree core and its components."""
    lines = [
        (file, each.lineno)
        for file in tracing.CORE_FILES
        for each in tracing.statements(ast.parse((package / file).read_bytes()))
    ]
    return sum(tracing.point(*line) in points for line in lines) / len(lines)


def main():
    package, fuzzers = load_fuzzers()
    for seed, fuzzer in zip(range(SEEDS_FOR_REACH if os.environ.get("TRACED") else 3), itertools.cycle(fuzzers)):
        fuzzer._run_seed(seed)
    if os.environ.get("TRACED"):
        print(json.dumps({"statements": statement_share(package, tracing.reached), "points": list(tracing.reached)}))
        return
    rows, budget = json.loads(Path(sys.argv[1]).read_text()), float(sys.argv[2])
    for file in {row["file"] for row in rows}:
        mutants_of(package / file), live_functions(package / file)
    print(json.dumps([seconds_to_kill(fuzzers, package / row["file"], row["index"], budget) for row in rows]))


if __name__ == "__main__":
    main()
