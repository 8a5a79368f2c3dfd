"""Scratch copies of SGLang with faults planted in them, and the command line run as a user would."""

import ast
import importlib.util
import json
import re
import subprocess
import sys
import time
from functools import reduce
from pathlib import Path
from textwrap import indent
from typing import NamedTuple

import radixspec as radixspec_package

INSTALLED = Path(importlib.util.find_spec("sglang").submodule_search_locations[0])

QUICK = ("--cores", "python", "--tiers", "device", "--drivers", "directed", "--jobs", "1")
# `check` and `accept` run after these lines, which leave out what most tests are not about. See conftest.py.
WITHOUT_PROOFS = "from radixspec.campaigns.proofs import Proofs; Proofs.settle = lambda *_: None"
WITH_A_SMALL_GATE = f"{WITHOUT_PROOFS}\nfrom radixspec.differential.generate import gate; gate.GENERATED = 192"
PRELUDE = WITHOUT_PROOFS


class Edit(NamedTuple):
    """In `function` of `file` (below sglang/srt), every `old` becomes `new`. With no `old`, `new` runs first."""

    file: str
    function: str
    old: str
    new: str


class Change(NamedTuple):
    """A pull request. Each step is an Edit, or a function of the copy."""

    modelled_on: int | None  # the number of a thread in sgl-project/sglang
    steps: tuple

    def apply(self, copy):
        for step in self.steps:
            edit_in(copy, step) if isinstance(step, Edit) else step(copy)


def change(modelled_on, *steps):
    return Change(modelled_on, steps)


def writable(copy, file, below="srt"):
    """The copy is links to the installed files, except along the way to those that are changed."""
    path = copy / "sglang" / below / file
    for step in [*reversed(path.relative_to(copy).parents[:-1]), path.relative_to(copy)]:
        link = copy / step
        if link.is_symlink():
            original = link.resolve()
            link.unlink()
            if original.is_dir():
                link.mkdir()
                for entry in original.iterdir():
                    (link / entry.name).symlink_to(entry)
            else:
                link.write_bytes(original.read_bytes())
    return path


def rewrite_kernel(copy, file, old, new):
    """The first `old` of a file below sglang/kernels."""
    path = writable(copy, file, "kernels")
    source = path.read_text()
    assert old in source, f"{file} has no {old!r}"
    path.write_text(source.replace(old, new, 1))


def scratch_sglang(folder, *edits):
    """Returns a folder for --sglang."""
    copy = folder / "scratch"
    copy.mkdir(parents=True)
    (copy / "sglang").symlink_to(INSTALLED)
    for edit in edits:
        edit_in(copy, edit)
    return copy


def edit_in(copy, edit):
    path = writable(copy, edit.file)
    path.write_text(_edited(path.read_text(), edit))


def switched_sglang(folder, changes):
    """One copy with every change in it, so that SGLang is imported once. The file `switch` names the one that is on."""
    copy, switch = scratch_sglang(folder), folder / "switch"
    switch.write_text("")
    for name, edits in changes.items():
        for file, function in dict.fromkeys(edit[:2] for edit in edits):
            own = (edit for edit in edits if edit[:2] == (file, function))
            _, changed, _, _ = _parts(reduce(_edited, own, (INSTALLED / "srt" / file).read_text()), function)
            before, body, after, margin = _parts((path := writable(copy, file)).read_text(), function)
            condition = f"{margin}if open({str(switch)!r}).read() == {name!r}:\n"
            path.write_text(f"{before}{condition}{indent(changed, ' ')}{margin}else:\n{indent(body, ' ')}{after}")
    return copy, switch


def _parts(source, function):
    """What comes before the function's body, the body, what comes after it, and its margin."""
    scope = ast.parse(source)
    for name in function.split("."):
        scope = next(node for node in ast.walk(scope) if getattr(node, "name", None) == name and hasattr(node, "body"))
    lines, start, end = source.splitlines(keepends=True), scope.body[0].lineno - 1, scope.end_lineno
    return "".join(lines[:start]), "".join(lines[start:end]), "".join(lines[end:]), " " * scope.body[0].col_offset


def _edited(source, edit):
    before, body, after, margin = _parts(source, edit.function)
    assert edit.old in body, f"{edit.function} has no {edit.old!r}"
    return before + (body.replace(edit.old, edit.new) if edit.old else indent(edit.new + "\n", margin) + body) + after


def git(folder, *arguments):
    command = ["git", "-C", folder, "-c", "user.name=test", "-c", "user.email=test@example.com", *arguments]
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout.strip()


def commit_all(folder):
    git(folder, "init", "-q")
    git(folder, "add", "--all")
    git(folder, "commit", "--allow-empty", "-qm", "Change")
    return git(folder, "rev-parse", "HEAD")


def wait_until(condition):
    deadline = time.monotonic() + 200
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


def installed_cases():
    return Path(radixspec_package.__file__).parent / "differential" / "cases"


def radixspec(*arguments, cwd, **options):
    launcher = ["-m", "radixspec"]
    if PRELUDE and arguments[:1] in (("check",), ("accept",)):
        launcher = ["-c", f"{PRELUDE}\nimport runpy; runpy.run_module('radixspec', run_name='__main__')"]
    command = [sys.executable, *launcher, *map(str, arguments)]
    return subprocess.run(command, cwd=cwd, capture_output=True, text=True, check=False, **options)


def report_of(*arguments, cwd, status, **options):
    """The --json report of a command that must end with `status`."""
    done = radixspec(*arguments, "--json", cwd=cwd, **options)
    assert done.returncode == status, done.stderr + "\n".join(re.findall(r'"story": (".*")', done.stdout))
    return json.loads(done.stdout)


def new_findings(report):
    return [finding for finding in report["findings"] if not finding["known"]]
