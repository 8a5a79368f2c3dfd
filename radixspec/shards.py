"""The tests of a fuzz campaign. `radixspec.plugin` has their options, and gathers their results."""

import shlex
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

import pytest

from .commands.fuzz import LOCK_FILE, STATE_FILES
from .plugin import PROPERTY


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if metafunc.config.option.radixspec_shards < 1:
        raise pytest.UsageError("say how many shards to run with --radixspec-shards.")
    metafunc.parametrize("shard", range(1, metafunc.config.option.radixspec_shards + 1))


def test_shard(
    shard: int, pytestconfig: pytest.Config, tmp_path: Path, record_property: Callable[[str, object], None]
) -> None:
    given = pytestconfig.option
    own = ["--seed", given.radixspec_seed, "--shard", f"{shard}/{given.radixspec_shards}", "--out", tmp_path]
    command = [sys.executable, "-m", "radixspec", "fuzz", *shlex.split(given.radixspec_fuzz), *map(str, own)]
    done = subprocess.run(command, capture_output=True, text=True)

    def as_gathered(text: str) -> str:
        return text.replace(str(tmp_path), f"{given.radixspec_out}/shard-{shard}")

    results = [path for path in tmp_path.iterdir() if not path.match(STATE_FILES) and path.name != LOCK_FILE]
    if results:
        record_property(PROPERTY, (shard, {path.name: as_gathered(path.read_text("utf-8")) for path in results}))
    if done.returncode:
        pytest.fail(as_gathered(done.stdout + done.stderr), pytrace=False)
