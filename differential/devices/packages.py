"""The packages that SGLang imports when it sees a GPU."""

import os
import shutil
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType

import torch
from torch.utils._pytree import tree_leaves

from radixspec.differential.errors import CannotCheck, NoKernel

# Models' kernels, which the cache never calls, and sgl_kernel, whose `direct` copies have stand-ins.
_MAY_BE_ABSENT = ("sgl_kernel", "flashinfer", "cutlass", "cuda.tile")


class _Absent(type):
    """Any name of a package that is not installed. It can be imported and can decorate, but takes no tensor."""

    def __getattr__(cls, name: str) -> type:
        if name.startswith("__"):
            raise AttributeError(name)
        return _Absent(f"{cls.__name__}.{name}", (), {})

    def __call__(cls, *args: object, **kwargs: object) -> type:
        if any(map(torch.is_tensor, tree_leaves([args, kwargs]))):
            raise NoKernel(f"{cls.__name__} is in a package of compiled kernels that is not loaded")
        return cls


class _Finder:
    def __init__(self, names: Sequence[str]) -> None:
        self.prefixes = tuple(f"{name}." for name in names)

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        return ModuleSpec(name, self, is_package=True) if f"{name}.".startswith(self.prefixes) else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        pass

    def exec_module(self, module: ModuleType) -> None:
        vars(module).update(IS_ABSENT=True, __getattr__=_Absent(module.__name__, (), {}).__getattr__)


def hide(*names: str) -> None:
    sys.meta_path.insert(0, _Finder(names))


def stand_in_for_the_absent() -> None:
    sys.meta_path.append(_Finder(_MAY_BE_ABSENT))


def find_nvcc() -> bool:
    """It may also come from the package cuda-toolkit, where SGLang does not look."""
    found = shutil.which("nvcc")
    nvidia = find_spec("nvidia")
    homes = [os.environ.get("CUDA_HOME"), found and Path(found).resolve().parents[1], "/usr/local/cuda"]
    homes += [it for folder in (nvidia and nvidia.submodule_search_locations) or () for it in Path(folder).glob("cu*")]
    home = next((str(home) for home in homes if home and Path(home, "bin", "nvcc").is_file()), None)
    os.environ.update({"CUDA_HOME": home} if home else {})
    return bool(home)


def require_a_cuda_host() -> None:
    if not torch.cuda.is_available():
        raise CannotCheck("--device cuda was asked for, and torch sees no CUDA device. Use --device emulated here.")
    needs = {"the package sglang-kernel": find_spec("sgl_kernel"), "nvcc": find_nvcc(), "c++": shutil.which("c++")}
    if missing := [name for name, found in needs.items() if not found]:
        raise CannotCheck(f"--device cuda needs {' and '.join(missing)}. scripts/setup-gpu installs what it needs.")
