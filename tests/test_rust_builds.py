"""The Rust core that runs is the one that was asked for."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest
from scratch import INSTALLED, installed_cases, new_findings, radixspec, report_of, scratch_sglang, writable

pytestmark = pytest.mark.skipif(not shutil.which("cargo"), reason="there is no Rust toolchain")
CRATE = Path(__file__).with_name("crate")
CASE = installed_cases() / "sanity-check-during-load-back.json"
BUNDLED = next((INSTALLED / "srt" / "mem_cache" / "rust_tree_core").glob("*.so"))


@pytest.fixture
def env(tmp_path):
    caches = {"RADIXSPEC_CACHE": str(tmp_path / "cache"), "SGLANG_CACHE_DIR": str(tmp_path / "sglang-cache")}
    return os.environ | caches | {"BUNDLED_TREE_CORE": str(BUNDLED)}


def test_crate_is_built_once_and_its_fault_is_found(tmp_path, env):
    crate = Path(shutil.copytree(CRATE, tmp_path / "crate"))
    options = ("replay", CASE, "--rust-crate", crate)
    first = report_of(*options, cwd=tmp_path, status=1, env=env)
    assert new_findings(first)[0]["core"] == "rust"
    assert first["rust_binary"].startswith(f"built from {crate}")
    assert sorted(path.name for path in crate.iterdir()) == ["Cargo.toml", "src"]

    without_cargo = env | {"CARGO": "false"}
    assert report_of(*options, cwd=tmp_path, status=1, env=without_cargo)["rust_binary"] == first["rust_binary"]

    with (crate / "src" / "lib.rs").open("a") as source:
        source.write('compile_error!("a message of the compiler");\n')
    broken = radixspec(*options, cwd=tmp_path, env=env)
    assert (broken.returncode, "a message of the compiler" in broken.stderr) == (2, True)


def test_checkout_is_built_from_its_sources_and_never_from_the_bundled_binary(tmp_path, env):
    checkout = tmp_path / "checkout"
    checkout.mkdir()
    python = scratch_sglang(checkout).rename(checkout / "python")
    # SGLang finds the crate from where these files really are.
    for file in ("mem_cache/rust_tree_core/extension.py", "rust_extensions/loader.py"):
        writable(python, file)
    crate = Path(shutil.copytree(CRATE, checkout / "rust" / "sglang-radix-tree"))
    (crate / "torch_compat.h").touch()
    subprocess.run(["cargo", "generate-lockfile", "--quiet"], cwd=crate, check=True)
    options, env = ("replay", CASE, "--sglang", checkout), env | {"SGLANG_RUST_BUILD_MODE": "never"}

    refused = radixspec(*options, cwd=tmp_path, env=env)
    assert (refused.returncode, "did not build" in refused.stderr) == (2, True), refused.stderr

    (checkout / "rust" / "Cargo.toml").write_text('[workspace]\nexclude = ["sglang-radix-tree"]\n')
    report = report_of(*options, cwd=tmp_path, status=1, env=env)
    assert report["rust_binary"].startswith(f"built from {crate}")
