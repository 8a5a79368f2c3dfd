"""Imports run one way: from the commands, through the differential tester and the checks, down to the spec."""

import ast
import importlib.util
import sys
from pathlib import Path

import pytest

import radixspec

ROOT = Path(radixspec.__file__).parent
# Lowest first. A module belongs to the longest of these that its name starts with, and imports nothing from a later.
LAYERS = [
    "models",
    "invariants",
    "invariants.safety",
    "invariants.policy",
    "invariants.situations",
    "invariants.judge",
    "invariants.proofs",
    "differential.errors",
    "differential.formats",
    "differential.generate",
    # What the adapter and the runner tell each other.
    "differential.compare.differences",
    "differential.compare.behaviour",
    "differential.compare.frames",
    "differential.compare.outcome",
    "differential.runner.store",
    "differential.runner.trees",
    "differential.runner.messages",
    "differential.runner.tracing",
    "differential.devices",
    "differential.adapter",
    "differential.compare",
    "differential.runner",
    "options",
    "reports",
    "campaigns",
    "commands",
    "",
]
# By package: the layers that may import it.
CONFINED = dict.fromkeys(("sglang", "torch", "triton"), frozenset(["differential.adapter", "differential.devices"]))
CONFINED["z3"] = {"invariants.proofs"}


def layer_of(module):
    return max((it for it in LAYERS if f"{module}.".startswith(f"radixspec.{it}." if it else "")), key=len)


def imports(module, source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = importlib.util.resolve_name("." * node.level + (node.module or ""), module.rpartition(".")[0])
            yield from (f"{base}.{alias.name}" for alias in node.names)


def wrong_imports(module, source):
    layer = layer_of(module)
    for name in imports(module, source):
        package = name.partition(".")[0]
        if package == "radixspec":
            is_allowed = name == package or LAYERS.index(layer_of(name)) <= LAYERS.index(layer)
        elif layer == "models":
            is_allowed = package in sys.stdlib_module_names
        else:
            is_allowed = layer in CONFINED.get(package, LAYERS)
        # Which kind of finding a check gives is decided by its folder.
        other_kind = {"invariants.safety": "policy", "invariants.policy": "contract"}.get(layer)
        if not is_allowed or name == f"radixspec.invariants.violation.{other_kind}":
            yield f"{module} imports {name}"


def test_every_import_goes_down():
    linked = [path for part in ("models", "invariants", "differential") for path in (ROOT / part).rglob("*.py")]
    paths = {*ROOT.rglob("*.py"), *linked}
    sources = {".".join(path.relative_to(ROOT.parent).with_suffix("").parts): path.read_text() for path in paths}
    assert {layer_of(module) for module in sources} == set(LAYERS)
    assert [wrong for module, source in sources.items() for wrong in wrong_imports(module, source)] == []


@pytest.mark.parametrize(
    ("module", "source"),
    [
        ("models.tree.match", "import msgspec"),
        ("models.step", "from radixspec.invariants import history"),
        ("invariants.safety.hits", "from ..policy import reuse"),
        ("invariants.safety.hits", "from radixspec.invariants.violation import policy"),
        ("differential.compare.shadow", "def late():\n    import sglang.srt"),
        ("differential.formats.case", "from radixspec import reports"),
    ],
)
def test_a_wrong_import_is_caught(module, source):
    assert len(list(wrong_imports(f"radixspec.{module}", source))) == 1
