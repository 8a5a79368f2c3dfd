"""Takes the place of SGLang's load_jit: its CUDA C++ is built for the CPU, and called with marked tensors."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import numpy
import torch
import tvm_ffi

from radixspec.differential.runner import tracing

from . import building, memory
from .tensors import plainly

_DEVICE_TYPE_AT, _CUDA = 8, 2  # in DLPack's description of a tensor
_description_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _argument(value: object) -> object:
    """A tensor says which side it is on, so that SGLang's own checks of that in C++ hold."""
    if not isinstance(value, torch.Tensor):
        return value
    capsule = torch.utils.dlpack.to_dlpack(value)
    if memory.is_on_device(value):
        ctypes.c_int32.from_address(_description_in(capsule, b"dltensor") + _DEVICE_TYPE_AT).value = _CUDA
    return tvm_ffi.from_dlpack(capsule)


class Module:
    def __init__(self, library: Path, files: list[str]) -> None:
        self._functions, self._files = tvm_ffi.load_module(str(library)), files
        self._set_reach = ctypes.CDLL(str(library)).emulated_reach

    def __getattr__(self, name: str) -> Callable[..., object]:
        return partial(self._call, getattr(self._functions, name))

    def _call(self, function: Callable[..., object], *args: object) -> object:
        with plainly():
            reachable, pageable = memory.reach_of(args)
            spans = numpy.array(reachable + pageable, numpy.uint64)
            self._set_reach(ctypes.c_void_p(spans.ctypes.data), len(reachable), len(spans))
            tracing.kernels.update(self._files)
            return function(*map(_argument, args))


def _unregistered(function: object = None, **_: object) -> object:
    """torch would dispatch a custom op by where its tensors really are."""
    return function or _unregistered


def install() -> None:
    from sglang.kernels import jit
    from sglang.kernels.jit import utils
    from sglang.srt.utils import custom_op

    custom_op.register_custom_op = _unregistered
    folder, on_the_host = Path(jit.__path__[0]), utils.load_jit

    def load_jit(
        *name: str, cuda_files: Sequence[str] = (), cuda_wrappers: Sequence[tuple[str, str]] = (), **options: object
    ) -> object:
        if not cuda_files:
            return on_the_host(*name, **options)
        files = [f"kernels/jit/{file}" for file, text in building.sources_of(folder, cuda_files).items() if text]
        return Module(building.library_of(folder, cuda_files, cuda_wrappers), files)

    utils.load_jit = load_jit
