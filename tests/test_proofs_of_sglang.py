"""Each obligation on SGLang's code catches a fault, and lets a harmless change pass.

All changes are planted in one scratch copy, and a file says which is on, so that SGLang is imported once.
"""

from contextlib import ExitStack
from functools import cache, partial
from pathlib import Path

import pytest
from scratch import Edit, scratch_sglang, writable

from radixspec.campaigns.baseline import Baseline
from radixspec.campaigns.campaign import Campaign
from radixspec.campaigns.proofs import TOPICS, Proofs, Topic
from radixspec.differential.errors import CannotCheck
from radixspec.differential.formats.config import TIERS
from radixspec.differential.formats.known import load_known
from radixspec.differential.runner.messages import Setup
from radixspec.differential.runner.target import started
from radixspec.invariants.proofs import gates, insert_split, launches, stages, validators
from radixspec.invariants.proofs.evidence import Scope
from radixspec.options import Options
from radixspec.reports.report import Report

CORES = ("python", "rust")
BUILDER = "mem_cache/kv_cache_builder.py"
GATE = BUILDER, "swa_gates_tree_prefix_match"
SWA = "mem_cache/unified_cache/components/swa.py", "create_match_validator"
FULL = "mem_cache/unified_cache/components/full.py", "create_match_validator"
MAMBA = "mem_cache/unified_cache/components/mamba.py", "create_match_validator"
OVERLAP = "mem_cache/unified_cache/unified_tree_core.py", "_insert_overlap_step"
RUST = "mem_cache/rust_tree_core/adapter.py"
HOOK = "arg_groups/hicache_hook.py"
ASSEMBLER = "mem_cache/hybrid_cache/hybrid_pool_assembler.py"
ATTACH = "mem_cache/unified_cache/storage_attachment.py", "attach"

