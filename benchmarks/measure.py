"""The figures of docs/measurements.md. Each ratio is between two things that are timed in this one run.

usage: python benchmarks/measure.py [PART ...] [--seed N]
For a shorter `repeatable`, RUNS sets the number of runs, and EVERY=N takes every Nth case.
"""

import argparse
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from random import Random
from unittest import mock

import psutil
from msgspec.structs import replace
from peer import statement_share

from radixspec.campaigns.blame import Blamer
from radixspec.campaigns.campaign import Campaign
from radixspec.campaigns.changes import Change, package_of
from radixspec.differential.formats.case import case_digest, load_case, make_case, save_case, spacing_for
from radixspec.differential.formats.config import TIERS
from radixspec.differential.formats.files import digest_of, write_whole
from radixspec.differential.formats.known import BUNDLED_CASES, load_known
from radixspec.differential.formats.operations import Flush
from radixspec.differential.generate.gate import gate_cases
from radixspec.differential.generate.generator import draw_operations
from radixspec.differential.generate.mutants import mutants_of
from radixspec.differential.runner.messages import Run, Setup
from radixspec.differential.runner.sources import installed
from radixspec.differential.runner.target import started
from radixspec.differential.runner.tracing import point
from radixspec.options import Options
from radixspec.reports.report import SHARD_REPORT, Report

HERE = Path(__file__).parent
BUDGETS = (1, 10)  # CPU seconds for each mutant
MUTANTS_FOR_THE_PEER = 100
FUZZ_SECONDS = 40
REPEATED_RUNS = 20
PACKAGE = package_of(installed())


def command(*words):
    return [sys.executable, "-m", "radixspec", *map(str, words), "--json"]


def radixspec(*words, one_core=False):
    """The report, and the wall time."""
    pin = (lambda: os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])) if one_core else None
    begun = time.monotonic()
    done = subprocess.run(command(*words), stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, preexec_fn=pin)
    report = json.loads(done.stdout)
    assert not report["errors"], report["errors"]
    return report, time.monotonic() - begun


def script(name, *words, **environment):
    words = [sys.executable, HERE / name, *map(str, words)]
    done = subprocess.run(words, capture_output=True, text=True, env=os.environ | environment, check=True)
    return json.loads(done.stdout.splitlines()[-1])


def changed(report):
    return [row for row in report["mutants"] if row["verdict"] in ("killed", "survived")]


def show_kills(name, report):
    print(f"{name}:", report["sections"][0], sep="\n", flush=True)


def kills(seed):
    show_kills("lines of every tier", radixspec("mutate", "--seed", seed)[0])


def lower(seed):
    show_kills("host and storage lines", radixspec("mutate", "--lines", "lower", "--seed", seed)[0])


def scheduler(seed):
    report, _ = radixspec("mutate", "--lines", "scheduler", "--drivers", "served", "--patience", 14, "--seed", seed)
    show_kills("the scheduler's lines", report)


def device(seed):
    report, _ = radixspec("mutate", "--lines", "device", "--tiers", "device", "--seed", seed)
    show_kills("device-tier lines", report)
    rows, traced = changed(report)[:MUTANTS_FOR_THE_PEER], script("peer.py", TRACED="1")
    print(f"statements of the core and components that the peer reaches: {traced['statements']:.0%}")
    reached = set(traced["points"])
    # A mutant on a line that the peer never executes needs no run.
    lines = [point(row["file"], mutants_of(PACKAGE / row["file"])[row["index"]].line) for row in rows]
    Path("reached.json").write_text(json.dumps([row for row, line in zip(rows, lines, strict=True) if line in reached]))
    theirs = script("peer.py", "reached.json", max(BUDGETS))
    for budget in BUDGETS:
        ours, peer = (
            sum(it is not None and it <= budget for it in times) for times in ([row["seconds"] for row in rows], theirs)
        )
        print(f"killed in {budget} s of {len(rows)}: radixspec {ours}, peer {peer}, ratio {ours / peer:.2f}")


def shrinking(seed):
    """The faults that the tests plant, found by cases that the tests do not use."""
    sys.path.insert(0, str(HERE.parent / "tests"))
    from faults import FAULTS
    from scratch import switched_sglang

    copy, switch = switched_sglang(Path.cwd(), {name: fault.edits for name, fault in FAULTS.items()})
    findings = []
    with started(Setup(str(copy), ("python",), "cpu", TIERS, 1, load_known())) as target:
        for name, fault in FAULTS.items():
            switch.write_text(name)
            report = Report()
            cases = gate_cases(seed, tuple(fault.tiers.split(",")))
            Campaign(target, report, Options(fail_fast=True)).run(cases)
            findings += report.new
    ops, seconds = zip(*((each.ops, each.shrink_seconds) for each in findings), strict=True)
    print(f"planted faults found: {len(findings)} of {len(FAULTS)}")
    print(f"shrunk to: median {statistics.median(ops)} operations, most {max(ops)}")
    print(f"shrunk in: median {statistics.median(seconds):.1f} s, longest {max(seconds):.1f} s")


