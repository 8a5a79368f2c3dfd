"""What a command was told. A command takes the options that its parser offers, and the rest keep their defaults."""

import os
import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from radixspec.differential.formats.config import DRIVERS, TIERS
from radixspec.differential.runner.sources import RELEASES

CORES = ("python", "rust")


class Shard(NamedTuple):
    number: int  # from 1
    of: int

    def __str__(self) -> str:
        return f"{self.number}/{self.of}"

    @property
    def share(self) -> slice:
        return slice(self.number - 1, None, self.of)


WHOLE = Shard(1, 1)


@dataclass(frozen=True, kw_only=True)
class Options:
    command: str = ""
    sglang: str | None = None
    base: str | None = None
    python: Path | None = None
    cores: tuple[str, ...] = CORES
    rust_crate: Path | None = None
    device: str = "cpu"
    known: tuple[Path, ...] = ()
    strike: tuple[str, ...] = ()
    tiers: tuple[str, ...] = TIERS
    drivers: tuple[str, ...] = DRIVERS
    storage_backend: str | None = None
    storage_config: str | None = None  # a JSON object
    seed: int = 0
    cases: tuple[Path, ...] = ()
    shard: Shard = WHOLE
    jobs: int = min(len(os.sched_getaffinity(0)), 16)
    fail_fast: bool = False
    out: Path = Path("out")
    junit: Path | None = None
    markdown: Path | None = None
    json: bool = False
    verbose: bool = False

    @property
    def is_shard(self) -> bool:
        """`--shard 1/1` is one too."""
        return self.shard is not WHOLE

    def rerun(self, case: Path) -> str:
        """The command line that runs this case again, on the same SGLang."""
        if self.command == "diff":
            words = ["diff", "--base", self.base, "--case", case, *self._subject("--head")]
        else:
            words = ["replay", case, *self._subject()]
        if self.device != "cpu":
            words += ["--device", self.device]
        for flag, value in (("--storage-backend", self.storage_backend), ("--storage-config", self.storage_config)):
            words += [flag, value] if value else []
        return shlex.join(map(str, ["radixspec", *words, *(word for it in self.strike for word in ("--strike", it))]))

    @property
    def accept_again(self) -> str:
        folders = (word for folder in self.cases for word in ("--cases", folder))
        tiers = ["--tiers", ",".join(self.tiers)] if self.tiers != TIERS and self.command == "check" else []
        tiers += ["--drivers", ",".join(self.drivers)] if self.drivers != DRIVERS and self.command == "check" else []
        return shlex.join(map(str, ["radixspec", "accept", *self._subject(), *tiers, *folders]))

    def _subject(self, flag: str = "--sglang") -> list[str | Path]:
        cores = ",".join(self.cores) if self.cores != CORES else None
        given = [(flag, self.sglang), ("--python", self.python), ("--rust-crate", self.rust_crate), ("--cores", cores)]
        given += [("--known", path) for path in self.known]
        return [word for name, value in given if value for word in (name, value)]


@dataclass(frozen=True, kw_only=True)
class CaseOptions(Options):
    case: Path
    html: Path | None = None
    releases: tuple[str, ...] = RELEASES


@dataclass(frozen=True, kw_only=True)
class DiffOptions(Options):
    case: Path | None = None


@dataclass(frozen=True, kw_only=True)
class FuzzOptions(Options):
    budget: float = 60.0
    given_seed: int | None = None
    deployments: tuple[str, ...] = ()  # if only these


@dataclass(frozen=True, kw_only=True)
class AcceptOptions(Options):
    reason: str = ""
    mended: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True)
class ProveOptions(Options):
    drivers: tuple[str, ...] = DRIVERS[:1]


@dataclass(frozen=True, kw_only=True)
class ExploreOptions(Options):
    drivers: tuple[str, ...] = DRIVERS[:1]
    depth: int = 4


@dataclass(frozen=True, kw_only=True)
class MutateOptions(Options):
    cores: tuple[str, ...] = CORES[:1]
    count: int = 200
    lines: str | None = None
    patience: int = 40


@dataclass(frozen=True, kw_only=True)
class MergeOptions(Options):
    folders: tuple[Path, ...]


@dataclass(frozen=True, kw_only=True)
class CapacityOptions(Options):
    drivers: tuple[str, ...] = DRIVERS[:1]
    max_total_tokens: int
    chunked_prefill_size: int
    max_mamba_cache_size: int
    chains: int
    chain_tokens: int
    hybrid_cache_checkpoints_level: int = 2
    radix_eviction_policy: str = "lru"
    verify: bool = False
