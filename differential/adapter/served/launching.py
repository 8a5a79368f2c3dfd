"""From a launch to running schedulers, on a machine with no GPU, no network and no other process."""

from __future__ import annotations

import argparse
import atexit
import json
import os
import tempfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import torch
from sglang.srt import server_args
from sglang.srt.arg_groups import mamba_hook
from sglang.srt.arg_groups.model_override_base import resolving_view
from sglang.srt.distributed import bootstrap
from sglang.srt.environ import envs
from sglang.srt.managers import scheduler
from sglang.srt.managers.req import Req
from sglang.srt.managers.scheduler_components import ipc_channels
from sglang.srt.models.registry import ModelRegistry
from sglang.srt.runtime_context import SpawnRanks, publish, reset_context
from sglang.srt.server_args import PortArgs, ServerArgs

from radixspec.differential.adapter import release
from radixspec.differential.adapter.directed.build import require_core
from radixspec.differential.adapter.hardware import kernels, machine, standins
from radixspec.differential.adapter.stack import TYPES, Stack
from radixspec.differential.adapter.theirs import Arguments, Params, Server
from radixspec.differential.errors import REFUSED_LAUNCH, NotOffered
from radixspec.differential.formats.files import digest_of
from radixspec.differential.formats.launch import Flags, Launch, Model, Variables
from radixspec.models.serving.scheduling import END_OF_TEXT, Scheduling
from radixspec.models.state import SWA

from . import architecture, taps
from .loop import Loop
from .server import Served

# What a launch without a model needs. None of these decides anything about the cache.
FIXED_FLAGS = """
    --attention-backend torch_native --load-format dummy --dtype bfloat16 --skip-tokenizer-init
    --log-level error --grammar-backend none --random-seed 0 --host 127.0.0.1 --nccl-port 1 --mem-fraction-static 0.8
    --hicache-io-backend direct --hicache-mem-layout page_first_direct
""".split()  # noqa: SIM905
_NO_GRAPHS = ("--disable-decode-cuda-graph", "--disable-prefill-cuda-graph")
_ON_DEVICE = {
    "cpu": ["--device", "cpu"],
    "cuda": ["--device", "cuda", "--sampling-backend", "pytorch", *_NO_GRAPHS],
}
_MODELS = tempfile.TemporaryDirectory(prefix="radixspec-")
_CACHE_GROUPS = ("Memory", "Schedule")
_CACHE_WORDS = ("radix", "hicache", "mamba", "checkpoints", "thinking-cache", "kv-events")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> None:  # type: ignore[override]
        raise ValueError(message)


@cache
def _parser() -> argparse.ArgumentParser:
    parser = _Parser()
    ServerArgs.add_cli_args(parser)
    return parser


@cache
def _folder_of(model: Model) -> Path:
    """One for each shape, since SGLang remembers what it has read from a path."""
    folder = Path(_MODELS.name, f"{os.getpid()}-{digest_of(model)}")
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(architecture.config_of(model)))
    return folder


def cache_flags() -> list[str]:
    """The target's own flags of memory and scheduling, and any other whose name speaks of the cache."""
    grouped = {
        name for group in _CACHE_GROUPS for name in getattr(getattr(server_args, group, None), "__annotations__", ())
    }
    flags = {f"--{name.replace('_', '-')}" for name in grouped} & _parser()._option_string_actions.keys()
    flags |= {flag for flag in _parser()._option_string_actions if any(word in flag for word in _CACHE_WORDS)}
    return sorted(flags - set(FIXED_FLAGS))


@contextmanager
def _refusals() -> Iterator[None]:
    try:
        yield
    except (ValueError, AssertionError, NotImplementedError) as refusal:
        raise NotOffered(f"{REFUSED_LAUNCH} ({str(refusal).partition('.')[0][:100]})") from None


@contextmanager
def launched(launch: Launch, device: str) -> Iterator[Callable[[str], Served]]:
    """Yields a function that starts a core. The cores share what SGLang keeps for each process."""
    with ExitStack() as undo:
        folder = Path(undo.enter_context(tempfile.TemporaryDirectory(prefix="radixspec-")))
        for standing_in in (
            torch.inference_mode(),
            patch.dict(os.environ, launch.variables | machine.variables(folder) | {"SGLANG_INVARIANT_CHECK": "2"}),
            patch.object(tempfile, "tempdir", str(folder)),  # PortArgs leaves files behind
            patch.dict(ModelRegistry.models, {architecture.name_of(launch.model): architecture.StandIn}),
            patch.object(mamba_hook, "get_platform", lambda: SimpleNamespace(is_cuda=True)),  # for extra_buffer
            # The watchdog signals the parent of a scheduler that pauses, and the writer leaves shared memory behind.
            patch.multiple(scheduler, create_scheduler_watchdog=_nothing, create_load_snapshot_writer=_nothing),
            patch.object(bootstrap, "init_parallel_runtime", _once(bootstrap.init_parallel_runtime)),
            # SGLang walks sets of requests, whose order follows memory addresses.
            patch.object(Req, "__hash__", lambda request: zlib.crc32(request.rid.encode())),
            standins.installed(device, False, release.timing()),
            standins.repeatable_addresses(),
            kernels.watched(launch.config(), device),
            machine.alone(device),
            taps.installed(),
        ):
            undo.enter_context(standing_in)
        undo.callback(reset_context)
        reset_context()
        with _refusals():
            words = ["--model-path", str(_folder_of(launch.model)), *FIXED_FLAGS, *_ON_DEVICE[device]]
            words += release.flags_of(launch)
            arguments = ServerArgs.from_cli_args(_parser().parse_args(words))
            arguments.resolve_once()
            arguments.check_server_args()
        yield partial(_start, launch, arguments, folder, undo)


