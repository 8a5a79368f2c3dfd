"""A report in words."""

import textwrap
from collections.abc import Iterator
from itertools import groupby

from .report import Report
from .story import INDENT, clipped, plural, printable
from .work import ALL

_WIDTH = 120
_MOST_FILES_NAMED = 3
_NOT_GATES = ("export", "bisect", "capacity")  # they have no verdict to give, unless something is wrong


def render(report: Report, verbose: bool = False) -> str:
    shown = report.findings if report.command == "replay" else report.new
    blocks = [*(finding.story for finding in shown), *report.sections]
    if verbose:
        blocks += ["\n".join(known_lines(report)), *unexecuted_section(report), _reached(report)]
    if report.trees:
        blocks.append("\n".join([summary(report), *(f"{INDENT}note: {printable(note)}" for note in notes(report))]))
    return "\n\n".join(filter(None, blocks))


def summary(report: Report) -> str:
    """The verdict, what it is about, and what it leaves out."""
    work = [f"{plural(report.steps, 'step')} in {plural(report.cases, 'case')}"] if report.cases else []
    if report.obligations:
        work.append(plural(len(report.obligations), "proof obligation"))
    found = plural(report.failures, "new finding") if report.failures else ""
    word = "DONE" if report.command in _NOT_GATES and report.verdict == "pass" else report.verdict.upper()
    headline = f"{word:5} " + ", ".join(filter(None, [found, " and ".join(work), f"{report.seconds:.0f} s"]))
    return f"\n{INDENT}".join(map(printable, [headline, *_scope(report), *_left_out(report)]))


def _scope(report: Report) -> Iterator[str]:
    for side, tree in report.trees.items():
        yield f"base: {tree}" if side == "base" else str(tree)
    cores = [f"rust ({report.rust_binary})" if core == "rust" and report.rust_binary else core for core in report.cores]
    scope = [f"cores {' and '.join(cores)}", f"tiers {'+'.join(report.tiers)}"]
    scope += [f"drivers {'+'.join(report.drivers)}"] * bool(report.drivers and report.cases)
    scope.append("emulated GPU" if report.device == "emulated" else report.device)
    scope += [f"{plural(report.emulated, 'case')} on an emulated GPU"] * bool(report.emulated)
    if report.seed is not None:
        scope.append(f"seed {report.seed}")
    if report.shard.of > 1:
        scope.append(f"shard {report.shard}")
    yield ", ".join(scope)
    if report.environment:
        yield f"inherited: {', '.join(report.environment)}"
    if (known := len(report.findings) - len(report.new)) and report.command != "replay":
        yield f"{plural(known, 'known finding')} (--verbose lists them)"


def _left_out(report: Report) -> Iterator[str]:
    missed = [f"{plural(count, 'case')}, since this SGLang lacks {name}" for name, count in report.skipped.items()]
    missed += [f"{what} ({count:,})" for what, count in report.passed_over.items()]
    if coverage := report.coverage.get(ALL):
        cut_short = coverage.cases - coverage.whole - sum(report.skipped.values())
        missed += [f"the rest of {plural(cut_short, 'case')} that a fault cut short"] if cut_short else []
    if report.without_rust:
        missed.append(f"the Rust core, whose binary is unchanged, in {plural(report.without_rust, 'generated case')}")
    if report.accepted_by_pattern:
        missed.append(f"the spec, past an accepted difference in {plural(report.accepted_by_pattern, 'fresh case')}")
    for flag, values in report.new_choices.items():
        missed.append(f"the spec under --{flag.replace('_', '-')} {', '.join(values)}, which it does not know")
    missed += [f"CUDA's path, where {reason}" for reason in report.not_emulated]
    lines, files = report.unexecuted_lines or {}, [it for it in report.unwatched_files if it not in report.kernels]
    if ran := sorted(report.kernels.intersection(report.unwatched_files)):
        missed.append(f"whether the emulated kernels ran the changed lines of {', '.join(ran)}")
    missed += [f"changed lines {_ranges(lines[file])} of {file}" for file in list(lines)[:_MOST_FILES_NAMED]]
    if len(lines) > _MOST_FILES_NAMED:
        missed.append(f"changed lines of {plural(len(lines) - _MOST_FILES_NAMED, 'more file')} (--verbose lists them)")
    if files:
        more = f" and {len(files) - _MOST_FILES_NAMED:,} more" * (len(files) > _MOST_FILES_NAMED)
        missed.append(f"the changes in {', '.join(files[:_MOST_FILES_NAMED])}{more}")
    return (clipped(f"not checked: {each}", 2 * _WIDTH) for each in missed)


def stale_notes(report: Report) -> list[str]:
    return [
        f"known finding {name} no longer reproduces; `radixspec accept --mended {name}` keeps it from coming back"
        for name in report.stale_known_findings
    ]


def notes(report: Report) -> list[str]:
    return list(dict.fromkeys([*stale_notes(report), *report.notes]))


def known_lines(report: Report) -> list[str]:
    known = (finding for finding in report.findings if finding.known)
    return [
        printable(f"known {it.kind} / {it.check}: {it.id} ({plural(it.cases, 'case') if it.cases else 'proof'})")
        for it in known
    ]


def unexecuted_section(report: Report) -> list[str]:
    if report.unexecuted_lines is None:
        return []
    files = [f"  {file}: {_ranges(lines)}" for file, lines in report.unexecuted_lines.items()]
    files += [f"  {file}" for file in report.unwatched_files if file not in report.kernels]
    if not files:
        return ["every changed statement was executed"]
    return ["\n".join(["changed, and executed by no case:", *files])]


def _ranges(lines: list[int]) -> str:
    runs = [[line for _, line in run] for _, run in groupby(enumerate(lines), lambda pair: pair[1] - pair[0])]
    return ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)


def _reached(report: Report) -> str:
    lists = {
        "reached": [f"{name} {count}" for name, count in sorted(report.situations.items())],
        "judged / excused": [f"{name} {it.judged} / {it.excused}" for name, it in sorted(report.checks.items())],
        **{f"{name} never exercised": names for name, names in report.unexercised.items()},
    }
    lines = (f"{title}: {', '.join(items)}" for title, items in lists.items() if items)
    return "\n".join(textwrap.fill(line, _WIDTH, subsequent_indent="  ") for line in lines)
