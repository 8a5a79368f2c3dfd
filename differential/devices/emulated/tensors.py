"""Tensors that say they are on a GPU. As on hardware, one that meets a host tensor in an operation is an error."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils import _device

from .memory import addressed, is_on_device, is_pinned, pin, put_on_device

GPU = torch.device("cuda", 0)
Call = Callable[..., Any]
plainly = torch._C.DisableTorchFunction


def _tensors_in(values: Iterable[object]) -> list[Tensor]:
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, list | tuple) and value and not isinstance(value[0], int | float):
            found += _tensors_in(value)
    return found


def _means_the_gpu(device: object) -> bool:
    return isinstance(device, int) or str(device).startswith("cuda")


def _mixed(name: str) -> RuntimeError:
    return RuntimeError(f"Expected all tensors to be on the same device, but {name} got both cuda:0 and cpu")


def _placed(result: Tensor, source: object, to_the_gpu: bool) -> Tensor:
    """Where no copy was needed on the CPU, one is made if the data changes sides or belongs to an array."""
    if is_on_device(result) != to_the_gpu and (
        result.untyped_storage() is source.untyped_storage()
        if isinstance(source, Tensor)
        else hasattr(source, "__array_interface__")
    ):
        result = result.clone()
    if to_the_gpu:
        put_on_device(result)
    return result


def _to(tensor: Tensor, *args: Any, copy: bool = False, **kwargs: Any) -> Tensor:
    if args and isinstance(args[0], Tensor):
        args = (GPU if is_on_device(args[0]) else "cpu", args[0].dtype, *args[1:])
    device, dtype, _, layout = torch._C._nn._parse_to(*args, **kwargs)
    if device is not None and device.type == "meta":
        return tensor.to(device, dtype)
    result = tensor.to(dtype=dtype, copy=copy, memory_format=layout or torch.preserve_format)
    return _placed(result, tensor, is_on_device(tensor) if device is None else _means_the_gpu(device))


def _index(tensor: Tensor, index: object) -> list[Tensor]:
    indices = [it for it in _tensors_in(index if isinstance(index, tuple) else [index]) if it.dim()]
    if not is_on_device(tensor) and any(map(is_on_device, indices)):
        raise RuntimeError("indices should be either on cpu or on the same device as the indexed tensor (cpu)")
    return indices


def _get_item(tensor: Tensor, index: object) -> Tensor:
    _index(tensor, index)
    result = tensor[index]
    if is_on_device(tensor):
        put_on_device(result)
    return result


def _set_item(tensor: Tensor, index: object, value: object) -> None:
    """With slices alone it is a copy, which may cross."""
    is_scatter = _index(tensor, index) and isinstance(value, Tensor) and value.numel() > 1
    if is_scatter and is_on_device(value) != is_on_device(tensor):
        raise _mixed("index_put_")
    tensor[index] = value


def _data_ptr(tensor: Tensor) -> int:
    if is_on_device(tensor) or is_pinned(tensor):
        addressed.add(tensor.untyped_storage())
    return int(tensor.data_ptr())


def _on_the_host_only(call: Call) -> Call:
    def checked(tensor: Tensor, *args: object, force: bool = False, **kwargs: object) -> object:
        if is_on_device(tensor) and not force:
            raise TypeError(f"{call.__name__} takes no cuda:0 tensor. Use Tensor.cpu() first.")
        return call(tensor, *args, **kwargs)

    return checked


_HANDLERS: dict[Call, Call] = {
    Tensor.device.__get__: lambda tensor: GPU if is_on_device(tensor) else tensor.device,
    Tensor.is_cuda.__get__: is_on_device,
    Tensor.is_cpu.__get__: lambda tensor: tensor.is_cpu and not is_on_device(tensor),
    Tensor.get_device: lambda tensor: is_on_device(tensor) - 1,
    Tensor.to: _to,
    Tensor.cpu: lambda tensor: _to(tensor, "cpu"),
    Tensor.cuda: lambda tensor, *_, **__: _to(tensor, GPU),
    Tensor.__getitem__: _get_item,
    Tensor.__setitem__: _set_item,
    Tensor.data_ptr: _data_ptr,
    Tensor.is_pinned: is_pinned,
    Tensor.pin_memory: _on_the_host_only(lambda tensor: tensor if is_pinned(tensor) else pin(tensor.clone())),
    Tensor.numpy: _on_the_host_only(Tensor.numpy),
    Tensor.__array__: _on_the_host_only(Tensor.__array__),
}
# These either make no tensor, or may mix the sides.
_UNCHECKED = {
    Tensor.shape.__get__, Tensor.dtype.__get__, Tensor.__len__, Tensor.numel, Tensor.size, Tensor.dim, Tensor.stride,
    Tensor.tolist, Tensor.item, Tensor.copy_, Tensor.view, Tensor.view_as, Tensor.untyped_storage, torch.device,
}  # fmt: skip
# Of these, only the first operand says where the work is done.
_LED_BY_THE_FIRST = {
    Tensor.index_put_, Tensor.index_put, Tensor.expand_as, Tensor.reshape_as, Tensor.tensor_split, torch.tensor_split,
    torch._foreach_copy_,
}  # fmt: skip
_FACTORIES = _device._device_constructors()


def _operation(call: Call, args: tuple[object, ...], kwargs: dict[str, object]) -> object:
    operands = _tensors_in(args) + _tensors_in(kwargs.values())
    operands, device = operands[:1] if call in _LED_BY_THE_FIRST else operands, kwargs.get("device")
    if call in _FACTORIES:
        operands = operands if args and isinstance(args[0], Tensor) else []  # a list of scalars is read
        device = _device.CURRENT_DEVICE if device is None else device
    is_pinned_result = kwargs.pop("pin_memory", False)
    if device is not None and str(device) != "meta":
        result = call(*args, **kwargs | {"device": "cpu"})
        result = _placed(result, args[0] if args else None, _means_the_gpu(device))
    elif any(sides := list(map(is_on_device, operands))):
        if not all(sides) and any(it.dim() and not side for it, side in zip(operands, sides, strict=True)):
            raise _mixed(getattr(call, "__name__", "an operation"))
        result = call(*args, **kwargs)
        for tensor in _tensors_in([result]):
            put_on_device(tensor)
    else:
        result = call(*args, **kwargs)
    return pin(result) if is_pinned_result else result


class _Sides(TorchFunctionMode):  # type: ignore[misc]
    def __torch_function__(
        self, call: Call, _: object, args: tuple[object, ...] = (), kwargs: dict[str, object] | None = None
    ) -> object:
        if call in _UNCHECKED:
            return call(*args, **kwargs or {})
        if handler := _HANDLERS.get(call):
            return handler(*args, **kwargs or {})
        return _operation(call, args, dict(kwargs or {}))


def install() -> None:
    """A mode holds for one thread."""
    run = threading.Thread.run

    def run_with_sides(thread: threading.Thread) -> None:
        with _Sides():
            run(thread)

    threading.Thread.run = run_with_sides  # type: ignore[method-assign, assignment]
    _Sides().__enter__()
