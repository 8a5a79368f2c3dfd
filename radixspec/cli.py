"""The command line. It never imports SGLang or torch."""

from __future__ import annotations

import argparse
import json
import math
import os
import signal
import sys
import time
from collections.abc import Callable, Sequence
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import NoReturn

from radixspec.differential.config import TIERS
from radixspec.differential.errors import CannotCheck
from radixspec.models.capacity import FEWEST_SLOTS
from radixspec.models.policies import FULL_RANKS

from . import commands, text
from .report import EXIT_STATUS, Report
from .sizing import MOST_CHAINS, NO_CHUNKING

CORES = ("python", "rust")
MAX_JOBS = 256
MAX_SIZE = 1 << 40


class Parser(argparse.ArgumentParser):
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


def _parser() -> Parser:
    output = Parser(add_help=False)
    output.add_argument(
        "--json", action="store_true", help="print one JSON object, and nothing else, on standard output"
    )

    subject = Parser(add_help=False, parents=[output])
    add = subject.add_argument
    add(
        "--sglang",
        type=Path,
        metavar="DIR",
        help="a checkout or a folder that holds sglang/ (default: the installed one)",
    )
    add("--cores", type=partial(_some_of, CORES), default=CORES, metavar="LIST", help="default: python,rust")

    target = Parser(add_help=False, parents=[subject])
    add = target.add_argument
    add("--device", choices=("cpu", "cuda"), default="cpu", help="default: cpu")
    add("--known", type=Path, action="append", default=[], metavar="FILE", help="more known findings")

    search = Parser(add_help=False, parents=[target])
    add = search.add_argument
    add("--tiers", type=partial(_some_of, TIERS), default=TIERS, metavar="LIST", help="default: device,host,storage")
    processors = min(len(os.sched_getaffinity(0)), 16)
    add("--jobs", type=number(int, 1, MAX_JOBS), default=processors, metavar="N", help="worker processes")
    add("--fail-fast", action="store_true", help="stop at the first new finding")
    add("--out", type=Path, default=Path("out"), metavar="DIR", help="where counterexamples go (default: out)")

    parser = Parser(
        prog="radixspec",
        description="Checks SGLang's Unified Radix Cache against an executable spec.",
        epilog="Exit status: 0 nothing new found, 1 new findings, 2 could not check.",
    )
    parser.add_argument("--version", action="version", version=f"radixspec {version('radixspec')}")
    command = parser.add_subparsers(dest="command", required=True, metavar="COMMAND").add_parser

    add = command("check", parents=[search], help="the merge gate: same input, same verdict").add_argument
    add("--seed", type=number(int, 0), default=0, metavar="N", help="another fixed set of cases (default: 0)")
    add("--cases", type=Path, action="append", default=[], metavar="DIR", help="also run the case files in DIR")

    add = command("fuzz", parents=[search], help="run fresh cases until the time is spent").add_argument
    add("--budget", type=number(float, 0.1), default=60.0, metavar="SECONDS", help="after start-up (default: 60)")
    add("--seed", type=number(int, 0), metavar="N", help="default: a random one, which the report gives")

    add = command("replay", parents=[target], help="run one case and explain it").add_argument
    add("case", type=Path, metavar="CASE", help="a case file")

    command("prove", parents=[search], help="settle the proof obligations alone, in full")
    about = "whether Mamba checkpoints survive a pool sizing, on the device tier"
    _add_sizing(command("capacity", parents=[subject], help=about, description=f"Says {about}."))
    return parser


def _add_sizing(parser: argparse.ArgumentParser) -> None:
    for flag, lowest, highest, meaning in (
        ("--max-total-tokens", 1, MAX_SIZE, "the KV pool's size"),
        ("--chunked-prefill-size", NO_CHUNKING, MAX_SIZE, "-1 for no chunking"),
        ("--max-mamba-cache-size", FEWEST_SLOTS, MAX_SIZE, "the number of state slots"),
        ("--chains", 1, MOST_CHAINS, "how many unrelated prompts are served, one after another"),
        ("--chain-tokens", 2, MAX_SIZE, "the length of each"),
    ):
        parser.add_argument(flag, type=number(int, lowest, highest), required=True, metavar="N", help=meaning)
    add = parser.add_argument
    add("--hybrid-cache-checkpoints-level", type=int, choices=(2, 3), default=2, help="default: 2, as in SGLang")
    add("--radix-eviction-policy", choices=tuple(FULL_RANKS), default="lru", help="default: lru")
    add("--verify", action="store_true", help="also run the workload on the real cores")


def _replay_options(options: argparse.Namespace) -> list[str]:
    words = ["--sglang", str(options.sglang)] if options.sglang else []
    words += ["--cores", ",".join(options.cores)] if options.cores != CORES else []
    words += ["--device", options.device] if options.device != "cpu" else []
    return words + [word for path in options.known for word in ("--known", str(path))]


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = sys.argv[1:] if arguments is None else arguments
    report, options, begun = Report(), None, time.monotonic()
    # A cancelled CI job gets the same clean end as Ctrl-C.
    for stop in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(stop, signal.default_int_handler)
    try:
        options = _parser().parse_args(arguments)
        getattr(commands, options.command)(options, report)
    except CannotCheck as error:
        report.errors.append(str(error))
    except KeyboardInterrupt:
        report.interrupted = True
        report.errors.append("interrupted before the end, so nothing has passed.")
    report.seconds = time.monotonic() - begun

    if options.json if options else "--json" in arguments:
        print(json.dumps(report.as_json(), indent=2))
    elif report.forecast:
        print(text.render_forecast(report, report.forecast))
    elif options and report.about:
        print(text.render(report, _replay_options(options), options.command))
    for error_text in report.errors[:3]:
        print(f"radixspec: {error_text}", file=sys.stderr)
    return EXIT_STATUS[report.verdict]
