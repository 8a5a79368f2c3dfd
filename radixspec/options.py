"""The commands and their options."""

from __future__ import annotations

import argparse
import math
import os
import re
from collections.abc import Callable
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any, NoReturn

from radixspec.differential.errors import CannotCheck
from radixspec.differential.formats.config import TIERS
from radixspec.differential.runner.sources import RELEASES
from radixspec.models.serving.capacity import FEWEST_SLOTS
from radixspec.models.tree.policies import FULL_RANKS

from .reports.forecast import MOST_CHAINS, NO_CHUNKING
from .reports.report import WHOLE, Shard

CORES = ("python", "rust")
MAX_JOBS = 256
MAX_SHARDS = 256
MAX_DEPTH = 12
MAX_SIZE = 1 << 40
_AN_SGLANG = "a checkout, a folder that holds sglang/, a wheel or a release number"


class Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, **options)

    def error(self, message: str) -> NoReturn:
        raise CannotCheck(f"{message}. See {self.prog} --help.")


def _some_of(choices: tuple[str, ...], given: str) -> tuple[str, ...]:
    names = {name.strip() for name in given.split(",")}
    if not names <= set(choices):
        raise argparse.ArgumentTypeError(f"{given!r} is not a comma-separated choice from {', '.join(choices)}")
    return tuple(name for name in choices if name in names)


def number(kind: Callable[[str], float], lowest: float, highest: float = math.inf) -> Callable[[str], float]:
    def parse(given: str) -> float:
        if not lowest <= kind(given) <= highest:
            raise argparse.ArgumentTypeError(f"{given} is not between {lowest} and {highest}")
        return kind(given)

    parse.__name__ = kind.__name__
    return parse


def _shard(given: str) -> Shard:
    parts = re.fullmatch(r"(\d{1,4})/(\d{1,4})", given)
    if not (parts and 1 <= int(parts[1]) <= int(parts[2]) <= MAX_SHARDS):
        raise argparse.ArgumentTypeError(f"{given!r} is not I/N, with I from 1 to N and N at most {MAX_SHARDS}")
    return Shard(int(parts[1]) - 1, int(parts[2]))


def _named(given: str) -> str:
    """An unset shell variable must not quietly mean the current folder, or no base."""
    if not given.strip():
        raise argparse.ArgumentTypeError("it is empty")
    return given


_PROCESSORS = min(len(os.sched_getaffinity(0)), 16)
_SHARED: dict[str, dict[str, Any]] = {
    "case": {"type": Path, "metavar": "CASE", "help": "a case file"},
    "--sglang": {"type": _named, "metavar": "X", "help": f"{_AN_SGLANG} (default: the installed one)"},
    "--python": {"type": Path, "metavar": "EXE", "help": "run SGLang in this interpreter, which needs no radixspec"},
    "--cores": {"type": partial(_some_of, CORES), "default": CORES, "metavar": "LIST", "help": "default: python,rust"},
    "--rust-crate": {"type": Path, "metavar": "DIR", "help": "build this crate with maturin, as the Rust core"},
    "--device": {"choices": ("cpu", "cuda"), "default": "cpu", "help": "default: cpu"},
    "--known": {"type": Path, "action": "append", "default": [], "metavar": "FILE", "help": "more known findings"},
    "--tiers": {"type": partial(_some_of, TIERS), "default": TIERS, "metavar": "LIST", "help": f"of {','.join(TIERS)}"},
    "--jobs": {"type": number(int, 1, MAX_JOBS), "default": _PROCESSORS, "metavar": "N", "help": "worker processes"},
    "--fail-fast": {"action": "store_true", "default": False, "help": "stop at the first new finding"},
    "--out": {"type": Path, "default": Path("out"), "metavar": "DIR", "help": "where results go (default: out)"},
    "--seed": {"type": number(int, 0), "default": 0, "metavar": "N", "help": "another fixed set of cases (default: 0)"},
    "--cases": {"type": Path, "action": "append", "default": [], "metavar": "DIR", "help": "also run the cases in DIR"},
    "--shard": {"type": _shard, "default": WHOLE, "metavar": "I/N", "help": "run the I-th of N shares, for merge"},
    "--base": {"type": _named, "metavar": "X", "help": f"what the change started from: a git revision, {_AN_SGLANG}"},
    "--junit": {"type": Path, "metavar": "FILE", "help": "also write the result as JUnit XML"},
    "--markdown": {"type": Path, "metavar": "FILE", "help": "also write a summary for a pull request"},
    "--json": {"action": "store_true", "help": "print one JSON object, and nothing else, on standard output"},
}
_SUBJECT = "--sglang --python --cores --rust-crate"
_TARGET = f"{_SUBJECT} --device --known"
_SEARCH = f"{_TARGET} --tiers --jobs --fail-fast --out --junit --markdown"


