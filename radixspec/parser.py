"""The commands and their options, as they are typed. The defaults are in `options`."""

import argparse
import math
import re
from collections.abc import Callable, Sequence
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import NoReturn

import msgspec

from radixspec.differential.errors import CannotCheck
from radixspec.differential.formats.config import DRIVERS, TIERS
from radixspec.differential.generate.deployments import DEPLOYMENTS
from radixspec.differential.runner.sources import RELEASES
from radixspec.models.serving.capacity import FEWEST_SLOTS
from radixspec.models.tree.policies import FULL_RANKS

from . import options
from .options import CORES, Options, Shard
from .reports.forecast import MOST_CHAINS, NO_CHUNKING

MAX_JOBS = 256
MAX_SHARDS = 256
MAX_DEPTH = 12
MAX_SIZE = 1 << 40
_AN_SGLANG = "a checkout, a folder that holds sglang/, a wheel or a release number"
_UNDER_TEST = f"{_AN_SGLANG} (default: the checkout around the current folder, or else the installed one)"
Add = Callable[..., argparse.Action]


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise CannotCheck(f"{message}. See {self.prog} --help.")


def _some_of(choices: tuple[str, ...], given: str) -> tuple[str, ...]:
    names = {name.strip() for name in given.split(",")}
    if not names <= set(choices):
        raise argparse.ArgumentTypeError(f"{given!r} is not a comma-separated choice from {', '.join(choices)}")
    return tuple(name for name in choices if name in names)


def _number(kind: Callable[[str], float], lowest: float, highest: float = math.inf) -> Callable[[str], float]:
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
    return Shard(int(parts[1]), int(parts[2]))


def _text(given: str) -> str:
    """An unset shell variable must not quietly mean the current folder, or no base."""
    if not given.strip():
        raise argparse.ArgumentTypeError("it is empty")
    if given != given.encode(errors="ignore").decode():
        raise argparse.ArgumentTypeError(f"{given!a} is not UTF-8")
    return given


def _path(given: str) -> Path:
    return Path(_text(given))


def _json_object(given: str) -> str:
    try:
        msgspec.json.decode(_text(given), type=dict)
    except (msgspec.DecodeError, RecursionError) as error:
        raise argparse.ArgumentTypeError(f"it is not a JSON object ({error})") from None
    return given


def _option(metavar: str, kind: Callable[[str], object], about: str, action: str = "store") -> dict[str, object]:
    return {"metavar": metavar, "type": kind, "help": about, "action": action}


_SHARED: dict[str, dict[str, object]] = {
    "case": _option("CASE", _path, "a case file"),
    "--sglang": _option("X", _text, _UNDER_TEST),
    "--python": _option("EXE", _path, "run SGLang in this interpreter, which needs no radixspec"),
    "--cores": _option("LIST", partial(_some_of, CORES), "default: python,rust"),
    "--rust-crate": _option("DIR", _path, "build this crate with maturin, as the Rust core"),
    "--device": {"choices": ("cpu", "emulated", "cuda"), "help": "default: cpu; emulated: CUDA's code, on the CPU"},
    "--known": _option("FILE", _path, "more known findings", "append"),
    "--strike": _option("ID", _text, "treat this known finding as a new one", "append"),
    "--tiers": _option("LIST", partial(_some_of, TIERS), f"of {','.join(TIERS)}"),
    "--drivers": _option(
        "LIST", partial(_some_of, DRIVERS), "directed: a small loop of ours; served: SGLang's Scheduler"
    ),
    "--storage-backend": _option("X", _text, "test this backend: one of SGLang's, MODULE:CLASS or FILE.py:CLASS"),
    "--storage-config": _option("JSON", _json_object, "its extra configuration; {dir} stands for an empty folder"),
    "--jobs": _option("N", _number(int, 1, MAX_JOBS), "worker processes"),
    "--fail-fast": {"action": "store_true", "help": "stop at the first new finding"},
    "--out": _option("DIR", _path, "where results go (default: out)"),
    "--seed": _option("N", _number(int, 0), "another fixed set of cases (default: 0)"),
    "--cases": _option("DIR", _path, "also run the cases in and below DIR", "append"),
    "--shard": _option("I/N", _shard, "run the I-th of N shares, for merge"),
    "--base": _option("X", _text, f"what the change started from: a git revision, {_AN_SGLANG}"),
    "--junit": _option("FILE", _path, "also write the result as JUnit XML"),
    "--markdown": _option("FILE", _path, "also write a summary for a pull request"),
    "--json": {"action": "store_true", "help": "print one JSON object, and nothing else, on standard output"},
    "--verbose": {"action": "store_true", "help": "also list the known findings, and what the cases reached"},
}
_SUBJECT = "--sglang --python --cores --rust-crate"
_TARGET = f"{_SUBJECT} --device --known --strike"
_BACKEND = "--storage-backend --storage-config"
_SEARCH = f"{_TARGET} --tiers --jobs --fail-fast --out --junit --markdown"


