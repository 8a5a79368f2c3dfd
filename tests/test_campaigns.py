"""Campaigns survive a kill, split into shards, and spread over gateways."""

import json
import shutil
import socket
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import execnet
import psutil
import pytest
from faults import DOUBLE_FREE_AT_THE_FLOOR
from scratch import QUICK, Edit, new_findings, report_of, scratch_sglang, wait_until, writable

ONE_CORE = ("--cores", "python", "--tiers", "device", "--jobs", "1")


def states_in(folder):
    return [json.loads(path.read_text()) for path in sorted(folder.glob("*.state"))]


@pytest.mark.slow
def test_killed_fuzz_resumes_with_its_findings_and_no_other_campaign_takes_its_place(tmp_path):
    options = ["fuzz", "--sglang", str(scratch_sglang(tmp_path, DOUBLE_FREE_AT_THE_FLOOR)), *QUICK]
    out = tmp_path / "out"
    with subprocess.Popen([sys.executable, "-m", "radixspec", *options, "--seed", "5"], cwd=tmp_path) as fuzz:
        wait_until(lambda: any(state["findings"] for state in states_in(out)))
        assert "another fuzz run" in report_of(*options, cwd=tmp_path, status=2)["errors"][0]
        fuzz.kill()
    (before,) = states_in(out)

    sound = report_of("fuzz", *QUICK, "--seed", 5, "--budget", 0.1, cwd=tmp_path, status=0)
    assert not [note for note in sound["notes"] if "resumed" in note]
    other_seed = report_of(*options, "--seed", 6, "--budget", 0.1, cwd=tmp_path, status=1)
    assert before["findings"][0] in other_seed["findings"][0]["case"]
    assert before in states_in(out)

    report = report_of(*options, "--budget", before["seconds"] + 1, cwd=tmp_path, status=1)
    assert report["seed"] == 5
    assert report["cases"] > before["done"]
    assert report["corpus"] >= len(before["corpus"]) > 0
    assert set(before["findings"]) <= {Path(finding["case"]).name for finding in new_findings(report)}


def test_only_the_whole_and_current_shards_of_one_run_merge(tmp_path):
    tree = scratch_sglang(tmp_path)

    def shard(number, out):
        return ["fuzz", "--sglang", str(tree), *QUICK, "--seed", "1", "--shard", f"{number}/2", "--out", out]

    def refusal(*folders):
        return report_of("merge", *folders, cwd=tmp_path, status=2)["errors"][0]

    shards = [report_of(*shard(n, f"all/{n}"), "--budget", 1, cwd=tmp_path, status=0) for n in (1, 2)]
    corpora = [states_in(tmp_path / f"all/{n}")[0]["corpus"][0] for n in (1, 2)]
    assert corpora[0] != corpora[1]
    merged = report_of("merge", "all", cwd=tmp_path, status=0)
    assert merged["steps"] == sum(each["steps"] for each in shards)
    assert merged["trees"]["head"]["folder"] == str(tree / "sglang")
    assert refusal("all/1") == "shard 2/2 is missing."
    shutil.copytree(tmp_path / "all" / "2", tmp_path / "again")
    assert "twice" in refusal("all", "again")

    writable(tree, "environ.py").write_text((tree / "sglang/srt/environ.py").read_text() + "\n# edited\n")
    assert "stale" in refusal("all")
    with subprocess.Popen([sys.executable, "-m", "radixspec", *shard(2, "again")], cwd=tmp_path) as fuzz:
        wait_until(lambda: len(states_in(tmp_path / "again")) == 2)
        assert not (tmp_path / "again" / "shard.report").exists()
        fuzz.terminate()
    assert fuzz.returncode == 2
    assert "interrupted" in refusal("again")
    assert "head trees differ" in refusal("all/1", "again")


@pytest.mark.slow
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
    clean = report_of("explore", "--depth", 2, *ONE_CORE, cwd=tmp_path, status=0)
    assert 0 < sum(clean["states"].values()) < clean["cases"]

    faulty = scratch_sglang(
        tmp_path, Edit("mem_cache/evict_policy.py", "LRUStrategy.get_priority", "", "return 1 / node.id")
    )
    report = report_of("explore", "--depth", 3, "--sglang", faulty, *ONE_CORE, "--fail-fast", cwd=tmp_path, status=1)
    assert new_findings(report)[0]["ops"] <= 3
