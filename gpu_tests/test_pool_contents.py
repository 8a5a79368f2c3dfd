"""Every live slot holds, bit for bit, what its prefix wrote: on the device, on the host, and after each copy."""

import itertools
from random import Random

import pytest
from scratch import Edit, scratch_sglang

from radixspec.differential.formats import operations as ops
from radixspec.differential.formats.case import make_case
from radixspec.differential.formats.config import Config
from radixspec.differential.generate.generator import draw_operations, generate
from radixspec.differential.runner.messages import Run

ROW_BYTES = 128  # the least that SGLang's own transfer kernels take
POOLS = {
    "mha": {},
    "mla": {"attention": "mla"},
    "swa": {"window": 3},
    "mamba": {"mamba": "extra_buffer", "checkpoint_level": 3},
    "swa+mamba": {"window": 3, "mamba": "extra_buffer", "checkpoint_level": 3},
}
ROUTES = [
    ("direct", "page_first_direct"),
    ("direct", "layer_first"),
    ("kernel", "page_first"),
    ("kernel", "layer_first"),
]
POLICIES = ["write_through", "write_through_selective", "write_back"]
DTYPES = ["bfloat16", "float16", "float8_e4m3fn"]


def config_for(bench, route=ROUTES[0], **options):
    backend, layout = route
    if bench.device == "cpu" and backend == "kernel":
        # These kernels take raw device pointers, so on CPU the same case goes through the direct backend.
        backend, layout = "direct", layout.replace("page_first", "page_first_direct")
    return Config(**{"page": 2, "head_bytes": ROW_BYTES, "io_backend": backend, "host_layout": layout} | options)


def round_trip(tokens, pool_tokens):
    """Cache a prefix, push it to the host, overwrite its slots, and come back for it."""

    def serve(name, text):
        return ops.Admit((ops.Prompt(name, ops.Key(text), ends_at_prefill=True),))

    other = tuple(token + 1 for token in tokens)
    return [
        serve("first", tokens),
        serve("again", tokens),
        ops.Admit(),  # with Mamba, that prefill stops at the branch point first
        ops.Settle(),
        ops.Evict(full=pool_tokens),
        serve("other", other),
        serve("back", (*tokens, 9)),
    ]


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
    rng = Random(f"{pool} {route} {policy}")
    # Over the policies, each pool and route meets every dtype, and a stage that does not start at layer 0.
    turn = POLICIES.index(policy) + ROUTES.index(route)
    options = {"dtype": DTYPES[turn % 3], "first_layer": 5 * (turn % 2), "write_policy": policy}
    config = config_for(bench, route, **POOLS[pool], **options)
    trip = round_trip((1, 2, 3, 4, 5, 6, 7, 8), config.full_pages * config.page)
    report = bench.run(make_case(config, *trip, *draw_operations(rng, config, 25)))
    assert_clean(report)
    assert report.situations["load-back"]

    # The harness refuses a kernel of another backend, so it is enough that some ran.
    assert bench.target.outcome(Run(make_case(config, *trip))).kernels


@pytest.mark.parametrize("tier", ["device", "host", "storage"])
def test_generated_cases(bench, tier):
    assert_clean(bench.run(*(generate(seed, (tier,)) for seed in range(12))))


def test_serving_size(bench):
    # Eight heads of 128 bf16 values make pools of a gigabyte, so on CPU the rows alone are narrower.
    heads = {"heads": 8, "head_bytes": 256} if bench.device == "cuda" else {"heads": 2, "head_bytes": 16}
    config = config_for(bench, ROUTES[2], page=64, full_pages=1100, write_policy="write_back", host_ratio=2.5, **heads)
    rng = Random(0)
    prefix = tuple(rng.randrange(50_000) for _ in range(64_000))
    report = bench.run(make_case(config, *round_trip(prefix, config.full_pages * config.page)))
    assert_clean(report)
    assert report.situations["write-back"]
    assert report.situations["load-back"]


HOST_POOL = "mem_cache/pool_host/mha.py"
LOAD = "MHATokenToKVPoolHost.load_to_device_per_layer"
COPY_FAULTS = {
    "layer_skipped": Edit(HOST_POOL, LOAD, "", "if layer_id == 1:\n    return"),
    "k_and_v_swapped": Edit(HOST_POOL, LOAD, "[self.k_buffer, self.v_buffer]", "[self.v_buffer, self.k_buffer]"),
    "page_off_by_one": Edit(HOST_POOL, LOAD, "", "host_indices = host_indices + self.page_size"),
    "no_wait_for_the_load": Edit("managers/cache_controller.py", "wait_until", "", "return"),
    "no_wait_for_the_backup": Edit(
        "mem_cache/unified_radix_cache.py", "_fence_write_back_on_streams", "current_stream.wait_event", "id"
    ),
}


@pytest.mark.parametrize("name", COPY_FAULTS)
def test_fault_in_the_copy_path_is_caught(bench, start, name, tmp_path):
    config = config_for(bench, write_policy="write_back")
    with start(bench.device, scratch_sglang(tmp_path, COPY_FAULTS[name]), ("python",)) as faulty:
        report = type(bench)(faulty, tmp_path).run(make_case(config, *round_trip((1, 2, 3, 4), 64)))

    (finding,) = report.new
    if finding.check == "race":  # on the CPU, a missing wait is told by the order of the streams
        assert name.startswith("no_wait")
    else:
        assert finding.check == "content"
        assert all(part in finding.details[0] for part in ("position", " of [", "layer", "Full slot", "holds"))
    assert (tmp_path / finding.case).is_file()
