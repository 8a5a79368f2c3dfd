"""A good change can merge, a bad one cannot, and base stays green meanwhile."""

import json
import os
import re
import sys
from pathlib import Path
from unittest.mock import patch

import pytest
from faults import BATCH, CACHE, CORE, DOUBLE_FREE_AT_THE_FLOOR
from harmless import HARMLESS, rename, rewrite
from mends import MENDS
from scratch import (
    INSTALLED,
    QUICK,
    Edit,
    commit_all,
    edit_in,
    installed_cases,
    new_findings,
    radixspec,
    report_of,
    scratch_sglang,
    writable,
)

from radixspec.campaigns.changes import change_between, package_of
from radixspec.differential.runner import environments
from radixspec.differential.runner.sources import locate

A_SHARE = (*QUICK, "--shard", "2/8")
BASE = INSTALLED.parent
NEWEST_FIRST = Edit("mem_cache/evict_policy.py", "FIFOStrategy.get_priority", "", "return -node.creation_time")
NEW_POLICY = """
class Longest(LRUStrategy):
    def get_priority(self, node):
        return {}

_EVICTION_POLICY_FACTORIES["longest"] = Longest
"""
OVERRIDE = """
from radixspec.differential.adapter import rank
from sglang.srt.mem_cache.base_prefix_cache import EvictParams

rank.eviction_params = lambda amounts: EvictParams(
    num_tokens=amounts["full"],
    window_num_tokens={"swa": amounts["swa"]} if "swa" in amounts else {},
    state_count=amounts.get("mamba", 0),
)
rank.eviction_amounts = lambda params: {
    "full": params.num_tokens, "swa": params.window_num_tokens.get("swa", 0), "mamba": params.state_count
}
"""


def test_contract_finding_cannot_be_accepted(tmp_path, small_gate):
    head = scratch_sglang(tmp_path, Edit(CACHE, "release_swa", "", "raise KeyError"))
    refused = radixspec("accept", "--sglang", head, *QUICK, "--reason", "fine", cwd=tmp_path)
    assert (refused.returncode, "a contract finding cannot be accepted" in refused.stdout) == (1, True)
    assert not (head / ".radixspec").exists()

    entry = {"id": "x", "reason": "r", "case": "c", "kind": "contract", "check": "no-exception", "fields": ["f"]}
    (head / ".radixspec").mkdir()
    (head / ".radixspec" / "accepted.json").write_text(json.dumps({"format": 1, "findings": [entry]}))
    assert "only spec findings" in report_of("check", "--sglang", head, cwd=tmp_path, status=2)["errors"][0]


def test_harmless_changes_pass_unaided(tmp_path):
    head = scratch_sglang(tmp_path)
    for name, change in HARMLESS.items():
        if name != "a new eviction policy":  # which the spec does not judge
            change.apply(head)
    report = report_of("check", "--sglang", head, "--jobs", 1, "--shard", "2/40", cwd=tmp_path, status=0)
    assert report["checks"]["spec"]["excused"] == 0 < report["checks"]["output"]["judged"]


@pytest.mark.slow
def test_renames_are_mended_by_the_lines_that_the_errors_print(tmp_path):
    head = scratch_sglang(tmp_path)
    rename(head, "mamba_num", "state_count", ["mem_cache"])
    rename(head, "checkpoint_kv_cache", "checkpoint_request_kv")
    rename(head, "evict_device_start", "evict_device_begin", ["mem_cache"])
    case, names = installed_cases() / "state-cost-tie.json", head / ".radixspec" / "names.toml"
    names.parent.mkdir()
    lines = []
    while (done := radixspec("replay", case, "--sglang", head, "--cores", "python", cwd=tmp_path)).returncode:
        advice = re.search(r'names.toml in your repository:\n +(.*")', done.stderr)
        assert advice, done.stdout + done.stderr
        lines.append(advice[1])
        assert len(lines) <= 3, done.stderr
        names.write_text("\r\n".join(lines), encoding="utf-8-sig")
    assert sorted(lines) == [
        'EvictParams.mamba_num = "state_count"',
        'UnifiedTreeCore.evict_device_start = "evict_device_begin"',
        'checkpoint_kv_cache = "checkpoint_request_kv"',
    ]

    edit_in(head, Edit(CACHE, "evict", "", "params.mamba_num"))
    (finding,) = report_of("replay", case, "--sglang", head, "--cores", "python", cwd=tmp_path, status=1)["findings"]
    assert "mamba_num" in finding["summary"]


