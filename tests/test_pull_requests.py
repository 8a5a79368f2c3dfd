"""A good change can merge, a bad one cannot, and base stays green meanwhile."""

import json

from faults import CACHE, CORE, DOUBLE_FREE_AT_THE_FLOOR
from scratch import (
    INSTALLED,
    QUICK,
    Edit,
    commit_all,
    installed_cases,
    radixspec,
    report_of,
    scratch_sglang,
    writable,
)

from radixspec.campaigns.changes import changed_statements
from radixspec.differential.runner.sources import locate

A_SHARE = (*QUICK, "--shard", "2/8")
BASE = INSTALLED.parent
NEWEST_FIRST = Edit("mem_cache/evict_policy.py", "FIFOStrategy.get_priority", "", "return -node.creation_time")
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


def test_renamed_field_is_named_and_mended_by_an_override(tmp_path):
    head = scratch_sglang(tmp_path)
    for path in (INSTALLED / "srt" / "mem_cache").rglob("*.py"):
        if "mamba_num" in (source := path.read_text()):
            renamed = (
                source.replace("mamba_num_", "KEPT").replace("mamba_num", "state_count").replace("KEPT", "mamba_num_")
            )
            writable(head, path.relative_to(INSTALLED / "srt")).write_text(renamed)
    (error, *_) = report_of("check", "--sglang", head, *A_SHARE, cwd=tmp_path, status=2)["errors"]
    assert all(part in error for part in ("mamba_num", "in eviction_", ".radixspec/adapter.py"))

    (head / ".radixspec").mkdir()
    (head / ".radixspec" / "adapter.py").write_text(OVERRIDE)
    report_of("check", "--sglang", head, *A_SHARE, "--base", BASE, cwd=tmp_path, status=0)
    # Base runs without head's override, and the rename changes no behaviour.
    case = installed_cases() / "state-cost-tie.json"
    report_of("diff", "--base", BASE, "--head", head, "--case", case, cwd=tmp_path, status=0)


def test_finding_that_base_has_does_not_fail_and_unexecuted_lines_are_listed(tmp_path):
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
    assert changed_statements(locate("HEAD", None, beside=head), head) == {"srt/mem_cache/tree.py": [4]}