def parse(arguments: Sequence[str]) -> Options:
    given = vars(_parser().parse_args(arguments))
    kind: Callable[..., Options] = given.pop("kind")
    if given.get("device") == "emulated" and "rust" in given.setdefault("cores", CORES[:1]):
        raise CannotCheck("the Rust core makes real CUDA tensors, so it cannot be emulated. Use --cores python.")
    fields = given | {name: tuple(value) for name, value in given.items() if isinstance(value, list)}
    _require_a_server(parsed := kind(**fields))
    return parsed


def _require_a_server(given: Options) -> None:
    deployments, is_served = getattr(given, "deployments", ()), "served" in given.drivers and given.device == "cpu"
    conflicts = {
        "--storage-config needs --storage-backend": given.storage_config and not given.storage_backend,
        "--storage-backend needs the storage tier, the served driver and --device cpu": given.storage_backend
        and not (is_served and "storage" in given.tiers),
        "--deployments needs the served driver and --device cpu": deployments and not is_served,
        "--storage-backend runs one plain rank, so it takes no --deployments": deployments and given.storage_backend,
        "--deployments backends needs the storage tier": deployments == ("backends",) and "storage" not in given.tiers,
    }
    for rule in (rule for rule, is_broken in conflicts.items() if is_broken):
        raise CannotCheck(f"{rule}.")


