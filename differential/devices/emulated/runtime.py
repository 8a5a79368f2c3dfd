"""What torch.cuda answers, for a device that is not there."""

from contextlib import nullcontext
from functools import partial
from types import SimpleNamespace

import torch

from .memory import Span, registered

MEMORY = 64 << 30
ALREADY_REGISTERED, NOT_REGISTERED = 712, 713
NAME = "an emulated GPU"
CAPABILITY = [8, 0]  # which has no TMA, whose threads cooperate
_ANSWERS = {
    "is_available": True,
    "device_count": 1,
    "current_device": 0,
    "get_device_name": NAME,
    "mem_get_info": (MEMORY, MEMORY),
    "is_current_stream_capturing": False,
    "device": nullcontext(),
    **dict.fromkeys(("memory_allocated", "memory_reserved", "max_memory_allocated"), 0),
    **dict.fromkeys(("_lazy_init", "set_device", "synchronize", "empty_cache", "manual_seed_all")),
}


def _register(start: int, size: int, flags: int) -> int:
    if any(start < other.end and other.start < start + size for other in registered.values()):
        return ALREADY_REGISTERED
    registered[start] = Span(start, start + size)
    return 0


def _answer(value: object, /, *args: object, **kwargs: object) -> object:
    return value


def install() -> None:
    runtime = SimpleNamespace(
        cudaHostRegister=_register,
        cudaHostUnregister=lambda start: 0 if registered.pop(start, None) else NOT_REGISTERED,
        cudaGetErrorString={ALREADY_REGISTERED: "already registered", NOT_REGISTERED: "not registered"}.get,
    )
    properties = SimpleNamespace(
        name=NAME, major=CAPABILITY[0], minor=CAPABILITY[1], total_memory=MEMORY, multi_processor_count=2, warp_size=32,
        is_integrated=False, uuid="emulated",
    )  # fmt: skip
    own = {"cudart": runtime, "get_device_properties": properties, "get_device_capability": tuple(CAPABILITY)}
    for name, value in (_ANSWERS | own).items():
        setattr(torch.cuda, name, partial(_answer, value))
    torch.version.cuda = torch.version.cuda or "13.0"
