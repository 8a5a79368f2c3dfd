"""Which memory counts as the device's, and which of it a kernel may touch."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterable
from typing import NamedTuple
from weakref import WeakSet

import torch

_LEAST_ADDRESS = 1 << 24  # above any slot number


class Span(NamedTuple):
    start: int
    end: int


registered: dict[int, Span] = {}  # host memory, by its start
addressed: WeakSet[torch.UntypedStorage] = WeakSet()  # those whose address may be in a pointer table


def is_on_device(tensor: torch.Tensor) -> bool:
    """The mark is on the storage, so views share it."""
    return hasattr(tensor.untyped_storage(), "is_on_device")


def put_on_device(tensor: torch.Tensor) -> None:
    tensor.untyped_storage().is_on_device = True


def pin(tensor: torch.Tensor) -> torch.Tensor:
    tensor.untyped_storage().was_pinned = True
    return tensor


def is_pinned(tensor: torch.Tensor) -> bool:
    start = tensor.data_ptr()
    return hasattr(tensor.untyped_storage(), "was_pinned") or any(a <= start < b for a, b in registered.values())


def span_of(storage: torch.UntypedStorage) -> Span:
    return Span(storage.data_ptr(), storage.data_ptr() + storage.nbytes())


def reach_of(arguments: Iterable[object]) -> tuple[list[Span], list[Span]]:
    """What a kernel with these arguments may touch, and the pageable host memory among them."""
    reachable: list[Span] = []
    pageable: list[Span] = []
    addresses: list[int] = []
    for each in arguments:
        if isinstance(each, torch.Tensor):
            (reachable if is_on_device(each) or is_pinned(each) else pageable).append(span_of(each.untyped_storage()))
            if each.dtype in (torch.int64, torch.uint64):
                words = each.numpy()
                addresses += words[words > _LEAST_ADDRESS].tolist()
        elif isinstance(each, int) and each > _LEAST_ADDRESS:
            addresses.append(each)
    addresses.sort()
    for span in (*registered.values(), *map(span_of, addressed)) if addresses else ():
        if bisect_left(addresses, span.start) < bisect_left(addresses, span.end):
            reachable.append(span)
    return reachable, pageable
