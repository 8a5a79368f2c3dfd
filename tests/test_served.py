"""The served driver through each command: SGLang's own scheduler, on loopback and with no signal to its parent."""

import ast
import json
import shlex
import socket
from unittest.mock import patch

import pytest
from faults import SERVED_FAULTS
from scratch import INSTALLED, installed_cases, new_findings, radixspec, report_of, scratch_sglang

from radixspec.differential.compare.lockstep import Watch, run_case
from radixspec.differential.formats.case import make_case, save_case
from radixspec.differential.formats.launch import Flags, Launch, Model
from radixspec.differential.formats.operations import Generate, Key

SERVED = ("--cores", "python", "--drivers", "served", "--jobs", 1)
REQUEST = Generate("r", Key((1, 2, 3)), max_new_tokens=6)


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    """A fault in the scheduler, and what `check` says of it."""
    folder = tmp_path_factory.mktemp("served")
    tree = scratch_sglang(folder, *SERVED_FAULTS["last_token_is_dropped"].edits)
    options = ("--sglang", tree, *SERVED, "--tiers", "device", "--shard", "2/2", "--fail-fast")
    (finding,) = new_findings(report_of("check", *options, cwd=folder, status=1))
    return folder, tree, finding


def test_story_is_a_launch_and_a_few_requests_and_replays(found):
    folder, _, finding = found
    assert "sglang serve --max-total-tokens" in finding["story"]
    assert len([line for line in finding["story"].splitlines() if line]) <= 10
    assert len(json.loads((folder / finding["case"]).read_text())["launch"]["flags"]) == 2
    assert radixspec(*shlex.split(finding["rerun"])[1:], cwd=folder).returncode == 1


def test_diff_sees_a_change_in_the_scheduler(found):
    folder, tree, finding = found
    options = ("--base", INSTALLED.parent, "--head", tree, "--case", finding["case"], "--cores", "python")
    assert report_of("diff", *options, cwd=folder, status=1)["findings"][0]["kind"] == "change"


@pytest.mark.slow
def test_export_writes_a_test_and_a_script_for_a_real_server(found):
    folder, tree, finding = found
    report = report_of("export", finding["case"], "--sglang", tree, "--cores", "python", cwd=folder, status=0)
    assert report["passes_on_base"]
    assert len((folder / report["test"]).read_text().splitlines()) <= 40
    script = ast.parse((folder / report["script"]).read_text())
    values = {it.targets[0].id: it.value for it in script.body if hasattr(getattr(it, "targets", [0])[0], "id")}
    assert "--max-total-tokens" in ast.literal_eval(values["FLAGS"])
    assert ast.literal_eval(values["OPS"])[0]["op"] == "generate"


def test_launch_that_sglang_refuses_is_no_finding_and_no_pass(tmp_path):
    save_case(make_case(Launch(Flags(64, 2, page_size=4, chunked_prefill_size=3)), REQUEST), tmp_path / "case.json")
    report = report_of("replay", "case.json", "--cores", "python", cwd=tmp_path, status=2)
    assert (report["findings"], "page_size" in report["errors"][0]) == ([], True)


def test_the_fault_of_default_flags_is_known_on_both_cores(tmp_path):
    name = "overlapped-step-overwrites-a-kept-state"
    report = report_of("replay", installed_cases() / f"{name}.json", cwd=tmp_path, status=0)
    assert [finding["id"] for finding in report["findings"]] == [name]


def test_a_server_opens_no_socket_and_sends_no_signal():
    flags = Flags(64, 2, max_mamba_cache_size=12, enable_hierarchical_cache=True, hicache_ratio=2.0)
    case = make_case(Launch(flags, Model(window=2, mamba_chunk_size=2)), REQUEST)
    with (
        patch.object(socket.socket, "connect") as connect,
        patch.object(socket.socket, "listen") as listen,
        patch("os.kill") as kill,
    ):
        outcome = run_case(case, Watch(["python"]))
    assert (outcome.failures, outcome.computed_tokens) == ([], 8)
    assert connect.mock_calls + listen.mock_calls + kill.mock_calls == []
