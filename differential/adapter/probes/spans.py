"""Keys and slot lists whose ends are symbols, and the means to run SGLang's Python core on them."""

from __future__ import annotations

import builtins
import sys
from collections.abc import Callable
from typing import Any

from sglang.srt.mem_cache.unified_cache.unified_tree_core import UnifiedTreeCore

from radixspec.invariants.proofs.symbols import Outputs, Symbol, Unliftable, Variables, lift

from .apart import made_progress


class Span:
    """Positions [start, end) of one sequence. It serves as their tokens and as their slots."""

    extra_key = cache_salt = None

    def __init__(self, start: Any, end: Any) -> None:
        self.start, self.end = start, end

    def __getattr__(self, name: str) -> Any:
        raise Unliftable(f"it uses `{name}` of a key or a tensor")

    def __getitem__(self, part: slice) -> Span:
        def position(index: Any, default: Any) -> Any:
            if index is None:
                return default
            return max(self.end + index, self.start) if index < 0 else min(self.start + index, self.end)

        if not isinstance(part, slice) or part.step is not None:
            raise Unliftable("it picks single slots")
        start, end = position(part.start, self.start), position(part.stop, self.end)
        return Span(start, max(start, end))

    def holds(self, position: Any) -> Any:
        return (self.start <= position) & (position < self.end)

    def numel(self) -> Any:
        return self.end - self.start

    def clone(self) -> Span:
        return self

    def page_aligned(self, page_size: int) -> Span:
        return self

    def maybe_to_bigram_view(self, is_eagle: bool, value: Any = None) -> tuple[Span, Any]:
        return self, value

    def child_key(self, page_size: int) -> str:
        return "the only child"

    def match(self, other: Span, page_size: int) -> Any:
        return min(self.numel(), other.numel())


def _length(value: Any) -> Any:
    return value.numel() if isinstance(value, Span) else builtins.len(value)


def is_symbolic(*values: Any) -> bool:
    return any(isinstance(value, Symbol) for value in values)


def lift_core(function: Callable[[Any], Outputs], variables: Variables, unliftable: str) -> dict[str, Any]:
    # The built-in `len` insists on a plain integer.
    package = UnifiedTreeCore.__module__.rpartition(".")[0]
    for name, module in list(sys.modules.items()):
        if name.startswith(package):
            vars(module)["len"] = _length

    def watched(given: Any) -> Outputs:
        made_progress()
        return function(given)

    return {"lifted": tuple(lift(watched, variables, unliftable))}
