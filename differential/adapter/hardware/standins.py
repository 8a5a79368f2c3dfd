"""Stand-ins for hardware. docs/stand-ins.md lists them."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from importlib import import_module
from random import Random
from types import SimpleNamespace
from unittest.mock import patch

import torch
from sglang.srt.layers.attention.dsv4 import unified_kv_gate
from sglang.srt.mem_cache import memory_pool_host
from sglang.srt.mem_cache.allocator import paged
from sglang.srt.mem_cache.pool_host import base, common, mamba, mha, mla
from sglang.srt.mem_cache.unified_cache.unified_tree_core import UnifiedTreeNode

from radixspec.differential.adapter.theirs import Arguments, Params, Tensor
from radixspec.models.state import DEVICE, HOST

from . import accesses, streams
from .accesses import Touch

Replacement = tuple[object, str, object]  # an owner, the name of its attribute, and what stands in


class Clock:
    """Virtual time for prefetch deadlines. The rank that is running sets it."""

    now = 0.0


def _rows(indices: torch.Tensor, page_size: int) -> torch.Tensor:
    """The kernels read one index per page and copy the page from there."""
    return (indices[::page_size, None] + torch.arange(page_size)).flatten()


def _across_devices(work: Callable[[], None]) -> Callable[[], None]:
    def unchecked() -> None:
        with torch._C.DisableTorchFunction():  # under emulation, indexing may not mix host and device
            work()

    return unchecked


def _copy(
    to_host: bool, device: list[Tensor], rows: Tensor, host: list[Hashable], host_rows: Tensor, work: Callable[[], None]
) -> None:
    on_device, on_host = rows.tolist(), host_rows.tolist()
    touches = [Touch(buffer.data_ptr(), DEVICE, on_device, not to_host) for buffer in device]
    touches += [Touch(buffer, HOST, on_host, to_host) for buffer in host]
    accesses.launch("a copy to the host" if to_host else "a load-back", touches, _across_devices(work))


def _all_layers_to_host(
    src_ptrs: list[Tensor], dst_ptrs: list[Tensor], src_indices: Tensor, dst_indices: Tensor, page_size: int
) -> None:
    rows, pages = _rows(src_indices, page_size), dst_indices[::page_size] // page_size
    layers = len(src_ptrs) // len(dst_ptrs)

    def copy() -> None:
        for index, source in enumerate(src_ptrs):
            target = dst_ptrs[index // layers][:, index % layers]
            target[pages] = source[rows].view(target.dtype).reshape(len(pages), *target.shape[1:])

    host: list[Hashable] = [(buffer.data_ptr(), layer) for buffer in dst_ptrs for layer in range(layers)]
    _copy(True, src_ptrs, rows, host, dst_indices, copy)


def _layer_to_device(
    src_ptrs: list[Tensor],
    dst_ptrs: list[Tensor],
    src_indices: Tensor,
    dst_indices: Tensor,
    layer_id: int,
    page_size: int,
) -> None:
    rows, pages = _rows(dst_indices, page_size), src_indices[::page_size] // page_size

    def copy() -> None:
        for source, target in zip(src_ptrs, dst_ptrs, strict=True):
            target[rows] = source[pages, layer_id].view(target.dtype).reshape(len(rows), *target.shape[1:])

    _copy(False, dst_ptrs, rows, [(buffer.data_ptr(), layer_id) for buffer in src_ptrs], src_indices, copy)


def _layer_to_layer(
    src_layers: list[Tensor], dst_layers: list[Tensor], src_indices: Tensor, dst_indices: Tensor, page_size: int
) -> None:
    source_rows, target_rows = src_indices.clone(), dst_indices.clone()

    def copy() -> None:
        for source, target in zip(src_layers, dst_layers, strict=True):
            target[target_rows] = source[source_rows]

    touches = [Touch(buffer.data_ptr(), "source", source_rows.tolist(), False) for buffer in src_layers]
    touches += [Touch(buffer.data_ptr(), "target", target_rows.tolist(), True) for buffer in dst_layers]
    accesses.launch("a copy between tiers", touches, _across_devices(copy))


KERNEL_MODULES = (mha, mla, mamba, memory_pool_host, import_module("sglang.srt.mem_cache.pool_host.dsa"))
_KERNELS = {
    "transfer_kv_all_layer_direct_lf_pf": _all_layers_to_host,
    "transfer_kv_per_layer_direct_pf_lf": _layer_to_device,
    "transfer_kv_direct": _layer_to_layer,
}


@contextmanager
def _leaving_nothing_pinned() -> Iterator[None]:
    """A later case's pool may get the same address, which CUDA would refuse. Even a pool that was half built counts."""
    buffers, register = [], common._cuda_host_register

    def noted(buffer: Tensor, *args: Params, **kwargs: Params) -> None:
        register(buffer, *args, **kwargs)
        buffers.append(buffer)

    try:
        with patch.object(common, "_cuda_host_register", noted):
            yield
    finally:
        torch.cuda.synchronize()
        for buffer in buffers:
            common._cuda_host_unregister(buffer)


