"""Published wheels, fetched as a user's would be. The faults are theirs, and generation or proofs find them."""

import json
import sys
from pathlib import Path

import pytest
from scratch import INSTALLED, installed_cases, new_findings, radixspec, report_of

from radixspec.differential.formats.case import load_case
from radixspec.differential.runner.sources import locate

SHARE = ("--jobs", 1, "--tiers", "device", "--drivers", "directed", "--shard", "2/6")


def test_kept_cases_of_format_1_open():
    paths = list((Path(__file__).parents[1] / "docs" / "release-cases").glob("*.json"))
    assert paths
    for path in paths:
        assert len(load_case(path).ops) == len(json.loads(path.read_text())["ops"])


@pytest.mark.slow
def test_double_free_is_in_0_5_19_and_bisect_names_its_fix(tmp_path):
    report = report_of("check", "--sglang", "0.5.19", *SHARE, cwd=tmp_path, status=1)
    assert "spec" not in {finding["kind"] for finding in report["findings"]}
    (finding,) = [each for each in new_findings(report) if each["field"] == "SWA freed twice"]

    verdicts = report_of("bisect", finding["case"], "--releases", "0.5.19,0.5.20", cwd=tmp_path, status=0)
    assert (verdicts["fixed_in"], verdicts["introduced_in"]) == (["0.5.20"], [])


@pytest.mark.slow
def test_cores_of_0_5_20_gate_the_ring_differently(tmp_path):
    report = report_of("check", "--sglang", "0.5.20", *SHARE, cwd=tmp_path, status=1)
    stories = [finding["story"] for finding in new_findings(report) if finding["check"] == "hits-kept"]
    assert any("ring" in story and "the cores differ: only rust" in story for story in stories)


@pytest.mark.parametrize("release", [pytest.param("0.5.22", marks=pytest.mark.slow), "0.5.23"])
def test_the_scheduler_of_an_older_release_is_served(release, tmp_path):
    case = installed_cases() / "served" / "state-of-a-later-position.json"
    report = report_of("replay", case, "--sglang", release, cwd=tmp_path, status=0)
    assert "state-of-a-later-position" in {finding["id"] for finding in report["findings"]}


@pytest.mark.slow
def test_0_5_21_fails_the_proofs_of_the_gate_and_of_buffer_only(with_proofs, tmp_path):
    # An environment that has no radixspec, named as a user would name their own.
    release = locate("0.5.21", None)
    assert str(release.python) != sys.executable
    options = ("--sglang", release.folder, "--python", release.python, "--jobs", 1, "--shard", "1/256")
    report = report_of("check", *options, cwd=tmp_path, status=1)

    failed = {obligation["name"] for obligation in report["obligations"] if obligation["status"] == "failed"}
    assert failed == {"built_layout_matches_what_it_backed_up", "buffer_only_takes_every_policy"}


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (("--sglang", "9.9.9"), "cannot fetch sglang==9.9.9"),
        (("--sglang", "missing.whl"), "holds no sglang package"),
        (("--sglang", ""), "it is empty"),
        (("--sglang", INSTALLED, "--python", "nowhere"), "not a program"),
        (("--rust-crate", "."), "no Cargo.toml"),
    ],
)
def test_target_that_cannot_be_had(options, cause, tmp_path):
    done = radixspec("replay", installed_cases() / "state-cost-tie.json", *options, cwd=tmp_path)
    assert (done.returncode, cause in done.stderr) == (2, True), done.stderr
