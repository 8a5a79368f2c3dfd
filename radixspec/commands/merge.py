"""merge: the reports of a run's shards as one."""

from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

from msgspec.structs import replace

from radixspec.campaigns.campaign import require_enough
from radixspec.differential.errors import CannotCheck
from radixspec.differential.formats.files import files_under, read_versioned
from radixspec.differential.runner.trees import content_digest
from radixspec.options import MergeOptions
from radixspec.reports.report import FORMAT, SHARD_REPORT, Finding, Report
from radixspec.reports.story import plural
from radixspec.reports.text import stale_notes

_SHARED = (
    "command",
    "trees",
    "torch",
    "rust_binary",
    "environment",
    "cores",
    "tiers",
    "drivers",
    "device",
    "seed",
    "run",
)


def merge(options: MergeOptions, report: Report) -> None:
    merge_into(report, options.folders)


def merge_into(report: Report, folders: Iterable[Path]) -> None:
    shards = [shard for folder in folders for shard in _read(folder)]
    _require_one_run(shards)
    _require_current(shards)
    fullest = max(shards, key=lambda shard: len(shard.run))  # one that could not start knows little
    for name in _SHARED:
        setattr(report, name, getattr(fullest, name))
    for shard in shards:
        report.add(shard)
        report.obligations += shard.obligations
        report.stale_known_findings += shard.stale_known_findings
        report.passed_over |= shard.passed_over
        report.notes += [note for note in shard.notes if note not in stale_notes(shard)]
        report.interrupted |= shard.interrupted
        for error in shard.errors:
            report.add_error(f"shard {shard.shard}: {error}" if shard.interrupted else error)
    # What a missing shard would have found is not known.
    for number in sorted(set(range(1, fullest.shard.of + 1)) - {shard.shard.number for shard in shards}):
        report.add_error(f"shard {number}/{fullest.shard.of} is missing.")
    report.seconds = max(shard.seconds for shard in shards)
    report.findings = _each_once(finding for shard in shards for finding in shard.findings)
    shown = {finding.id for finding in report.findings}
    report.stale_known_findings = [name for name in report.stale_known_findings if name not in shown]
    report.unwatched_files, report.new_choices = shards[0].unwatched_files, shards[0].new_choices
    report.not_emulated = [reason for shard in shards for reason in shard.not_emulated]
    report.unexecuted_lines = _unexecuted_by_all(shards)
    report.notes.append(f"merged from {plural(len(shards), 'shard')}")
    require_enough(report)


def _read(folder: Path) -> list[Report]:
    paths = [path for path in files_under(folder) if path.name == SHARD_REPORT]
    if not paths:
        raise CannotCheck(f"{folder} holds no {SHARD_REPORT}. Give merge the --out folders of runs with --shard.")
    shards = [read_versioned(path, Report, "shard report of this radixspec", FORMAT) for path in paths]
    for path, shard in zip(paths, shards, strict=True):
        if not (shard.run or shard.errors):
            raise CannotCheck(f"{path} does not say which run it belongs to. Run that shard again.")
    return shards


def _require_one_run(shards: Sequence[Report]) -> None:
    runs = [shard.run for shard in shards if shard.run]
    differing = sorted({name for run in runs for name in run if any(other.get(name) != run[name] for other in runs)})
    if differing:
        raise CannotCheck(f"these shards are of different runs: their {' and '.join(differing)} differ.")
    for shard, times in Counter(shard.shard for shard in shards).items():
        if times > 1:
            raise CannotCheck(f"shard {shard} is given twice. Give each once.")


def _require_current(shards: Sequence[Report]) -> None:
    here = [shard for shard in shards if "head" in shard.trees and Path(shard.trees["head"].folder).is_dir()]
    for folder, digest in {item for shard in here for item in shard.digests.items()}:
        if Path(folder).parent.is_dir() and content_digest(Path(folder)) != digest:
            raise CannotCheck(f"these shards are stale: {folder} has changed since they ran. Run them again.")


def _each_once(findings: Iterable[Finding]) -> list[Finding]:
    smallest: dict[object, Finding] = {}
    for finding in sorted(findings, key=lambda finding: finding.ops):
        key = finding.id, finding.kind, finding.check, finding.field
        smallest.setdefault(key, replace(finding, cases=0)).cases += finding.cases
    return list(smallest.values())


def _unexecuted_by_all(shards: Sequence[Report]) -> dict[str, list[int]] | None:
    lists = [shard.unexecuted_lines for shard in shards if shard.unexecuted_lines is not None]
    if len(lists) < len(shards):
        return None
    common = {file: set(own).intersection(*(each.get(file, ()) for each in lists)) for file, own in lists[0].items()}
    return {file: sorted(lines) for file, lines in common.items() if lines}