@pytest.mark.slow
def test_override_mends_the_adapter_of_its_own_side_alone(tmp_path):
    head = scratch_sglang(tmp_path)
    rename(head, "mamba_num", "state_count", ["mem_cache"])
    (head / ".radixspec").mkdir()
    (head / ".radixspec" / "adapter.py").write_text(OVERRIDE)
    case = installed_cases() / "state-cost-tie.json"
    report_of("diff", "--base", BASE, "--head", head, "--case", case, cwd=tmp_path, status=0)


@pytest.mark.parametrize(("priority", "status"), [("-len(node.key), node.id", 0), ("1 // 0", 1)])
def test_policy_that_the_spec_does_not_know_is_judged_by_the_contracts(priority, status, tmp_path):
    head = scratch_sglang(tmp_path)
    with writable(head, "mem_cache/utils.py").open("a") as source:
        source.write(NEW_POLICY.format(priority))
    options = ("--sglang", head, "--tiers", "device", "--drivers", "directed", "--jobs", 1, "--shard", "2/16")
    report = report_of("check", *options, cwd=tmp_path, status=status)
    assert "the spec under --radix-eviction-policy longest" in report["summary"]
    assert all("policy longest" in finding["story"] for finding in new_findings(report))


def test_new_retraction_policy_gets_to_retract(tmp_path):
    choice = "if get_schedule().retraction_policy == 'youngest':\n    raise KeyError"
    head = scratch_sglang(tmp_path, Edit(BATCH, "decode_retraction_order", "", choice))
    rewrite(head, "arg_groups/fields/schedule.py", r"(    retraction_policy: A.*?choices=\[)", r"\1'youngest', ")
    options = ("--cores", "python", "--tiers", "device", "--drivers", "served", "--jobs", 1, "--shard", "2/64")
    (finding,) = new_findings(report_of("check", "--sglang", head, *options, "--fail-fast", cwd=tmp_path, status=1))
    assert "--retraction-policy youngest" in finding["story"]


def test_known_finding_may_be_mended_in_python_first(tmp_path):
    name = "prefetch-drops-fetched-window"
    head = scratch_sglang(tmp_path, *MENDS[name])
    report = report_of("replay", installed_cases() / f"{name}.json", "--sglang", head, cwd=tmp_path, status=0)
    assert f"{name} is mended in Python, and not in Rust" in report["notes"]


def test_cases_are_aimed_at_a_change_and_its_finding_points_at_the_guilty_line(tmp_path):
    innocent = Edit(CORE, "match_prefix", "", "unused = self.page_size")
    rarely = "if len(key) == 7:\n            new_node.creation_time = -1\n        return new_node"
    guilty = Edit(CORE, "_add_new_node", "return new_node", rarely)
    head = scratch_sglang(tmp_path, innocent, guilty)
    writable(head, "mem_cache/utils.py").with_name("copy.cuh").touch()
    done = radixspec(
        "check", "--sglang", head, "--base", BASE, *QUICK, "--shard", "2/4", "--markdown", "summary.md",
        cwd=tmp_path, env=os.environ | {"GITHUB_ACTIONS": "true"},
    )  # fmt: skip
    line = (head / "sglang/srt" / CORE).read_text().splitlines().index("            new_node.creation_time = -1") + 1
    assert f"likeliest cause: srt/{CORE}:{line}, in UnifiedTreeCore._add_new_node" in done.stdout
    assert "<- first goes wrong" in done.stdout
    assert "the failure goes with base's version of it" in done.stdout
    assert re.search(rf"^::error title=spec / \w+,file=sglang/srt/{CORE},line={line}::FAIL", done.stdout, re.MULTILINE)
    assert "not checked: the changes in srt/mem_cache/copy.cuh" in (tmp_path / "summary.md").read_text()


