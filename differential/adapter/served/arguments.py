"""From a launch to SGLang's resolved arguments."""

from __future__ import annotations

import argparse
import json
import os
import tempfile
from functools import cache
from pathlib import Path

from sglang.srt import server_args
from sglang.srt.server_args import ServerArgs

from radixspec.differential.adapter import release
from radixspec.differential.adapter.theirs import Arguments
from radixspec.differential.errors import REFUSED_LAUNCH, NotOffered
from radixspec.differential.formats.files import digest_of
from radixspec.differential.formats.launch import OWN_BACKEND, Launch

from . import architecture, backends

# What a launch without a model needs. None of these decides anything about the cache.
FIXED_FLAGS = """
    --attention-backend torch_native --load-format dummy --dtype bfloat16 --skip-tokenizer-init
    --log-level error --grammar-backend none --random-seed 0 --host 127.0.0.1 --nccl-port 1 --mem-fraction-static 0.8
    --hicache-io-backend direct --hicache-mem-layout page_first_direct
""".split()  # noqa: SIM905
_NO_GRAPHS = ("--disable-decode-cuda-graph", "--disable-prefill-cuda-graph")
_ON_DEVICE = {
    "cpu": ["--device", "cpu"],
    "cuda": ["--device", "cuda", "--sampling-backend", "pytorch", *_NO_GRAPHS],
}
ADMITTED_BACKEND = "triton"  # the unified pool refuses torch_native by its name
_MODELS = tempfile.TemporaryDirectory(prefix="radixspec-")
_CACHE_GROUPS = ("Memory", "Schedule")
_CACHE_WORDS = ("radix", "hicache", "mamba", "checkpoints", "thinking-cache", "kv-events")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> None:  # type: ignore[override]
        raise ValueError(message)


@cache
def _parser() -> argparse.ArgumentParser:
    parser = _Parser()
    ServerArgs.add_cli_args(parser)
    return parser


@cache
def _folder_of(config: str) -> str:
    """One for each shape, since SGLang remembers what it has read from a path."""
    folder = Path(_MODELS.name, f"{os.getpid()}-{digest_of(config)}")
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(config)
    return str(folder)


def cache_flags() -> list[str]:
    """The target's own flags of memory and scheduling, and any other whose name speaks of the cache."""
    grouped = {
        name for group in _CACHE_GROUPS for name in getattr(getattr(server_args, group, None), "__annotations__", ())
    }
    flags = {f"--{name.replace('_', '-')}" for name in grouped} & _parser()._option_string_actions.keys()
    flags |= {flag for flag in _parser()._option_string_actions if any(word in flag for word in _CACHE_WORDS)}
    return sorted(flags - set(FIXED_FLAGS))


def refusal_of(error: Exception) -> NotOffered:
    return NotOffered(f"{REFUSED_LAUNCH} ({str(error).partition('.')[0][:100]})")


def arguments_of(launch: Launch, device: str, storage: Path) -> Arguments:
    flags = launch.flags
    words = ["--model-path", _folder_of(json.dumps(architecture.config_of(launch))), *FIXED_FLAGS, *_ON_DEVICE[device]]
    words += release.flags_of(launch)
    if flags.speculative_algorithm:
        words += ["--speculative-draft-model-path", _folder_of(json.dumps(architecture.draft_config_of(launch)))]
    if flags.disaggregation_mode:  # its classes are replaced, and this name starts no engine
        words += ["--disaggregation-transfer-backend", "nixl"]
    if flags.enable_unified_memory:
        words += ["--attention-backend", ADMITTED_BACKEND]
    if flags.hicache_storage_backend == OWN_BACKEND:
        words += backends.flags_for(flags, storage)
    try:
        arguments = ServerArgs.from_cli_args(_parser().parse_args(words))
        arguments.resolve_once()
        arguments.check_server_args()
    except (ValueError, AssertionError, NotImplementedError) as error:
        raise refusal_of(error) from None
    return arguments
