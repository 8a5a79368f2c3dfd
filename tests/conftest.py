from unittest.mock import patch

import pytest
import scratch


def _small_gate():
    with patch.object(scratch, "LAUNCHER", scratch.WITH_A_SMALL_GATE):
        yield


small_gate = pytest.fixture(_small_gate, name="small_gate")
small_gate_throughout = pytest.fixture(_small_gate, name="small_gate_throughout", scope="module")
