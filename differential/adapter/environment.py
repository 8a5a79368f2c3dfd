"""Getting a process ready to run SGLang, and finding out early if it cannot."""

from __future__ import annotations

import platform
import sys
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

import sglang
import torch

from radixspec.differential.errors import CannotCheck, NoKernel, NotOffered
from radixspec.differential.formats.config import Config
from radixspec.differential.formats.launch import Flags, Launch, Model
from radixspec.differential.runner.messages import Ready, Setup
from radixspec.differential.runner.trees import describe
from radixspec.invariants.violation import Kind

from . import choices, exceptions, release, rust
from .process import quieten
from .record import usage

LOCATION = Path(sglang.__file__).parent


def require_one_tree() -> None:
    """An editable install's finder supplies a module that the tree under test lacks, from a tree of its own."""
    _require_one_tree(len(sys.modules))


@lru_cache(maxsize=1)
def _require_one_tree(loaded: int) -> None:
    """It looks again whenever the number of modules has changed."""
    for name, module in list(sys.modules.items()):
        file = getattr(module, "__file__", None) if name.startswith("sglang.") else None
        # The Rust core's library may be built elsewhere.
        if file and file.endswith(".py") and not Path(file).is_relative_to(LOCATION):
            raise CannotCheck(f"{name} was imported from {file}, which is outside {LOCATION}. Uninstall that SGLang.")


def prepare(setup: Setup, gpu: str | None = None) -> Ready:
    quieten()
    if setup.sglang and Path(setup.sglang, "sglang") != LOCATION:
        raise CannotCheck(f"sglang was imported from {LOCATION}, not from {setup.sglang}. Uninstall that SGLang.")
    hardware = gpu or platform.processor() or platform.machine()
    rust_binary = rust.load(setup.crate) if "rust" in setup.cores else None
    _warm_up(setup)
    if set(setup.tiers) != {"device"}:
        from .hashing import require_page_hashing

        require_page_hashing()
    require_one_tree()
    kinds: list[Kind] = ["contract", "parity"] if len(setup.cores) > 1 else ["contract"]
    if release.follows_spec:
        kinds.append("spec")
    unused = usage.watch_core_methods(setup.cores), usage.unset_options(), _warm_up_a_server(setup)
    tree, new = describe(LOCATION, setup.commit), choices.new_choices() if release.follows_spec else {}
    return Ready(tree, str(torch.__version__), hardware, kinds, rust_binary, *unused, new)


def _warm_up_a_server(setup: Setup) -> list[str]:
    """Returns its cache's flags."""
    if "served" not in setup.drivers or setup.device == "cuda" or not release.can_be_served:
        return []
    from .served import backends
    from .served.arguments import cache_flags
    from .served.launching import launched

    if setup.backend:
        backends.choose(setup.backend.name, setup.backend.config)

    # A fault here is for the first case to tell.
    for model in (Model(), Model(window=2, mamba_chunk_size=2)):
        launch = Launch(Flags(64, 1, max_mamba_cache_size=8), model)
        with suppress(Exception, NoKernel), launched(launch, setup.torch_device) as start:
            start(setup.cores[0])
    return cache_flags()


def _warm_up(setup: Setup) -> None:
    """Do SGLang's lazy imports before the fork, and see that each core can be had."""
    from .directed.deployment import deployed

    if setup.device == "cuda":  # its workers are no forks
        return
    # Building runs no cache logic, so a fault under test cannot hang the server here.
    for config in (Config(window=2, mamba="no_buffer"), Config(page=4, window=4, ring=True)):
        with deployed(config, setup.torch_device) as start:
            for core in setup.cores:
                try:
                    start(core)
                except (NotOffered, NoKernel):
                    pass
                except Exception as error:
                    exceptions.as_violation(error)
    with suppress(ImportError):  # they are imported only to save each worker the time
        import sglang.srt.mem_cache.hybrid_cache.hybrid_pool_assembler
        import sglang.srt.model_executor.runner  # noqa: F401
