"""Getting a process ready to run SGLang, and finding out early if it cannot."""

from __future__ import annotations

import logging
import platform
import warnings
from pathlib import Path

import sglang
import torch

from radixspec.differential.config import Config
from radixspec.differential.errors import CannotCheck
from radixspec.differential.messages import Ready, Setup


def quieten() -> None:
    # Tiny pools make SGLang warn all the time. A fork hangs once torch has used threads.
    logging.disable(logging.CRITICAL)
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)


def prepare(setup: Setup) -> Ready:
    quieten()
    location = Path(sglang.__file__).parent
    hardware = platform.processor() or platform.machine()
    if setup.device == "cuda":
        if not torch.cuda.is_available():
            raise CannotCheck("--device cuda was asked for, and torch sees no CUDA device. Use --device cpu here.")
        hardware = torch.cuda.get_device_name()
    _warm_up(setup)
    if set(setup.tiers) != {"device"}:
        from .hashing import require_page_hashing

        require_page_hashing()
    return Ready(sglang.__version__, str(location), str(torch.__version__), hardware)


def enter_worker() -> None:
    quieten()


def _warm_up(setup: Setup) -> None:
    """Do SGLang's lazy imports before the fork, and see that each core can be had."""
    from .deployment import deployed
    from .exceptions import as_violation

    if setup.device != "cpu":
        return
    # Building runs no cache logic, so a fault under test cannot hang the server here.
    for config in (Config(window=2, mamba="no_buffer"), Config(page=4, window=4, ring=True)):
        with deployed(config, "cpu") as start:
            for core in setup.cores:
                try:
                    start(core)
                except Exception as error:
                    as_violation(error)
    import sglang.srt.mem_cache.hybrid_cache.hybrid_pool_assembler
    import sglang.srt.model_executor.runner  # noqa: F401
