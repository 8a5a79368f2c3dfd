"""Faults in SGLang's own kernel sources fail the gate, with no GPU."""

import pytest
from scratch import INSTALLED, new_findings, radixspec, report_of, rewrite_kernel, scratch_sglang

COPIES, STATES = "jit/csrc/kvcacheio/hicache.cuh", "jit/csrc/kvcacheio/transfer_mamba.cuh"
STORE = "jit/csrc/elementwise/kvcache.cuh"
EMULATED = ("--device", "emulated", "--cores", "python", "--jobs", 1, "--fail-fast")
# The last shard has the emulated cases, and this leaves it next to none of the others.
THE_FEW = ("--cores", "python", "--tiers", "host", "--drivers", "directed", "--jobs", 1, "--shard", "256/256")
FAULTS = {
    "the allocator is off by one": ("ops/memory/allocator.py", "last_loc + 1 + offset", "last_loc + 2 + offset"),
    "K is stored for V": (STORE, "(v_dst, v)", "(v_dst, k)"),
    "a wrong grid stride": (COPIES, "i += kNumWorkers", "i += 2 * kNumWorkers"),
    "a Mamba copy ignores its layer": (STATES, " + params.layer_id * params.item_size", ""),
    "a Mamba copy repeats a vector": (STATES, "v_cur = v_next;", ""),
}


@pytest.mark.parametrize(
    "name", [*list(FAULTS)[:1], *(pytest.param(it, marks=pytest.mark.slow) for it in list(FAULTS)[1:])]
)
def test_fault_in_a_kernel_is_found_and_placed(name, tmp_path):
    (file, old, _), copy = FAULTS[name], scratch_sglang(tmp_path)
    rewrite_kernel(copy, *FAULTS[name])
    drivers = "served" if "allocator" in name else "directed"  # only to save time
    report = report_of("check", "--sglang", copy, *EMULATED, "--drivers", drivers, cwd=tmp_path, status=1)

    (finding,), source = new_findings(report), (INSTALLED / "kernels" / file).read_text()
    assert finding["kind"] == "contract"
    assert finding["cause"]["file"] == f"kernels/{file}"
    assert abs(finding["cause"]["line"] - source[: source.index(old)].count("\n") - 1) <= 3
    assert "emulated GPU" in report["summary"]


def test_gate_on_the_cpu_runs_kernels_too_and_holds_them_to_their_memory(tmp_path):
    copy = scratch_sglang(tmp_path)
    rewrite_kernel(copy, STATES, "if (base < params.item_size)", "if (true)")
    (finding,) = new_findings(report_of("check", "--sglang", copy, *THE_FEW, "--fail-fast", cwd=tmp_path, status=1))
    assert "an illegal memory access" in finding["summary"]
    assert "--device emulated" in finding["rerun"]


@pytest.mark.slow
def test_kernel_that_cannot_be_emulated_is_named(tmp_path):
    copy = scratch_sglang(tmp_path)
    rewrite_kernel(copy, STORE, "PDLWaitPrimary<kUsePDL>();", "__syncthreads();")
    passed = report_of("check", "--sglang", copy, *THE_FEW, cwd=tmp_path, status=0)
    refused = radixspec("check", "--sglang", copy, *EMULATED, "--drivers", "directed", "--shard", "1/100", cwd=tmp_path)

    assert refused.returncode == 2
    for told in (passed["summary"], refused.stderr):
        assert "cannot be emulated: elementwise/kvcache.cuh" in told
        assert "__syncthreads" in told


def test_rust_core_is_refused_at_once(tmp_path):
    refused = radixspec("check", "--device", "emulated", "--cores", "rust", cwd=tmp_path)
    assert (refused.returncode, "--cores python" in refused.stderr) == (2, True)