@contextmanager
def installed(device: str, ring: bool, timing: list[Replacement]) -> Iterator[None]:
    # SGLang keeps 10 GiB free for the rest of a server, which is not here, and which a laptop may not have.
    replacements = [*timing, (base, "HICACHE_HOST_MEMORY_RESERVE_BYTES", 0)]
    if ring:
        replacements.append((unified_kv_gate, "is_unified_kv_triton", lambda: True))
    module = torch.get_device_module(device)
    replacements += [(module, name, getattr(streams, name)) for name in ("Stream", "Event", "StreamContext")]
    replacements += [(module, "stream", streams.StreamContext), (module, "current_stream", streams.current_stream)]
    if device == "cpu":
        replacements += [
            (torch.Tensor, "pin_memory", lambda self: self),
            (common, "_cuda_host_register", lambda *args, **kwargs: None),
        ]
    else:
        # Queued work keeps its tensors alive.
        replacements += [(torch.Tensor, "record_stream", lambda *_: None)]
        replacements += [(streams.Device, "catch_up", torch.cuda.synchronize)]
    accesses.forget()
    with ExitStack() as undo:
        for owner, name, replacement in replacements:
            undo.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, replacement)
        if device != "cpu":
            undo.enter_context(_leaving_nothing_pinned())
        if device == "cpu" or hasattr(import_module("sgl_kernel"), "IS_ABSENT"):
            # Without CUDA these modules do not import their kernels at all.
            for module in KERNEL_MODULES:
                undo.enter_context(patch.dict(vars(module), _KERNELS))
        yield


@contextmanager
def repeatable_addresses(rank: int = 0) -> Iterator[None]:
    """The Python core walks sets of nodes, whose order follows memory addresses. These are as arbitrary, but repeat."""
    addresses, create = Random(rank), UnifiedTreeNode.__init__

    def create_somewhere(node: UnifiedTreeNode, *args: Params, **kwargs: Params) -> None:
        node.address = addresses.getrandbits(40)
        create(node, *args, **kwargs)

    with patch.multiple(UnifiedTreeNode, __init__=create_somewhere, __hash__=lambda node: node.address):
        yield


class OnCpu:
    """Stands in for a Triton kernel, which is launched as kernel[grid](...)."""

    def __init__(self, function: Callable[..., None]) -> None:
        self.function = function

    def __getitem__(self, grid: object) -> Callable[..., None]:
        return self.function


def unified_allocation_kernels() -> AbstractContextManager[object]:
    """The unified pool launches these Triton kernels on any device. SGLang has CPU twins for its other pools."""
    from sglang.srt.mem_cache.kv.alloc import chain  # older releases lack it

    def decode(ends: Tensor, last_slots: Tensor, free_pages: Tensor, out: Tensor, page: int) -> None:
        paged.alloc_decode_naive(ends, last_slots, free_pages, out, page, int(((ends - 1) % page == 0).sum()))

    extend = OnCpu(lambda *arguments: paged.alloc_extend_naive(*arguments, "cpu"))
    return patch.multiple(chain, alloc_extend_kernel=extend, alloc_decode_kernel=OnCpu(decode))


def linker_clock() -> AbstractContextManager[object]:
    from sglang.srt.mem_cache.unified_cache import unified_cache_linker  # older releases lack it

    clock = SimpleNamespace(perf_counter=lambda: Clock.now)
    return patch.object(unified_cache_linker, "time", clock)


def set_state_chunk(server_args: Arguments, size: int) -> None:
    """A server takes the larger of the model's chunk and the page."""
    server_args._mamba_cache_chunk_size = size
