"""check and fuzz on the real SGLang."""

import json
import signal
import subprocess
import sys

import pytest
from faults import DOUBLE_FREE_AT_THE_FLOOR
from scratch import QUICK, new_findings, report_of, scratch_sglang, wait_until

from radixspec.differential.formats.known import BUNDLED_CASES, load_known


def test_gate_passes_and_reaches_every_hard_situation(tmp_path, cold, with_proofs):
    case = BUNDLED_CASES / "state-cost-tie.json"
    mended = {"id": "mended", "reason": "r", "case": str(case), "kind": "spec", "check": "state", "fields": ["nodes"]}
    (tmp_path / "known.json").write_text(json.dumps({"format": 1, "findings": [mended]}))
    report = report_of("check", "--known", "known.json", cwd=tmp_path, status=0)

    assert (report["verdict"], report["cores"]) == ("pass", ["python", "rust"])
    assert report["steps"] >= 20_000
    assert {obligation["status"] for obligation in report["obligations"]} == {"proved", "checked", "known"}
    assert [name for name, count in report["situations"].items() if not count] == []
    known = {finding["id"]: finding for finding in report["findings"]}
    assert known.keys() >= {entry.id for entry in load_known().findings}
    assert known["state-cost-tie"]["generated"]
    assert known["short-key-window-hits"]["generated"]
    assert report["stale_known_findings"] == ["mended"]
    assert not (tmp_path / "out").exists()
    assert "rotation_base_of" in report["unexercised"]["core methods"]
    assert "--enable-lmcache" in report["unexercised"]["launch flags"]
    assert "--enable-mixed-chunk" not in report["unexercised"]["launch flags"]
    assert "match_prefix" not in report["unexercised"]["core methods"]
    assert report["rust_binary"].startswith("bundled")
    assert (report["sglang"], report["trees"]["head"]["commit"]) == ("1.0.1", None)
    assert report["checks"]["spec"]["judged"] > 10 * report["checks"]["spec"]["excused"]
    assert len(report["summary"].splitlines()) <= 6


def test_one_cause_is_one_finding_whatever_the_number_of_jobs(tmp_path):
    copy = scratch_sglang(tmp_path, DOUBLE_FREE_AT_THE_FLOOR)
    options = ("--sglang", copy, "--cores", "python", "--tiers", "device", "--drivers", "directed")
    whole = report_of("check", *options, "--jobs", 3, "--shard", "2/8", cwd=tmp_path, status=1)
    first = report_of(
        "check", *options, "--jobs", 1, "--shard", "2/8", "--fail-fast", "--out", "first", cwd=tmp_path, status=1
    )

    (finding,) = new_findings(whole)
    assert finding["cases"] > 1
    assert (tmp_path / finding["case"]).read_text() == (tmp_path / new_findings(first)[0]["case"]).read_text()
    assert len(list((tmp_path / "out").glob("*.json"))) == 1


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_interrupted_fuzz_keeps_its_findings_and_leaves_no_files(stop, tmp_path, monkeypatch):
    copy = scratch_sglang(tmp_path, DOUBLE_FREE_AT_THE_FLOOR)
    (tmp_path / "temporary").mkdir()
    monkeypatch.setenv("TMPDIR", str(tmp_path / "temporary"))
    options = ["--sglang", copy, *QUICK, "--seed", "1", "--budget", "90", "--json"]
    with subprocess.Popen(
        [sys.executable, "-m", "radixspec", "fuzz", *options],
        cwd=tmp_path, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler),
    ) as fuzz:  # fmt: skip
        wait_until(lambda: list(tmp_path.glob("out/*.html")))
        fuzz.send_signal(stop)
        report = json.load(fuzz.stdout)

    assert (fuzz.returncode, report["interrupted"]) == (1, True)
    assert (tmp_path / new_findings(report)[0]["case"]).is_file()
    assert list((tmp_path / "temporary").iterdir()) == []
