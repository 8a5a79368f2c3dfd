"""The statements of the cache code that a change touched."""

import ast
import difflib
import subprocess
from collections.abc import Collection
from pathlib import Path

from radixspec.differential.errors import CannotCheck
from radixspec.differential.runner import tracing
from radixspec.differential.runner.sources import Source

_CACHE_CODE = ("srt/mem_cache/**/*.py", "srt/managers/cache_controller.py", *tracing.SCHEDULER_FILES)
_WHERE = "import importlib.util as u; print(u.find_spec('sglang').submodule_search_locations[0])"
Lines = dict[str, list[int]]  # by file, the first line of each statement


def package_of(source: Source) -> Path:
    if source.folder:
        return source.folder / "sglang"
    found = subprocess.run([source.python, "-P", "-c", _WHERE], capture_output=True, text=True)
    if found.returncode:
        raise CannotCheck(f"sglang is not installed for {source.python}. Name one with --sglang.")
    return Path(found.stdout.strip())


def changed_statements(base: Source, head: Source) -> Lines:
    old_package, package = package_of(base), package_of(head)
    changed = {}
    for path in sorted(path for pattern in _CACHE_CODE for path in package.glob(pattern)):
        file = str(path.relative_to(package))
        old = (old_package / file).read_bytes() if (old_package / file).exists() else b""
        if old != (new := path.read_bytes()) and (lines := _touched(path, old, new)):
            changed[file] = lines
    return changed


def _touched(path: Path, old: bytes, new: bytes) -> list[int]:
    edits = difflib.SequenceMatcher(None, old.splitlines(), new.splitlines(), autojunk=False).get_opcodes()
    lines = {line + 1 for kind, _, _, start, end in edits if kind != "equal" for line in range(start, end)}
    try:
        statements = tracing.statements(ast.parse(new))
    except SyntaxError as error:
        raise CannotCheck(f"{path}:{error.lineno} is not valid Python: {error.msg}. Mend it.") from None
    return sorted({each.lineno for each in statements if lines.intersection(tracing.own_lines(each))})


def unexecuted(changed: Lines, points: Collection[int]) -> Lines:
    missed = {file: [n for n in lines if tracing.point(file, n) not in points] for file, lines in changed.items()}
    return {file: lines for file, lines in missed.items() if lines}
