"""What `accept` records is a snapshot: the change that it saw passes, and any further one fails."""

import json
import shlex
import shutil

import pytest
from scratch import INSTALLED, QUICK, Edit, new_findings, radixspec, report_of, scratch_sglang, switched_sglang

POLICIES = "mem_cache/evict_policy.py"
BY_CREATION = Edit(POLICIES, "LRUStrategy.get_priority", "", "return node.creation_time")
CHANGES = {
    "accepted": [BY_CREATION],
    "reversed": [BY_CREATION._replace(new="return -node.last_access_time")],
    "lfu too": [BY_CREATION, Edit(POLICIES, "LFUStrategy.get_priority", "", "return -node.hit_count, node.id")],
}
A_SHARE = (*QUICK, "--shard", "2/2")


@pytest.fixture(scope="module")
def recorded(tmp_path_factory, small_gate_throughout):
    folder = tmp_path_factory.mktemp("accept")
    head, switch = switched_sglang(folder, CHANGES)
    switch.write_text("accepted")
    report_of("accept", *QUICK, "--reason", "oldest first", cwd=head, status=0)
    shutil.copytree(head / ".radixspec", folder / "kept")
    return head, switch


@pytest.fixture
def head(recorded):
    head, switch = recorded
    switch.write_text("accepted")
    shutil.rmtree(head / ".radixspec")
    shutil.copytree(head.parent / "kept", head / ".radixspec")
    return head


def switch(head, change):
    (head.parent / "switch").write_text(change)


def accepted(head):
    return json.loads((head / ".radixspec" / "accepted.json").read_text())


def rewrite(head, file):
    (head / ".radixspec" / "accepted.json").write_text(json.dumps(file))


def test_accepted_change_passes_on_other_seeds_and_after_an_upgrade_that_changes_nothing(head):
    rewrite(head, accepted(head) | {"recorded_by": "an earlier radixspec"})
    report = report_of("check", *A_SHARE, "--seed", 3, cwd=head, status=0)
    assert report["accepted_by_pattern"] > 0
    assert "past an accepted difference" in report["summary"]
    assert sum(each["cases"] for each in report["findings"] if each["kind"] == "spec") > report["accepted_by_pattern"]
    report_of("check", *QUICK, "--shard", "2/8", "--base", INSTALLED.parent, cwd=head, status=0)


@pytest.mark.parametrize(
    "change",
    ["reversed", *(pytest.param(it, marks=pytest.mark.slow) for it in ("lfu too", ""))],
    ids=lambda name: name or "undone",
)
def test_further_change_fails_and_so_does_its_replay(head, change):
    switch(head, change)
    finding, *_ = new_findings(report_of("check", *QUICK, "--fail-fast", cwd=head, status=1))
    assert finding["kind"] == "spec"
    assert radixspec(*shlex.split(finding["rerun"])[1:], cwd=head).returncode == 1
    if not change:
        assert all(part in finding["story"] for part in ("oldest first", "undone", "radixspec accept"))


@pytest.mark.slow
def test_further_change_fails_against_a_base_that_differs_from_the_spec_in_the_same_way(head, tmp_path):
    """Neither side has accepted anything, so both fail the same check in the same step."""
    shutil.rmtree(head / ".radixspec" / "cases")
    rewrite(head, {"format": 2})
    base = scratch_sglang(tmp_path, BY_CREATION)
    report_of("check", *A_SHARE, "--base", base, cwd=head, status=0)
    switch(head, "reversed")
    report_of("check", *A_SHARE, "--base", base, "--fail-fast", cwd=head, status=1)


@pytest.mark.slow
def test_file_of_format_1_says_how_to_renew_it_and_keeps_its_reason(head):
    rewrite(head, {"format": 1, "findings": accepted(head)["findings"]})
    (error,) = report_of("check", *A_SHARE, cwd=head, status=2)["errors"]
    renewal = shlex.split(error.split("`")[1])
    report_of(*renewal[1:], "--jobs", 1, cwd=head, status=0)
    assert accepted(head) == json.loads((head.parent / "kept" / "accepted.json").read_text())


def test_accepting_again_keeps_what_it_did_not_run_and_drops_what_is_undone(head):
    before = accepted(head)
    digest, record = next(iter(before["snapshot"].items()))
    record["behaviour"]["rust"] = ["what Rust did"]
    rewrite(head, before)
    switch(head, "")
    report_of("accept", *QUICK, cwd=head, status=0)

    after = accepted(head)
    assert list(after["snapshot"]) == [digest]
    assert after["snapshot"][digest]["behaviour"]["rust"] == ["what Rust did"]
    assert after["snapshot"][digest]["behaviour"]["python"] != record["behaviour"]["python"]
    assert {entry["id"] for entry in after["findings"]} == set(record["accepted"].values())
