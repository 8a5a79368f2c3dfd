"""What a change touched in SGLang's package."""

import ast
import difflib
import filecmp
import re
import subprocess
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path

from radixspec.differential.errors import CannotCheck
from radixspec.differential.formats.files import files_under
from radixspec.differential.generate.deployments import named_in
from radixspec.differential.runner import tracing
from radixspec.differential.runner.messages import Place
from radixspec.differential.runner.sources import Source

MOST_FILES_WATCHED = 150  # past that, as between releases, only those of the cache and the scheduler
NEAR_LINES = 3
_NOT_CODE = (".md", ".pyc", ".so")  # the report names the Rust binary by itself
_CPP = (".cuh", ".cu", ".h")
_CPP_FUNCTION = re.compile(r"\b(?:void|auto|bool|uint\w+)\s+(\w+)\(")
_WHERE = "import importlib.util as u; print(u.find_spec('sglang').submodule_search_locations[0])"
Lines = dict[str, list[int]]  # by file, the first line of each statement


@dataclass
class Change:
    base: Path | None = None  # the package that it was made to
    statements: Lines = field(default_factory=dict)  # those in functions
    # By file, for each of these: its line, and then those of the statements before it in its function.
    approaches: dict[str, list[list[int]]] = field(default_factory=dict)
    outside: Lines = field(default_factory=dict)  # assignments that run at import
    unwatched: list[str] = field(default_factory=list)  # files, such as kernels
    deployments: set[str] = field(default_factory=set)  # that its files, its functions or the lines around it name
    kernels: dict[str, Place] = field(default_factory=dict)  # by file of C++: where its change begins

    @property
    def files(self) -> list[str]:
        return [*self.statements, *self.outside, *self.unwatched]


def package_of(source: Source) -> Path:
    if source.folder:
        return source.folder / "sglang"
    found = subprocess.run([source.python, "-P", "-c", _WHERE], capture_output=True, text=True)
    if found.returncode:
        raise CannotCheck(f"sglang is not installed for {source.python}. Name one with --sglang.")
    return Path(found.stdout.strip())


def change_between(old_package: Path, package: Path, *, only_if_small: bool = False) -> Change:
    change = Change(old_package)
    files = (str(it.relative_to(package)) for it in files_under(package) if it.is_file() and it.suffix not in _NOT_CODE)
    files_changed = [it for it in files if not _is_same(old_package / it, package / it)]
    if only_if_small and len(files_changed) > MOST_FILES_WATCHED:
        return change
    gone = {it.name: it for it in files_under(old_package) if not (package / it.relative_to(old_package)).exists()}
    for file in files_changed:
        if file.endswith(".py") and (len(files_changed) <= MOST_FILES_WATCHED or file.startswith(tracing.CACHE_CODE)):
            old = old_package / file if (old_package / file).is_file() else gone.get(Path(file).name)  # it has moved
            _add(change, file, package / file, old.read_bytes() if old else b"")
        else:
            change.unwatched.append(file)
        if file.endswith(_CPP) and len(files_changed) <= MOST_FILES_WATCHED and (old_package / file).is_file():
            _add_kernel(change, file, *((it / file).read_bytes().splitlines() for it in (old_package, package)))
    return change


def _is_same(old: Path, new: Path) -> bool:
    return old.is_file() and (old.samefile(new) or filecmp.cmp(old, new, shallow=False))


def _add(change: Change, file: str, path: Path, old: bytes) -> None:
    new = path.read_bytes()
    try:
        tree = ast.parse(new)
    except SyntaxError as error:
        raise CannotCheck(f"{path}:{error.lineno} is not valid Python: {error.msg}. Mend it.") from None
    lines, statements = _lines_touched(old.splitlines(), new.splitlines()), tracing.statements(tree)
    functions = [it for it in ast.walk(tree) if isinstance(it, ast.FunctionDef | ast.AsyncFunctionDef)]
    # A changed signature, as of a default, counts for the function's first statement.
    firsts = (tracing.statements(it)[:1] for it in functions if lines.intersection(tracing.own_lines(it)))
    touched = {it.lineno for it in statements if lines.intersection(tracing.own_lines(it))}
    touched |= {it.lineno for first in firsts for it in first}
    changed = (it.name for it in functions if lines.intersection(range(it.lineno, (it.end_lineno or 0) + 1)))
    near = [line for at in lines for line in new.splitlines()[max(at - 1 - NEAR_LINES, 0) : at + NEAR_LINES]]
    text = b"\n".join([*near, *set(old.splitlines()).difference(new.splitlines())]).decode(errors="replace")
    change.deployments |= named_in("\n".join([file, *changed, text])) if touched and file.startswith("srt/") else set()
    starts, own = sorted({it.lineno for it in statements}, reverse=True), sorted(touched)
    for line in own:
        top = max(it.lineno for it in functions if it.lineno <= line <= (it.end_lineno or 0))
        change.approaches.setdefault(file, []).append([it for it in starts if top <= it <= line])
    assignments = {it for it in ast.walk(tree) if isinstance(it, ast.Assign | ast.AnnAssign)}.difference(statements)
    outside = sorted(it.lineno for it in assignments if lines.intersection(tracing.own_lines(it)))
    change.statements |= {file: own} if own else {}
    change.outside |= {file: outside} if outside else {}


def _add_kernel(change: Change, file: str, old: list[bytes], new: list[bytes]) -> None:
    if line := min(_lines_touched(old, new), default=0):
        functions = _CPP_FUNCTION.findall(b"\n".join(new[:line]).decode(errors="replace"))
        change.kernels[file] = Place(file, line, functions[-1] if functions else "the file", True)


def _lines_touched(old: list[bytes], new: list[bytes]) -> set[int]:
    """Where code was only deleted, the lines on either side stand for it."""
    lines: set[int] = set()
    for kind, first, last, start, end in difflib.SequenceMatcher(None, old, new, autojunk=False).get_opcodes():
        if kind != "equal" and any(map(_is_code, old[first:last])) and not any(map(_is_code, new[start:end])):
            lines |= {start, end + 1}
        elif kind != "equal":
            lines.update(at + 1 for at in range(start, end) if _is_code(new[at]))
    return lines


def _is_code(line: bytes) -> bool:
    return bool(line.strip()) and not line.lstrip().startswith(b"#")


def unexecuted(changed: Lines, points: Collection[int]) -> Lines:
    missed = {file: [n for n in lines if tracing.point(file, n) not in points] for file, lines in changed.items()}
    return {file: lines for file, lines in missed.items() if lines}
