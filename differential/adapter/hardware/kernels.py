"""The transfer kernels: which of them ran, and on a GPU when they run.

There too streams are stand-ins. A real kernel waits in one's queue, so a missing wait shows by order and not by luck.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from unittest.mock import patch

import torch

from radixspec.differential.adapter.theirs import Params, Result, Tensor
from radixspec.differential.errors import CannotCheck
from radixspec.differential.formats.config import Config
from radixspec.models.state import DEVICE, HOST

from . import accesses
from .accesses import Touch
from .standins import KERNEL_MODULES

Naming = Callable[[list[int]], list[int]]
_ran: set[str] = set()
_copying: list[tuple[str, list[Touch]]] = [("a copy", [])]  # the last is what a host pool is launching kernels for


def _noted(name: str, kernel: Callable[..., Result], /, *args: Params, **kwargs: Params) -> Result:
    _ran.add(name)
    return kernel(*args, **kwargs)


def _as_launched(value: Params) -> Params:
    """Indices on the host are read at the launch."""
    return value.clone() if torch.is_tensor(value) and value.dtype == torch.int64 and value.is_cpu else value


def _queued(name: str, kernel: Callable[..., Result], /, *args: Params, **kwargs: Params) -> None:
    _ran.add(name)
    call = partial(kernel, *map(_as_launched, args), **{key: _as_launched(it) for key, it in kwargs.items()})

    def work() -> None:
        call()
        torch.cuda.synchronize()

    accesses.launch(*_copying[-1], work)


@contextmanager
def watched(config: Config, device: str) -> Iterator[None]:
    if device == "cpu" and config.io_backend != "direct":
        raise CannotCheck("the 'kernel' io_backend needs a GPU's kernels. Replay the case with --device emulated.")
    _ran.clear()
    watch = _noted if device == "cpu" else _queued
    with ExitStack() as undo:
        for module in KERNEL_MODULES:
            kernels = {
                name: item for name, item in vars(module).items() if name.startswith(("transfer_kv", "jit_transfer"))
            }
            if watching := {name: partial(watch, name, kernel) for name, kernel in kernels.items()}:
                undo.enter_context(patch.dict(vars(module), watching))
        yield


def tell_what_is_copied(
    host_pool: Params, on_device: list[int], on_host: list[int], layers: int, named: Naming | None = None
) -> None:
    """A kernel may get only a table of addresses, so the slots come from the pool. Each buffer is given by address.

    A unified pool's slots are `named` by their virtual ids. Torch gathers them around the kernel, so that waits too.
    """

    def copy(call: Callable[..., None], to_host: bool, pool: Params, *args: Tensor, **kwargs: Params) -> None:
        host_rows, rows = (indices.tolist() for indices in args[:2])
        rows = named(rows) if named else rows
        own = slice(None) if to_host else slice(args[2], None, layers)
        touches = [Touch(address, DEVICE, rows, not to_host) for address in on_device[own]]
        touches += [Touch(address, HOST, host_rows, to_host) for address in on_host[own]]
        _copying.append(("a copy to the host" if to_host else "a load-back", touches))
        try:
            work = partial(call, pool, *map(_as_launched, args), **kwargs)
            accesses.launch(*_copying[-1], work) if named else work()
        finally:
            _copying.pop()

    host_pool.backup_from_device_all_layer = partial(copy, host_pool.backup_from_device_all_layer, True)
    host_pool.load_to_device_per_layer = partial(copy, host_pool.load_to_device_per_layer, False)


def take_kernels(config: Config) -> frozenset[str]:
    ran = frozenset(_ran)
    _ran.clear()
    for name in ran:
        if not ("direct" in name if config.io_backend == "direct" else name.startswith("jit_") or "mamba" in name):
            raise CannotCheck(
                f"the {config.io_backend!r} io_backend was asked for, and SGLang ran {name}. "
                "Its own kernels need rows of a multiple of 128 bytes."
            )
    return ran
