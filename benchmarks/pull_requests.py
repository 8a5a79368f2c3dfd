"""Runs the pull requests of tests/harmless.py, intended.py and faulty.py through the gate, as their authors would.

usage: python benchmarks/pull_requests.py [harmless] [intended] [faulty] [on_top] [mutants] [--only TEXT] [--jobs N]
"""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from random import Random

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from faulty import FAULTY
from harmless import HARMLESS
from intended import INTENDED
from scratch import INSTALLED, new_findings, scratch_sglang, switched_sglang

from radixspec.campaigns.blame import Blamer
from radixspec.campaigns.campaign import Campaign
from radixspec.campaigns.changes import Change
from radixspec.campaigns.targets import acceptance_of, head_of, start
from radixspec.differential.formats.config import TIERS
from radixspec.differential.generate.gate import gate_cases
from radixspec.differential.generate.mutants import mutants_of
from radixspec.differential.runner import tracing
from radixspec.differential.runner.messages import Run
from radixspec.options import Options
from radixspec.reports.report import Report

BASE = ("--base", INSTALLED.parent)
# What else a faulty pull request holds, so that there are innocent functions to suspect.
COMPANIONS = [HARMLESS[name] for name in ("nodes know where they end", "components get a hook")]
MUTANTS, INNOCENT_FUNCTIONS, PATIENCE = 100, 5, 25
PLANTING = """
from pathlib import Path
from radixspec.differential.generate import mutants
from radixspec.differential.runner import worker

perform, undo = worker.Performer.perform, []

def with_the_mutant(self, task):
    while undo:
        function, function.__code__ = undo.pop()
    if wanted := Path({switch!r}).read_text().split():
        path, index = Path(wanted[0]), int(wanted[1])
        function = mutants.live_functions(path)[mutants.first_line_of(mutants.mutants_of(path)[index].function)]
        undo.append((function, function.__code__))
        mutants.plant(path, index)
    return perform(self, task)

worker.Performer.perform = with_the_mutant
"""


def radixspec(*words):
    command = [sys.executable, "-m", "radixspec", *map(str, words), "--json", "--jobs", str(arguments.jobs)]
    begun, done = time.monotonic(), subprocess.run(command, capture_output=True, text=True, cwd=arguments.folder)
    return done.returncode, json.loads(done.stdout), round(time.monotonic() - begun)


def copy_with(name, *changes):
    copy = scratch_sglang(Path(tempfile.mkdtemp(prefix=f"{name}-", dir=arguments.folder)))
    for change in changes:
        change.apply(copy)
    return copy


def chosen(changes):
    return {name: change for name, change in changes.items() if any(text in name for text in arguments.only)}


def tell(name, is_right, report=None, *more):
    print("ok  " if is_right else "MISS", name, *more, flush=True)
    if report and not is_right:
        print(*report["errors"], *(it["story"] for it in new_findings(report)), sep="\n", flush=True)
    return is_right


def harmless():
    names = list(chosen(HARMLESS))
    for group in (names[at : at + arguments.together] for at in range(0, len(names), arguments.together)):
        status, report, seconds = radixspec(
            "check", "--sglang", copy_with("harmless", *map(HARMLESS.get, group)), *BASE
        )
        for name in group:
            yield tell(name, status == 0, report, f"{seconds} s", *report["stale_known_findings"])


def accepted_copy(name):
    """Kept, since `on_top` needs it too."""
    return arguments.folder / name.replace(" ", "-") / "scratch"


def intended():
    for name, change in chosen(INTENDED).items():
        change.apply(copy := scratch_sglang(accepted_copy(name).parent))
        (copy / ".radixspec").mkdir()
        status, report, seconds = radixspec("accept", "--sglang", copy, "--reason", name)
        notes = report["notes"][-2:]
        if status == 0:
            status, report, seconds = radixspec("check", "--sglang", copy, *BASE)
        yield tell(name, status == 0, report, f"{seconds} s", *report["stale_known_findings"], notes)


def faulty():
    named = []
    for name, change in chosen(FAULTY).items():
        copy = copy_with("faulty", change, *COMPANIONS)
        status, report, seconds = radixspec("check", "--sglang", copy, *BASE, "--fail-fast")
        first = next(iter(new_findings(report)), {})
        cause = first.get("cause") or {"function": "nothing"}
        named.append(cause["function"].endswith(change.steps[0].function))
        yield tell(name, status == 1, report, f"{seconds} s,", first.get("check"), "names", cause, named[-1])
    print(f"the guilty function is named first for {sum(named)} of {len(named)}")


