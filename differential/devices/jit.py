"""SGLang only warns when a kernel does not build, and falls back to another. A pass would then say nothing of it."""

import signal
from collections.abc import Callable
from functools import partial

from radixspec.differential.errors import NoKernel

_failed: dict[str, NoKernel] = {}  # each attempt takes seconds


def _built(load: Callable[..., object], *name: str, **options: list[str]) -> object:
    key = repr([name, options])
    if key not in _failed:
        left, _ = signal.setitimer(signal.ITIMER_REAL, 0)  # waiting for a compiler is no hang
        try:
            return load(*name, **options)
        except Exception as error:
            lines = str(error).strip().splitlines() or [type(error).__name__]
            cause = next((line for line in lines if "error" in line or "undefined" in line), lines[0])
            files = ", ".join(options.get("cuda_files") or options.get("cpp_files") or name)
            _failed[key] = NoKernel(f"{files} does not build ({cause.strip()[-200:]})")
        finally:
            signal.setitimer(signal.ITIMER_REAL, left)
    raise _failed[key]


def refuse_fallbacks() -> None:
    from sglang.kernels.jit import utils

    utils.load_jit = partial(_built, utils.load_jit)