def parser() -> Parser:
    top = Parser(
        prog="radixspec",
        description="Checks SGLang's Unified Radix Cache against an executable spec.",
        epilog="Exit status: 0 nothing new found, 1 new findings, 2 could not check.",
    )
    top.add_argument("--version", action="version", version=f"radixspec {version('radixspec')}")
    commands = top.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, about: str, shared: str) -> Callable[..., Any]:
        """A shared option that the command does not take keeps its default."""
        own = commands.add_parser(name, help=about, description=about[0].upper() + about[1:] + ".")
        own.set_defaults(
            **{flag[2:].replace("-", "_"): it.get("default") for flag, it in _SHARED.items() if "-" in flag}
        )
        for flag in [*shared.split(), "--json"]:
            own.add_argument(flag, **_SHARED[flag])
        return own.add_argument

    command("check", "the merge gate: same input, same verdict", f"{_SEARCH} --base --seed --cases --shard")
    add = command("fuzz", "run fresh cases until the time is spent; a killed run resumes", f"{_SEARCH} --shard")
    add("--budget", type=number(float, 0.1), default=60.0, metavar="SECONDS", help="after start-up (default: 60)")
    add("--seed", type=number(int, 0), default=None, metavar="N", help="default: a random one, which the report gives")
    add = command("replay", "run one case and explain it", f"case {_TARGET}")
    add("--html", type=Path, metavar="FILE", help="also write the finding's page")
    command("prove", "settle the proof obligations alone, in full", _SEARCH)
    _add_sizing(command("capacity", "whether Mamba checkpoints survive a pool sizing, on the device tier", _SUBJECT))

    add = command("diff", "how two SGLang trees differ in behaviour", _SEARCH.replace("--sglang", "--seed --cases"))
    add("--base", required=True, **_SHARED["--base"])
    add("--head", dest="sglang", **_SHARED["--sglang"])
    add("--case", type=Path, metavar="FILE", help="compare on this case alone")
    about = "record the gate's spec findings as intended, in the checkout's .radixspec/"
    add = command("accept", about, f"{_SUBJECT} --known --tiers --jobs --out --base")
    add("--reason", required=True, metavar="TEXT", help="why the change is intended")
    add = command("bisect", "find the releases at which a case's verdict changes", "case --python --cores")
    about = f"oldest first (default: {RELEASES[0]} to {RELEASES[-1]})"
    add("--releases", type=lambda given: _named(given).split(","), default=RELEASES, metavar="LIST", help=about)
    add = command("export", "write a case as a unit test that needs only SGLang", f"case {_SUBJECT} --out")
    add("--base", **_SHARED["--base"] | {"help": "an SGLang without the fault (default: the newest release)"})
    _add_strength(command)
    add = command("merge", "join the reports of a run's shards", "--junit --markdown")
    add("folders", type=Path, nargs="+", metavar="DIR", help="the shards' --out folders, or one above them")
    return top


def _add_strength(command: Callable[[str, str, str], Callable[..., Any]]) -> None:
    add = command("explore", "run every sequence of a few operations on tiny configurations", _SEARCH)
    add("--depth", type=number(int, 1, MAX_DEPTH), default=4, metavar="N", help="operations (default: 4)")
    about = "plant one-line mutants and see which the gate catches"
    add = command("mutate", about, "--sglang --python --known --tiers --jobs --base --markdown")
    add("--cores", **_SHARED["--cores"] | {"default": CORES[:1], "help": "default: python"})
    add("--count", type=number(int, 1), default=200, metavar="N", help="behaviour-changing mutants (default: 200)")
    add("--seed", type=number(int, 0), default=0, metavar="N", help="decides which are drawn (default: 0)")
    add("--lines", choices=("device", "lower"), help="only lines that do, or do not, run without a host tier")
    about = "gate cases that may show no change before a mutant is set aside (default: 40)"
    add("--patience", type=number(int, 2), default=40, metavar="N", help=about)


def _add_sizing(add: Callable[..., Any]) -> None:
    for flag, lowest, highest, meaning in (
        ("--max-total-tokens", 1, MAX_SIZE, "the KV pool's size"),
        ("--chunked-prefill-size", NO_CHUNKING, MAX_SIZE, "-1 for no chunking"),
        ("--max-mamba-cache-size", FEWEST_SLOTS, MAX_SIZE, "the number of state slots"),
        ("--chains", 1, MOST_CHAINS, "how many unrelated prompts are served, one after another"),
        ("--chain-tokens", 2, MAX_SIZE, "the length of each"),
    ):
        add(flag, type=number(int, lowest, highest), required=True, metavar="N", help=meaning)
    add("--hybrid-cache-checkpoints-level", type=int, choices=(2, 3), default=2, help="default: 2, as in SGLang")
    add("--radix-eviction-policy", choices=tuple(FULL_RANKS), default="lru", help="default: lru")
    add("--verify", action="store_true", help="also run the workload on the real cores")
