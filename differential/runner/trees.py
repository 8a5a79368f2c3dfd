"""Which SGLang was imported, in words and as a digest of its files."""

import hashlib
import shutil
import subprocess
from functools import cache
from importlib.metadata import distributions
from pathlib import Path

from msgspec import Struct

import radixspec
from radixspec.differential.formats.files import files_under


class Tree(Struct, frozen=True):
    version: str  # a release's number, a commit, or "unversioned"
    folder: str  # of the package
    commit: str | None = None
    modified: bool = False

    def __str__(self) -> str:
        return f"sglang {self.version} in {self.folder}"


def git(folder: Path, *arguments: str) -> str:
    """Its answer, or nothing if there is no repository or no git."""
    if not shutil.which("git"):
        return ""
    command = ["git", "--no-optional-locks", "-C", str(folder), *arguments]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    return "" if done.returncode else done.stdout.strip()


def describe(package: Path, exported_commit: str | None) -> Tree:
    """SGLang's own `__version__` is no help: in a checkout it is that of whichever SGLang is installed."""
    holder, commit, modified = package.parent, exported_commit, False
    # An environment may lie inside some repository, which does not track it.
    if not commit and git(holder, "ls-files", "--", package.name):
        commit = git(holder, "rev-parse", "HEAD") or None
        changes = ("status", "--porcelain", "--untracked-files=all", "--", package.name, ":/rust", ":!*.pyc")
        modified = bool(git(holder, *changes))
    if commit:
        return Tree(f"{commit[:10]} (modified)" if modified else commit[:10], str(package), commit, modified)
    versions = (release.version for release in distributions(name="sglang", path=[str(holder)]))
    return Tree(next(versions, "unversioned"), str(package))


def content_digest(folder: Path) -> str:
    digest = hashlib.sha256()
    for path in filter(Path.is_file, files_under(folder) if folder.is_dir() else ()):
        digest.update(bytes(path.relative_to(folder)) + b"\0" + hashlib.sha256(path.read_bytes()).digest())
    return digest.hexdigest()[:16]


@cache
def own_digest() -> str:
    return content_digest(Path(radixspec.__file__).parent)
