"""Triton's own interpreter, which TRITON_INTERPRET turns on, with the checks of memory that a GPU makes."""

from __future__ import annotations

from collections.abc import Callable
from functools import partialmethod
from typing import Any

import numpy
from triton.runtime.errors import InterpreterError
from triton.runtime.interpreter import GridExecutor, InterpreterBuilder

from radixspec.differential.errors import NoKernel
from radixspec.differential.runner import tracing

from . import memory
from .tensors import plainly

_bounds = [numpy.zeros((0, 1), numpy.uint64)] * 2  # the starts and the ends of what the running kernel may touch


def _launch(executor: GridExecutor, launch: Callable[..., None], /, *args: object, **kwargs: object) -> None:
    name = executor.fn.__name__
    with plainly():
        reachable, pageable = memory.reach_of([*args, *kwargs.values()])
        if any(span.start for span in pageable):
            raise ValueError(f"a pointer argument of {name} cannot be accessed from Triton (cpu tensor?)")
        _bounds[:] = numpy.array(reachable, numpy.uint64).reshape(-1, 2, 1).swapaxes(0, 1)
        tracing.kernels.add(name)
        with tracing.by_line(executor.fn.__code__.co_filename):
            try:
                launch(executor, *args, **kwargs)
            except InterpreterError as error:
                if "only 0-dimensional arrays" not in str(error):
                    raise
                raise NoKernel(f"this Triton's interpreter needs a numpy older than {numpy.__version__}") from None


def _access(
    builder: InterpreterBuilder, access: Callable[..., object], mask_at: int, pointers: Any, *args: Any
) -> object:
    addresses = pointers.data[numpy.broadcast_to(args[mask_at].data, pointers.data.shape).astype(bool)]
    if not ((_bounds[0] <= addresses) & (addresses < _bounds[1])).any(axis=0).all():
        raise RuntimeError("CUDA error: an illegal memory access")
    return access(builder, pointers, *args)


def install() -> None:
    GridExecutor.__call__ = partialmethod(_launch, GridExecutor.__call__)
    InterpreterBuilder.create_masked_load = partialmethod(_access, InterpreterBuilder.create_masked_load, 0)
    InterpreterBuilder.create_masked_store = partialmethod(_access, InterpreterBuilder.create_masked_store, 1)
