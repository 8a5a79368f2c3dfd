"""Getting a process ready to run SGLang, and finding out early if it cannot."""

from __future__ import annotations

import logging
import platform
import warnings
from pathlib import Path

import sglang
import torch

from radixspec.differential.errors import CannotCheck, NotOffered
from radixspec.differential.formats.config import Config
from radixspec.differential.runner.messages import Ready, Setup

from . import PREDATES_SPEC, exceptions, rust
from .record import usage

LOCATION = Path(sglang.__file__).parent


def quieten() -> None:
    # Tiny pools make SGLang warn all the time. A fork hangs once torch has used threads.
    logging.disable(logging.WARNING)
    logging.getLogger("sglang").addHandler(exceptions.swallowed)
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)


def prepare(setup: Setup) -> Ready:
    quieten()
    hardware = platform.processor() or platform.machine()
    if setup.device == "cuda":
        if not torch.cuda.is_available():
            raise CannotCheck("--device cuda was asked for, and torch sees no CUDA device. Use --device cpu here.")
        hardware = torch.cuda.get_device_name()
    rust_binary = rust.load(setup.crate) if "rust" in setup.cores else None
    _warm_up(setup)
    if set(setup.tiers) != {"device"}:
        from .hashing import require_page_hashing

        require_page_hashing()
    versions = sglang.__version__, str(LOCATION), str(torch.__version__), hardware
    return Ready(*versions, PREDATES_SPEC, rust_binary, usage.watch_core_methods(setup.cores), usage.unset_options())


def _warm_up(setup: Setup) -> None:
    """Do SGLang's lazy imports before the fork, and see that each core can be had."""
    from .directed.deployment import deployed

    if setup.device != "cpu":
        return
    # Building runs no cache logic, so a fault under test cannot hang the server here.
    for config in (Config(window=2, mamba="no_buffer"), Config(page=4, window=4, ring=True)):
        with deployed(config, "cpu") as start:
            for core in setup.cores:
                try:
                    start(core)
                except NotOffered:
                    pass
                except Exception as error:
                    exceptions.as_violation(error)
    import sglang.srt.mem_cache.hybrid_cache.hybrid_pool_assembler
    import sglang.srt.model_executor.runner  # noqa: F401
