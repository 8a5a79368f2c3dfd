"""SGLang's page hashing, which it compiles on first use."""

import hashlib
import os
import shutil
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest import mock

import torch
from sglang.srt.mem_cache.cpp_utils import native_hash
from torch.utils.cpp_extension import get_default_build_root

from radixspec.differential.errors import CannotCheck


@cache
def require_page_hashing() -> None:
    try:
        folder = _build_folder(Path(native_hash.__file__).parent)
        with_ninja = os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()])
        with (
            mock.patch.dict(os.environ, TORCH_EXTENSIONS_DIR=str(folder), PATH=with_ninja),
            mock.patch.object(native_hash, "__file__", str(folder / "native_hash.py")),
        ):
            native_hash.ensure_native_hash()
    except (OSError, RuntimeError) as error:
        cause = str(error.__cause__ or error).strip().splitlines()[0][:200]
        raise CannotCheck(
            f"SGLang cannot build its page hashing, which the host and storage tiers need ({cause}). Install a C++ "
            "compiler, ninja and the OpenSSL headers (Debian: apt-get install g++ ninja-build libssl-dev), "
            "or choose --tiers device."
        ) from None


def _build_folder(sources: Path) -> Path:
    """SGLang compiles again whenever its path changes. A copy named by content is compiled once for all checkouts."""
    files = sorted(path for path in sources.iterdir() if path.is_file())
    content = [sys.version, torch.__version__, *((path.name, path.read_bytes()) for path in files)]
    root = Path(os.environ.get("TORCH_EXTENSIONS_DIR") or get_default_build_root())
    folder = root / f"radixspec-{hashlib.sha256(repr(content).encode()).hexdigest()[:16]}"
    if not folder.exists():
        root.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(dir=root) as scratch, suppress(OSError):  # another run may get there first
            Path(shutil.copytree(sources, Path(scratch) / "copy")).rename(folder)
    return folder