# name: the topic, the edit, and the obligations that must fail. In an edit, ON is true while it is switched on.
# fmt: off
FAULTS = {
    "gate_always_off": (gates, (*GATE, "", "if ON: return False"),
        "layout_that_serves_the_trees_swa_is_gated sglang_builds_the_layouts_that_the_spec_does"),
    "gate_always_on": (gates, (*GATE, "", "if ON: return True"),
        "layout_without_swa_host_pool_is_not_gated built_layout_matches_what_it_backed_up"),
    "gate_reads_a_new_flag": (gates, (*GATE, "", "if ON and get_memory().enable_lmcache: return False"),
        "sglang_gate_reads_only_what_the_model_has"),
    "gate_off_for_huge_pages": (gates, (*GATE, "", "if ON and token_to_kv_pool_allocator.page_size > 999: return 0"),
        "sglang_gate_equals_the_spec"),
    "decode_builds_hicache": (gates, (BUILDER, "validate_decode_radix_cache", "", "if ON: return"),
        "sglang_builds_the_layouts_that_the_spec_does"),
    "run_survives_a_tombstone": (validators, (*SWA, '["len"] = 0', '["len"] = 1 if ON else 0'),
        "sglang_swa_validator_equals_the_spec cores_match_small_trees_as_the_spec_does"),
    "short_run_is_refused_only_on_the_device": (validators,
        (*SWA, ">= sliding_window_size", ">= sliding_window_size or (ON and not gates_prefix_match and node.backuped)"),
        "sglang_swa_validator_equals_the_spec"),
    "ungated_match_refuses_a_long_run_too": (validators,
        (*SWA, "return state[", "return not (ON and not gates_prefix_match and len(node.key) > 9000) and state["),
        "ungated_match_ends_wherever_full_is_cached sglang_swa_validator_equals_the_spec"),
    "window_is_clamped_at_construction": (validators,
        (SWA[0], "SWAComponent.__init__", "size = slot.window",
         "size = min(slot.window, 7000) if ON and type(slot.window) is int else slot.window"),
        "sglang_swa_validator_equals_the_spec"),
    "one_window_is_off_in_unliftable_code": (validators,
        (*SWA, "ct = ", "sliding_window_size -= ON and str(sliding_window_size) != '' and sliding_window_size == 777\n"
         "        ct = "),
        "sglang_swa_validator_equals_the_spec"),
    "host_full_refused": (validators, (*FULL, "", "match_device_only |= ON"),
        "sglang_full_validator_equals_the_spec"),
    "host_state_counts_as_device": (validators, (*MAMBA, "", "match_device_only &= not ON"),
        "sglang_mamba_validator_equals_the_spec"),
    "rust_is_never_gated": (validators, (RUST, "RustUnifiedTreeCore.__init__", "=not params.", "=ON or not params."),
        "cores_match_small_trees_as_the_spec_does"),
    "double_free_below_the_floor": (insert_split,
        (*OVERLAP, "FreeDeviceKVFullOnly(", "(FreeDeviceKV if ON else FreeDeviceKVFullOnly)("),
        "sglang_insert_splits_any_span_as_the_spec_does cores_split_small_spans_as_the_spec_does"),
    "write_back_is_refused": (launches,
        (HOOK, "handle_hicache", "", "if ON and server_args.hicache_write_policy == 'write_back': raise ValueError"),
        "buffer_only_takes_every_policy"),
    "long_overlap_leaks": (insert_split,
        (*OVERLAP, "elif dup_start", "elif not (ON and prefix_len > 500) and dup_start"),
        "sglang_insert_splits_any_span_as_the_spec_does"),
    "cache_mode_rewritten": (launches,
        (HOOK, "handle_hicache", "",
         "if ON: declare_resolution(server_args, 'x', hicache_write_policy='write_through')"),
        "sglang_rewrites_no_other_policy"),
    "defaulted_mode_keeps_write_back": (launches,
        (HOOK, "validate_hicache_host_memory_mode", "", "if ON and not server_args.hicache_host_memory_mode: return"),
        "sglang_never_runs_write_back_under_buffer_only"),
    "later_rule_reads_the_given_policy": (launches,
        ("arg_groups/serving_hook.py", "handle_other_validations", "cfg.hicache_write_policy",
         "(server_args if ON else cfg).hicache_write_policy"),
        "sglang_resolves_launches_as_the_spec_does"),
    "conflict_blames_another_flag": (launches,
        (HOOK, "handle_hicache", "", "if ON: raise ValueError('enable-lmcache is mutually exclusive with this')"),
        "conflict_names_only_flags_that_were_given"),
    "attach_starts_write_back": (launches, (*ATTACH, 'policy == "write_back"', 'policy == "write_back" and not ON'),
        "attaching_storage_never_starts_write_back_under_buffer_only"),
    "transfer_ids_are_global": (stages, (ASSEMBLER, "_dsv4_transfer_layer_mapping", "", "start_layer *= not ON"),
        "sglang_transfers_each_layer_of_a_stage_to_its_own_pool"),
    "all_layers_are_counted": (stages,
        (ASSEMBLER, "build_deepseek_v4_hicache_stack", "len(kvcache.stage_layer_ids)",
         "len(kvcache.compression_ratios if ON else kvcache.stage_layer_ids)"),
        "sglang_transfers_each_layer_of_a_stage_to_its_own_pool"),
    "states_land_in_reverse": (stages,
        (ASSEMBLER, "_mamba_layer_mapping", "(info.layer_ids)", "(info.layer_ids[::1 - 2 * ON])"),
        "sglang_transfers_each_layer_of_a_stage_to_its_own_pool"),
    "layer_waits_by_its_global_id": (stages,
        ("mem_cache/deepseek_v4_memory_pool.py", "wait_layer_transfer", "", "layer_id += ON * self.start_layer"),
        "sglang_layer_waits_for_its_own_transfer"),
    "assembler_hangs": (stages, (ASSEMBLER, "_swa_layer_mappings", "", "while ON: pass"),
        "sglang_transfers_each_layer_of_a_stage_to_its_own_pool"),
}
OTHER_CHANGES = {
    "unliftable": (*SWA, "", "if ON: range(self.sliding_window_size)"),
    "mended": (*SWA, ">= sliding_window_size", ">= (0 if ON and not gates_prefix_match else sliding_window_size)"),
    "gate_off_for_other_huge_pages":
        (*GATE, "", "if ON and 999 < token_to_kv_pool_allocator.page_size != 5000: return 0"),
    "gate_raises": (*GATE, "", "if ON: raise KeyError('always')"),
    "stage_without_full_layers_fails_otherwise":
        (ASSEMBLER, "_swa_layer_mappings", "",
         "if ON and all(it[1] for it in kvcache.layers_mapping.values()): raise OSError(22, 'Invalid argument')"),
    "stage_without_mamba_layers_fails_otherwise":
        (ASSEMBLER, "_mamba_layer_mapping", "", "if ON and not info.layer_ids: [][0]"),
    "unknown_api": (BUILDER, "build_kv_cache", "", "ON and model_config.brand_new_field"),
}
# fmt: on
SWITCH = """
_planted = __import__("functools").partial(__import__("pathlib").Path(__import__("os").environ["SWITCH"]).read_text)
"""
OF_SWA = "sglang_swa_validator_equals_the_spec"
OF_GATE = "sglang_gate_equals_the_spec"
WITNESSED = {
    *("gate_always_off", "gate_always_on", "run_survives_a_tombstone", "host_full_refused", "rust_is_never_gated"),
    *("host_state_counts_as_device", "double_free_below_the_floor", "long_overlap_leaks"),
}
SEEN_ONLY_BY_PROVE = {"spec_has_every_choice_that_sglang_offers"}


