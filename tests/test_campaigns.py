"""Campaigns survive a kill, split into shards, and spread over gateways."""

import json
import shutil
import socket
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import execnet
import psutil
from faults import DOUBLE_FREE_AT_THE_FLOOR
from scratch import Edit, new_findings, report_of, scratch_sglang

QUICK = ["--cores", "python", "--tiers", "device", "--jobs", "1"]


def wait_until(condition):
    deadline = time.monotonic() + 200
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


def test_killed_fuzz_resumes_with_its_findings(tmp_path):
    options = ["fuzz", "--sglang", str(scratch_sglang(tmp_path, DOUBLE_FREE_AT_THE_FLOOR)), *QUICK]
    state = tmp_path / "out" / "campaign.state"
    with subprocess.Popen([sys.executable, "-m", "radixspec", *options, "--seed", "5"], cwd=tmp_path) as fuzz:
        wait_until(lambda: state.exists() and json.loads(state.read_text())["findings"])
        assert "another fuzz run" in report_of(*options, cwd=tmp_path, status=2)["errors"][0]
        fuzz.kill()
    before = json.loads(state.read_text())

    report = report_of(*options, "--budget", before["seconds"] + 1, cwd=tmp_path, status=1)
    assert report["seed"] == 5
    assert report["cases"] > before["done"]
    assert report["corpus"] >= len(before["corpus"]) > 0
    assert set(before["findings"]) <= {Path(finding["case"]).name for finding in new_findings(report)}


def test_shards_merge_and_a_missing_one_is_an_error(tmp_path):
    shards = [
        report_of(
            "fuzz", *QUICK, "--seed", 1, "--budget", 1, "--shard", f"{n}/2", "--out", f"all/{n}", cwd=tmp_path, status=0
        )
        for n in (1, 2)
    ]
    corpora = [json.loads((tmp_path / f"all/{n}/campaign.state").read_text())["corpus"][0] for n in (1, 2)]
    assert corpora[0] != corpora[1]
    assert report_of("merge", "all", cwd=tmp_path, status=0)["steps"] == sum(shard["steps"] for shard in shards)
    assert report_of("merge", "all/1", cwd=tmp_path, status=2)["errors"] == ["shard 2/2 is missing."]
    shutil.copytree(tmp_path / "all" / "1", tmp_path / "all" / "again")
    assert "twice" in report_of("merge", "all", cwd=tmp_path, status=2)["errors"][0]


def test_campaign_outlives_a_gateway(tmp_path):
    faulty = scratch_sglang(tmp_path, DOUBLE_FREE_AT_THE_FLOOR)
    script = Path(execnet.__file__).parent / "script" / "socketserver.py"
    with ExitStack() as running:
        gateways, addresses = [], []
        for _ in range(2):
            with socket.create_server(("127.0.0.1", 0)) as free:
                addresses.append(f"127.0.0.1:{free.getsockname()[1]}")
            gateway = subprocess.Popen(
                [sys.executable, "-u", script, addresses[-1]], cwd=tmp_path, stdout=subprocess.PIPE
            )
            running.enter_context(gateway)
            running.callback(gateway.kill)
            gateway.stdout.readline()
            gateways.append(psutil.Process(gateway.pid))
        fuzz = " ".join(["--sglang", str(faulty), *QUICK, "--budget", "60", "--fail-fast"])
        command = [sys.executable, "-m", "pytest", "--pyargs", "radixspec.shards", "--radixspec-shards", "5"]
        command += [f"--radixspec-fuzz={fuzz}", "-d", *(f"--tx=socket={address}" for address in addresses)]
        campaign = running.enter_context(subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True))
        wait_until(gateways[0].children)
        for process in (gateways[0], *gateways[0].children()):
            process.kill()
        output = campaign.communicate(timeout=300)[0]

    assert "5 failed, 1 rerun" in output, output
    report = report_of("merge", "out", cwd=tmp_path, status=1)
    assert all((tmp_path / finding["case"]).is_file() for finding in new_findings(report))


def test_explore_merges_states_and_finds_a_fault(tmp_path):
    clean = report_of("explore", "--depth", 2, *QUICK, cwd=tmp_path, status=0)
    assert 0 < sum(clean["states"].values()) < clean["cases"]

    faulty = scratch_sglang(
        tmp_path, Edit("mem_cache/evict_policy.py", "LRUStrategy.get_priority", "", "return 1 / node.id")
    )
    report = report_of("explore", "--depth", 3, "--sglang", faulty, *QUICK, "--fail-fast", cwd=tmp_path, status=1)
    assert new_findings(report)[0]["ops"] <= 3