def first_failing(campaign, cases):
    def fails(case):
        return campaign.again(case).new

    return next(filter(fails, cases), None)


def named_in(target, base, options, case, change):
    campaign = Campaign(target, Report(), options)
    campaign.findings.blamer = Blamer(target, base, change)
    campaign.run([case])
    return next((it.cause.function for it in campaign.report.new if it.cause), "nothing")


def on_top():
    """One copy holds every fault behind a switch. What the gate's fixed cases miss there goes to the command."""
    cases = gate_cases(0, TIERS)
    likeliest = {}  # only to save time
    for accepted, policy in chosen(INTENDED).items():
        folder, faults = Path(tempfile.mkdtemp(dir=arguments.folder)), {name: it.steps for name, it in FAULTY.items()}
        copy, switch = switched_sglang(folder, faults)
        policy.apply(copy)
        shutil.copytree(kept := accepted_copy(accepted) / ".radixspec", copy / ".radixspec")
        options = Options(sglang=str(copy), cores=("python",), jobs=1, out=folder)
        with start(options, head := head_of(options)) as target:
            campaign = Campaign(target, Report(), options, acceptance_of(options, head))
            for name in FAULTY:
                switch.write_text(name)
                if case := first_failing(campaign, [*likeliest.get(name, ()), *cases]):
                    likeliest.setdefault(name, []).append(case)
                    switch.write_text("")
                    yield tell(f"{name}, after {accepted}", not campaign.again(case).new)
                    continue
                alone = copy_with("on-top", policy, FAULTY[name])
                shutil.copytree(kept, alone / ".radixspec")
                status, report, _ = radixspec("check", "--sglang", alone, "--base", kept.parent, "--fail-fast")
                yield tell(f"{name}, after {accepted}, by the command", status == 1, report)


def mutants():
    """Each is hidden among the changed statements of other functions that its case runs."""
    copy, switch, rng = copy_with("mutants"), arguments.folder / "mutant", Random(arguments.seed)
    (copy / ".radixspec").mkdir()
    (copy / ".radixspec" / "adapter.py").write_text(PLANTING.format(switch=str(switch)))
    switch.write_text("")
    options = Options(sglang=str(copy), cores=("python",), jobs=1, out=arguments.folder / "out")
    package, files, hinted = copy / "sglang", tracing.CACHE_FILES, []
    places = [(file, index, mutant) for file in files for index, mutant in enumerate(mutants_of(package / file))]
    rng.shuffle(places)
    plain = replace(options, sglang=None)
    with start(options, head_of(options)) as target, start(plain, head_of(plain), traced=files) as base:
        cases = gate_cases(0, TIERS)[::2]
        reach = [base.outcome(Run(case, record=True, spacing=1 << 20)).points for case in cases]
        for file, index, mutant in places:
            switch.write_text(f"{package / file} {index}")
            own = {case: ran for case, ran in zip(cases, reach, strict=True) if tracing.point(file, mutant.line) in ran}
            if not (case := first_failing(Campaign(target, Report(), options), list(own)[:PATIENCE])):
                continue
            changed = {file: [mutant.line]}
            ran = (it for it in places if tracing.point(it[0], it[2].line) in own[case])
            innocent = list({it[2].function: it for it in ran if it[2].function is not mutant.function}.values())
            for other, _, each in rng.sample(innocent, INNOCENT_FUNCTIONS):
                changed.setdefault(other, []).append(each.line)
            sides = ((base, Change(INSTALLED, changed)), (None, Change()))
            named, hint = (named_in(target, side, options, case, change) for side, change in sides)
            hinted.append(hint.endswith(mutant.function.name))
            yield tell(f"{file}:{mutant.line} {mutant.change}", named.endswith(mutant.function.name), None, named, hint)
            if len(hinted) == MUTANTS:
                break
    print(f"with nothing to compare with, the guilty function is named for {sum(hinted)} of {len(hinted)}")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (harmless, intended, faulty, on_top, mutants)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts))
    parser.add_argument("--only", nargs="+", default=[""], help="the changes whose names hold one of these texts")
    parser.add_argument("--together", type=int, default=1, help="so many harmless changes share a pull request")
    parser.add_argument("--jobs", type=int, default=2)
    parser.add_argument("--seed", type=int, default=2027)
    parser.add_argument("--folder", type=Path, help="keeps the copies; `on_top` needs those of `intended`")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        arguments.folder = (arguments.folder or Path(scratch)).resolve()
        for part in arguments.parts:
            results = list(parts[part]())
            print(f"{part}: {sum(results)} of {len(results)}", flush=True)
