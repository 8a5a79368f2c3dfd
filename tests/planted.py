"""Every planted fault, and the gate's cases in which it could show."""

import json
from functools import cache
from pathlib import Path

from deployed_faults import DEPLOYED_FAULTS
from faults import FAULTS, SERVED_FAULTS

from radixspec.differential.formats.case import DEPLOYED, case_digest
from radixspec.differential.formats.config import TIERS
from radixspec.differential.generate.gate import gate_cases

NEEDS = {name: kind for kind, own in DEPLOYED_FAULTS.items() for name in own}
ALL = FAULTS | SERVED_FAULTS | {name: DEPLOYED_FAULTS[kind][name] for name, kind in NEEDS.items()}
# Only to save time: the case that is tried first. `benchmarks/measure.py first_seen` writes it.
FIRST_SEEN = Path(__file__).with_name("first_seen.json")
digest = cache(case_digest)


def gate_cases_for(name):
    fault, first = ALL[name], json.loads(FIRST_SEEN.read_text()).get(name)
    lane = DEPLOYED if name in NEEDS else "served" if name in SERVED_FAULTS else "directed"
    cases = [case for case in gate_cases(0, TIERS) if case.lane == lane and case.config.tier in fault.tiers.split(",")]
    cases.sort(key=lambda case: digest(case) != first)
    if name in NEEDS:
        return [case for case in cases if NEEDS[name] in case.deployments]
    return [case for case in cases if case.config.ranks > 1 or fault.checks != "rank-agreement"]