def _nothing(*args: Params, **kwargs: Params) -> None:
    pass


def _once(call: Callable[..., None]) -> Callable[..., None]:
    calls = iter([call])
    return lambda *args, **kwargs: next(calls, _nothing)(*args, **kwargs)


def _start(launch: Launch, arguments: Arguments, folder: Path, undo: ExitStack, core: str) -> Served:
    loop, storage = undo.enter_context(Loop()), folder / core
    storage.mkdir()
    publish(arguments, role="scheduler", ranks=SpawnRanks(world_rank=0, gpu_id=0))
    ports = PortArgs.init_new(arguments)
    with (
        patch.object(
            ipc_channels, "get_zmq_socket", lambda _, __, name, ___: loop.socket(name == ports.scheduler_input_ipc_name)
        ),
        envs.SGLANG_UNIFIED_RADIX_TREE_CORE_BACKEND.override(core),
        envs.SGLANG_HICACHE_FILE_BACKEND_STORAGE_DIR.override(str(storage)),
        _sizing_refusals(),
    ):
        server = scheduler.Scheduler(arguments, ports)
    atexit.unregister(server.tree_cache.shutdown)
    require_core(server.tree_cache, core)
    # Only copies between tiers are put off. The rest runs at once, and is judged by its order.
    for name in ("forward_stream", "schedule_stream", "copy_stream"):
        getattr(server, name, SimpleNamespace()).eager = True
    server.model_config.think_end_ids = [END_OF_TEXT]  # a tokenizer would give it
    resolved = resolving_view(arguments)
    return Served(server, loop, _stack_of(launch, resolved, server), _scheduling_of(resolved, server), storage, launch)


@contextmanager
def _sizing_refusals() -> Iterator[None]:
    """Some launches are refused only as the pools are built. Such an error names a flag, or says that it is one."""
    try:
        yield
    except (ValueError, RuntimeError, AssertionError) as refusal:
        if not any(word in str(refusal) for word in ("--", "too small", "support")):
            raise
        raise NotOffered(f"{REFUSED_LAUNCH} ({str(refusal).partition('.')[0][:100]})") from None


def _stack_of(launch: Launch, resolved: Arguments, server: Server) -> Stack:
    values = {name: getattr(resolved, name, None) for name in Flags.__struct_fields__}
    values |= {
        name: getattr(envs, name).get()
        for name in Variables.__struct_fields__
        if hasattr(getattr(envs, name, None), "get")
    }
    cache, allocator, page = server.tree_cache, server.token_to_kv_pool_allocator, server.page_size
    pools = {"full_pages": getattr(allocator, "full_attn_allocator", allocator).size // page}
    if launch.model.window:
        pools["swa_pages"] = allocator.swa_attn_allocator.size // page
    config = launch.config(values, **pools, load_back_threshold=getattr(cache, "load_back_threshold", 1))
    if config.mamba:
        release.ready_states(server)
    kinds = {name: TYPES[name] for name in config.settings().components}
    sub_pools, layers = {SWA: SWA} if config.window else {}, architecture.layers_of(launch.model)
    rows, pool = server.req_to_token_pool, allocator.get_kvcache()
    return Stack(config, server.device, rows, pool, allocator, cache, kinds, sub_pools, layers)


def _scheduling_of(resolved: Arguments, server: Server) -> Scheduling:
    chunk, by_priority = resolved.chunked_prefill_size, resolved.enable_priority_scheduling
    preempts = by_priority and not resolved.disable_priority_preemption
    return Scheduling(
        overlaps=not resolved.disable_overlap_schedule,
        most_running=server.max_running_requests,  # it is cut to what the pools hold
        chunk=chunk if chunk and chunk > 0 else None,
        most_prefilled=resolved.prefill_max_requests,
        prefill_tokens=server.max_prefill_tokens,
        most_queued=resolved.max_queued_requests,
        mixes=bool(resolved.enable_mixed_chunk and chunk and chunk > 0),
        queue_policy=resolved.schedule_policy,
        by_priority=by_priority,
        low_first=resolved.schedule_low_priority_values_first,
        preempts_beyond=resolved.priority_scheduling_preemption_threshold if preempts else None,
        retracts_by_priority=resolved.retraction_policy == "priority",
        strips_thinking=resolved.strip_thinking_cache,
        tracks_lazily=resolved.mamba_radix_cache_strategy == "extra_buffer_lazy",
        least_prefetched=getattr(server.tree_cache, "prefetch_threshold", 1),
    )
