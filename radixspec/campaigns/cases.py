"""The cases that users keep in files."""

from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from radixspec.differential.errors import CannotCheck
from radixspec.differential.formats import repository
from radixspec.differential.formats.case import Case, load_case, require_runnable
from radixspec.differential.formats.files import files_under
from radixspec.differential.formats.known import BUNDLED_CASES
from radixspec.differential.generate.gate import in_scope
from radixspec.differential.runner.sources import Source
from radixspec.options import Options
from radixspec.reports.report import Report

from .targets import kept

Given = TypeVar("Given", bound=Options)


def one_case(options: Given, path: Path) -> tuple[Case, Given]:
    """The case, and options that ask for no more tiers than it needs."""
    case = load_case(path)
    require_runnable(case, path, len(options.cores))
    tier = "host" if case.config.hashes_pages and not case.config.storage else case.config.tier
    return case, replace(options, tiers=(tier,), drivers=(case.driver,))


def saved_cases(options: Options, head: Source, report: Report) -> list[Case]:
    """The bundled ones and the user's, of every tier. The report counts those of the user's that will not be run."""
    cases = [load_case(path) for path in files_under(BUNDLED_CASES) if options.device == "cpu"]
    passed_over: Counter[str] = Counter()
    for folder in filter(None, [kept(head, repository.CASES), *options.cases]):
        if not folder.is_dir():
            raise CannotCheck(f"{folder} is not a folder. Give --cases a folder of case files.")
        files = list(files_under(folder))
        paths = [path for path in files if path.suffix.lower() == ".json"]
        if not paths and folder in options.cases:
            raise CannotCheck(f"{folder} holds no case. Give --cases a folder with .json files.")
        passed_over["files among the saved cases that are not .json"] += len(files) - len(paths)
        for path in paths:
            cases.append(load_case(path))
            if in_scope(cases[-1], options.tiers, options.drivers):
                require_runnable(cases[-1], path, len(options.cores))
            else:
                passed_over[
                    f"saved cases outside --{'drivers' if in_scope(cases[-1], options.tiers) else 'tiers'}"
                ] += 1
    report.passed_over = dict(+passed_over)
    return cases