def first_seen(_):
    """Which of the gate's cases shows each planted fault first. The tests try that one first."""
    sys.path.insert(0, str(HERE.parent / "tests"))
    from planted import ALL, FIRST_SEEN, gate_cases_for
    from scratch import switched_sglang

    faults = {name: it for name, it in ALL.items() if re.search(os.environ.get("ONLY", ""), name)}
    copy, switch = switched_sglang(Path.cwd(), {name: fault.edits for name, fault in faults.items()})
    seen = json.loads(FIRST_SEEN.read_text())
    with started(Setup(str(copy), ("python",), "cpu", TIERS, 2, load_known())) as target:
        for name in faults:
            switch.write_text(name)
            cases, failing = gate_cases_for(name), []
            for pair in (cases[at : at + 2] for at in range(0, len(cases), 2)):
                outcomes = list(target.outcomes(Run(case, spacing=spacing_for(case)) for case in pair))
                if failing := [(case, it.worst()) for case, it in zip(pair, outcomes, strict=True) if it.new]:
                    seen[name] = case_digest(failing[0][0])
                    break
            print(f"{name}: {failing[0][1].signature if failing else 'NOT FOUND'}", flush=True)
            FIRST_SEEN.write_text(json.dumps({name: seen[name] for name in ALL if name in seen}, indent=0) + "\n")


def blame(_):
    """How often a planted fault's function is named, when no statement is known to have changed."""
    sys.path.insert(0, str(HERE.parent / "tests"))
    from faults import FAULTS, SERVED_FAULTS
    from scratch import switched_sglang

    faults, seen = FAULTS | SERVED_FAULTS, json.loads((HERE.parent / "tests" / "first_seen.json").read_text())
    faults = dict(list(faults.items())[:: int(os.environ.get("EVERY", 1))])
    copy, switch = switched_sglang(Path.cwd(), {name: fault.edits for name, fault in faults.items()})
    cases, right = {case_digest(case): case for case in gate_cases(0, TIERS)}, []
    with started(Setup(str(copy), ("python",), "cpu", TIERS, 1, load_known())) as target:
        for name in (name for name in faults if seen[name] in cases):
            switch.write_text(name)
            campaign = Campaign(target, Report(), Options())
            campaign.findings.blamer = Blamer(target, change=Change())
            campaign.run([cases[seen[name]]])
            cause = campaign.report.new[0].cause
            right.append(bool(cause) and any(cause.function.endswith(edit.function) for edit in faults[name].edits))
            print(name, right[-1], cause, flush=True)
    print(f"the guilty function is named for {sum(right)} of {len(right)}")


def repeatable(seed):
    """The gate's cases, on the cores that `check` gives each, under other allocators, heaps, hash seeds and --jobs."""
    cases, rng = gate_cases(0, TIERS)[:: int(os.environ.get("EVERY", 1))], Random(seed)
    digests = [set() for _ in cases]
    for run in range(int(os.environ.get("RUNS", REPEATED_RUNS))):
        # Each run's own variable shifts the stack and the heap's start, even where addresses are not randomised.
        layout = {"PYTHONMALLOC": ("pymalloc", "malloc")[run % 2], "PADDING": "x" * rng.randrange(1 << 16)}
        setup = Setup(
            None, ("python", "rust"), "cpu", TIERS, 1 if run == 0 else 2 + run % 3, load_known(), hash_seed=run
        )
        order = rng.sample(range(len(cases)), len(cases))  # so that each case inherits another heap
        with mock.patch.dict(os.environ, layout), started(setup) as target:
            tasks = Campaign(target, Report(), Options()).sparing_rust([cases[number] for number in order])
            outcomes = target.outcomes(replace(task, record=True) for task in tasks)
            for number, outcome in zip(order, outcomes, strict=True):
                failures = [(each.signature, each.step, each.core) for each in outcome.failures]
                digests[number].add(digest_of([outcome.behaviour, failures, outcome.steps]))
        varying = [number for number, own in enumerate(digests) if len(own) > 1]
        print(f"after {run + 1} runs, {len(varying)} of {len(cases)} cases have varied: {varying}", flush=True)


