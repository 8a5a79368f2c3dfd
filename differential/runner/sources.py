"""From what --sglang or --base names to a folder to import from, and an interpreter to do it with."""

from __future__ import annotations

import hashlib
import re
import shutil
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from radixspec.differential.errors import CannotCheck
from radixspec.differential.formats.files import digest_of

from .environments import for_checkout, for_release, interpreter, run, uv
from .store import made_once
from .trees import git

RELEASES = ("0.5.19", "0.5.20", "0.5.21", "0.5.22", "0.5.23", "1.0.1")
_RELEASE_NUMBER = re.compile(r"\d+(\.\d+)+(\.?(a|b|rc|post|dev)\d+)*")


class Source(NamedTuple):
    folder: Path | None  # holds the package; None: the interpreter's own
    python: Path
    repository: Path | None  # where .radixspec/ is looked for
    commit: str | None = None  # that the folder was exported from


def locate(given: str | None, python: Path | None, beside: Source | None = None) -> Source:
    """A base may also be a git revision of the repository `beside` it."""
    if python and not shutil.which(python):
        raise CannotCheck(f"{python} is not a program. Give --python the interpreter of an environment.")
    own = installed(python).python
    if given is None:
        around = (folder for folder in (Path.cwd(), *Path.cwd().parents) if _holder_in(folder))
        return next((_checkout(folder, python and own) for folder in around), Source(None, own, Path.cwd()))
    path = Path(given).resolve()
    if path.is_dir():
        return _checkout(path, python and own)
    if path.suffix == ".whl" and path.is_file():
        return _fetched(f"wheel-{hashlib.sha256(path.read_bytes()).hexdigest()[:16]}", str(path), python and own)
    if _RELEASE_NUMBER.fullmatch(given):
        return _fetched(f"sglang-{given}", f"sglang=={given}", python and own)
    if beside and beside.repository and (commit := _commit(beside.repository, given)):
        inner = digest_of(git(beside.repository, "rev-parse", "--show-prefix"))[:4]  # only this folder is exported
        exported = made_once(f"commit-{commit}-{inner}", _exporter(beside.repository, commit))
        return _checkout(exported, python and own)._replace(commit=commit)
    raise CannotCheck(f"{given} holds no sglang package. Give a checkout, a folder, a wheel or a release number.")


def installed(python: Path | None = None) -> Source:
    """The interpreter's own SGLang, wherever the command was typed."""
    return Source(None, Path(shutil.which(python or sys.executable) or "").absolute(), None)


def _holder_in(path: Path) -> Path | None:
    return next((folder for folder in (path, path / "python") if (folder / "sglang" / "srt").is_dir()), None)


def _checkout(path: Path, python: Path | None) -> Source:
    folder = _holder_in(path.parent if path.name == "sglang" and (path / "srt").is_dir() else path)
    if folder is None:
        raise CannotCheck(f"{path} holds no sglang package. Give a checkout, or a folder that holds sglang/.")
    if not (folder / "sglang" / "__init__.py").is_file():
        raise CannotCheck(f"{folder} lacks sglang/__init__.py, so Python would import another SGLang. Restore it.")
    return Source(folder, python or for_checkout(folder), folder.parent if folder.name == "python" else folder)


def _commit(repository: Path, revision: str) -> str:
    return git(repository, "rev-parse", "--verify", "--end-of-options", f"{revision}^{{commit}}")


def _exporter(repository: Path, commit: str) -> Callable[[Path], None]:
    def export(folder: Path) -> None:
        archive = folder / "source.tar"
        run(f"export commit {commit[:12]}", "git", "-C", repository, "archive", "--output", archive, commit)
        run(f"unpack commit {commit[:12]}", "tar", "-xf", archive, "-C", folder)
        archive.unlink()

    return export


def _fetched(name: str, requirement: str, python: Path | None) -> Source:
    def install(folder: Path) -> None:
        options = ["--no-deps", "--only-binary=:all:", "--compile-bytecode", "--python", str(python or interpreter())]
        uv(f"fetch {requirement}", "pip", "install", *options, "--target", folder, requirement)
        if not (folder / "sglang" / "srt").is_dir():
            raise CannotCheck(f"{requirement} holds no sglang package. Give a wheel of SGLang.")

    built_for = hashlib.sha256(bytes((python or Path(sys.executable)).resolve())).hexdigest()[:8]
    folder = made_once(f"{name}-{built_for}", install)
    return Source(folder, python or for_release(folder), None)
