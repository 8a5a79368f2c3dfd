"""The gate finds each kind of fault by generating cases, shrinks it, and tells it."""

import msgspec
import pytest
from faults import CORE, DOUBLE_FREE_AT_THE_FLOOR
from planted import ALL, NEEDS, gate_cases_for
from scratch import Edit, new_findings, radixspec, report_of, scratch_sglang, switched_sglang

from radixspec.campaigns.campaign import Campaign
from radixspec.differential.formats.case import make_case, spacing_for
from radixspec.differential.formats.config import TIERS, Config
from radixspec.differential.formats.known import load_known
from radixspec.differential.formats.operations import Admit, Decode, Finish, Key, Lock, Prompt, Settle, Unlock
from radixspec.differential.runner.messages import Run, Setup
from radixspec.differential.runner.target import started
from radixspec.options import Options
from radixspec.reports.report import Report

SHRUNK = [*[it for it in ALL if it not in NEEDS][::11], "an_idle_rank_skips_a_collective"]
RUST_ADAPTER = "mem_cache/rust_tree_core/adapter.py"


def gate(folder, *edits, options=("--cores", "python"), tiers="device"):
    copy = scratch_sglang(folder, *edits)
    common = ("--sglang", copy, "--jobs", 1, "--fail-fast", "--tiers", tiers, "--drivers", "directed")
    return new_findings(report_of("check", *common, *options, cwd=folder, status=1))


@pytest.fixture(scope="module")
def switched(tmp_path_factory):
    copy, switch = switched_sglang(tmp_path_factory.mktemp("faults"), {name: it.edits for name, it in ALL.items()})
    with started(Setup(str(copy), ("python",), "cpu", TIERS, 1, load_known())) as target:
        yield target, switch


@pytest.mark.parametrize("name", ALL)
def test_fault_is_found(name, switched):
    target, switch = switched
    switch.write_text(name)
    outcomes = (target.outcome(Run(case, spacing=spacing_for(case))) for case in gate_cases_for(name))
    failure = next(filter(None, (outcome.worst() for outcome in outcomes)))
    assert failure.violation.check in ALL[name].checks.split(), failure.violation.summary


@pytest.mark.parametrize(
    "name", [*SHRUNK[::3], *(pytest.param(it, marks=pytest.mark.slow) for it in SHRUNK if it not in SHRUNK[::3])]
)
def test_finding_is_shrunk_and_saved(name, switched, tmp_path):
    (target, switch), report = switched, Report()
    switch.write_text(name)
    Campaign(target, report, Options(out=tmp_path)).run(gate_cases_for(name), stop=lambda: bool(report.new))

    (finding,) = report.new
    assert finding.ops <= 16, finding.story
    assert (tmp_path / finding.case).is_file()


def test_double_free_at_the_floor_is_short_and_replays(tmp_path):
    (finding,) = gate(tmp_path, DOUBLE_FREE_AT_THE_FLOOR)
    assert finding["kind"] == "contract"
    assert finding["ops"] <= 8
    assert finding["cause"]["function"].endswith(DOUBLE_FREE_AT_THE_FLOOR.function)

    again = radixspec("replay", finding["case"], "--sglang", tmp_path / "scratch", cwd=tmp_path)
    assert again.returncode == 1
    story = again.stdout.split("\n\nKNOWN")[0].split("\n\nFAIL")[0]
    assert finding["summary"] in story
    assert "<- here" in story
    assert len([line for line in story.splitlines() if line]) <= 10
    assert radixspec("replay", finding["case"], cwd=tmp_path).returncode == 0


def test_field_that_only_python_fills_is_a_parity_finding(tmp_path):
    edit = Edit(RUST_ADAPTER, "_match_result_from_binding", "result.swa_branching_seqlen", "None")
    (finding,) = gate(tmp_path, edit, options=())
    assert (finding["kind"], finding["field"]) == ("parity", "match.swa_branch")


def test_hangs_crashes_and_panics_are_findings_and_the_run_goes_on(tmp_path):
    copy = scratch_sglang(
        tmp_path,
        Edit(CORE, "dec_swa_lock_only", "", "while True:\n    pass"),
        Edit(CORE, "evict_excess_path_states", "", "import ctypes\nctypes.string_at(0)"),
        # Releasing a lock that nobody holds makes the Rust core panic.
        Edit(RUST_ADAPTER, "dec_host_lock_ref", "", "self.dec_full_pin(node_id)"),
    )
    both = {"window": 1, "mamba": "no_buffer", "write_policy": "write_through"}
    cached = [Admit((Prompt("a", Key((1, 1))),)), Decode(("a",), (1,)), Finish("a")]
    cases = [
        make_case(Config(window=1), *cached, Lock("h", Key((1, 1, 1))), Unlock("h", window_only=True)),
        make_case(Config(**both, checkpoint_level=3, states_per_path=1), *cached),
        make_case(Config(write_policy="write_through"), *cached, Settle(), Lock("h", Key((1, 1)), host=True)),
    ]
    report = Report()
    with started(Setup(str(copy), ("python", "rust"), "cpu", TIERS, 1, load_known())) as target:
        Campaign(target, report, Options(out=tmp_path)).run(cases)
    findings = [msgspec.to_builtins(finding) for finding in report.new]
    told = {finding["check"]: finding for finding in findings}
    assert "dec_swa_lock_only" in told["no-hang"]["details"][0]
    assert "SIGSEGV" in told["no-crash"]["summary"]
    assert told["no-exception"]["core"] == "rust"
    assert all((tmp_path / finding["case"]).is_file() for finding in findings)
