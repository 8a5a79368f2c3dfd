"""Whole deployments: what the gate holds of them, their processes and sockets, and a backend of the user's."""

import json
import shlex
import subprocess
import sys
from collections import Counter
from contextlib import suppress
from itertools import islice
from random import Random
from unittest.mock import Mock

import msgspec
import psutil
import pytest
from deployed_faults import DEPLOYED_FAULTS
from scratch import INSTALLED, Edit, new_findings, radixspec, report_of, scratch_sglang, wait_until

from radixspec.campaigns.aiming import Aim
from radixspec.campaigns.changes import Change, change_between
from radixspec.differential.formats.case import DEPLOYED, Case, save_case
from radixspec.differential.formats.config import TIERS
from radixspec.differential.formats.known import load_known
from radixspec.differential.generate.deployments import DEPLOYMENTS, with_own_backend
from radixspec.differential.generate.gate import gate_cases, generated
from radixspec.differential.generate.tours import tours
from radixspec.differential.generate.variation import vary
from radixspec.differential.runner.messages import Backend, Run, Setup
from radixspec.differential.runner.target import started
from radixspec.options import Options

BACKENDS = """
import os

from sglang.srt.mem_cache.hicache_storage import HiCacheFile


class Sound(HiCacheFile):
    def __init__(self, config, _):
        super().__init__(config, config.extra_config["folder"])


class Forgetful(Sound):
    def set(self, key, *args, **kwargs):
        return bool(os.listdir(self.file_path)) or super().set(key, *args, **kwargs)
"""
IN_A_FOLDER = ("--storage-config", '{"folder": "{dir}"}', "--cores", "python")


def test_the_gate_has_each_deployment_and_each_shape_of_pool():
    launches = [case.launch for case in gate_cases(0, TIERS) if case.deployments]
    counts = Counter(kind for launch in launches for kind in launch.deployments)
    assert [kind for kind in DEPLOYMENTS if counts[kind] < 2 or len(DEPLOYED_FAULTS[kind]) < 2] == []
    on_the_host = [launch.model for launch in launches if launch.flags.enable_hierarchical_cache]
    assert any(model.attention == "dsa" for model in on_the_host)
    assert any(model.attention == "mla" and model.mamba_chunk_size for model in on_the_host)
    assert any(model.side_states for model in on_the_host)
    for flag in ("enable_int8_mamba_checkpoint", "enable_unified_memory", "enable_dynamic_chunking"):
        assert any(getattr(launch.flags, flag) for launch in launches), flag
    drafting = (it.flags for it in launches if it.flags.speculative_algorithm and it.model.mamba_chunk_size)
    assert {it.mamba_radix_cache_strategy for it in drafting} >= {None, "no_buffer", "extra_buffer_lazy"}


def test_every_drawn_case_is_one_that_a_file_can_hold():
    for number in range(300):
        drawn = generated(number, 5, TIERS, DEPLOYED)
        for case in (drawn, vary(Random(number), drawn, TIERS)):
            assert msgspec.json.decode(msgspec.json.encode(case), type=Case) == case


def test_generation_finds_that_ranks_requeue_the_preempted_in_different_orders():
    cases = (generated(number, 0, ("device",), DEPLOYED, ("ranks",)) for number in range(2000))
    preempting = (case for case in cases if sum(getattr(op, "ignore_eos", 0) for op in case.ops) >= 2)
    preempting = (case for case in preempting if case.launch.flags.enable_priority_scheduling)
    with started(Setup(None, ("python",), "cpu", ("device",), 1, load_known())) as target:
        outcomes = (target.outcome(Run(case)) for case in islice(preempting, 25))
        assert any(outcome.find("preempted-requests-return-in-set-order") for outcome in outcomes)


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        ("ranks", "each_rank_takes_its_own_acks"),
        ("stages", "stages_do_not_agree_on_a_storage_hit"),
        ("disaggregation", "prefix_is_sent_while_it_loads"),
        ("speculation", "boundary_among_drafts_is_missed"),
        ("context", "state_is_saved_on_the_schedulers_page"),
        ("pools", "side_states_are_not_backed_up"),
        ("backends", "pages_are_read_in_reverse"),
    ],
)
def test_change_is_taken_for_its_deployment(kind, name, tmp_path):
    head = scratch_sglang(tmp_path, *DEPLOYED_FAULTS[kind][name].edits)
    assert kind in change_between(INSTALLED, head / "sglang").deployments


@pytest.mark.parametrize("named", [set(), {"stages"}, {"context", "speculation"}])
def test_change_gets_more_of_the_deployments_that_it_names(named):
    campaign = Mock(options=Options(), change=Change(deployments=named), sparing_rust=list)
    campaign.target.about.kinds = ["spec"]
    Aim(campaign).run()
    cases = [case for call in campaign.run.call_args_list for case in call.args[0]]
    assert all(case.deployments & named for case in cases)
    assert all(sum(kind in case.deployments for case in cases) >= 10 for kind in named)


