"""Values that stand for any integer, truth value or text, and record what is done with them as SMT-LIB terms.

A truth test on a symbol forks the run. Whatever a symbol cannot do exactly as a real value would, it refuses.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from functools import cache, reduce
from typing import Any, NoReturn, TypeAlias

from .orderings import CONSTANT, Orderings, Sum, combine, negation

MOST_QUESTIONS_ON_A_PATH = 1_000
_KINDS = {"Bool": bool, "Int": int, "String": str}
BOOLEAN = (False, True)
Value: TypeAlias = Any  # a bool, an int or a str, or a Symbol in its place
# Each variable's values. An integer takes every value in a proof, and these where code has to be run instead.
Variables = Mapping[str, Sequence[Value]]
Outputs = Mapping[str, Value]


class Unliftable(BaseException):
    """The code needs a real value. The path remembers that, so it is no use to catch this."""

    def __init__(self, reason: str) -> None:
        super().__init__(reason)
        if path := current_path.get():
            path.refusal = path.refusal or reason


class StandIn:
    """Takes the place of a real value of the type `kind`."""

    kind: type

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self.kind

    def __getattr__(self, name: str) -> NoReturn:
        raise Unliftable(f"it uses `{name}` of a {self.kind.__name__}")

    def refuse(self, *_: object) -> NoReturn:
        raise Unliftable(f"it needs a real {self.kind.__name__}")

    def length(self) -> Value:
        self.refuse()

    __index__ = __hash__ = __repr__ = __format__ = __len__ = __iter__ = __reduce_ex__ = refuse
    __eq__ = __bool__ = refuse


def _operator(
    template: str, at_infinity: object = None, signs: tuple[int, int] | None = None, offset: int = 0
) -> Value:
    """With `signs`, the result is linear in its operands. For a comparison, that sum is then at most zero."""
    sort = "Bool" if template[1] in "<>" else "Int"

    def apply(left: Symbol, right: Value) -> Value:
        if isinstance(right, float) and right == math.inf and at_infinity is not None and left.sort != "String":
            return at_infinity
        right = symbol_of(right)
        result = Symbol(template.format(a=_integer(left), b=_integer(right)), sort)
        if signs and left.sort == right.sort == "Int" and left.linear is not None and right.linear is not None:
            result.linear = combine(combine({CONSTANT: offset}, left.linear, signs[0]), right.linear, signs[1])
        return result

    return apply


def _connective(name: str) -> Callable[[Symbol, Value], Value]:
    def apply(left: Symbol, right: Value) -> Value:
        if {left.sort, symbol_of(right).sort} != {"Bool"}:
            raise Unliftable("it works on the bits of a number")
        return Symbol(f"({name} {left.term} {symbol_of(right).term})", "Bool")

    return apply


class Symbol(StandIn):
    def __init__(self, term: str, sort: str, linear: Sum | None = None) -> None:
        self.term, self.sort, self.linear = term, sort, linear
        self.kind = _KINDS[sort]
        # What a truth value compares, so that a path is asked nothing that it has settled.
        self.equates: tuple[Symbol, Value] | None = None
        self.names: tuple[str, str] | None = None  # a term, and the text that it equals
        self.negates: Symbol | None = None

    __add__ = __radd__ = _operator("(+ {a} {b})", math.inf, (1, 1))
    __sub__ = _operator("(- {a} {b})", signs=(1, -1))
    __rsub__ = _operator("(- {b} {a})", signs=(-1, 1))
    __mul__ = __rmul__ = _operator("(* {a} {b})")
    __lt__ = _operator("(< {a} {b})", True, (1, -1), 1)
    __le__ = _operator("(<= {a} {b})", True, (1, -1))
    __gt__ = _operator("(> {a} {b})", False, (-1, 1), 1)
    __ge__ = _operator("(>= {a} {b})", False, (-1, 1))
    __and__ = __rand__ = _connective("and")
    __or__ = __ror__ = _connective("or")
    __hash__ = StandIn.refuse

    def __floordiv__(self, other: Value) -> Value:
        a, b = _integer(self), _integer(other)
        if other == 0:
            raise ZeroDivisionError("integer division or modulo by zero")
        # Python rounds down, and SMT-LIB does so only for a positive divisor.
        return Symbol(f"(ite (> {b} 0) (div {a} {b}) (div (- {a}) (- {b})))", "Int")

    def __rfloordiv__(self, other: Value) -> Value:
        return symbol_of(other) // self

    def __mod__(self, other: Value) -> Value:
        return self - self // other * other

    def __rmod__(self, other: Value) -> Value:
        return symbol_of(other) % self

    def __neg__(self) -> Value:
        return 0 - self

    def __abs__(self) -> Value:
        return -self if self < 0 else self + 0

    def __eq__(self, other: object) -> Value:  # type: ignore[override]
        if other is None or (self.sort == "String") != (symbol_of(other).sort == "String"):
            return False
        left, right, _ = _alike(self, other)
        equal = Symbol(f"(= {left} {right})", "Bool")
        equal.equates = (self, other) if self.sort == "Int" and self.linear is not None else None
        equal.names = (self.term, other) if type(other) is str else None
        return left == right or equal

    def __ne__(self, other: object) -> Value:
        if not isinstance(equal := self == other, Symbol):
            return not equal
        unequal = Symbol(f"(not {equal.term})", "Bool")
        unequal.negates = equal
        return unequal

    def __bool__(self) -> bool:  # type: ignore[override]
        if self.negates is not None:
            return not self.negates
        if self.equates:
            left, right = self.equates
            return bool(left <= right and left >= right)
        if self.sort != "Bool":
            return not self == ("" if self.sort == "String" else 0)  # noqa: SIM201
        path = current_path.get()
        return path.answer(self) if path else self.refuse()


def is_symbolic(value: Value) -> bool:
    """To guarded code, `isinstance(value, Symbol)` is false, as for a real value."""
    return isinstance(value, Symbol)


def symbol_of(value: Value) -> Symbol:
    if isinstance(value, Symbol):
        return value
    if type(value) is bool:
        return Symbol(str(value).lower(), "Bool")
    if type(value) is int:
        return Symbol(str(value) if value >= 0 else f"(- {-value})", "Int", {CONSTANT: value})
    if type(value) is str:
        return Symbol(_quoted(value), "String")
    raise Unliftable(f"it computes with a {type(value).__name__}")


@cache
def _quoted(text: str) -> str:
    letters = (each if each.isascii() and each.isalnum() else f"\\u{{{ord(each):x}}}" for each in text)
    return f'"{"".join(letters)}"'


def _integer(value: Value) -> str:
    symbol = symbol_of(value)
    if symbol.sort == "String":
        raise Unliftable("it computes with text")
    return f"(ite {symbol.term} 1 0)" if symbol.sort == "Bool" else symbol.term


def _alike(one: Value, other: Value) -> tuple[str, str, str]:
    one, other = symbol_of(one), symbol_of(other)
    return (one.term, other.term, one.sort) if one.sort == other.sort else (_integer(one), _integer(other), "Int")


def choose(condition: Value, then: Value, otherwise: Value) -> Value:
    """`then if condition else otherwise`, without a fork."""
    if not isinstance(condition, Symbol):
        return then if condition else otherwise
    left, right, sort = _alike(then, otherwise)
    return then if left == right else Symbol(f"(ite {condition.term} {left} {right})", sort)


def every(*conditions: Value) -> Value:
    return reduce(lambda both, condition: both & condition, conditions, True)


def implies(premise: Value, conclusion: Value) -> Value:
    return choose(premise, conclusion, True)


def among(value: Value, values: Sequence[Value]) -> Value:
    return reduce(lambda either, each: either | (value == each), values, False)


def declare(variables: Variables) -> dict[str, Symbol]:
    sorts = {name: symbol_of(values[0]).sort for name, values in variables.items()}
    return {name: Symbol(name, sort, {name: 1} if sort == "Int" else None) for name, sort in sorts.items()}


class Path:
    """One run's answers to the truth tests on symbols. It gives the `first` ones, and then says yes."""

    def __init__(self, first: dict[str, bool]) -> None:
        self.first = first
        self.answers: dict[str, bool] = {}
        self.orderings = Orderings()
        self.texts: dict[str, str] = {}
        self.questions = 0
        self.refusal = ""

    def answer(self, question: Symbol) -> bool:
        self.questions += 1
        if self.questions > MOST_QUESTIONS_ON_A_PATH:
            raise Unliftable("it loops over a symbolic value")
        if question.term in self.answers:
            return self.answers[question.term]
        if question.names and question.names[0] in self.texts:
            return self.texts[question.names[0]] == question.names[1]
        meanings = {} if question.linear is None else {True: question.linear, False: negation(question.linear)}
        for answer, meaning in meanings.items():
            if self.orderings.implies(meaning):
                return answer
        answer = self.answers[question.term] = self.first.get(question.term, True)
        if question.names and answer:
            self.texts.update([question.names])
        if meanings:
            self.orderings.learn(meanings[answer])
        return answer


current_path: ContextVar[Path | None] = ContextVar("path", default=None)
