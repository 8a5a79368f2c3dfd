"""A run passes only on the tree that was meant, and only if it looked."""

import json
import os
import shlex
import subprocess
import sys

import pytest
from faults import CACHE, CORE
from scratch import (
    INSTALLED,
    QUICK,
    Edit,
    commit_all,
    git,
    installed_cases,
    new_findings,
    radixspec,
    report_of,
    scratch_sglang,
    switched_sglang,
    writable,
)

A_SHARE = (*QUICK, "--shard", "2/6")
PYTHON = ("--cores", "python")
CASE = {
    "format": 1,
    "config": {},
    "ops": [
        {"op": "admit", "prompts": [{"request": "r", "key": {"tokens": [1, 2]}}]},
        {"op": "finish", "request": "r"},
        {"op": "lock", "holder": "h", "key": {"tokens": [1, 2]}},
    ],
}


def in_match(code):
    return Edit(CACHE, "match_prefix", "", code)


@pytest.fixture
def case(tmp_path):
    (tmp_path / "case.json").write_text(json.dumps(CASE))
    return tmp_path / "case.json"


@pytest.fixture(scope="module")
def switched(tmp_path_factory):
    folder = tmp_path_factory.mktemp("verdicts")
    # Each build of a cache takes a turn, whichever process it is in.
    turn = f"with open({str(folder / 'turns')!r}, 'a') as turns:\n    turns.write('.')\n    self.turn = turns.tell()"
    counting = Edit(CACHE, "UnifiedRadixCache.__init__", "", turn)
    changes = {
        "dead": [in_match("raise KeyError")],
        "dead with Mamba": [in_match("if self.is_mamba_enabled:\n    raise KeyError")],
        "admits nothing": [Edit("managers/scheduler_components/prefill_admission.py", "add_one_req", "", "return")],
        "sometimes": [counting, in_match("if self.turn % 3 == 0:\n    raise KeyError")],
        "once": [counting, in_match("if self.turn == 9:\n    raise KeyError")],
        "crashes": [in_match("import ctypes\nctypes.string_at(0)")],
        "killed": [in_match("import os\nos.kill(os.getpid(), 9)")],
        "asserts": [in_match("assert False")],
    }
    copy, switch = switched_sglang(folder, changes)

    def on(change):
        switch.write_text(change)
        (folder / "turns").write_text("")
        return copy

    return on


@pytest.mark.parametrize(
    ("command", "change", "cause"),
    [
        ("check", "dead", "of all cases, only"),
        ("check", "dead with Mamba", "mamba"),
        ("check", "admits nothing", "got a request admitted"),
        ("check", "crashes", "hung or died in 5 cases"),
        ("diff", "dead", "of all cases, only"),
    ],
)
def test_run_that_judged_too_little_has_no_verdict(switched, command, change, cause, tmp_path):
    tree = switched(change)
    options = ("--head", tree, *QUICK) if command == "diff" else ("--sglang", tree, *A_SHARE)
    report = report_of(command, *options, "--base", tree, cwd=tmp_path, status=2)
    assert cause in report["errors"][0]
    assert report["stale_known_findings"] == []


@pytest.mark.slow
def test_head_that_the_spec_does_not_judge_has_no_verdict_against_a_base_that_it_does(tmp_path):
    report = report_of("check", "--sglang", "0.5.23", "--base", INSTALLED.parent, *A_SHARE, cwd=tmp_path, status=2)
    assert "head looks older than the spec" in report["errors"][0]


@pytest.mark.slow
def test_repair_of_a_dead_base_passes(with_proofs, switched, tmp_path):
    """Base shows no known finding, since it never gets as far."""
    report = report_of("check", "--base", switched("dead"), *QUICK, "--shard", "1/256", cwd=tmp_path, status=0)
    assert [finding for finding in report["findings"] if finding["cases"]]


def test_failure_that_repeats_only_sometimes_says_so(switched, tmp_path):
    report = report_of("check", "--sglang", switched("sometimes"), *A_SHARE, "--fail-fast", cwd=tmp_path, status=1)
    (finding,) = new_findings(report)
    assert (finding["repeats"], "does not always repeat" in finding["story"]) == ("sometimes", True)
    again = report_of(*shlex.split(finding["rerun"])[1:], cwd=tmp_path, status=1)
    assert again["findings"][0]["repeats"] == "sometimes"


def test_failure_that_never_repeats_is_saved_and_is_neither_a_finding_nor_a_pass(switched, tmp_path):
    report = report_of("check", "--sglang", switched("once"), *A_SHARE, cwd=tmp_path, status=2)
    assert new_findings(report) == []
    assert (tmp_path / report["errors"][0].split()[0]).is_file()


