"""Rewrites one lane's distilled cases: the few that reach, for the least time, what the generated ones do not.

usage: python benchmarks/distil.py directed|served|deployed FRESH SECONDS [OUT_FOLDER ...]
The candidates are the present ones, FRESH new ones, and the corpora of fuzz runs. The chosen cost SECONDS of CPU here.
"""

import json
import sys
from itertools import product
from pathlib import Path

import msgspec

from radixspec.commands.fuzz import STATE_FILES, State
from radixspec.differential.formats.case import DEPLOYED, Case, case_digest, case_text, save_case
from radixspec.differential.formats.config import TIERS
from radixspec.differential.formats.known import load_known
from radixspec.differential.generate.gate import DISTILLED, generated, generated_cases
from radixspec.differential.generate.tours import tours
from radixspec.differential.runner.messages import Run, Setup
from radixspec.differential.runner.target import started
from radixspec.differential.runner.tracing import CACHE_FILES, DEPLOYMENT_FILES, SCHEDULER_FILES
from radixspec.invariants.situations import OF_DEPLOYMENTS

POINTS_PER_SITUATION, POINTS_PER_DEPLOYED_SITUATION = 3, 25
FOR_EACH_DEPLOYMENT = ("load-back", "load-back of a state", "nodes filled from storage", "request retracted")


def features_of(launch):
    flags, model = launch.flags, launch.model
    features = {
        "indexer": model.attention == "dsa",
        "MLA with states": model.attention == "mla" and model.mamba_chunk_size,
        "side states": model.side_states,
        "int8": flags.enable_int8_mamba_checkpoint,
        "unified": flags.enable_unified_memory,
        "profiling": flags.enable_dynamic_chunking,
        f"drafts, MTP {model.mtp}": flags.speculative_algorithm,
        f"drafts with {flags.mamba_radix_cache_strategy}": flags.speculative_algorithm and model.mamba_chunk_size,
        "fast_file with states": flags.hicache_storage_backend == "fast_file" and model.mamba_chunk_size,
    }
    return launch.deployments | {name for name, is_there in features.items() if is_there}


def reach(case, outcome):
    """A situation counts again for each kind of model and of loop, since a fault may need both."""
    config = case.config
    if case.deployments:
        rare = outcome.situations.keys() & {*OF_DEPLOYMENTS, *FOR_EACH_DEPLOYMENT}
        pairs = {(name, "any") for name in rare & {*OF_DEPLOYMENTS}}
        pairs |= {(name, kind) for name in rare for kind in features_of(case.launch)}
        return set() if outcome.new else outcome.points | set(product(pairs, range(POINTS_PER_DEPLOYED_SITUATION)))
    kinds = ["any", ("window", bool(config.window), config.mamba), ("tier", config.tier, config.write_policy)]
    kinds += [("loop", case.launch.flags.disable_overlap_schedule)] if case.launch else []
    pairs = {
        (name, kind, copy) for name in outcome.situations for kind in kinds for copy in range(POINTS_PER_SITUATION)
    }
    return set() if outcome.new else outcome.points | pairs


def main():
    lane, fresh, seconds, *folders = sys.argv[1:]
    paths = (path for folder in folders for path in Path(folder).glob(STATE_FILES))
    found = [case for path in paths for _, case in msgspec.json.decode(path.read_bytes(), type=State).corpus]
    earlier = msgspec.json.Decoder(Case).decode_lines(DISTILLED.read_bytes())
    found += earlier + [generated(number, 1, TIERS, lane) for number in range(int(fresh))]
    candidates, driver = [case for case in found if case.lane == lane], "directed" if lane == "directed" else "served"
    usual = generated_cases(0, TIERS, (driver,)) + [it for it in earlier if lane == DEPLOYED and it.lane == driver]
    usual += tours() if lane == DEPLOYED else []
    traced = (*CACHE_FILES, *SCHEDULER_FILES, *DEPLOYMENT_FILES)
    with started(Setup(None, ("python",), "cpu", TIERS, 2, load_known(), traced=traced)) as it:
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
    kept = [json.loads(case_text(it)) for it in [*(it for it in earlier if it.lane != lane), *chosen]]
    DISTILLED.write_bytes(msgspec.json.Encoder().encode_lines(kept))
    for case in chosen:
        print(f"{outcomes[case].seconds:.1f} s", *sorted((case.launch and features_of(case.launch)) or ()), sep=", ")
    print(f"{len(chosen)} cases; the candidates reach {len(set().union(*gains.values()) - covered)} things more")


if __name__ == "__main__":
    main()
