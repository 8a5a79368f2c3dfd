"""Rewrites one driver's distilled cases: the few that reach, for the least time, what the generated ones do not.

usage: python benchmarks/distil.py DRIVER FRESH SECONDS [OUT_FOLDER ...]
The candidates are the present ones, FRESH new ones, and the corpora of fuzz runs. The chosen cost SECONDS of CPU here.
"""

import sys
from pathlib import Path

import msgspec

from radixspec.commands.fuzz import STATE_FILES, State
from radixspec.differential.formats.case import Case, case_digest, save_case
from radixspec.differential.formats.config import TIERS
from radixspec.differential.formats.known import load_known
from radixspec.differential.generate.gate import DISTILLED, generated, generated_cases
from radixspec.differential.runner.messages import Run, Setup
from radixspec.differential.runner.target import started
from radixspec.differential.runner.tracing import CACHE_FILES, SCHEDULER_FILES

POINTS_PER_SITUATION = 3


def reach(case, outcome):
    """A situation counts again for each kind of model and of loop, since a fault may need both."""
    config = case.config
    kinds = ["any", ("window", bool(config.window), config.mamba), ("tier", config.tier, config.write_policy)]
    kinds += [("loop", case.launch.flags.disable_overlap_schedule)] if case.launch else []
    pairs = {
        (name, kind, copy) for name in outcome.situations for kind in kinds for copy in range(POINTS_PER_SITUATION)
    }
    return set() if outcome.new else outcome.points | pairs


def main():
    driver, fresh, seconds, *folders = sys.argv[1:]
    paths = (path for folder in folders for path in Path(folder).glob(STATE_FILES))
    found = [case for path in paths for _, case in msgspec.json.decode(path.read_bytes(), type=State).corpus]
    earlier = msgspec.json.Decoder(Case).decode_lines(DISTILLED.read_bytes())
    found += earlier + [generated(number, 1, TIERS, driver) for number in range(int(fresh))]
    candidates, usual = [case for case in found if case.driver == driver], generated_cases(0, TIERS, (driver,))
    with started(
        Setup(None, ("python",), "cpu", TIERS, 2, load_known(), traced=(*CACHE_FILES, *SCHEDULER_FILES))
    ) as it:
        outcomes = dict(
            zip(usual + candidates, it.outcomes(Run(case, record=True) for case in usual + candidates), strict=True)
        )
    for case, failure in ((case, outcome.worst()) for case, outcome in outcomes.items() if outcome.new):
        save_case(case, path := Path("out", f"{failure.violation.check}-{case_digest(case)[:8]}.json"))
        print(f"{path} fails: {failure.violation.summary}")
    covered = set().union(*(reach(case, outcomes[case]) for case in usual))
    gains, chosen, left = {case: reach(case, outcomes[case]) for case in candidates}, [], float(seconds)
    while (
        left > 0 and gains[best := max(gains, key=lambda it: len(gains[it] - covered) / outcomes[it].seconds)] - covered
    ):
        chosen.append(best)
        covered |= gains[best]
        left -= outcomes[best].seconds
    DISTILLED.write_bytes(msgspec.json.Encoder().encode_lines([it for it in earlier if it.driver != driver] + chosen))
    print(f"{len(chosen)} cases; the candidates reach {len(set().union(*gains.values()) - covered)} things more")


if __name__ == "__main__":
    main()
