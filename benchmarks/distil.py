"""Rewrites the gate's distilled cases from fuzz runs: the few short cases that reach what its generated ones do not.

usage: python benchmarks/distil.py OUT_FOLDER ...
"""

import sys
from pathlib import Path

import msgspec

from radixspec.commands.fuzz import STATE_FILES, State
from radixspec.differential.formats.case import Case
from radixspec.differential.formats.config import TIERS
from radixspec.differential.formats.known import load_known
from radixspec.differential.generate.gate import DISTILLED, GENERATED, generated
from radixspec.differential.generate.shrink import shrink
from radixspec.differential.runner.messages import Run, Setup
from radixspec.differential.runner.target import started
from radixspec.differential.runner.tracing import CACHE_FILES

SHRINK_ATTEMPTS = 40


def main():
    states = [
        msgspec.json.decode(path.read_bytes(), type=State)
        for folder in sys.argv[1:]
        for path in Path(folder).glob(STATE_FILES)
    ]
    earlier = msgspec.json.Decoder(Case).decode_lines(DISTILLED.read_bytes())
    candidates = earlier + [case for state in states for _, case in state.corpus]
    with started(Setup(None, ("python",), "cpu", TIERS, 2, load_known(), traced=CACHE_FILES)) as target:

        def reach(cases):
            outcomes = target.outcomes(Run(case, record=True) for case in cases)
            return [set() if each.new else each.points | each.situations.keys() for each in outcomes]

        covered = set().union(*reach(generated(number, 0, TIERS) for number in range(GENERATED)))
        gains, chosen = dict(zip(candidates, reach(candidates), strict=True)), []
        while wanted := gains[best := max(gains, key=lambda case: len(gains[case] - covered))] - covered:

            def last_step(case, wanted=wanted):
                return len(case.ops) if wanted <= reach([case])[0] else None

            chosen.append(shrink(best, last_step, SHRINK_ATTEMPTS))
            covered |= wanted
    DISTILLED.write_bytes(msgspec.json.Encoder().encode_lines(chosen))
    print(f"{len(chosen)} cases, {sum(len(case.ops) for case in chosen)} operations")


if __name__ == "__main__":
    main()
