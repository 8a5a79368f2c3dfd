"""A key or a tensor of slots whose ends are symbols."""

from __future__ import annotations

from .symbols import StandIn, Unliftable, Value

TOKEN = 1


class Span(StandIn):
    """Positions [start, end) of one sequence."""

    def __init__(self, kind: type, start: Value, end: Value) -> None:
        self.kind, self.start, self.end = kind, start, end

    def __getitem__(self, part: slice) -> Span:
        def position(index: Value, default: Value) -> Value:
            if index is None:
                return default
            return max(self.end + index, self.start) if index < 0 else min(self.start + index, self.end)

        if not isinstance(part, slice) or part.step is not None:
            raise Unliftable("it picks single tokens or slots")
        start, end = position(part.start, self.start), position(part.stop, self.end)
        return type(self)(self.kind, start, max(start, end))

    def length(self) -> Value:
        return self.end - self.start


class Slots(Span):
    """Each slot has the number of its position."""

    numel = Span.length

    def clone(self) -> Slots:
        return Slots(self.kind, self.start, self.end)


class Tokens(Span):
    """All tokens are TOKEN, without bigrams and in pages of one."""

    extra_key = cache_salt = None

    def __bool__(self) -> bool:  # type: ignore[override]
        return bool(self.length() > 0)

    def page_aligned(self, page_size: int) -> Tokens:
        return self if page_size == 1 else self.refuse()

    def maybe_to_bigram_view(self, is_eagle: bool, value: Slots | None = None) -> tuple[Tokens, Slots | None]:
        return self.refuse() if is_eagle else (self, value)

    def child_key(self, page_size: int = 1) -> int:
        return TOKEN if page_size == 1 and self else self.refuse()

    def match(self, other: Tokens, page_size: int = 1) -> Value:
        return min(self.length(), other.length()) if page_size == 1 else self.refuse()


def holds(slots: Slots, position: Value) -> Value:
    return (slots.start <= position) & (position < slots.end)
