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


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    """Shared, so that PyO3 is compiled once."""
    return tmp_path_factory.mktemp("cache")


@pytest.fixture
def env(tmp_path, cache):
    caches = {"RADIXSPEC_CACHE": str(cache), "SGLANG_CACHE_DIR": str(tmp_path / "sglang-cache")}
    return os.environ | caches | {"BUNDLED_TREE_CORE": str(BUNDLED)}


def test_crate_is_built_once_and_its_fault_is_found(tmp_path, env, cache):
    crate = Path(shutil.copytree(CRATE, tmp_path / "crate"))
    options = ("replay", CASE, "--rust-crate", crate)
    first = report_of(*options, cwd=tmp_path, status=1, env=env)
    assert new_findings(first)[0]["core"] == "rust"
    assert first["rust_binary"].startswith(f"built from {crate}")
    assert sorted(path.name for path in crate.iterdir()) == ["Cargo.toml", "src"]

    built = {path: path.stat().st_mtime_ns for path in cache.glob("crate-*/*.so")}
    assert report_of(*options, cwd=tmp_path, status=1, env=env)["rust_binary"] == first["rust_binary"]
    assert {path: path.stat().st_mtime_ns for path in cache.glob("crate-*/*.so")} == built

    with (crate / "src" / "lib.rs").open("a") as source:
        source.write('compile_error!("a message of the compiler");\n')
    broken = radixspec(*options, cwd=tmp_path, env=env)
    assert (broken.returncode, "a message of the compiler" in broken.stderr) == (2, True)


def write_in_the_past(path, text):
    """As a restored file is, so that cargo takes it for unchanged."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    os.utime(path, (1e9, 1e9))


PROBE = """
#[path = "../linked/mod.rs"] mod linked;
#[pyfunction]
fn made_of() -> String {
    let flags = option_env!("PROBED");
    format!("{} {} {} {flags:?}", helper::WORD, linked::WORD, include_str!("../../../far away.txt"))
}
"""


@pytest.mark.parametrize("locked", [False, True])
@pytest.mark.slow
def test_no_edit_leaves_a_stale_binary(locked, tmp_path, env):
    """The crate refuses to load and says what it was made of, so that each build costs one short command."""
    tree = tmp_path / "tree"
    crate = Path(shutil.copytree(CRATE, tree / "rust" / "crate"))
    manifest = crate / "Cargo.toml"
    manifest.write_text(manifest.read_text().replace("[dependencies]", '[dependencies]\nhelper.path = "../helper"'))
    source = crate / "src" / "lib.rs"
    refusal = "if true { return Err(pyo3::exceptions::PyImportError::new_err(made_of())); }\n    let py = module.py();"
    source.write_text(source.read_text().replace("let py = module.py();", refusal) + PROBE)
    write_in_the_past(tree / "rust/helper/Cargo.toml", '[package]\nname = "helper"\nversion = "0.1.0"\n')
    words = {
        "rust/helper/src/lib.rs": 'pub const WORD: &str = "{}";',
        "elsewhere/mod.rs": 'pub const WORD: &str = "{}";',
        "far away.txt": "{}",
    }
    for file, text in words.items():
        write_in_the_past(tree / file, text.format("old"))
    (crate / "linked").symlink_to(tree / "elsewhere")
    if locked:
        subprocess.run(["cargo", "generate-lockfile", "--quiet"], cwd=crate, check=True)

    def made_of(**variables):
        before = sorted(tree.rglob("*"))
        done = radixspec("replay", CASE, "--rust-crate", crate, cwd=tmp_path, env=env | variables)
        assert sorted(tree.rglob("*")) == before
        return done.stderr

    assert "old old old None" in made_of()
    for number, (file, text) in enumerate(words.items()):
        if locked == (number == 1):
            write_in_the_past(tree / file, text.format(f"new{number}"))
            assert f"new{number}" in made_of()
    if locked:
        assert 'Some("set")' in made_of(PROBED="set")
        write_in_the_past(tree / ".cargo/config.toml", '[env]\nPROBED = "configured"\n')
        assert 'Some("configured")' in made_of()
    else:
        # Another toolchain is another compiler that gives another version. This one compiles nothing.
        compiler = tmp_path / "bin" / "rustc"
        real = shutil.which("rustc")
        write_in_the_past(
            compiler,
            f"""#!/bin/sh
case "$*" in
  -vV) {real} -vV | sed 's/^commit-hash: ./commit-hash: x/' ;;
  *--print*) exec {real} "$@" ;;
  *) echo the new compiler ran >&2; exit 1 ;;
esac
""",
        )
        compiler.chmod(0o755)
        assert "the new compiler ran" in made_of(PATH=f"{compiler.parent}:{env['PATH']}")


@pytest.mark.slow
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
