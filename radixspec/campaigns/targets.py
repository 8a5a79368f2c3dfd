"""From a command's options to a running target, and a campaign on it."""

from __future__ import annotations

import sys
import sysconfig
import time
from argparse import Namespace
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

from radixspec.differential.errors import CannotCheck
from radixspec.differential.formats import repository
from radixspec.differential.formats.known import load_known
from radixspec.differential.runner.messages import Crate, Setup
from radixspec.differential.runner.sources import Source, locate
from radixspec.differential.runner.target import Target, started
from radixspec.reports.report import Report

from .baseline import Baseline
from .campaign import Campaign

PROGRESS_SECONDS = 5


def head_of(options: Namespace) -> Source:
    return locate(options.sglang, options.python)


def base_of(options: Namespace, head: Source) -> Source:
    return locate(options.base, options.python, beside=head)


def kept(source: Source, name: Path) -> Path | None:
    """A file or folder in the source's own .radixspec/, so that base and head each go by theirs."""
    return source.repository / name if source.repository and (source.repository / name).exists() else None


def start(
    options: Namespace, source: Source, traced: tuple[str, ...] = (), is_base: bool = False
) -> AbstractContextManager[Target]:
    known = load_known(*options.known, accepted=kept(source, repository.ACCEPTED))
    folder, override = (str(path) if path else None for path in (source.folder, kept(source, repository.OVERRIDE)))
    crate = None if is_base else _crate(options)
    scope = options.cores, options.device, options.tiers, options.jobs
    return started(Setup(folder, *scope, known, str(source.python), override, crate, traced))


def _crate(options: Namespace) -> Crate | None:
    if not options.rust_crate:
        return None
    if "rust" not in options.cores:
        raise CannotCheck("--rust-crate gives the Rust core, which --cores leaves out. Drop one of the two.")
    if not (options.rust_crate / "Cargo.toml").is_file():
        raise CannotCheck(f"{options.rust_crate} has no Cargo.toml. Give --rust-crate the folder of a crate.")
    return Crate(str(options.rust_crate.resolve()), str(Path(sysconfig.get_path("scripts"), "maturin")))


def describe_run(report: Report, target: Target) -> None:
    report.cores, report.tiers, report.device = target.setup.cores, target.setup.tiers, target.setup.device
    report.about = target.about


@contextmanager
def campaign_on(target: Target, report: Report, out: Path, base: Baseline | None = None) -> Iterator[Campaign]:
    if out.exists() and not out.is_dir():
        raise CannotCheck(f"{out} is not a folder. Choose another with --out.")
    begun = shown = time.monotonic()

    def announce() -> None:
        nonlocal shown
        if time.monotonic() - shown >= PROGRESS_SECONDS:
            shown = time.monotonic()
            counts = f"{report.cases:,} cases, {report.steps:,} steps, {report.failures} new findings"
            print(f"{shown - begun:4.0f} s  {counts}", file=sys.stderr)

    describe_run(report, target)
    yield Campaign(target, report, out, announce, base)
    if not (report.steps or report.obligations or report.findings or report.errors):
        lacking = f"This SGLang lacks {min(report.skipped)}." if report.skipped else "Give it a case or more time."
        raise CannotCheck(f"no step was checked, so there is no verdict. {lacking}")
