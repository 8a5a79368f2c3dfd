"""Which transfer kernels ran. SGLang falls back to another with only a warning when one does not build."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from unittest.mock import patch

import torch
from sglang.srt.environ import envs
from sglang.srt.managers.cache_controller import HiCacheController

from radixspec.differential.adapter.theirs import Params, Result
from radixspec.differential.errors import CannotCheck
from radixspec.differential.formats.config import Config

from .standins import KERNEL_MODULES

# About 20 ms, which is longer than a step. So a copy is still in flight unless SGLang itself waits for it.
DELAY_CYCLES = 40_000_000
_ran: set[str] = set()


def _noted(name: str, kernel: Callable[..., Result], /, *args: Params, **kwargs: Params) -> Result:
    _ran.add(name)
    return kernel(*args, **kwargs)


@contextmanager
def watched(config: Config, device: str) -> Iterator[None]:
    if device == "cpu" and config.io_backend != "direct":
        raise CannotCheck("the 'kernel' io_backend runs only on CUDA. Use --device cuda, or the 'direct' backend.")
    _ran.clear()
    with ExitStack() as undo:
        for module in KERNEL_MODULES:
            kernels = {
                name: item for name, item in vars(module).items() if name.startswith(("transfer_kv", "jit_transfer"))
            }
            if noting := {name: partial(_noted, name, kernel) for name, kernel in kernels.items()}:
                undo.enter_context(patch.dict(vars(module), noting))
        if device == "cuda":
            undo.enter_context(envs.SGLANG_TEST_HICACHE_H2D_DELAY_CYCLES.override(DELAY_CYCLES // 4))
        yield


def delay_backups(controller: HiCacheController) -> None:
    """Hold each copy to the host behind a delay kernel. SGLang has a switch of its own for loads."""
    start_writing = controller.start_writing

    def delayed() -> None:
        if controller.write_queue:
            with torch.cuda.stream(controller.l2_transfer_engine.device_to_host_stream):
                torch.cuda._sleep(DELAY_CYCLES)
        start_writing()

    controller.start_writing = delayed


def take_kernels(config: Config) -> frozenset[str]:
    ran = frozenset(_ran)
    _ran.clear()
    for name in ran:
        if not ("direct" in name if config.io_backend == "direct" else name.startswith("jit_") or "mamba" in name):
            raise CannotCheck(
                f"the {config.io_backend!r} io_backend was asked for, and SGLang ran {name}. "
                "Its own kernels need CUDA_HOME to be set, and rows of a multiple of 128 bytes."
            )
    return ran
