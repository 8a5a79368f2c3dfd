"""No failure on a sound SGLang, and none that cannot be accepted on a sensible change of policy."""

import re
from pathlib import Path

import pytest
from faults import CACHE, CORE
from scratch import INSTALLED, Edit, report_of, scratch_sglang, switched_sglang, writable

from radixspec.differential.formats.case import load_case, make_case, save_case
from radixspec.differential.formats.config import TIERS, Config
from radixspec.differential.formats.known import load_known
from radixspec.differential.formats.operations import Abort, Admit, Decode, Key, Prompt
from radixspec.differential.generate.gate import generated_cases
from radixspec.differential.runner.messages import Run, Setup
from radixspec.differential.runner.target import started

POLICY_CHANGES = {
    "decode keeps headroom": [
        Edit("mem_cache/allocator/base.py", "check_decode_capacity", "", "num_tokens += 2 * self.page_size")
    ],
    "eviction goes in batches": [
        Edit(CACHE, "_evict", "", "params.num_tokens = -(-params.num_tokens // 8) * 8\ndemand = satisfied = None")
    ],
    "a tiny checkpoint is skipped": [
        Edit(CACHE, "checkpoint", "", "if not (req.finished() or self.is_mamba_enabled or up_to > 3):\n    return")
    ],
    "a costly load-back is refused": [Edit(CACHE, "load_back", "", "mem_quota = 4")],
}


@pytest.fixture(scope="module")
def changed(tmp_path_factory):
    copy, switch = switched_sglang(tmp_path_factory.mktemp("policies"), POLICY_CHANGES)
    with started(Setup(str(copy), ("python",), "cpu", TIERS, 1, load_known())) as target:
        yield target, switch


@pytest.mark.parametrize("change", POLICY_CHANGES)
def test_change_of_policy_is_seen_and_can_be_accepted(change, changed):
    target, switch = changed
    switch.write_text(change)
    outcomes = target.outcomes(Run(case) for case in generated_cases(0, TIERS)[::15])
    assert {failure.violation.kind for outcome in outcomes for failure in outcome.new} == {"spec"}


def test_host_tier_is_checked_with_little_free_memory(tmp_path):
    little = Edit("mem_cache/host_memory.py", "available_host_memory_bytes", "", "return 2 << 30")
    options = ("--sglang", scratch_sglang(tmp_path, little), "--tiers", "host", "--shard", "2/20", "--jobs", 1)
    assert report_of("check", *options, cwd=tmp_path, status=0)["checks"]["spec"]["judged"] > 300


@pytest.mark.slow
def test_renamed_private_methods_raise_no_alarm(with_proofs, tmp_path):
    copy, files = scratch_sglang(tmp_path), list((INSTALLED / "srt" / "mem_cache").rglob("*.py"))
    defining = [INSTALLED / "srt" / CORE, *(path for path in files if path.parent.name == "components")]
    private = {name for path in defining for name in re.findall(r"    def (_[a-z]\w+)\(", path.read_text())}
    assert "_should_cascade_evict_component" in private
    pattern = re.compile(rf"\b({'|'.join(private)})\b")
    for path in files:
        if pattern.search(source := path.read_text()):
            writable(copy, path.relative_to(INSTALLED / "srt")).write_text(pattern.sub(r"\1_renamed", source))
    report = report_of("check", "--sglang", copy, "--shard", "1/32", "--jobs", 1, cwd=tmp_path, status=0)
    assert {entry.id for entry in load_known().findings} <= {finding["id"] for finding in report["findings"]}


def test_known_fault_is_known_on_the_host_too(tmp_path):
    host = {"write_policy": "write_back", "host_only_states": True}
    config = Config(page=2, mamba="extra_buffer", full_pages=10, checkpoint_level=3, **host)
    short, long = Prompt("short", Key((2,))), Prompt("long", Key((1,) * 11))
    squeezed = [Admit((short,)), Admit((long,), chunk=2), Decode(("short",), (2,) * 9), Admit()]
    save_case(make_case(config, *squeezed, Abort("short"), Admit()), tmp_path / "case.json")
    report = report_of("replay", "case.json", cwd=tmp_path, status=0)
    assert {finding["id"] for finding in report["findings"]} == {"state-of-a-later-position"}


def test_order_in_which_the_rust_core_drops_siblings_is_no_finding(tmp_path):
    """`replay` runs a case in several processes, and without one imposed order about half of them fail."""
    report = report_of("replay", Path(__file__).parent / "cases" / "dropped-siblings.json", cwd=tmp_path, status=0)
    assert report["situations"]["no host room for a victim"]


def test_request_that_locks_only_the_root_may_outrun_both_windows(changed):
    target, switch = changed
    switch.write_text("")
    outcome = target.outcome(Run(load_case(Path(__file__).parent / "cases" / "windows-pass-on-the-root.json")))
    assert (outcome.failures, bool(outcome.situations["one of several windows released"])) == ([], True)


def test_request_may_wait_beside_one_that_returns_from_a_retraction(changed):
    target, switch = changed
    switch.write_text("")
    outcome = target.outcome(
        Run(load_case(Path(__file__).parent / "cases" / "retracted-request-is-charged-again.json"))
    )
    assert (outcome.failures, bool(outcome.situations["request retracted"])) == ([], True)
