"""The Rust core's binary: bundled, built by SGLang's loader from a checkout, or built here from a crate."""

from __future__ import annotations

import hashlib
import os
import sys
from importlib import import_module
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path

import sglang
import torch
from sglang.srt.rust_extensions.torch_build import torch_build_configuration

from radixspec.differential.errors import CannotCheck
from radixspec.differential.runner.messages import Crate

from .cargo import library_of, settings_of

_PACKAGE = "sglang.srt.mem_cache.rust_tree_core"
_BINARY = f"{_PACKAGE}.mem_cache"


def load(crate: Crate | None) -> str:
    """Says which binary is in use."""
    package = Path(sglang.__file__).parent
    sources = package.parent.parent / "rust" / "sglang-radix-tree"
    has_sources = (sources / "Cargo.toml").is_file()
    if crate:
        _load_binary(_built(Path(crate.folder), crate.maturin))
    elif has_sources:
        os.environ["SGLANG_RUST_BUILD_MODE"] = "auto"  # "never" would take a bundled binary, however stale
    try:
        import_module(f"{_PACKAGE}.extension")
    except (RuntimeError, OSError, ImportError, AttributeError) as error:
        advice = "Mend the crate" if has_sources or crate else "Install the torch that this SGLang pins"
        raise CannotCheck(f"the rust core cannot be had: {error}. {advice}, or use --cores python.", True) from None
    binary = Path(sys.modules[_BINARY].__file__ or "")
    if has_sources and not crate and binary.is_relative_to(package):
        raise CannotCheck(f"SGLang loaded {binary}, and did not build {sources}. Remove it, or use --rust-crate.")
    origin = f"built from {crate.folder if crate else sources}" if crate or has_sources else "bundled"
    return f"{origin}, sha256 {hashlib.sha256(binary.read_bytes()).hexdigest()[:12]}"


def _load_binary(path: Path) -> None:
    spec = spec_from_file_location(_BINARY, path)
    assert spec and spec.loader  # noqa: PT018
    try:
        sys.modules[_BINARY] = module_from_spec(spec)
        spec.loader.exec_module(sys.modules[_BINARY])
    except ImportError as error:
        raise CannotCheck(f"the crate's library does not load: {error}. Its module must be `mem_cache`.") from None


def _built(crate: Path, maturin: str) -> Path:
    header = crate / settings_of(crate).torch_compat_header
    environment = torch_build_configuration(
        compat_header=header if header.is_file() else Path(os.devnull), python_module=_BINARY, torch_module=torch
    ).environment
    return library_of(crate, maturin, dict(environment), linked_to=f"torch {torch.__version__} in {torch.__file__}")
