"""An exported test fails with its fault, passes under any fix of it, and needs no radixspec."""

import ast
import os
import subprocess
import sys

import pytest
from faults import CORE
from scratch import Edit, installed_cases, report_of, scratch_sglang

from radixspec.differential.compare.outcome import Failure
from radixspec.differential.formats.case import load_case, make_case
from radixspec.differential.formats.config import Config
from radixspec.differential.formats.operations import Finish
from radixspec.differential.runner import standalone
from radixspec.invariants.violation import contract
from radixspec.reports.reproducer import MOST_OPERATIONS_IN_A_TEST, files_of_helper, files_of_test

RUNPY = ("-c", "import runpy, sys; runpy.run_path(sys.argv.pop(), run_name='__main__')")
PYTEST = ("-m", "pytest", "-p", "no:radixspec", "-p", "no:cacheprovider")
ON_THE_ABSOLUTE_GRID = Edit(
    "managers/schedule_batch.py",
    "_mamba_radix_cache_v2_req_prepare_for_extend",
    "mask = boundary is not None",
    """last_page = track_end - track_end % checkpoint_grid
            is_saved = last_page > prefix_len and not (last_page - prefix_len) % cache_chunk_size
            boundary, mask = last_page if is_saved else None, is_saved""",
)
NO_CUT_INSIDE_A_PAGE = Edit(
    "managers/scheduler_components/prefill_admission.py",
    "_add_chunked_req",
    "truncated = cand_",
    """if _rem_tokens < cand_extend_input_len:
            _rem_tokens -= (req.prefix_len + _rem_tokens) % self.page_size
        truncated = cand_""",
)


def run(test, folder, *edits, launcher=()):
    """From another folder, where radixspec cannot be imported."""
    folder.mkdir(exist_ok=True)
    sglang = scratch_sglang(folder, *edits)
    (sglang / "radixspec.py").write_text("raise ImportError('radixspec is not installed')")
    env = os.environ | {"PYTHONPATH": str(sglang), "PYTHONDONTWRITEBYTECODE": "1"}
    return subprocess.run([sys.executable, *launcher, test], cwd=folder, env=env, capture_output=True, text=True)


@pytest.fixture(scope="module")
def later_position(tmp_path_factory):
    """`export` has seen it fail on the installed SGLang."""
    folder = tmp_path_factory.mktemp("exported")
    case = installed_cases() / "state-of-a-later-position.json"
    report = report_of("export", case, "--cores", "python", cwd=folder, status=0)
    assert report["passes_on_base"] is False
    return folder / report["test"]


def test_it_is_short_and_named_for_the_fault(later_position):
    source = later_position.read_text()
    assert later_position.name.startswith("test_state_of_a_later_position")
    assert "def test_state_of_a_later_position(" in source
    assert len(source.splitlines()) <= 40


@pytest.mark.parametrize(("fix", "launcher"), [(ON_THE_ABSOLUTE_GRID, RUNPY), (NO_CUT_INSIDE_A_PAGE, PYTEST)])
def test_it_passes_under_either_fix(fix, launcher, later_position, tmp_path):
    done = run(later_position, tmp_path, fix, launcher=launcher)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "Ran 1 test" in done.stderr or "1 passed" in done.stdout


@pytest.fixture
def violations_if_a_match(tmp_path, monkeypatch):
    def run_with(statement):
        monkeypatch.syspath_prepend(scratch_sglang(tmp_path, Edit(CORE, "match_prefix", "", statement)))
        impatient = "; _serve.__globals__.update(STEP_SECONDS=2); _serve("
        monkeypatch.setattr(standalone, "_BOOT", standalone._BOOT.replace("; _serve(", impatient))
        return standalone.violations("contract / content", installed_cases() / "state-cost-tie.json", ["python"])

    return run_with


def test_case_that_ends_early_on_something_else_is_no_pass(violations_if_a_match):
    with pytest.raises(RuntimeError, match=r"(?s)could not be run.*planted"):
        violations_if_a_match("raise KeyError('planted')")


@pytest.mark.parametrize(
    ("statement", "told"), [("while True: pass", "does not return"), ("__import__('os').abort()", "with SIGABRT")]
)
def test_hang_or_crash_is_a_violation(statement, told, violations_if_a_match):
    (found,) = violations_if_a_match(statement)
    assert (told in found, "in match_prefix" in found) == (True, True)


def test_helper_imports_nothing_that_sglang_does_not_require():
    trees = [ast.parse(text) for path, text in files_of_helper().items() if path.suffix == ".py"]
    nodes = [node for tree in trees for node in ast.walk(tree)]
    modules = {each.name for node in nodes if isinstance(node, ast.Import) for each in node.names}
    modules |= {node.module for node in nodes if isinstance(node, ast.ImportFrom) and not node.level}
    packages = {module.partition(".")[0] for module in modules} - set(sys.stdlib_module_names)
    assert packages == {"radix_cache_check", "sglang", "torch", "triton", "numpy", "msgspec", "psutil", "zmq"}


@pytest.mark.parametrize("length", [MOST_OPERATIONS_IN_A_TEST, MOST_OPERATIONS_IN_A_TEST + 1])
def test_words_of_a_case_stay_text_in_at_most_40_lines(length, tmp_path):
    words = '"""\nraise SystemExit #\\\' {{ 1 }} \u2028\ud7ff\\'
    case = make_case(Config(), *[Finish(words)] * length)
    files = files_of_test(case, Failure(contract("locks", words, words * 20), 0, "python", known=words))
    source, *beside = files.values()

    assert len(source.splitlines()) <= 40
    assert not any(isinstance(node, ast.Raise) for node in ast.walk(ast.parse(source)))
    if beside:
        (tmp_path / "case.json").write_text(beside[0])
        assert load_case(tmp_path / "case.json") == case
    else:
        (value,) = [node.value for node in ast.parse(source).body if isinstance(node, ast.Assign)]
        assert ast.literal_eval(value)["ops"] == [{"op": "finish", "request": words}] * length
