"""From a launch to running schedulers, on a machine with no GPU and no network."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import torch
from sglang.srt.arg_groups import mamba_hook
from sglang.srt.distributed import bootstrap, parallel_state
from sglang.srt.layers.attention.attention_registry import ATTENTION_BACKENDS
from sglang.srt.managers import scheduler
from sglang.srt.mem_cache import allocation
from sglang.srt.models.registry import ModelRegistry
from sglang.srt.runtime_context import reset_context

from radixspec.differential.adapter import release
from radixspec.differential.adapter.exceptions import swallowed
from radixspec.differential.adapter.hardware import kernels, machine, standins
from radixspec.differential.adapter.interface import Deployment
from radixspec.differential.adapter.theirs import Params
from radixspec.differential.formats.launch import Launch

from . import architecture, starting, taps
from .arguments import ADMITTED_BACKEND, arguments_of
from .loop import Loop


@contextmanager
def launched(launch: Launch, device: str) -> Iterator[Callable[[str], Deployment]]:
    """Yields a function that starts a core. The cores share what SGLang keeps for each process."""
    with ExitStack() as undo:
        folder = Path(undo.enter_context(tempfile.TemporaryDirectory(prefix="radixspec-")))
        for standing_in in _stand_ins(launch, device, folder):
            undo.enter_context(standing_in)
        undo.callback(reset_context)
        reset_context()
        yield partial(_start, launch, device, folder, undo)


def _stand_ins(launch: Launch, device: str, folder: Path) -> Iterator[AbstractContextManager[object]]:
    variables = launch.variables | machine.variables(folder) | {"SGLANG_INVARIANT_CHECK": "2"}
    if launch.flags.pp_size:
        variables["SGLANG_PP_LAYER_PARTITION"] = ",".join(map(str, architecture.partition_of(launch)))
    yield torch.inference_mode()
    yield torch.compiler.set_stance("force_eager")  # a compilation would look like a hang
    yield patch.dict(os.environ, variables)
    yield patch.object(tempfile, "tempdir", str(folder))  # PortArgs leaves files behind
    yield patch.dict(ModelRegistry.models, dict.fromkeys(architecture.NAMES, architecture.StandIn))
    yield patch.object(mamba_hook, "get_platform", lambda: SimpleNamespace(is_cuda=True))  # for extra_buffer
    # The watchdog signals the parent of a scheduler that pauses, and the writer leaves shared memory behind.
    yield patch.multiple(scheduler, create_scheduler_watchdog=_nothing, create_load_snapshot_writer=_nothing)
    yield patch.object(bootstrap, "init_parallel_runtime", _once(bootstrap.init_parallel_runtime))
    yield standins.installed(device, False, release.timing())
    yield kernels.watched(launch.config(), device)
    yield machine.installed(device)
    yield taps.installed()
    if launch.processes == 1:
        yield starting.addresses_of(0)
    if launch.flags.dcp_size:  # both ask whether there is a GPU, and neither uses one
        yield patch.object(parallel_state, "is_hip", lambda: True)
        yield patch.object(allocation, "_is_cuda", True)
    if launch.model.attention == "dsa":  # its launch rules ask which GPU there is, and its pool waits for that
        yield patch.multiple(torch.cuda, get_device_capability=lambda *_: (9, 0), synchronize=_nothing)
    if launch.flags.enable_unified_memory:
        yield patch.dict(ATTENTION_BACKENDS, {ADMITTED_BACKEND: ATTENTION_BACKENDS["torch_native"]})
    if launch.flags.enable_unified_memory and device == "cpu":
        yield standins.unified_allocation_kernels()
    if launch.flags.speculative_algorithm:
        from . import speculation  # older releases lack what it imports

        yield speculation.installed()


def _nothing(*args: Params, **kwargs: Params) -> None:
    pass


def _once(call: Callable[..., None]) -> Callable[..., None]:
    calls = iter([call])
    return lambda *args, **kwargs: next(calls, _nothing)(*args, **kwargs)


def _start(launch: Launch, device: str, folder: Path, undo: ExitStack, core: str) -> Deployment:
    storage = folder / core
    swallowed.errors.clear()  # an earlier start may have logged its own failure
    if launch.processes == 1:
        arguments = arguments_of(launch, device, storage)
        return starting.built(launch, arguments, storage, undo.enter_context(Loop()), core).start()
    from radixspec.differential.adapter.cluster.conductor import Cluster  # likewise

    cluster = undo.enter_context(Cluster())
    cluster.start([(server, arguments_of(server, device, storage)) for server in launch.servers], storage, core)
    return cluster
