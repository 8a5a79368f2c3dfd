import os
import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path
from unittest.mock import patch

import pytest
import scratch

WARM = Path(__file__).with_name("warm")


def pytest_configure(config):
    """xdist's workers inherit the variables."""
    if hasattr(config, "workerinput"):
        return
    running = ExitStack()
    config.add_cleanup(running.close)
    address = f"{running.enter_context(tempfile.TemporaryDirectory())}/warm"
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
        listener.bind(address)
        listener.listen(64)
        as_a_server = {"PYTHONHASHSEED": "0", "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
        command = [sys.executable, "-P", "-B", WARM / "sitecustomize.py", str(listener.fileno())]
        warm = subprocess.Popen(command, env=os.environ | as_a_server, pass_fds=[listener.fileno()])
    running.enter_context(warm)
    running.callback(warm.kill)
    path = os.pathsep.join(filter(None, [str(WARM), os.environ.get("PYTHONPATH")]))
    running.enter_context(patch.dict(os.environ, RADIXSPEC_TESTS_WARM=f"{address}:{sys.prefix}", PYTHONPATH=path))


@pytest.fixture
def cold(monkeypatch):
    """Servers start as a user's do."""
    monkeypatch.delenv("RADIXSPEC_TESTS_WARM")


@pytest.fixture
def with_proofs(monkeypatch):
    """`check` and `accept` run whole, as a user's do."""
    monkeypatch.setattr(scratch, "PRELUDE", "")


def _small_gate():
    with patch.object(scratch, "PRELUDE", scratch.WITH_A_SMALL_GATE):
        yield


small_gate = pytest.fixture(_small_gate, name="small_gate")
small_gate_throughout = pytest.fixture(_small_gate, name="small_gate_throughout", scope="module")
