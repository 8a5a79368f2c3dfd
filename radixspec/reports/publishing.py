"""A report's JSON as JUnit XML and as Markdown, and the reports of a run's shards as one."""

import json
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, Literal
from xml.etree import ElementTree

import msgspec

from radixspec.differential.errors import CannotCheck
from radixspec.differential.formats.files import read_versioned, write_whole

from .story import printable
from .text import unexecuted_section

Document = dict[str, Any]
SHARD_REPORT = "shard.report"


def write_junit(document: Document, path: Path) -> None:
    suite = ElementTree.Element("testsuite", name="radixspec", time=str(document["seconds"]))

    def add(name: str, outcome: str = "", message: str = "", text: str = "") -> None:
        case = ElementTree.SubElement(suite, "testcase", classname="radixspec", name=printable(name))
        if outcome:
            ElementTree.SubElement(case, outcome, message=printable(message)).text = _printable_lines(text)

    if document["verdict"] == "pass" or document["steps"]:
        add(f"{document['command']} ran")
    for obligation in document["obligations"]:
        if obligation["status"] == "proved":
            add(obligation["name"])
    for finding in document["findings"]:
        name = finding["id"] or f"{finding['kind']} / {finding['check']}: {finding['field']}"
        add(name, "skipped" if finding["known"] else "failure", finding["summary"], finding["story"])
    if document["verdict"] == "fail" and suite.find("*/failure") is None:
        add(document["command"], "failure", "see the details", "\n\n".join(document["sections"]))
    for error in document["errors"]:
        add("could not check", "error", error.splitlines()[0], error)
    counts = {"tests": "testcase", "failures": "*/failure", "errors": "*/error", "skipped": "*/skipped"}
    suite.attrib |= {name: str(len(suite.findall(query))) for name, query in counts.items()}
    root = ElementTree.Element("testsuites")
    root.append(suite)
    write_whole(path, ElementTree.tostring(root, encoding="unicode") + "\n")


def _printable_lines(text: str) -> str:
    return "\n".join(map(printable, text.split("\n")))


def _fenced(text: str) -> str:
    """The fence is longer than any run of backticks inside, so the text stays text."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}\n{_printable_lines(text)}\n{fence}"


def write_markdown(document: Document, path: Path) -> None:
    new = [finding["story"] for finding in document["findings"] if not finding["known"]]
    known = [f"{finding['id']}: {finding['summary']}" for finding in document["findings"] if finding["known"]]
    blocks = [f"## radixspec {document['command']}: {document['verdict']}", _fenced(document["summary"])]
    blocks += map(_fenced, [*document["errors"], *new, *document["sections"]])
    for title, lines in (("Known findings", known), ("Notes", document["notes"])):
        if lines:
            blocks += [f"<details><summary>{title} ({len(lines)})</summary>", _fenced("\n".join(lines)), "</details>"]
    write_whole(path, "\n\n".join(blocks) + "\n")


class _Finding(msgspec.Struct):
    kind: str
    check: str
    field: str
    known: bool
    id: str | None
    ops: int
    story: str
    summary: str


class _Shard(msgspec.Struct):
    """What `merge` relies on."""

    format: Literal[1]
    command: str
    verdict: Literal["pass", "fail", "error"]
    sglang: str | None
    cores: list[str]
    tiers: list[str]
    seed: int | None
    shard: tuple[int, int]
    cases: int
    steps: int
    seconds: float
    findings: list[_Finding]
    obligations: list[dict[str, str]]
    situations: dict[str, int]
    unexecuted_lines: dict[str, list[int]] | None
    interrupted: bool
    notes: list[str]
    errors: list[str]


def write_shard(document: Document, folder: Path) -> None:
    write_whole(folder / SHARD_REPORT, json.dumps({"format": 1} | document))


def read_shards(folders: Iterable[Path]) -> list[Document]:
    documents = []
    for folder in folders:
        if not (paths := sorted(folder.rglob(SHARD_REPORT))):
            raise CannotCheck(f"{folder} holds no {SHARD_REPORT}. Give merge the --out folders of runs with --shard.")
        for path in paths:
            read_versioned(path, _Shard, "shard report", 1)
            documents.append(json.loads(path.read_bytes()))
    return documents


def merged(shards: Sequence[Document]) -> Document:
    """A missing shard is an error, since what it would have found is not known."""
    runs = {
        repr([each[name] for name in ("command", "sglang", "cores", "tiers")] + each["shard"][1:]) for each in shards
    }
    errors = [error for each in shards for error in each["errors"]]
    if not errors and (
        len(runs) > 1 or (shards[0]["command"] == "check" and len({each["seed"] for each in shards}) > 1)
    ):
        raise CannotCheck("these shards are of different runs: their commands, targets or options differ.")
    present = Counter(each["shard"][0] for each in shards)
    count = shards[0]["shard"][1]
    if twice := [index for index, times in present.items() if times > 1]:
        raise CannotCheck(f"shard {twice[0]}/{count} is given twice. Give each once.")
    errors += [f"shard {index}/{count} is missing." for index in range(1, count + 1) if index not in present]

    findings: dict[Any, Document] = {}
    for finding in sorted((finding for each in shards for finding in each["findings"]), key=lambda it: it["ops"]):
        key = finding["id"] or (finding["kind"], finding["check"], finding["field"])
        findings.setdefault(key, finding | {"cases": 0})["cases"] += finding.get("cases", 0)
    failed = any(each["verdict"] == "fail" for each in shards)
    document: Document = {name: shards[0][name] for name in ("command", "sglang", "cores", "tiers", "seed")} | {
        "verdict": "fail" if failed else "error" if errors else "pass",
        "cases": sum(each["cases"] for each in shards),
        "steps": sum(each["steps"] for each in shards),
        "seconds": max(each["seconds"] for each in shards),
        "findings": list(findings.values()),
        "obligations": [obligation for each in shards for obligation in each["obligations"]],
        "situations": dict(sum((Counter(each["situations"]) for each in shards), Counter())),
        "unexecuted_lines": _unexecuted_by_all([each["unexecuted_lines"] for each in shards]),
        "interrupted": any(each["interrupted"] for each in shards),
        "notes": list(dict.fromkeys(note for each in shards for note in each["notes"])),
        "errors": list(dict.fromkeys(errors)),
    }
    new = sum(not finding["known"] for finding in findings.values())
    work = f"{document['steps']:,} steps of {document['cases']:,} cases, over {len(shards)} shards"
    summary = (
        f"{document['verdict'].upper()}  {new} new finding{'s' * (new != 1)} in {work} (sglang {document['sglang']})"
    )
    return document | {"summary": summary, "sections": unexecuted_section(document["unexecuted_lines"])}


def _unexecuted_by_all(shards: list[Any]) -> dict[str, list[int]] | None:
    if None in shards:
        return None
    common = {
        file: set(lines).intersection(*(each.get(file, ()) for each in shards)) for file, lines in shards[0].items()
    }
    return {file: sorted(lines) for file, lines in common.items() if lines}
