"""A machine for one whole scheduler: process groups that open no socket, and memory that needs no pinning."""

from __future__ import annotations

import gc
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from unittest.mock import patch

import psutil
import torch
from sglang.srt.distributed import parallel_state
from sglang.srt.layers import sampler
from sglang.srt.utils import numa_utils
from torch.testing._internal.distributed.fake_pg import FakeStore

from radixspec.differential.adapter.theirs import Params, Result

MEMORY = 64 << 30


def variables(folder: Path) -> dict[str, str]:
    """Without these SGLang dials out to learn its address, and picks a port to listen on."""
    return {"SGLANG_HOST_IP": "127.0.0.1", "SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": f"file://{folder}/rendezvous"}


def unpinned(make: Callable[..., Result], *arguments: Params, pin_memory: bool = False, **options: Params) -> Result:
    return make(*arguments, **options)


@contextmanager
def installed(device: str) -> Iterator[None]:
    """torch's fake backend starts no thread, so a worker can still fork afterwards. See also `network`."""
    start, new_group = torch.distributed.init_process_group, torch.distributed.new_group
    groups: dict[str, Params] = {
        "init_process_group": lambda rank, world_size, **_: start(
            "fake", store=FakeStore(), rank=rank, world_size=world_size
        ),
        "new_group": lambda ranks=None, **_: new_group(ranks, backend="fake"),
        "monitored_barrier": lambda *_, **__: None,  # only gloo has it
    }
    with ExitStack() as undo:
        undo.enter_context(patch.multiple(torch.distributed, **groups))
        undo.enter_context(patch.object(numa_utils, "init_threads_binding", lambda **_: None))
        # Pools are sized by --max-total-tokens, and whether they fit must not depend on this machine's other work.
        memory = psutil.virtual_memory()._replace(total=MEMORY, available=MEMORY)
        undo.enter_context(patch.object(psutil, "virtual_memory", lambda: memory))
        makers: dict[str, Params] = {
            name: partial(unpinned, getattr(torch, name)) for name in ("zeros", "empty", "tensor")
        }
        if device == "cpu":
            undo.enter_context(patch.multiple(torch, **makers))
        else:  # the threads of that kernel cooperate, and it has no part in the cache
            undo.enter_context(patch.object(sampler, "sampler_argmax", partial(torch.argmax, dim=-1)))
        # SGLang's own collections and counts walk the whole heap, and a freeze would keep each case's garbage.
        undo.enter_context(patch.multiple(gc, collect=int, freeze=int, get_freeze_count=int, get_objects=lambda *_: []))
        undo.callback(parallel_state.destroy_distributed_environment)
        undo.callback(parallel_state.destroy_model_parallel)
        yield
