"""An exported test fails with its fault, passes without it, and needs no radixspec."""

import os
import subprocess
import sys

import pytest
from faults import CORE, DOUBLE_FREE_AT_THE_FLOOR, FAULTS
from scratch import Edit, report_of, scratch_sglang

from radixspec.differential.formats.case import make_case, save_case
from radixspec.differential.formats.config import Config
from radixspec.differential.formats.operations import Admit, Evict, Finish, Key, Match, Prompt, Settle
from radixspec.reports.reproducer import Script, render

WITHOUT_RADIXSPEC = (
    "import runpy, sys; sys.modules['radixspec'] = None; runpy.run_path(sys.argv.pop(), run_name='__main__')"
)


def admit(name, *tokens):
    return Admit((Prompt(name, Key(tokens)),))


EXAMPLES = {
    "double_free": (
        [DOUBLE_FREE_AT_THE_FLOOR],
        make_case(Config(window=1), Admit((Prompt("a", Key((1,))), Prompt("b", Key((1, 1, 1)))))),
    ),
    "eviction_order": (
        [Edit("mem_cache/evict_policy.py", "LRUStrategy.get_priority", "", "return -node.last_access_time")],
        make_case(Config(), admit("a", 1), admit("b", 2), Finish("a"), Finish("b")),
    ),
    "joint_order_in_the_unified_pool": (
        [Edit(CORE, "next_joint_eviction_victim", "", "return None")],
        make_case(
            Config(page=2, window=2, unified=True, head_bytes=16, policy="joint_lru"),
            *(admit("a", 1, 1), Finish("a"), Evict(full=2)),
        ),
    ),
    "split_before_a_late_ack": (
        FAULTS["split_under_backup_loses_event"].edits,
        make_case(Config(write_policy="write_through", kv_events=True), admit("a", 1, 2), Match(Key((1,))), Settle()),
    ),
}


@pytest.mark.parametrize("name", EXAMPLES)
def test_exported_test_tells_the_fault(name, tmp_path):
    edits, case = EXAMPLES[name]
    faulty = scratch_sglang(tmp_path, *edits)
    save_case(case, tmp_path / "case.json")
    report = report_of("export", "case.json", "--sglang", faulty, "--cores", "python", cwd=tmp_path, status=0)

    command = [sys.executable, "-c", WITHOUT_RADIXSPEC, report["test"]]
    failing, passing = (
        subprocess.run(command, cwd=tmp_path, env=os.environ | extra, capture_output=True, text=True, check=False)
        for extra in ({"PYTHONPATH": str(faulty), "PYTHONDONTWRITEBYTECODE": "1"}, {})
    )
    assert "Ran 1 test" in failing.stderr
    assert (failing.returncode, passing.returncode) == (1, 0), passing.stderr


def test_words_of_a_case_stay_text():
    words = '"""\nraise SystemExit #\\\' server.evict \ud7ff'
    script = Script(Config())
    body = list(script.statements(Admit((Prompt(words, Key((1,), words, words)),))))
    source = render(Config(), ["python"], body, "name", about=words)

    constants = []
    code = [compile(source, "exported", "exec")]
    while code:
        constants += (own := code.pop().co_consts)
        code += [each for each in own if hasattr(each, "co_consts")]
    assert words in constants
    assert "def evict" not in source
    assert not any(line.lstrip().startswith("raise") for line in source.splitlines())
