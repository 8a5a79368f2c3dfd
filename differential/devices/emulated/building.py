"""Builds SGLang's CUDA sources with g++, once for each digest of what goes in. SGLang's own tree is not written to."""

from __future__ import annotations

import os
import re
import subprocess
from collections.abc import Iterable, Sequence
from functools import cache
from pathlib import Path

from tvm_ffi import __version__ as ffi_version
from tvm_ffi import libinfo

from radixspec.differential.formats.files import digest_of
from radixspec.differential.runner.store import made_once

HEADER = Path(__file__).parents[2] / "data" / "cuda_on_cpu.h"
# The header has all that the copy kernels need of these.
_EMPTIED = ("cuda.h", "cuda_runtime.h", "cuda_fp16.h", "cuda_bf16.h", "cuda_fp8.h")
_EMPTIED_OF_SGLANG = ("sgl_kernel/math.cuh", "sgl_kernel/type.cuh")
# The sanitiser's calls go to the header, which holds each access against the memory that the kernel was given.
_FLAGS = """
    -std=c++20 -O0 -w -fpermissive -fPIC -fvisibility=hidden -DSGL_CUDA_ARCH=800
    -fsanitize=kernel-address --param=asan-instrumentation-with-call-threshold=0 --param=asan-stack=0
    --param=asan-globals=0
""".split()  # noqa: SIM905
_INCLUDE = re.compile(r'^\s*#\s*include\s*[<"]([^>"]+)[>"]', re.MULTILINE)
_ASSEMBLY = re.compile(r'\basm(?:\s+volatile)?\s*\(\s*"([^"]*);\s*"([^;]*)\);')
_MOVE = re.compile(r"(ld|st)\.global[\w.:]*\.[bus]32\s(.*)\[%(\d+)\](.*)")


def _in_cpp(assembly: re.Match[str]) -> str:
    """Other PTX is left for the assembler to refuse, if it is used. Lines keep their numbers."""
    instruction, operands = assembly[1], re.findall(r'"[=+]?\w"\s*\(((?:[^()]|\([^()]*\))*)\)', assembly[2])
    if move := _MOVE.fullmatch(instruction):
        places = [move[3], *re.findall(r"%(\d+)", move[2] + move[4])]
        call = f"{'load' if move[1] == 'ld' else 'store'}({', '.join(operands[int(place)] for place in places)})"
        return f"::emulated::{call};" + "\n" * assembly[0].count("\n")
    return f"{operands[0]} = ::emulated::lane();" if "%laneid" in instruction else assembly[0]


def sources_of(jit: Path, files: Iterable[str]) -> dict[str, str]:
    """By path below `jit`: these files, and all of SGLang's that they include."""
    sources = {f"include/{name}": "" for name in (*_EMPTIED, *_EMPTIED_OF_SGLANG)}
    waiting = [jit / "csrc" / file for file in files]
    while waiting:
        path = waiting.pop()
        if (name := os.path.relpath(path, jit)) not in sources:
            text = sources[name] = _ASSEMBLY.sub(_in_cpp, path.read_text(encoding="utf-8-sig"))
            included = (folder / it for it in _INCLUDE.findall(text) for folder in (path.parent, jit / "include"))
            waiting += filter(Path.is_file, included)
    return sources


def _compile(folder: Path, *arguments: object) -> None:
    headers = (f"-I{path}" for path in ("include", libinfo.find_include_path(), libinfo.find_dlpack_include_path()))
    command = ["g++", *_FLAGS, *headers, *map(str, arguments)]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise RuntimeError(done.stderr)


@cache
def _precompiled_header() -> Path:
    def make(folder: Path) -> None:
        (folder / HEADER.name).write_bytes(HEADER.read_bytes())
        _compile(folder, "-x", "c++-header", HEADER.name)

    compiler = subprocess.run(["g++", "--version"], capture_output=True, text=True, check=True).stdout
    key = digest_of([HEADER.read_text(), _FLAGS, compiler, ffi_version, libinfo.find_libtvm_ffi()])
    return made_once(f"kernels/header-{key}", make) / HEADER.name


def library_of(jit: Path, files: Sequence[str], exports: Sequence[tuple[str, str]]) -> Path:
    sources, header = sources_of(jit, files), _precompiled_header()
    lines = [f'#include "csrc/{file}"' for file in files]
    lines += ["namespace sglang {", *(f"TVM_FFI_DLL_EXPORT_TYPED_FUNC({a}, ({b}));" for a, b in exports), "}"]
    sources["main.cpp"] = "\n".join(lines)

    def make(folder: Path) -> None:
        for name, text in sources.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(text, encoding="utf-8")
        linking = ["-shared", "-Wl,--no-undefined", libinfo.find_libtvm_ffi(), "-o", "kernels.so"]
        _compile(folder, "-include", header, "main.cpp", *linking)

    key = digest_of([sources, header.parent.name])
    return made_once(f"kernels/{Path(files[0]).stem}-{key}", make) / "kernels.so"