def test_worker_that_is_killed_from_outside_is_no_finding(switched, case, tmp_path):
    report = report_of("replay", case, "--sglang", switched("killed"), *PYTHON, cwd=tmp_path, status=2)
    assert "SIGKILL" in report["errors"][0]


def test_inherited_variables_neither_strip_assertions_nor_go_unnamed(switched, case, tmp_path):
    inherited = os.environ | {"PYTHONOPTIMIZE": "1", "SGLANG_SOMETHING": "1"}
    report = report_of("replay", case, "--sglang", switched("asserts"), *PYTHON, cwd=tmp_path, status=1, env=inherited)
    assert "AssertionError" in report["findings"][0]["summary"]
    assert "SGLANG_SOMETHING" in report["summary"]


def test_inside_a_checkout_that_is_the_tree_and_every_report_names_its_commit(tmp_path, monkeypatch):
    monkeypatch.setenv("RADIXSPEC_CACHE", str(tmp_path / "cache"))
    checkout = scratch_sglang(tmp_path)
    core = writable(checkout, CORE)
    commit = commit_all(checkout)
    core.write_text(core.read_text() + "\nUnifiedTreeCore.match_prefix = lambda *_: 1 / 0\n")
    (checkout / "docs").mkdir()
    files = ("--junit", tmp_path / "junit.xml", "--markdown", tmp_path / "summary.md")
    report = report_of("check", "--base", "HEAD", *A_SHARE, "--fail-fast", *files, cwd=checkout / "docs", status=1)

    assert (report["sglang"], report["base"]) == (f"{commit[:10]} (modified)", commit[:10])
    for told in (report["summary"], (tmp_path / "junit.xml").read_text(), (tmp_path / "summary.md").read_text()):
        assert f"sglang {commit[:10]} (modified) in {checkout}/sglang" in told
        assert "1.0.1" not in told

    (checkout / "sglang" / "__init__.py").unlink()
    assert "lacks sglang/__init__.py" in report_of("check", cwd=checkout, status=2)["errors"][0]


def test_module_from_another_tree_is_an_error(case, tmp_path):
    """An editable install's finder does this for a folder that the checkout has lost."""
    copy = scratch_sglang(tmp_path)
    writable(copy, CORE)
    (copy / "sglang" / "version.py").unlink()
    (copy / ".radixspec").mkdir()
    (copy / ".radixspec" / "adapter.py").write_text(
        "import sys, types\nfrom importlib.machinery import PathFinder\n"
        f"elsewhere = [{str(INSTALLED)!r}]\n"
        "find = lambda name, *_: PathFinder.find_spec(name, elsewhere) if name == 'sglang.version' else None\n"
        "sys.meta_path.append(types.SimpleNamespace(find_spec=find))\n"
    )
    assert "sglang.version was imported from" in report_of("replay", case, *PYTHON, cwd=copy, status=2)["errors"][0]


def test_saved_cases_are_found_at_any_depth_and_what_is_passed_over_is_counted(tmp_path):
    faulty = scratch_sglang(tmp_path, in_match("if 77 in params.key.token_ids:\n    raise KeyError"))
    (tmp_path / "elsewhere").mkdir()
    (tmp_path / "elsewhere" / "A.JSON").write_text(json.dumps(CASE).replace("[1, 2]", "[77, 2]"))
    (tmp_path / "elsewhere" / "host.json").write_text(json.dumps(CASE | {"config": {"write_policy": "write_back"}}))
    (tmp_path / "cases" / "sub").mkdir(parents=True)
    (tmp_path / "cases" / "notes.txt").touch()
    (tmp_path / "cases" / "sub" / "link").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "cases" / "sub" / "loop").symlink_to(tmp_path / "cases")
    options = ("--sglang", faulty, "--cases", "cases", *QUICK, "--shard", "1/256")
    report = report_of("check", *options, cwd=tmp_path, status=1)
    assert sorted(report["passed_over"].values()) == [1, 1]
    assert "saved cases outside --tiers (1)" in report["summary"]


@pytest.fixture(scope="module")
def history(tmp_path_factory):
    """Four commits. The third brings back a fault that a known-findings file lists."""
    folder = tmp_path_factory.mktemp("history")
    faulty = scratch_sglang(folder / "faulty", Edit(CACHE, "release_swa", "", "raise KeyError"))
    finding, *_ = new_findings(report_of("check", "--sglang", faulty, *A_SHARE, "--fail-fast", cwd=folder, status=1))
    entry = {name: finding[name] for name in ("kind", "check", "case")} | {"fields": [finding["field"]]}
    (folder / "known.json").write_text(json.dumps({"format": 1, "findings": [entry | {"id": "old", "reason": "r"}]}))
    checkout = scratch_sglang(folder)
    file = writable(checkout, CACHE)
    commits = [commit_all(checkout), commit_all(checkout)]
    file.write_text((faulty / "sglang" / "srt" / CACHE).read_text())
    commits += [commit_all(checkout), commit_all(checkout)]
    return checkout, commits, ("--known", folder / "known.json"), folder / finding["case"]


