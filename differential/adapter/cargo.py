"""Builds a crate into a Python extension, and again whenever anything that went into it has changed."""

from __future__ import annotations

import hashlib
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
import tomllib
import zipfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import msgspec
from filelock import FileLock

from radixspec.differential.errors import CannotCheck
from radixspec.differential.formats.files import write_whole
from radixspec.differential.runner.store import cache_folder

_FLAGS = re.compile(r"(CARGO|RUST|PYO3|MATURIN|LIBTORCH).*|CC|CXX|AR|(C|CXX|CPP|LD)FLAGS")
_CONFIGURATION = (".cargo/config", ".cargo/config.toml", "rust-toolchain", "rust-toolchain.toml", "Cargo.toml")
# How rustc and build scripts say that they read an environment variable.
_VARIABLE_READ = re.compile(r"^(?:# env-dep:|cargo::?rerun-if-env-changed=)([^=\n]+)", re.MULTILINE)


@dataclass(frozen=True)
class _Tools:
    folder: Path
    environment: dict[str, str]

    def run(self, *command: str) -> str:
        done = subprocess.run(
            command, cwd=self.folder, env=self.environment, capture_output=True, text=True, errors="replace"
        )
        if done.returncode:
            message = done.stderr.strip()[-3000:]
            raise CannotCheck(f"the crate does not build. Mend it, or use --cores python.\n{message}")
        return done.stdout

    def cargo(self, *arguments: str) -> str:
        return self.run(self.environment.get("CARGO", "cargo"), *arguments)


class Settings(msgspec.Struct, rename="kebab"):
    """[package.metadata.sglang]. Upstream's crate has PyO3 only behind a feature."""

    features: list[str] = []
    torch_compat_header: str = "torch_compat.h"


def settings_of(crate: Path) -> Settings:
    try:
        manifest = tomllib.loads((crate / "Cargo.toml").read_text(encoding="utf-8-sig"))
        return msgspec.convert(manifest.get("package", {}).get("metadata", {}).get("sglang", {}), Settings)
    except (OSError, ValueError) as error:
        raise CannotCheck(f"cannot read {crate / 'Cargo.toml'}: {error}. Mend it, or use --cores python.") from None


def library_of(crate: Path, maturin: str, environment: dict[str, str], linked_to: str) -> Path:
    """`linked_to` names what else the library depends on."""
    shared = cache_folder() / "cargo"
    try:
        shared.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{shared}.lock"), tempfile.TemporaryDirectory() as scratch:
            tools = _Tools(crate, environment | {"CARGO_TARGET_DIR": str(shared)})
            return _library(tools, maturin, linked_to, Path(scratch))
    except OSError as error:
        raise CannotCheck(f"the crate cannot be built: {error}. Mend that, or use --cores python.") from None


