"""Every live slot holds, bit for bit, what its prefix wrote: on the device, on the host, and after each copy."""

import itertools
from random import Random

import pytest
from scratch import Edit, switched_sglang

from radixspec.differential.formats.case import make_case
from radixspec.differential.formats.config import DRIVERS, TIERS
from radixspec.differential.formats.operations import Evict
from radixspec.differential.generate.gate import generated
from radixspec.differential.generate.generator import draw_operations
from radixspec.differential.generate.gpu import DTYPES, ROUTES, SHAPES, copying, for_a_gpu, round_trip
from radixspec.differential.runner.messages import Run

POOLS = {
    "mha": {},
    "mla": {"attention": "mla"},
    "swa": {"window": 3},
    "mamba": {"mamba": "extra_buffer", "checkpoint_level": 3},
    "swa+mamba": {"window": 3, "mamba": "extra_buffer", "checkpoint_level": 3},
}
POLICIES = ["write_through", "write_through_selective", "write_back"]


def assert_clean(report):
    assert not report.new, report.new[0].story
    assert report.steps


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize(
    ("pool", "route"),
    [each for each in itertools.product(POOLS, ROUTES) if "mamba" not in each[0] or each[1][1] != "layer_first"],
    ids=lambda value: value if isinstance(value, str) else "-".join(value),
)
def test_copies_keep_every_byte(bench, pool, route, policy):
    # Over the policies, each pool and route meets every dtype, and a stage that does not start at layer 0.
    turn = POLICIES.index(policy) + ROUTES.index(route)
    options = {"dtype": DTYPES[turn % 3], "first_layer": 5 * (turn % 2), "write_policy": policy}
    config = copying(ROUTES.index(route), **POOLS[pool], **options)
    report = bench.run(round_trip(config, 8, *draw_operations(Random(f"{pool} {route} {policy}"), config, 25)))
    assert_clean(report)
    assert report.situations["load-back"]
    # The harness refuses a kernel of another backend, so it is enough that some ran.
    assert any(name.startswith(("transfer_kv", "jit_transfer")) for name in report.kernels)


@pytest.mark.parametrize("shape", SHAPES)
def test_shapes_that_fill_the_loops_of_the_kernels(bench, shape):
    report = bench.run(SHAPES[shape])
    assert_clean(report)
    assert report.coverage["all"].whole
    assert report.situations.get("load-back") or not any(isinstance(op, Evict) for op in SHAPES[shape].ops)


@pytest.mark.parametrize("driver", DRIVERS)
@pytest.mark.parametrize("tier", TIERS)
def test_generated_cases(bench, tier, driver):
    count = 4 if bench.device == "emulated" else 24  # `check --device emulated` has more
    assert_clean(bench.run(*(for_a_gpu(generated(it, 0, (tier,), driver), Random(it)) for it in range(count))))


def test_serving_size(bench):
    # Eight heads of 128 bf16 values make pools of a gigabyte, which is too slow to emulate.
    heads, pages = (8, 1000) if bench.device == "cuda" else (1, 100)
    config = copying(page=64, full_pages=pages + 10, write_policy="write_back", host_ratio=2.5, heads=heads)
    report = bench.run(round_trip(config, 64 * pages))
    assert_clean(report)
    assert report.situations["write-back"]
    assert report.situations["load-back"]


HOST_POOL, CACHE = "mem_cache/pool_host/mha.py", "mem_cache/unified_radix_cache.py"
LOAD = "MHATokenToKVPoolHost.load_to_device_per_layer"
COPY_FAULTS = {
    "layer_skipped": ("content", Edit(HOST_POOL, LOAD, "", "if layer_id == 1:\n    return")),
    "k_and_v_swapped": ("content", Edit(HOST_POOL, LOAD, "self.v_data_refs", "self.k_data_refs")),
    "page_off_by_one": ("content", Edit(HOST_POOL, LOAD, "", "host_indices = host_indices + self.page_size")),
    "no_wait_for_the_load": ("race", Edit("managers/cache_controller.py", "wait_until", "", "return")),
    "no_wait_for_the_backup": (
        "race content",
        Edit(CACHE, "_fence_write_back_on_streams", "current_stream.wait_event", "id"),
    ),
    "ack_recorded_before_its_copy": (
        "race content",
        Edit("mem_cache/l2_transfer.py", "_submission", "ack_finish.record()", "ack_finish.record(index_stream)"),
    ),
    "indices_left_on_the_host": (
        "no-exception",
        Edit("managers/cache_controller.py", "move_indices", "not host_indices.is_cuda", "False"),
    ),
    "host_pool_is_not_pinned": (
        "no-exception",
        Edit("mem_cache/pool_host/common.py", "alloc_with_host_register", "", "pin_memory = False"),
    ),
    "device_slots_meet_a_host_tensor": (
        "no-exception",
        Edit("mem_cache/allocator/paged.py", "free_page_ids", "", "page_ids = page_ids.cpu()"),
    ),
}


@pytest.fixture(scope="module")
def faulty(bench, bench_on, tmp_path_factory):
    folder = tmp_path_factory.mktemp("faults")
    copy, switch = switched_sglang(folder, {name: [edit] for name, (_, edit) in COPY_FAULTS.items()})
    with bench_on(bench.device, sglang=str(copy), cores=("python",), out=folder, drivers=("directed",)) as own:
        yield own, switch


@pytest.mark.parametrize("name", COPY_FAULTS)
def test_fault_in_the_copy_path_is_caught(faulty, name):
    (bench, switch), case = faulty, round_trip(copying(write_policy="write_back"), 4)
    switch.write_text(name)
    (finding,) = bench.run(case).new

    assert finding.check in COPY_FAULTS[name][0].split(), finding.story
    if finding.check == "content":
        assert all(part in finding.details[0] for part in ("position", " of [", "layer", "slot", "holds"))
    assert (bench.options.out / finding.case).is_file()
    switch.write_text("")
    assert not bench.target.outcome(Run(case)).new


def test_page_that_the_kernels_do_not_take_is_refused(bench):
    assert "power of two" in bench.target.outcome(Run(make_case(copying(page=3)))).skipped