def speed(seed):
    def steps_per_second(jobs, one_core=False):
        options = ("--seed", seed, "--budget", FUZZ_SECONDS, "--jobs", jobs, "--drivers", "directed")
        return radixspec("fuzz", *options, one_core=one_core)[0]["steps"] / FUZZ_SECONDS

    bare, one, two = script("bare.py", seed, FUZZ_SECONDS / 2), steps_per_second(1, True), steps_per_second(2)
    print(f"steps a second: bare {bare:.0f}, fuzz on one core {one:.0f}, on two {two:.0f}")
    print(f"fuzz over bare: {bare / one:.2f}; two workers over one: {two / one:.2f}")


def served(seed):
    print(f"a judged served step over a bare one: {script('bare.py', seed, FUZZ_SECONDS, 'served'):.2f}")


def shapes(seed):
    for shape, size in (("deep", 1000), ("wide", 3000), ("long", 20_000)):
        ratios = {tier: round(script("bare.py", seed, 0, shape, size, tier), 1) for tier in TIERS}
        print(f"{shape}, {size}, over bare: {ratios}", flush=True)


def commands(_):
    begun = time.monotonic()
    subprocess.run(
        [sys.executable, "-c", "import sglang.srt.managers.schedule_batch, sglang.srt.mem_cache.unified_radix_cache"],
        capture_output=True,
        check=True,
    )
    print(f"import of SGLang's cache and batch: {time.monotonic() - begun:.1f} s")
    for label, *words in _commands_to_time():
        report, seconds = radixspec(*words)
        print(f"{words[0]}{label}: {seconds:.1f} s, {report['verdict']}, {report['steps']} steps", flush=True)


def _commands_to_time():
    """Each that has an input gets a small one, and one ten times as large."""
    known = load_case(BUNDLED_CASES / "ungated-live-tail.json")
    sizing = "--max-total-tokens 433919 --chunked-prefill-size 2048 --max-mamba-cache-size 165 --chain-tokens 80000"
    yield "", "check", "--jobs", 2
    yield "", "prove", "--jobs", 2
    yield "", "diff", "--base", PACKAGE, "--jobs", 2
    for scale in (1, 10):
        path, length = Path(f"case-{scale}.json"), 100 * scale
        traffic = draw_operations(Random(scale), known.config, length)
        save_case(make_case(known.config, *traffic, Flush(), *known.ops), path)
        yield f", {length} operations", "replay", path
        yield f", {length} operations", "export", path, "--base", PACKAGE
        yield f", {length} operations", "diff", "--base", PACKAGE, "--case", path
        yield f", {length} operations", "bisect", path, "--releases", "0.5.23,1.0.1"
        yield f", {6 * scale} chains", "capacity", *sizing.split(), "--chains", 6 * scale
        yield f", {3 * scale} mutants", "mutate", "--count", 3 * scale, "--jobs", 2
    radixspec("check", "--shard", "2/256", "--out", "shard")
    shard = json.loads(Path("shard", SHARD_REPORT).read_text())
    for count in (25, 250):
        for index in range(1, count + 1):
            write_whole(
                Path(f"shards-{count}", str(index), SHARD_REPORT), json.dumps(shard | {"shard": [index, count]})
            )
        yield f", {count} shards", "merge", f"shards-{count}"
    for depth in (3, 4):
        yield f", depth {depth}", "explore", "--depth", depth, "--jobs", 2


def campaign(seed):
    """Thirty minutes on one worker."""
    fuzz = subprocess.Popen(
        command("fuzz", "--seed", seed, "--budget", 1800, "--jobs", 1),
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
    )
    sizes = []
    for _ in range(6):
        time.sleep(295)
        family = [psutil.Process(fuzz.pid), *psutil.Process(fuzz.pid).children(recursive=True)]
        sizes.append(sum(each.memory_full_info().pss for each in family) >> 20)
    report = json.loads(fuzz.communicate()[0])
    points = set(json.loads(next(Path("out").glob("*.state")).read_text())["points"])
    print(
        f"MiB every five minutes: {sizes}",
        report["summary"],
        *(each["story"] for each in report["findings"] if not each["known"]),
        sep="\n",
    )
    for finding in (each for each in report["findings"] if not each["known"]):
        print(Path(finding["case"]).read_text())  # its folder is temporary
    print(f"statements of the core and components reached: {statement_share(PACKAGE, points):.0%}")


PARTS = {
    part.__name__: part
    for part in (
        kills,
        device,
        lower,
        scheduler,
        shrinking,
        first_seen,
        blame,
        repeatable,
        speed,
        served,
        shapes,
        commands,
        campaign,
    )
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(PARTS)} (default: all)")
    parser.add_argument("--seed", type=int, default=2027)
    options = parser.parse_args()
    for chosen in [PARTS[name] for name in options.parts or PARTS]:
        with tempfile.TemporaryDirectory() as folder:
            os.chdir(folder)
            chosen(options.seed)