def test_checkout_gets_an_environment_only_if_ours_lacks_what_it_pins(tmp_path):
    pins = tmp_path / "pyproject.toml"
    with patch.object(environments, "made_once", return_value=tmp_path) as made:
        pins.write_text('[project]\ndependencies = ["torch>=2", "flashinfer_python", "pytest"]')
        assert environments.for_checkout(tmp_path) == Path(sys.executable)
        for dependency in ("torch==1.0", "brand-new"):
            pins.write_text(f'[project]\ndependencies = ["{dependency}"]')
            assert environments.for_checkout(tmp_path) == tmp_path / "bin" / "python"
            with patch.object(environments, "uv") as uv:
                made.call_args.args[1](tmp_path)
            assert dependency in uv.call_args.args


@pytest.mark.slow
def test_finding_that_base_has_does_not_fail_and_unexecuted_lines_are_listed(with_proofs, tmp_path):
    base = scratch_sglang(tmp_path / "old", DOUBLE_FREE_AT_THE_FLOOR)
    unused = Edit(CORE, "match_prefix", "", "rare = self.page_size > 99\nif rare:\n    rare = False")
    head = scratch_sglang(tmp_path, DOUBLE_FREE_AT_THE_FLOOR, unused)
    report = report_of("check", "--sglang", head, "--base", base, *QUICK, "--shard", "1/32", cwd=tmp_path, status=0)

    inherited = {finding["check"] for finding in report["findings"] if finding["id"] == "also-in-base"}
    assert inherited >= {"cores_split_small_spans_as_the_spec_does", "no-exception"}
    assert not [each for each in report["obligations"] if "cannot be lifted" in each["method"]]
    ((file, (line,)),) = report["unexecuted_lines"].items()
    assert (head / "sglang" / file).read_text().splitlines()[line - 1].strip() == "rare = False"


def test_diff_tells_a_change_and_a_new_default(tmp_path):
    head = scratch_sglang(tmp_path, NEWEST_FIRST)
    switches = writable(head, "environ.py")
    name = "SGLANG_OPT_UNIFIED_CACHE_FREE_OUT_OF_WINDOW_SLOTS = EnvBool("
    switches.write_text(switches.read_text().replace(f"{name}True", f"{name}False"))
    report = report_of("diff", "--base", BASE, "--head", head, *QUICK, "--fail-fast", cwd=tmp_path, status=1)

    (finding,) = report["findings"]
    assert (finding["kind"], finding["ops"] <= 4) == ("change", True)
    assert all(part in finding["story"] for part in ("policy fifo", "base: ", "head: ", "radixspec diff"))
    assert report["changed_defaults"] == {"prefill_frees_window": [True, False]}
    assert [row["tree"] for row in report["hit_tokens"] if row["base"] != row["head"]] == ["Full+SWA"]


@pytest.mark.slow
def test_mutate_with_a_base_mutates_only_the_change(tmp_path):
    head = scratch_sglang(tmp_path, NEWEST_FIRST._replace(new="if node.key is None:\n    return 0"))
    options = ("--sglang", head, "--base", BASE, "--tiers", "device", "--drivers", "directed", "--jobs", 1)
    report = report_of("mutate", *options, cwd=tmp_path, status=0)
    assert {(row["change"], row["verdict"]) for row in report["mutants"]} == {
        ("node.key is None  ->  True", "killed"),
        ("node.key is None  ->  node.key is not None", "killed"),
        ("node.key is None  ->  False", "unchanged"),
        ("0  ->  1", "unreached"),
    }
    assert report["kill_rate"] == 1


def test_base_may_be_a_git_revision(tmp_path, monkeypatch):
    monkeypatch.setenv("RADIXSPEC_CACHE", str(tmp_path / "cache"))
    file = tmp_path / "checkout" / "python" / "sglang" / "srt" / "mem_cache" / "tree.py"
    file.parent.mkdir(parents=True)
    (file.parents[2] / "__init__.py").touch()
    file.write_text("def size():\n    total = 1\n    return total\n")
    commit_all(tmp_path / "checkout")
    file.write_text("def size():\n    # why\n    total = 1\n    return (\n        total + 1\n    )\n")

    head = locate(str(tmp_path / "checkout"), None)
    assert change_between(package_of(locate("HEAD", None, beside=head)), package_of(head)).statements == {
        "srt/mem_cache/tree.py": [4]
    }
