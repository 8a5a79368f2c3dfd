"""export: a case as a unit test that needs only SGLang."""

from __future__ import annotations

import os
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from radixspec.campaigns.cases import one_case
from radixspec.campaigns.targets import base_of, describe_run, head_of, start
from radixspec.differential.compare.outcome import FATAL_CHECKS, Failure
from radixspec.differential.errors import CannotCheck
from radixspec.differential.formats.case import Case, spacing_for
from radixspec.differential.formats.files import write_whole
from radixspec.differential.runner.messages import Run, Shrink
from radixspec.differential.runner.sources import RELEASES, Source, installed, locate
from radixspec.differential.runner.target import Target
from radixspec.options import CaseOptions
from radixspec.reports.report import Report
from radixspec.reports.reproducer import HELPER, Files, files_of_helper, files_of_test


class Tried(NamedTuple):
    passed: bool
    output: str

    @property
    def shows_the_fault(self) -> bool:
        """And not an error. Upstream's test class wraps both in an exception of its own."""
        return not self.passed and "AssertionError: Lists differ" in self.output


def export(options: CaseOptions, report: Report) -> None:
    (case, options), head = one_case(options, options.case), head_of(options)
    base = base_of(options, head) if options.base else None
    with start(options, head) as target:
        describe_run(report, target)
        if "spec" not in target.about.kinds:
            raise CannotCheck(
                f"tests are written for the interface of SGLang {RELEASES[-1]}. Use that, or a later one."
            )
        tree, test = target.about.tree, files_of_test(*_smallest(target, case))
    if not base and head.folder and find_spec("sglang"):
        base = installed()
    elif not base and (head.folder or tree.version != RELEASES[-1]):
        base = locate(RELEASES[-1], None)
    files, name = test | files_of_helper(), next(iter(test))
    with tempfile.TemporaryDirectory(prefix="radixspec-") as scratch, ThreadPoolExecutor(options.jobs) as threads:
        _write(files, Path(scratch))
        on_head, *on_base = threads.map(partial(_try, Path(scratch, name)), [head, base] if base else [head])
    if not on_head.shows_the_fault:
        advice = "It runs without .radixspec/adapter.py and --rust-crate. Share the case file instead"
        raise CannotCheck(f"the test does not show the fault on {tree.folder}. {advice}.\n{on_head.output[-1500:]}")
    for tried in on_base:
        if not (tried.passed or tried.shows_the_fault):
            advice = f"Give --base an SGLang with the interface of {RELEASES[-1]}"
            raise CannotCheck(f"the test cannot run on the base. {advice}.\n{tried.output[-1500:]}")
    _write(files, options.out)
    passes = any(tried.passed for tried in on_base)
    remark = "passes on the base" if passes else "has not passed yet, since the base has the fault too"
    report.extra |= {"test": str(options.out / name), "helper": str(options.out / HELPER), "passes_on_base": passes}
    scripts = [str(options.out / path) for path in test if path.stem.endswith("_over_http")]
    report.extra |= {"script": scripts[0]} if scripts else {}
    report.notes += [f"{script} plays the same requests on a real server" for script in scripts]
    report.sections.append(
        f"wrote {options.out / name}, and beside it {HELPER}/, which all exported tests share\n"
        f"It fails on {tree.folder}, and {remark}."
    )


def _smallest(target: Target, case: Case) -> tuple[Case, Failure]:
    outcome = target.outcome(Run(case, spacing=spacing_for(case)))
    if (failure := outcome.main()) is None:
        raise CannotCheck(
            "the case passes on this SGLang, so no test of it would fail. Give --sglang one with the fault."
        )
    cores, fatal = tuple(failure.core.split(" and ")), failure.violation.check in FATAL_CHECKS
    return target.shrink(Shrink(case, failure.signature, cores, fatal)), failure


def _write(files: Files, folder: Path) -> None:
    for path, text in files.items():
        write_whole(folder / path, text)


def _try(test: Path, source: Source) -> Tried:
    path = os.pathsep.join(filter(None, [str(source.folder or ""), os.environ.get("PYTHONPATH")]))
    done = subprocess.run(
        [source.python, "-P", "-B", test],
        env=os.environ | {"PYTHONPATH": path, "PYTHONDONTWRITEBYTECODE": "1", "SGLANG_TEST_MAX_RETRY": "0"},
        stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace",
    )  # fmt: skip
    return Tried(done.returncode == 0, done.stderr)