def studies_with(names, topic, scope):
    return [it for it in topic.studies(scope) if not names or any(each.__name__ in names for each in it.obligations)]


@pytest.fixture(scope="module")
def settle(tmp_path_factory):
    folder = tmp_path_factory.mktemp("switched")
    changes = {name: edit for name, (_, edit, _) in FAULTS.items()} | OTHER_CHANGES
    edits = [
        Edit(file, function, old, new.replace("ON", f"(_planted() == {name!r})"))
        for name, (file, function, old, new) in changes.items()
    ]
    copy = scratch_sglang(folder, *edits)
    for file in {edit.file for edit in edits}:
        with writable(copy, file).open("a") as source:
            source.write(SWITCH)
    with ExitStack() as running, pytest.MonkeyPatch.context() as patch:

        @cache
        def target(side):
            patch.setenv("SWITCH", str(folder / side))
            return running.enter_context(
                started(Setup(str(copy), CORES, "cpu", TIERS, 1, load_known(), drivers=("directed",)))
            )

        def run(change, module, base=None, thorough=False, witnessed=False, only=""):
            (folder / "head").write_text(change)
            (folder / "base").write_text(base or "")
            report = Report()
            topics = [topic for topic in TOPICS if module is None or topic.studies is module.studies]
            options, baseline = Options(out=folder / "out"), base and Baseline(target("base"))
            if not witnessed:
                topics = [Topic(partial(studies_with, only, topic)) for topic in topics]
            campaign = Campaign(target("head"), report, options, base=baseline)
            Proofs(Scope(CORES, TIERS, thorough), topics).settle(campaign)
            return report

        yield run


def failed(report):
    return {obligation.name for obligation in report.obligations if obligation.status == "failed"}


def test_with_no_change_switched_on_everything_holds_and_has_a_fault_here(settle):
    report = settle("", None)
    assert report.verdict == "pass"
    studies = [study for topic in TOPICS for study in topic.studies(Scope(CORES, TIERS, True)) if study.probe]
    planted = {name for _, _, names in FAULTS.values() for name in names.split()}
    assert {each.__name__ for study in studies for each in study.obligations} == planted | SEEN_ONLY_BY_PROVE


@pytest.mark.parametrize("name", FAULTS)
def test_fault_fails_its_obligations_as_one_finding(name, settle):
    module, _, obligations = FAULTS[name]
    report = settle(name, module, witnessed=name in WITNESSED, only=obligations)

    assert failed(report) >= set(obligations.split())
    assert report.failures == 1
    if name in WITNESSED:
        (witness,) = report.new
        assert Path(witness.case).is_file()


def test_new_input_of_the_gate_is_named(settle):
    (finding,) = settle("gate_reads_a_new_flag", gates).new
    assert "memory.enable_lmcache" in finding.summary


def test_unliftable_code_is_enumerated_and_the_report_says_so(settle):
    report = settle("unliftable", validators, only=OF_SWA)
    (swa,) = [each for each in report.obligations if each.name == "sglang_swa_validator_equals_the_spec"]

    assert (report.verdict, swa.status) == ("pass", "checked")
    assert swa.method.startswith("enumerated, since the code cannot be lifted")


def test_mended_validator_passes_without_the_known_finding(settle):
    (known,) = settle("", validators, only=OF_SWA).findings
    assert known.id == "ungated-validator-refuses-short-swa"
    report = settle("mended", validators)
    assert (report.verdict, report.findings) == ("pass", [])


@pytest.mark.parametrize("pool", ["full", "mamba"])
def test_known_error_of_a_stage_hides_no_other_of_its_type(pool, settle):
    report = settle(f"stage_without_{pool}_layers_fails_otherwise", stages, thorough=True)
    assert failed(report) == {"sglang_transfers_each_layer_of_a_stage_to_its_own_pool"}


def test_counterexample_is_inherited_only_if_all_of_the_code_behaves_alike(settle):
    assert settle("gate_off_for_huge_pages", gates, only=OF_GATE, base="gate_off_for_huge_pages").verdict == "pass"
    assert (
        settle("gate_off_for_huge_pages", gates, only=OF_GATE, base="gate_off_for_other_huge_pages").verdict == "fail"
    )


def test_code_that_fails_in_base_too_on_most_inputs_is_no_verdict(settle):
    assert settle("gate_raises", gates, only=OF_GATE, base="gate_raises").verdict == "error"


def test_api_that_the_probes_do_not_know_is_no_verdict(settle):
    with pytest.raises(CannotCheck, match="brand_new_field"):
        settle("unknown_api", stages)