def _parser() -> Parser:
    top = Parser(
        prog="radixspec",
        description="Checks SGLang's Unified Radix Cache against an executable spec.",
        epilog="Exit status: 0 nothing new found, 1 new findings, 2 could not check.",
        allow_abbrev=False,
    )
    top.add_argument("--version", action="version", version=f"radixspec {version('radixspec')}")
    commands = top.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, about: str, shared: str, kind: type[Options] = Options) -> Add:
        described = f"{about[0].upper()}{about[1:]}."
        own = commands.add_parser(
            name, help=about, description=described, allow_abbrev=False, argument_default=argparse.SUPPRESS
        )
        own.set_defaults(kind=kind)
        add: Add = own.add_argument
        for flag in [*shared.split(), "--json", "--verbose"]:
            add(flag, **_SHARED[flag])
        return add

    about = "the merge gate: same input, same verdict"
    command("check", about, f"{_SEARCH} {_BACKEND} --drivers --base --seed --cases --shard")
    about = "run fresh cases until the time is spent; a killed run resumes"
    add = command("fuzz", about, f"{_SEARCH} {_BACKEND} --drivers --shard", options.FuzzOptions)
    add("--deployments", **_option("LIST", partial(_some_of, DEPLOYMENTS), f"only these, of {','.join(DEPLOYMENTS)}"))
    add("--budget", **_option("SECONDS", _number(float, 0.1), "after start-up (default: 60)"))
    add("--seed", dest="given_seed", **_option("N", _number(int, 0), "default: a random one, which the report gives"))
    add = command("replay", "run one case and explain it", f"case {_TARGET} {_BACKEND}", options.CaseOptions)
    add("--html", **_option("FILE", _path, "also write the finding's page"))
    command("prove", "settle the proof obligations alone, in full", _SEARCH, options.ProveOptions)
    about = "whether Mamba checkpoints survive a pool sizing, on the device tier"
    _add_sizing(command("capacity", about, _SUBJECT, options.CapacityOptions))

    shared = _SEARCH.replace("--sglang", "--seed --cases --drivers").replace("--strike", "")
    add = command("diff", "how two SGLang trees differ in behaviour", shared, options.DiffOptions)
    add("--base", required=True, **_SHARED["--base"])
    add("--head", dest="sglang", **_SHARED["--sglang"])
    add("--case", **_option("FILE", _path, "compare on this case alone"))
    about = "record how the gate's cases differ from the spec as intended, in the checkout's .radixspec/"
    add = command(
        "accept", about, f"{_SUBJECT} --known --tiers --drivers --jobs --out --base --cases", options.AcceptOptions
    )
    add("--reason", **_option("TEXT", _text, "why the change is intended; needed if there is a new difference"))
    add("--mended", **_option("ID", _text, "this known finding is mended, and must not come back", "append"))
    about = "find the releases at which a case's verdict changes"
    add = command("bisect", about, "case --python --cores --strike", options.CaseOptions)
    about = f"oldest first (default: {RELEASES[0]} to {RELEASES[-1]})"
    add("--releases", **_option("LIST", lambda given: [_text(each) for each in given.split(",")], about))
    about = "write a case as a unit test that needs only SGLang"
    add = command("export", about, f"case {_SUBJECT} --out", options.CaseOptions)
    add("--base", **_option("X", _text, "an SGLang without the fault (default: the newest release)"))

    about = "run every sequence of a few operations on tiny configurations"
    add = command("explore", about, _SEARCH, options.ExploreOptions)
    add("--depth", **_option("N", _number(int, 1, MAX_DEPTH), "operations (default: 4)"))
    about = "plant one-line mutants and see which the gate catches"
    _add_mutants(
        command(
            "mutate",
            about,
            "--sglang --python --known --tiers --drivers --jobs --base --markdown",
            options.MutateOptions,
        )
    )
    add = command("merge", "join the reports of a run's shards", "--junit --markdown", options.MergeOptions)
    add("folders", nargs="+", **_option("DIR", _path, "the shards' --out folders, or one above them"))
    return top


def _add_mutants(add: Add) -> None:
    add("--cores", **_SHARED["--cores"] | {"help": "default: python"})
    add("--count", **_option("N", _number(int, 1), "behaviour-changing mutants (default: 200)"))
    add("--seed", **_option("N", _number(int, 0), "decides which are drawn (default: 0)"))
    add(
        "--lines",
        choices=("device", "lower", "scheduler"),
        help="only the cache's lines that do, or do not, run without a host tier, or only the scheduler's",
    )
    about = "gate cases that may show no change before a mutant is set aside (default: 40)"
    add("--patience", **_option("N", _number(int, 2), about))


def _add_sizing(add: Add) -> None:
    for flag, lowest, highest, meaning in (
        ("--max-total-tokens", 1, MAX_SIZE, "the KV pool's size"),
        ("--chunked-prefill-size", NO_CHUNKING, MAX_SIZE, "-1 for no chunking"),
        ("--max-mamba-cache-size", FEWEST_SLOTS, MAX_SIZE, "the number of state slots"),
        ("--chains", 1, MOST_CHAINS, "how many unrelated prompts are served, one after another"),
        ("--chain-tokens", 2, MAX_SIZE, "the length of each"),
    ):
        add(flag, required=True, **_option("N", _number(int, lowest, highest), meaning))
    add("--hybrid-cache-checkpoints-level", type=int, choices=(2, 3), help="default: 2, as in SGLang")
    add("--radix-eviction-policy", choices=tuple(FULL_RANKS), help="default: lru")
    add("--verify", action="store_true", help="also run the workload on the real cores")
