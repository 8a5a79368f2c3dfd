"""prove and check, as a user runs them: they pass on the real SGLang, and name the input of a planted fault."""

import pytest
from scratch import QUICK, Edit, new_findings, radixspec, report_of, scratch_sglang

from radixspec.differential.formats.known import load_known

pytestmark = pytest.mark.usefixtures("with_proofs")
PYTHON_DIRECTED = ("--cores", "python", "--drivers", "directed")
GATE = ("mem_cache/kv_cache_builder.py", "swa_gates_tree_prefix_match")
VALIDATOR = ("mem_cache/unified_cache/components/swa.py", "create_match_validator")
MODE_RULE = ("arg_groups/hicache_hook.py", "validate_hicache_host_memory_mode")
V4_POOLS = ("mem_cache/deepseek_v4_memory_pool.py", "_compressed_pool_infos")

# Each fault's edit, the obligation that must report it, and what its counterexample must name.
FAULTS = {
    "gate_on_without_an_swa_host_pool": (
        Edit(*GATE, "request_window is not None", "request_window is False"),
        "layout_without_swa_host_pool_is_not_gated",
        ["request window", "draft swa", "hicache"],
    ),
    "gate_off_too_widely": (
        Edit(*GATE, "page_size > 1", "page_size > 0"),
        "sglang_gate_equals_the_spec",
        ["paged swa", "role decode", "page 1"],
    ),
    "buffer_only_keeps_write_back": (
        Edit(*MODE_RULE, '== "write_back"', "is None"),
        "sglang_never_runs_write_back_under_buffer_only",
        ["--hicache-write-policy write_back", "--hicache-host-memory-mode buffer_only"],
    ),
    "rewrite_too_broad": (
        Edit(*MODE_RULE, '== "write_back"', "is not None"),
        "sglang_rewrites_no_other_policy",
        ["--hicache-write-policy write_through_selective", "--hicache-host-memory-mode buffer_only"],
    ),
    "state_pools_indexed_by_stage_local_id": (
        Edit(*V4_POOLS, "state_pools[layer]", "state_pools[layer - self.start_layer]"),
        "sglang_transfers_each_layer_of_a_stage_to_its_own_pool",
        ["stage [1,5)", "DeepSeek-V4", "[0,0,4,128,4,128,4,128]"],
    ),
}


@pytest.mark.slow
def test_prove_passes_and_says_how_each_obligation_was_settled(tmp_path):
    report = report_of("prove", "--jobs", 1, cwd=tmp_path, status=0)

    assert {finding["id"] for finding in report["findings"]} == {entry.id for entry in load_known().obligations}
    assert {obligation["status"] for obligation in report["obligations"]} == {"proved", "checked", "known"}
    assert all(obligation["bounds"] for obligation in report["obligations"])
    assert all(each["method"].startswith("z3") for each in report["obligations"] if each["status"] == "proved")
    methods = {obligation["name"]: obligation["method"] for obligation in report["obligations"]}
    assert not any("cannot be lifted" in method for method in methods.values())
    assert methods["sglang_swa_validator_equals_the_spec"] == "z3, SGLang's code lifted"
    assert methods["cores_match_small_trees_as_the_spec_does"] == "enumerated"


@pytest.mark.parametrize("name", FAULTS)
@pytest.mark.slow
def test_planted_fault_fails_check_and_its_input_is_named(name, tmp_path):
    edit, obligation, named = FAULTS[name]
    options = ("--sglang", scratch_sglang(tmp_path, edit), *PYTHON_DIRECTED, "--jobs", 1, "--fail-fast")
    (finding,) = new_findings(report_of("check", *options, cwd=tmp_path, status=1))

    assert finding["check"] == obligation
    assert [words for words in named if words not in finding["summary"]] == []


@pytest.mark.slow
def test_fault_beyond_the_fuzzers_sizes_gets_a_case_that_replay_confirms(tmp_path):
    clamp = "if isinstance(sliding_window_size, int): sliding_window_size = min(sliding_window_size, 300)"
    edit = Edit(*VALIDATOR, "ct = ", f"{clamp}\n        ct = ")
    options = ("--sglang", scratch_sglang(tmp_path, edit), "--cores", "python")
    done = radixspec("check", *options, *QUICK, "--fail-fast", cwd=tmp_path)

    assert done.returncode == 1
    assert "sglang_swa_validator_equals_the_spec also fails" in done.stdout
    assert "reached:" not in done.stdout
    (case,) = (tmp_path / "out").glob("*.json")
    assert radixspec("replay", case, *options, cwd=tmp_path).returncode == 1


@pytest.mark.slow
def test_known_finding_that_base_has_mended_is_new(tmp_path):
    mended = Edit(*VALIDATOR, ">= sliding_window_size", ">= sliding_window_size or not gates_prefix_match")
    (tmp_path / "head").mkdir()
    trees = ("--sglang", scratch_sglang(tmp_path / "head"), "--base", scratch_sglang(tmp_path, mended))
    options = (*QUICK, "--fail-fast")
    report = report_of("check", *trees, *options, cwd=tmp_path, status=1)

    failed = [each["name"] for each in report["obligations"] if each["status"] == "failed"]
    assert failed == ["ungated_match_ends_wherever_full_is_cached"]


@pytest.mark.slow
def test_known_findings_of_the_launch_hide_no_others(tmp_path):
    faults = """cfg = server_args
if cfg.hicache_io_backend == "kernel_ascend" and cfg.hicache_storage_backend == "mooncake":
    if cfg.hicache_mem_layout == "layer_first":
        declare_resolution(cfg, "planted", hicache_mem_layout="page_head")
if cfg.disaggregation_mode == "decode" and cfg.enable_hierarchical_cache:
    if not cfg.disaggregation_decode_enable_radix_cache:
        raise ValueError("disable-radix-cache is mutually exclusive with a decode server")"""
    sglang = scratch_sglang(tmp_path, Edit("arg_groups/hicache_hook.py", "handle_hicache", "", faults))
    options = ("--sglang", sglang, *PYTHON_DIRECTED, "--jobs", 1, "--fail-fast")
    (finding,) = new_findings(report_of("check", *options, cwd=tmp_path, status=1))

    expected = {"sglang_resolves_launches_as_the_spec_does", "conflict_names_only_flags_that_were_given"}
    assert set(finding["obligations"]) == expected
