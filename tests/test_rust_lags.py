"""A policy changes in Python first. `accept` records that Rust lags, and says when it has caught up."""

import json

import pytest
from scratch import Edit, new_findings, report_of, switched_sglang

from radixspec.models.rules import replaces
from radixspec.models.tree import policies

BOTH_CORES = ("--tiers", "device", "--drivers", "directed", "--jobs", 1)
A_SHARE = (*BOTH_CORES, "--shard", "2/2")
BY_CREATION = Edit(
    "mem_cache/utils.py", "get_eviction_strategy", "", "if eviction_policy == 'lru':\n    return FIFOStrategy()"
)
_IN_RUST = """params = __import__("copy").copy(params)
if params.eviction_policy == "lru":
    params.eviction_policy = {!r}"""
RUST = "mem_cache/rust_tree_core/adapter.py", "RustUnifiedTreeCore.__init__", ""
CHANGES = {
    "python first": [BY_CREATION],
    "ported": [BY_CREATION, Edit(*RUST, _IN_RUST.format("fifo"))],
    "ported wrongly": [BY_CREATION, Edit(*RUST, _IN_RUST.format("mru"))],
}
OWN_RULE = """
from radixspec.models.tree.policies import FULL_RANKS

FULL_RANKS["lru"] = FULL_RANKS["fifo"]
"""


@pytest.fixture(scope="module")
def accepted(tmp_path_factory, small_gate_throughout):
    head, switch = switched_sglang(tmp_path_factory.mktemp("lags"), CHANGES)
    switch.write_text("python first")
    report = report_of("accept", *BOTH_CORES, "--reason", "oldest first", cwd=head, status=0)
    assert any(note.startswith("Rust lags behind Python") for note in report["notes"])
    return head, switch


def test_lag_passes_also_on_fresh_cases(accepted):
    head, switch = accepted
    switch.write_text("python first")
    report = report_of("check", *A_SHARE, "--seed", 4, cwd=head, status=0)
    assert report["accepted_by_pattern"]
    assert "Rust lags behind Python" in json.dumps(report["notes"])


def test_wrong_port_fails(accepted):
    head, switch = accepted
    switch.write_text("ported wrongly")
    assert new_findings(report_of("check", *A_SHARE, "--fail-fast", cwd=head, status=1))


def test_port_passes_and_is_noted(accepted):
    head, switch = accepted
    switch.write_text("ported")
    assert "Rust no longer lags" in json.dumps(report_of("check", *A_SHARE, cwd=head, status=0)["notes"])


def test_checkout_with_its_own_rule_is_still_judged_by_the_spec(tmp_path):
    head, switch = switched_sglang(tmp_path, {"python first": [BY_CREATION]})
    switch.write_text("python first")
    (head / ".radixspec").mkdir()
    (head / ".radixspec" / "spec.py").write_text(OWN_RULE)
    report = report_of("fuzz", *BOTH_CORES, "--cores", "python", "--seed", 1, "--budget", 2, cwd=head, status=0)
    assert report["checks"]["spec"]["excused"] == 0 < report["checks"]["spec"]["judged"]


def test_rule_is_replaced_wherever_it_is_used():
    old = policies.FULL_RANKS["lru"]
    new = replaces(old)(lambda node, settings: (0,))
    try:
        assert policies.FULL_RANKS["state_cost"] is policies._by_recency is new
        with pytest.raises(ValueError, match="no rule"):
            replaces(old)(new)
    finally:
        replaces(new)(old)