@pytest.mark.slow
def test_known_finding_that_base_has_mended_is_new(history, tmp_path, monkeypatch):
    monkeypatch.setenv("RADIXSPEC_CACHE", str(tmp_path / "cache"))
    checkout, commits, known, _ = history
    options = (*known, *A_SHARE, "--out", tmp_path)
    report_of("check", "--base", commits[2], *options, cwd=checkout, status=0)
    (finding,) = new_findings(report_of("check", "--base", commits[1], *options, cwd=checkout, status=1))
    assert "base has mended it" in finding["story"]
    assert radixspec(*shlex.split(finding["rerun"])[1:], cwd=checkout).returncode == 1


@pytest.mark.slow
def test_git_bisect_finds_where_a_known_finding_came_in(history):
    checkout, commits, known, case = history
    git(checkout, "bisect", "start", commits[3], commits[0])
    try:
        git(
            checkout,
            "bisect",
            "run",
            sys.executable,
            "-m",
            "radixspec",
            "replay",
            case,
            *PYTHON,
            *known,
            "--strike",
            "old",
        )
        assert git(checkout, "rev-parse", "refs/bisect/bad") == commits[2]
    finally:
        git(checkout, "bisect", "reset")


@pytest.mark.slow
def test_checkout_strikes_a_finding_that_it_has_mended(history, tmp_path, small_gate):
    checkout, _, known, case = history
    mended = scratch_sglang(tmp_path)
    (mended / ".radixspec").mkdir()
    (mended / ".radixspec" / "accepted.json").write_text('{"format": 2, "mended": ["no-longer-bundled"]}')
    report_of("accept", "--mended", "old", *known, *QUICK, cwd=mended, status=0)
    writable(mended, CACHE).write_text((checkout / "sglang" / "srt" / CACHE).read_text())
    report_of("replay", case, *PYTHON, *known, cwd=mended, status=1)


def test_too_little_memory_is_no_finding(tmp_path):
    (tmp_path / "case.json").write_text(json.dumps(CASE | {"config": {"rows": 900, "full_pages": 1 << 20}}))
    command = shlex.join([sys.executable, "-m", "radixspec", "replay", "case.json", *PYTHON])
    # Enough to import SGLang, and not for the table of 3.5 GiB.
    done = subprocess.run(["sh", "-c", f"ulimit -d 3000000; {command}"], cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, "memory" in done.stderr) == (2, True), done.stdout + done.stderr


@pytest.mark.slow
def test_two_checks_share_a_folder_and_one_that_cannot_be_written_is_no_finding(switched, tmp_path):
    options = ["check", "--sglang", str(switched("asserts")), *A_SHARE, "--fail-fast"]
    command = [sys.executable, "-m", "radixspec", *options, "--json"]
    runs = [subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE) for _ in range(2)]
    reports = [json.loads(run.communicate()[0]) for run in runs]
    assert [(report["verdict"], report["errors"]) for report in reports] == [("fail", [])] * 2
    assert (tmp_path / new_findings(reports[0])[0]["case"]).is_file()
    # Permissions do not stop root, but nobody can make a folder in /proc.
    assert "cannot write" in report_of(*options, "--out", "/proc/out", cwd=tmp_path, status=2)["errors"][0]


@pytest.mark.parametrize(("redirection", "status"), [(">/dev/full", 2), (">&-", 2), ("2>/dev/full", 0), ("2>&-", 0)])
def test_full_or_closed_stream_is_no_finding(redirection, status, tmp_path):
    sizing = "--max-total-tokens 99 --chunked-prefill-size 8 --max-mamba-cache-size 9 --chains 2 --chain-tokens 20"
    command = f"{shlex.quote(sys.executable)} -m radixspec capacity {sizing}"
    assert subprocess.run(["sh", "-c", f"{command} {redirection}"], capture_output=True).returncode == status
    assert subprocess.run(["sh", "-c", f"{command} --chains 0 {redirection}"], capture_output=True).returncode == 2


def test_missing_dependency_is_no_finding(tmp_path):
    (tmp_path / "msgspec.py").write_text("raise ImportError('broken')")
    done = radixspec("replay", installed_cases() / "state-cost-tie.json", cwd=tmp_path)
    assert (done.returncode, "broken" in done.stderr) == (2, True)