def test_ranks_meet_on_loopback_and_end_with_a_killed_run(tmp_path, cold):
    command = [sys.executable, "-m", "radixspec", "fuzz", "--deployments", "ranks", "--cores", "python", "--jobs", "1"]
    seen, addresses = set(), set()

    def has_connected_ranks():
        for process in psutil.Process(run.pid).children(recursive=True):
            seen.add(process)
            with suppress(psutil.Error):
                ends = (end for it in process.net_connections("inet") for end in (it.laddr, it.raddr) if end)
                addresses.update((process.pid, end.ip) for end in ends)
        return len({pid for pid, _ in addresses}) >= 4

    with subprocess.Popen(command, cwd=tmp_path) as run:
        try:
            wait_until(has_connected_ranks)
        finally:
            run.kill()
    assert {ip for _, ip in addresses} == {"127.0.0.1"}
    _, alive = psutil.wait_procs(seen, timeout=20)
    assert [process for process in alive if process.status() != psutil.STATUS_ZOMBIE] == []


def test_rank_that_blocks_is_a_finding_that_says_where(tmp_path):
    blocks = "if get_parallel().tp_rank:\n    __import__('threading').Event().wait()"
    copy = scratch_sglang(tmp_path, Edit("managers/scheduler.py", "run_batch", "", blocks))
    with started(Setup(str(copy), ("python",), "cpu", TIERS, 1, load_known())) as target:
        (failure,) = target.outcome(Run(tours()[0])).new
    assert (failure.violation.check, "run_batch" in failure.violation.details[0]) == ("no-hang", True)


@pytest.mark.parametrize(("name", "checks"), [("Sound", set()), ("Forgetful", {"storage"})])
def test_own_backend_is_judged(name, checks, tmp_path):
    (tmp_path / "mine.py").write_text(BACKENDS)
    cases = list(filter(None, map(with_own_backend, tours())))
    backend = Backend(f"{tmp_path}/mine.py:{name}", {"folder": "{dir}"})
    with started(Setup(None, ("python",), "cpu", TIERS, 1, load_known(), backend=backend)) as target:
        outcomes = list(target.outcomes(map(Run, cases)))
    assert {failure.violation.check for outcome in outcomes for failure in outcome.new} == checks
    assert any(outcome.situations.get("nodes filled from storage") for outcome in outcomes) == (not checks)


@pytest.mark.slow
def test_own_backend_through_fuzz_check_and_replay(tmp_path):
    (tmp_path / "mine.py").write_text(BACKENDS)
    sound = ("--storage-backend", "mine.py:Sound", *IN_A_FOLDER)
    report = report_of("fuzz", *sound, "--seed", 1, "--budget", 3, "--jobs", 1, cwd=tmp_path, status=0)
    assert report["checks"]["storage"]["judged"]

    options = ("--storage-backend", "mine.py:Forgetful", *IN_A_FOLDER, "--drivers", "served", "--tiers", "storage")
    report = report_of("check", *options, "--shard", "2/8", "--fail-fast", "--jobs", 1, cwd=tmp_path, status=1)
    (finding,) = new_findings(report)
    assert finding["check"] == "storage"
    assert "mine.py" not in (tmp_path / finding["case"]).read_text()
    assert radixspec(*shlex.split(finding["rerun"])[1:], cwd=tmp_path).returncode == 1


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ((), "Name it with --storage-backend"),
        (("--storage-backend", "json:JSONDecoder"), "no subclass"),
        (("--storage-config", "{}"), "needs --storage-backend"),
        (("--storage-backend", "x", "--storage-config", "[1]"), "not a JSON object"),
    ],
)
def test_backend_that_cannot_be_had(options, cause, tmp_path):
    save_case(next(filter(None, map(with_own_backend, tours()))), tmp_path / "case.json")
    done = radixspec("replay", "case.json", "--cores", "python", *options, cwd=tmp_path)
    assert (done.returncode, cause in done.stderr) == (2, True), done.stderr


@pytest.mark.parametrize(
    ("launch", "cause"),
    [
        ({"flags": {"tp_size": 4, "pp_size": 4}}, "at most"),
        ({"flags": {"disaggregation_mode": "prefill"}}, "decode in `decode`"),
        ({"flags": {"tp_size": 2, "dcp_size": 2}}, "mla"),
    ],
)
def test_launch_that_cannot_be_run_is_refused_at_once(launch, cause, tmp_path):
    flags = {"max_total_tokens": 64, "max_running_requests": 2} | launch["flags"]
    (tmp_path / "case.json").write_text(json.dumps({"format": 2, "launch": {"flags": flags}, "ops": []}))
    done = radixspec("replay", "case.json", cwd=tmp_path)
    assert (done.returncode, cause in done.stderr) == (2, True), done.stderr
