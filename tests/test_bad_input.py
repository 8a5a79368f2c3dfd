"""Whatever cannot be checked ends with status 2, the cause and the next step."""

import json
import os
import subprocess
import sys

import pytest
from faults import CACHE, CORE
from scratch import Edit, radixspec, report_of, scratch_sglang, writable

from radixspec.differential.formats.case import load_case, save_case
from radixspec.differential.formats.known import BUNDLED_CASES
from radixspec.differential.generate.generator import generate
from radixspec.differential.generate.traffic import generate_served

GOOD = {"format": 1, "config": {}, "ops": [{"op": "match", "key": {"tokens": [1]}}]}
FLAGS = {"max_total_tokens": 64, "max_running_requests": 2}
SERVED = {"format": 2, "launch": {"flags": FLAGS}, "ops": []}
LONG_DECODE = {"op": "decode", "requests": ["r"], "tokens": [1] * 250_000}
PROMPT = {"request": "r", "key": {"tokens": [1]}}


def refusal(*arguments, cwd, **options):
    report = report_of(*arguments, cwd=cwd, status=2, **options)
    assert report["verdict"] == "error"
    return report["errors"][0]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "not a valid case"),
        ("[]", "not a valid case"),
        ("[" * 100_000, "not a valid case"),
        (json.dumps(GOOD)[:-5], "line 1"),
        ('{"format": 1, "config": {"page": 1, "page": 2}, "ops": []}', "`page` is given twice"),
        (json.dumps(GOOD | {"format": 3, "future": 1}), "has format 3"),
        (json.dumps(SERVED | {"format": 1}), "takes no `launch`"),
        (json.dumps(SERVED | {"ops": GOOD["ops"]}), "a served case has no operation `match`"),
        (json.dumps(SERVED | {"launch": {"flags": FLAGS | {"model_path": "/etc"}}}), "model_path"),
        (json.dumps(SERVED | {"launch": {"flags": FLAGS, "env": {"LD_PRELOAD": "x"}}}), "LD_PRELOAD"),
        (json.dumps(SERVED | {"launch": {"flags": FLAGS | {"enable_hierarchical_cache": True}}}), "hicache_ratio"),
        (json.dumps(SERVED | {"ops": [{"op": "iterate", "times": 70_000}]}), "70,000 iterations"),
        (json.dumps(GOOD | {"config": {"pgae": 2}}), "pgae"),
        (json.dumps(GOOD | {"config": {"page": 0}}), "config.page"),
        (json.dumps(GOOD | {"config": {"page": 4096, "full_pages": 4096}}), "at most 1048576 tokens"),
        (json.dumps(GOOD | {"config": {"page": 2, "mamba": "no_buffer"}}), "needs page 1"),
        (json.dumps(GOOD | {"ops": [{"op": "explode"}]}), "explode"),
        (json.dumps(GOOD | {"ops": [{"op": "match", "key": {"tokens": [-1]}}]}), "ops[0].key.tokens[0]"),
        (json.dumps(GOOD | {"ops": [{"op": "poll"}] * 100_001}), "100000"),
        (json.dumps(GOOD | {"ops": [{"op": "finish", "request": "\ud800"}]}), "surrogate"),
        ("{" + "".join(f'"{n}": 0, ' for n in range(300_000)) + '"299999": 0}', "`299999` is given twice"),
        (json.dumps(GOOD | {"ops": [{"op": "admit", "prompts": [PROMPT] * 60_000}]}), "60,000 prompts in one admit"),
        (json.dumps(GOOD | {"ops": [{"op": "decode", "requests": ["r"] * 999, "tokens": [1] * 999}]}), "decoded"),
        (json.dumps(GOOD | {"config": {"full_pages": 1 << 20}, "ops": [LONG_DECODE]}), "MiB of memory"),
        (json.dumps(GOOD) + " " * (16 << 20), "larger than 16 MiB"),
    ],
    ids=lambda value: value[:24],
)
def test_bad_case(text, cause, tmp_path):
    (tmp_path / "case.json").write_text(text)
    assert cause in refusal("replay", "case.json", cwd=tmp_path)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("replay missing.json", "cannot read missing.json"),
        ("check --sglang .", "holds no sglang package"),
        ("check --cores go", "python, rust"),
        ("check --tiers disk", "device, host, storage"),
        ("check --jobs 0", "--jobs"),
        ("check --cases missing", "not a folder"),
        ("check --known missing.json", "cannot read"),
        ("check --cases .", "holds no case"),
        ("check --strike misspelt", "no known finding has the id `misspelt`"),
        ("accept --mended misspelt", "no known finding has the id `misspelt`"),
        ("check --out \udcff", "not UTF-8"),
        ("fuzz --budget nan", "--budget"),
    ],
)
def test_bad_option(arguments, cause, tmp_path):
    assert cause in refusal(*arguments.split(), cwd=tmp_path)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_case_reads_back_however_an_editor_saves_it(encoding, tmp_path):
    path = tmp_path / "case.json"
    for case in (draw(seed) for draw in (generate, generate_served) for seed in range(20)):
        save_case(case, path)
        path.write_text(path.read_text(), encoding=encoding, newline="\r\n")
        assert load_case(path) == case


def test_stored_cases_open():
    paths = list(BUNDLED_CASES.rglob("*.json"))
    assert paths
    assert all(load_case(path).ops for path in paths)


def test_case_that_checks_nothing_does_not_pass(tmp_path):
    (tmp_path / "case.json").write_text(json.dumps(GOOD | {"ops": []}))
    assert "no step was checked" in refusal("replay", "case.json", cwd=tmp_path)


def test_sglang_that_does_not_import(tmp_path):
    (tmp_path / "sglang" / "srt").mkdir(parents=True)
    (tmp_path / "sglang" / "__init__.py").write_text("import a_missing_dependency")
    assert "a_missing_dependency" in refusal("check", "--sglang", tmp_path, cwd=tmp_path)


def test_core_that_silently_falls_back(tmp_path):
    edit = Edit("mem_cache/unified_cache/tree_core_registry.py", "resolve_tree_core_backend", "", "return 'python'")
    assert "asked for the rust core" in refusal("check", "--sglang", scratch_sglang(tmp_path, edit), cwd=tmp_path)


def test_unknown_call_that_changes_the_tree(tmp_path):
    copy = scratch_sglang(tmp_path, Edit(CACHE, "inc_lock_ref", "tree_core.inc_lock_ref", "tree_core.take_lock"))
    with writable(copy, CORE).open("a") as core:
        core.write("\nUnifiedTreeCore.take_lock = UnifiedTreeCore.inc_lock_ref\n")
    cause = refusal("check", "--sglang", copy, "--cores", "python", "--jobs", 1, cwd=tmp_path)
    assert "take_lock()" in cause


def test_missing_compiler_is_not_a_silently_skipped_tier(tmp_path):
    broken = os.environ | {"CXX": "false", "TORCH_EXTENSIONS_DIR": str(tmp_path / "extensions")}
    cause = refusal("check", cwd=tmp_path, env=broken)
    assert "libssl-dev" in cause
    assert "--tiers device" in cause


def test_help_needs_no_torch(tmp_path):
    command = [sys.executable, "-X", "importtime", "-m", "radixspec", "--help"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "radixspec.cli" in imported
    assert not imported & {"torch", "sglang"}
    assert radixspec(cwd=tmp_path).returncode == 2