def _library(tools: _Tools, maturin: str, linked_to: str, scratch: Path) -> Path:
    began, crate, mirror = time.time(), tools.folder, scratch / "mirror"
    workspace = Path(tools.cargo("locate-project", "--workspace", "--message-format=plain").strip()).parent
    locked = ["--locked"] if (workspace / "Cargo.lock").is_file() else []
    if not locked:  # cargo is going to write one
        _link_around(mirror, {crate, *crate.parents, workspace, *workspace.parents})
        tools = replace(tools, folder=mirror / crate.relative_to("/"))

    def real(path: str) -> Path:
        return Path(path.removeprefix(str(mirror)))

    compiler = tools.run(tools.environment.get("RUSTC", "rustc"), "-vV")
    host = compiler.partition("host: ")[2].split()[0]
    metadata = tools.cargo("metadata", "--format-version=1", "--all-features", f"--filter-platform={host}", *locked)
    packages = json.loads(metadata)["packages"]
    local = [package for package in packages if package["source"] is None]
    home = Path(tools.environment.get("CARGO_HOME") or Path.home() / ".cargo")
    sources = [real(package["manifest_path"]).parent for package in local]
    sources += [folder / name for folder in (workspace, crate, *crate.parents) for name in _CONFIGURATION]
    sources += [workspace / "Cargo.lock", home / "config", home / "config.toml"]
    sources += map(Path, filter(None, [shutil.which("cc"), shutil.which("c++")]))
    versions = [compiler, tools.cargo("-vV"), tools.run(maturin, "--version"), sys.version, linked_to, str(crate)]
    versions += sorted(package["id"] for package in packages if package["source"])
    flags = filter(_FLAGS.fullmatch, tools.environment)
    folder = cache_folder() / f"crate-{_digest(sources, flags, tools.environment, versions)}"

    # What else a build reads is known only afterwards, so each library lies beside a list of that.
    for record in folder.glob("*.json"):
        read = json.loads(record.read_bytes())
        if record.stem == _digest(map(Path, read["files"]), read["variables"], tools.environment):
            return record.with_suffix(".so")

    shared = Path(tools.environment["CARGO_TARGET_DIR"])
    # Cargo goes by modification times, which a restored file, a link or another crate of the same name defeats.
    tools.cargo("clean", "--release", *locked, *(f"--package={name}" for name in {each["name"] for each in local}))
    for stale in _in_release(shared, "*.d"):
        stale.unlink()
    # Repairing the wheel would copy libtorch into it.
    options = ["--release", "--quiet", "--auditwheel=skip", "--bindings=pyo3", "-i", sys.executable, "-o", str(scratch)]
    tools.run(maturin, "build", *options, *locked, *(f"--features={it}" for it in settings_of(crate).features))
    files = sorted({real(name) for name in _files_read(shared) if not Path(name).is_relative_to(shared)})
    if changed := [path for path in _files([*sources, *files]) if path.exists() and path.stat().st_ctime > began]:
        raise CannotCheck(f"{changed[0]} changed while the crate was built. Run again.")
    reports = [*_in_release(shared, "deps/*.d"), *_in_release(shared, "build/*/output")]
    variables = sorted({name for path in reports for name in _VARIABLE_READ.findall(path.read_text(errors="replace"))})
    library = folder / f"{_digest(files, variables, tools.environment)}.so"
    folder.mkdir(exist_ok=True)
    with zipfile.ZipFile(next(scratch.glob("*.whl"))) as wheel:
        library.write_bytes(wheel.read(next(name for name in wheel.namelist() if name.endswith(".so"))))
    write_whole(library.with_suffix(".json"), json.dumps({"files": list(map(str, files)), "variables": variables}))
    return library


def _link_around(mirror: Path, folders: set[Path]) -> None:
    """The file system as links, but for `folders`. Relative paths lead where they did, and new files stay here."""
    for folder in sorted(folders):
        copy = mirror / folder.relative_to("/")
        copy.mkdir()
        for entry in set(folder.iterdir()) - folders:
            (copy / entry.name).symlink_to(entry)


def _in_release(shared: Path, pattern: str) -> list[Path]:
    return [*shared.glob(f"release/{pattern}"), *shared.glob(f"*/release/{pattern}")]


def _files_read(shared: Path) -> list[str]:
    """From cargo's dep-info, which is a make rule."""
    rules = [os.fsdecode(path.read_bytes()).partition(": ")[2] for path in _in_release(shared, "*.d")]
    if not rules:
        raise CannotCheck("cargo did not say which files it read. Build the crate in its release profile.")
    return [name.replace("\\ ", " ") for rule in rules for name in re.findall(r"(?:\\ |\S)+", rule)]


def _files(paths: Iterable[Path], above: tuple[Path, ...] = ()) -> Iterator[Path]:
    """Through links, and without repositories and build folders."""
    for path in paths:
        if not path.is_dir():
            yield path
        elif path.name != ".git" and not (path / "CACHEDIR.TAG").exists() and path.resolve() not in above:
            yield from _files(sorted(path.iterdir()), (*above, path.resolve()))


def _digest(paths: Iterable[Path], variables: Iterable[str], environment: dict[str, str], more: object = None) -> str:
    contents = [(str(path), hashlib.sha256(path.read_bytes()).hexdigest()) for path in _files(paths) if path.is_file()]
    values = [(name, environment.get(name)) for name in sorted(variables)]
    return hashlib.sha256(ascii([sorted(contents), values, more]).encode()).hexdigest()[:16]
