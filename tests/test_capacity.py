"""capacity gives the reported figures, refuses bad input, and agrees with the real cores."""

import json
import subprocess
import sys
from dataclasses import asdict, replace
from random import Random

import pytest
from scratch import Edit, radixspec, report_of, scratch_sglang

from radixspec.differential.formats.known import load_known
from radixspec.differential.runner.messages import Setup
from radixspec.differential.runner.target import started
from radixspec.models.serving.capacity import FEWEST_SLOTS, Sizing, simulate
from radixspec.models.tree.policies import FULL_RANKS
from radixspec.reports.forecast import ADMISSION_RESERVE, forecast

WORKLOAD = ("capacity", "--max-total-tokens", 433_919, "--chains", 6, "--chain-tokens", 80_000)


def flags(chunk=2048, slots=165, level=3, policy="lru"):
    return (
        *WORKLOAD, "--chunked-prefill-size", chunk, "--max-mamba-cache-size", slots,
        "--hybrid-cache-checkpoints-level", level, "--radix-eviction-policy", policy,
    )  # fmt: skip


def random_sizing(rng, policies=tuple(FULL_RANKS)):
    tokens = rng.randint(2, 60)
    pool = tokens + ADMISSION_RESERVE + rng.randint(0, 4 * tokens)
    slots, level = rng.randint(FEWEST_SLOTS, 30), rng.choice((2, 3, 3, 3))
    return Sizing(pool, rng.randint(1, 12), slots, level, rng.choice(policies), rng.randint(1, 9), tokens)


@pytest.mark.parametrize(
    ("chunk", "slots", "policy", "hit"),
    [
        (8192, 165, "lru", 32_768),
        (2048, 165, "lru", 0),
        (2048, 165, "state_cost", 32_768),
        (2048, 325, "lru", 32_768),
        (2048, 201, "lru", 0),
        (2048, 202, "lru", 32_768),
    ],
)
def test_branch_hit_of_six_long_chains(chunk, slots, policy, hit, tmp_path):
    assert report_of(*flags(chunk, slots, 3, policy), cwd=tmp_path, status=0)["branch_hit"] == hit
    assert simulate(Sizing(433_919, chunk, slots, 2, policy, 6, 80_000)).branch_hit == 0


def test_collapse_is_explained_and_each_remedy_works(tmp_path):
    report = report_of(*flags(), cwd=tmp_path, status=0)
    assert (report["chains_losing_repeats"], report["lost_tokens"], report["fewest_slots"]) == ([1], 32_768, 202)
    mended = report_of(*flags(chunk=report["smallest_chunk"]), cwd=tmp_path, status=0)
    assert mended["branch_hit"] > 30_000
    assert (mended["lost_tokens"], mended["slots_suffice"]) == (0, True)

    told = radixspec(*flags(level=2), cwd=tmp_path).stdout
    assert "the device tier only" in told
    assert "--hybrid-cache-checkpoints-level 3 and 202 slots" in told


def test_fewest_slots_is_the_first_count_that_suffices_under_lru():
    rng = Random(1)
    for sizing in (random_sizing(rng, ("lru",)) for _ in range(25)):
        advice = forecast(replace(sizing, level=3))
        counts = range(FEWEST_SLOTS, advice.fewest_slots + 1)
        enough = [slots for slots in counts if simulate(replace(advice.sizing, slots=slots)) == advice.best]
        assert enough == [advice.fewest_slots]


def test_forecast_imports_neither_sglang_nor_z3():
    code = "import sys; from radixspec.cli import main; main(sys.argv[1:]); print(sorted(sys.modules), file=sys.stderr)"
    done = subprocess.run([sys.executable, "-c", code, *map(str, flags()), "--json"], capture_output=True, text=True)
    assert json.loads(done.stdout)["tier"] == "device"
    assert [name for name in ("sglang", "torch", "z3") if repr(name) in done.stderr] == []


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (("--chunked-prefill-size", 0), "--chunked-prefill-size is 0"),
        (("--chunked-prefill-size", 1), "the limit is 100,000"),
        (("--max-mamba-cache-size", 3), "--max-mamba-cache-size: 3 is not between 4"),
        (("--max-total-tokens", 80_002), "Raise --max-total-tokens to 80003"),
        (("--chains", "many"), "--chains: invalid int value"),
        (("--hybrid-cache-checkpoints-level", 1), "invalid choice"),
        (("--max-total-tokens", 2_000_000, "--verify"), "--verify builds real pools"),
    ],
)
def test_bad_flag_is_named(change, cause, tmp_path):
    assert cause in report_of(*flags(), *change, cwd=tmp_path, status=2)["errors"][0]


def test_forecast_agrees_with_both_cores_on_random_sizings():
    rng, cores = Random(0), ("python", "rust")
    sizings = [Sizing(433_919, 2048, slots, 3, "lru", 6, 80_000) for slots in (201, 202)]
    sizings += [random_sizing(rng) for _ in range(60)]
    expected = [simulate(sizing) for sizing in sizings]
    assert sum(found.lost_tokens > 0 for found in expected) > 5
    with started(Setup(None, cores, "cpu", ("device",), 1, load_known())) as target:
        for core in cores:
            inputs = [asdict(sizing) | {"core": core} for sizing in sizings]
            seen = target.invoke("probes.apart:run", probe="capacity:serve", inputs=inputs)
            assert seen == [found._asdict() for found in expected]


def test_verify_reports_the_core_that_departs_from_the_forecast(tmp_path):
    refuses_states = Edit(
        "mem_cache/unified_cache/components/mamba.py", "create_match_validator", "", "return lambda _: 0"
    )
    copy = scratch_sglang(tmp_path, refuses_states)
    report = report_of(*flags(slots=202), "--verify", "--sglang", copy, cwd=tmp_path, status=1)

    (finding,) = report["findings"]
    assert (finding["check"], finding["inputs"]["core"]) == ("capacity", "python")
    assert report["notes"] == ["the real cache on the rust core agrees"]
